"""Operations on each line along one axis: running sums, and the indices of extremes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import INT64, DType
from weldnn.core.errors import ArgumentError
from weldnn.graph.ir import Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.graph.ops.movement import order_like
from weldnn.kernels.indexing.best import best_step, top_step
from weldnn.kernels.indexing.running import running_sum_step
from weldnn.runtime import Region
from weldnn.runtime.regions import viewed


@dataclass(frozen=True)
class _AlongAxis(KernelOp):
    axis: int

    def resized(self, x: Shape, size: int) -> Shape:
        return (*x[: self.axis], size, *x[self.axis + 1 :])

    def lines(self, plan: Lowering, node: Node, *, as_rows: bool = False) -> tuple[Region, Region]:
        """The input and the output as (outer, axis, inner), dense along inner, or else axis."""
        (x,), y = node.operands, node.output
        order = order_like(plan.read(x))
        order = tuple(sorted(order, key=lambda a: as_rows and a == self.axis))
        at = order.index(self.axis)
        outer, inner = (
            math.prod(x.shape[a] for a in part) for part in (order[:at], order[at + 1 :])
        )
        shape = outer, x.shape[self.axis], inner
        src = plan.read(x).transpose(*order).reshape(*shape)
        if not src or not (src[:, :, 0] if inner == 1 else src).has_adjacent_last_axis:
            src = viewed(plan.read_as(x, order, dense=True).transpose(*order), *shape)
        dst = plan.write(y, order, dense=True).transpose(*order)
        return src, viewed(dst, outer, y.shape[self.axis], inner)


@dataclass(frozen=True)
class CumSum(_AlongAxis):
    """Running sums. Floats are summed in float64, and integers wrap."""

    exclusive: bool = False

    def shapes(self, x: Shape) -> Sequence[Shape]:
        return [x]

    def dtypes(self, x: DType) -> Sequence[DType]:
        return [x]

    def evaluate(self, x: Array) -> Sequence[Array]:
        dtype = np.float64 if x.dtype.kind == "f" else x.dtype
        sums = np.cumsum(np.insert(x, 0, 0, self.axis), self.axis, dtype)
        return [np.delete(sums, -1 if self.exclusive else 0, self.axis)]

    def lower(self, plan: Lowering, node: Node) -> None:
        step = running_sum_step(*self.lines(plan, node), plan.target, exclusive=self.exclusive)
        plan.emit(node, self.label, [step], flops=math.prod(node.output.shape))


@dataclass(frozen=True)
class ArgBest(_AlongAxis):
    """Argmax or argmin: the index of the first or last extreme or NaN. The axis keeps size 1."""

    largest: bool = True
    last: bool = False

    @property
    def label(self) -> str:
        return "argmax" if self.largest else "argmin"

    def shapes(self, x: Shape) -> Sequence[Shape]:
        shape = self.resized(x, 1)
        if 0 in x and 0 not in shape:
            raise ArgumentError(f"axis {self.axis} must have a cell, got shape {x}")
        return [shape]

    def dtypes(self, x: DType) -> Sequence[DType]:
        return [INT64]

    def evaluate(self, x: Array) -> Sequence[Array]:
        if not x.size:
            return [np.empty(self.resized(x.shape, 1), np.int64)]
        find = np.argmax if self.largest else np.argmin
        places = find(np.flip(x, self.axis) if self.last else x, self.axis, keepdims=True)
        return [x.shape[self.axis] - 1 - places if self.last else places]

    def lower(self, plan: Lowering, node: Node) -> None:
        step = best_step(*self.lines(plan, node), plan.target, largest=self.largest, last=self.last)
        plan.emit(node, self.label, [step])


@dataclass(frozen=True)
class TopK(_AlongAxis):
    """The indices of the largest or smallest, sorted, with ties by index. NaN is the largest."""

    count: int
    largest: bool = True

    def shapes(self, x: Shape) -> Sequence[Shape]:
        if not 0 <= self.count <= x[self.axis]:
            raise ArgumentError(f"k must be from 0 to {x[self.axis]}, got {self.count}")
        return [self.resized(x, self.count)]

    def dtypes(self, x: DType) -> Sequence[DType]:
        return [INT64]

    def evaluate(self, x: Array) -> Sequence[Array]:
        if self.largest:
            backward = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
            places = x.shape[self.axis] - 1 - np.flip(backward, self.axis)
        else:
            places = np.argsort(x, self.axis, kind="stable")
        return [places.take(np.arange(self.count), self.axis)]

    def lower(self, plan: Lowering, node: Node) -> None:
        src, dst = (lines[:, :, 0] for lines in self.lines(plan, node, as_rows=True))
        plan.emit(node, self.label, [top_step(src, dst, plan.target, largest=self.largest)])
