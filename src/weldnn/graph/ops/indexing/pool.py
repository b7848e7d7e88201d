"""Max pooling of any type, with the index of each maximum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import INT64, DType, lowest
from weldnn.core.window import Window
from weldnn.graph.ir import Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.kernels.indexing.best import window_step
from weldnn.reference.pool import cells_along
from weldnn.runtime.regions import dense_strides


@dataclass(frozen=True)
class IndexedMaxPool(KernelOp):
    """Outputs: the maxima, and their first indices in the flattened input. NaN is the largest."""

    window: Window
    column_major: bool = False
    """How the cells of one channel are numbered."""

    label = "max pool with indices"

    def shapes(self, x: Shape) -> Sequence[Shape]:
        return [(*x[:2], *self.window.output)] * 2

    def dtypes(self, x: DType) -> Sequence[DType]:
        return [x, INT64]

    def evaluate(self, x: Array) -> Sequence[Array]:
        window = self.window
        cells = np.arange(math.prod(window.size))
        cells = cells.reshape(window.size, order="F" if self.column_major else "C")
        values, places = x, np.broadcast_to(cells, x.shape)
        for axis in reversed(range(window.rank)):  # so that the first in row-major order wins
            shape = (*x.shape[: 2 + axis], *window.output[axis:])
            most, where = np.full(shape, lowest(x.dtype), x.dtype), np.full(shape, -1)
            for at, exists in cells_along(window, axis):
                value, place = values.take(at, 2 + axis), places.take(at, 2 + axis)
                beats = (value > most) | np.isnan(value) & ~np.isnan(most)
                wins = exists & ((where < 0) | beats)
                most, where = np.where(wins, value, most), np.where(wins, place, where)
            values, places = most, where
        planes = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * window.rank)
        return [values, planes * cells.size + places.astype(np.int64)]

    def lower(self, plan: Lowering, node: Node) -> None:
        size, src = self.window.size, plan.read_image(node.operands[0])
        pitches = dense_strides(size[::-1])[::-1] if self.column_major else dense_strides(size)
        peaks, places = map(plan.write_image, node.outputs)
        plan.emit(node, self.label, [window_step(src, peaks, places, self.window, pitches)])
