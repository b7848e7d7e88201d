"""Reading and writing the cells that indices name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import INT32, INT64, DType
from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.expression import Operand, call
from weldnn.graph.ir import Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.graph.ops.movement import order_like
from weldnn.kernels.indexing.addressed import IndexedAxis, Lookup, gather_step, scatter_step
from weldnn.runtime import Region, constant


class Addressing(NamedTuple):
    """Maps a selection's cells to those of x. A selection is a gather's result, or the updates."""

    chosen: Shape
    """The axes of x that the indices choose along. Their last axis has a number for each."""
    walked: tuple[int | None, ...]
    """For each axis of the selection, the axis of x that runs along with it, if any."""
    first: int = 0
    """The indices' other axes are those of the selection from this one on."""
    wraps: bool = True
    """Whether a negative index counts from the end."""

    def selection(self, x: Shape, indices: Shape) -> Shape:
        """The selection's shape."""
        own = dict(enumerate(indices[:-1], self.first))
        shape = tuple(own[a] if a in own else x[w or 0] for a, w in enumerate(self.walked))
        if any(w is not None and n > x[w] for n, w in zip(shape, self.walked, strict=True)):
            raise ArgumentError(f"indices of shape {indices[:-1]} reach past data of shape {x}")
        if 0 in x and 0 not in shape:
            raise ArgumentError(f"an index is out of range, as the data has shape {x}")
        return shape

    def key(self, x: Shape, indices: Array) -> tuple[Array, ...]:
        """NumPy's index for the selection."""
        shape = self.selection(x, indices.shape)
        key = dict(zip(self.walked, np.indices(shape, sparse=True), strict=True))
        trailing = (1,) * (len(shape) - self.first - indices.ndim + 1)
        for axis, cells in zip(self.chosen, np.moveaxis(indices, -1, 0), strict=True):
            numbers = np.asarray(cells, np.int64)
            outside = numbers[(numbers < -x[axis] * self.wraps) | (numbers >= x[axis])]
            if outside.size:
                raise ArgumentError(f"indices must lie within {x[axis]} cells, got {outside[0]}")
            key[axis] = numbers.reshape(numbers.shape + trailing)
        return tuple(np.broadcast_to(key[axis], shape) for axis in range(len(x)))

    def spread(self, x: Region, shape: Shape, chosen_stride: int = 0) -> Region:
        """`x` as a view of the selection's shape, before the indices' offsets are added."""
        return x.restrided(
            shape, [chosen_stride if w is None else x.strides[w] for w in self.walked]
        )

    def lookup(self, plan: Lowering, node: Node, x: Region, shape: Shape, order: Shape) -> Lookup:
        indices = plan.read(node.operands[1]).move_axis(-1, 0)
        for _ in range(self.first + indices.rank - 1, len(shape)):
            indices = indices.new_axis(-1)
        numbers = range(len(self.chosen))
        return Lookup(
            tuple(indices[i].broadcast_to(shape).transpose(*order) for i in numbers),
            tuple(
                IndexedAxis(x.shape[a], x.strides[a], x.shape[a] * self.wraps) for a in self.chosen
            ),
            plan.fault(f"node {node.name!r} ({node.op.label}): an index is out of range:"),
        )


@dataclass(frozen=True)
class _Addressed(KernelOp):
    addressing: Addressing

    def dtypes(self, x: DType, indices: DType, *updates: DType) -> Sequence[DType]:
        if indices not in {INT32, INT64}:
            raise ArgumentTypeError(f"indices must be int32 or int64, got {indices}")
        if updates not in {(), (x,)}:
            raise ArgumentTypeError(f"updates must be {x} like the data, got {updates[0]}")
        return [x]


@dataclass(frozen=True)
class Gather(_Addressed):
    """The cells of x that the indices name. Inputs: x, indices."""

    def shapes(self, x: Shape, indices: Shape) -> Sequence[Shape]:
        return [self.addressing.selection(x, indices)]

    def evaluate(self, x: Array, indices: Array) -> Sequence[Array]:
        return [np.asarray(x[self.addressing.key(x.shape, indices)], x.dtype)]

    def lower(self, plan: Lowering, node: Node) -> None:
        x, shape, addressing = node.operands[0], node.output.shape, self.addressing
        src = plan.read(x) if x.data is None else constant(x.data)  # spares a large table's copy
        stride = max((abs(src.strides[axis]) for axis in addressing.chosen), default=0)
        order = order_like(addressing.spread(src, shape, stride))
        order = tuple(sorted(order, key=lambda axis: shape[axis] > 1))
        step = gather_step(
            addressing.spread(src, shape).transpose(*order),
            addressing.lookup(plan, node, src, shape, order),
            plan.write(node.output, order).transpose(*order),
        )
        plan.emit(node, self.label, [step])


@dataclass(frozen=True)
class Scatter(_Addressed):
    """A copy of x with some cells updated, in row-major order. Inputs: x, indices, updates."""

    function: str | None = None
    """What combines a cell and its update: add, multiply, maximum or minimum. None replaces it."""

    def shapes(self, x: Shape, indices: Shape, updates: Shape) -> Sequence[Shape]:
        if updates != (shape := self.addressing.selection(x, indices)):
            raise ArgumentError(f"updates must have shape {shape}, got {updates}")
        return [x]

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Sequence[Array]:
        y: Any = x.astype(np.result_type(x, updates))
        key = self.addressing.key(x.shape, indices)
        if self.function:
            getattr(np, self.function).at(y, key, updates)
        else:
            y[key] = updates
        return [y]

    def lower(self, plan: Lowering, node: Node) -> None:
        (x, _, updates), addressing = node.operands, self.addressing
        shape, dst = updates.shape, plan.write(node.output, range(len(x.shape)))
        plan.copy(x, plan.read(x), dst)
        if 0 not in shape:
            step = scatter_step(
                plan.read(updates),
                addressing.lookup(plan, node, dst, shape, tuple(range(len(shape)))),
                addressing.spread(dst, shape),
                [axis for axis, walked in enumerate(addressing.walked) if walked is None],
                call(self.function, 2) if self.function else Operand(1),
            )
            plan.emit(node, self.label, [step])
