"""Operations that only rearrange elements. Most are views, and cost no step."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.errors import ArgumentError
from weldnn.graph.ir import Graph, Node, Op, Value
from weldnn.graph.lowering import Lowering, channels_last
from weldnn.primitives.reorder import reorder_steps
from weldnn.runtime import Region, constant


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape

    def shapes(self, x: Shape) -> Sequence[Shape]:
        if math.prod(x) != math.prod(self.shape) or min(self.shape, default=0) < 0:
            raise ArgumentError(f"shape must hold as many elements as {x}, got {self.shape}")
        return [self.shape]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [x.reshape(self.shape)]

    def lower(self, plan: Lowering, node: Node) -> None:
        (x,) = node.operands
        src, y = plan.read(x), node.output
        if view := src.reshape(*self.shape):
            plan.bind(y, view)
            return
        # A copy is due, as after a shuffle of channels or pixels. Images go on to convolutions.
        rank, dst = len(y.shape), None
        if rank > 3 and y.shape[1] >= plan.target.lanes // 2:
            order = channels_last(rank)
            order = order_like(plan.homes[y](order)) if y in plan.homes else order
            dst = plan.write(y, order).reshape(*x.shape)
        dst = dst or plan.write(y, range(rank), dense=True).reshape(*x.shape)
        assert dst
        plan.copy(y, src, dst)


@dataclass(frozen=True)
class Transpose(Op):
    axes: Shape

    @property
    def inverse(self) -> "Transpose":
        return Transpose(tuple(map(self.axes.index, range(len(self.axes)))))

    def shapes(self, x: Shape) -> Sequence[Shape]:
        if sorted(self.axes) != list(range(len(x))):
            raise ArgumentError(f"axes must be an order of all {len(x)} axes, got {self.axes}")
        return [tuple(x[axis] for axis in self.axes)]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [x.transpose(self.axes)]

    def lower(self, plan: Lowering, node: Node) -> None:
        plan.bind(node.output, plan.read(node.operands[0]).transpose(*self.axes))


@dataclass(frozen=True)
class Slice(Op):
    bounds: tuple[tuple[int | None, int | None, int | None], ...]
    """The arguments of a Python slice, for each axis."""

    @property
    def key(self) -> tuple[slice, ...]:
        return tuple(slice(*axis) for axis in self.bounds)

    def shapes(self, x: Shape) -> Sequence[Shape]:
        if len(self.bounds) != len(x) or any(step == 0 for _, _, step in self.bounds):
            raise ArgumentError(f"{len(x)} slices with steps other than 0 are due, got {self.key}")
        return [tuple(len(range(size)[part]) for size, part in zip(x, self.key, strict=True))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [x[self.key]]

    def lower(self, plan: Lowering, node: Node) -> None:
        plan.bind(node.output, plan.read(node.operands[0])[self.key])


@dataclass(frozen=True)
class Expand(Op):
    shape: Shape

    def shapes(self, x: Shape) -> Sequence[Shape]:
        if broadcast_shape(x, self.shape) != self.shape:
            raise ArgumentError(f"shape must be one that {x} broadcasts to, got {self.shape}")
        return [self.shape]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [np.broadcast_to(x, self.shape)]

    def lower(self, plan: Lowering, node: Node) -> None:
        plan.bind(node.output, plan.read(node.operands[0]).broadcast_to(self.shape))


@dataclass(frozen=True)
class Pad(Op):
    """Surrounds a tensor with a constant. To crop, use Slice."""

    before: Shape
    after: Shape
    fill: float = 0.0

    def shapes(self, x: Shape) -> Sequence[Shape]:
        if not len(x) == len(self.before) == len(self.after) or min(self.before + self.after) < 0:
            raise ArgumentError(
                f"padding must be {len(x)} pairs from 0 up, got {self.before} and {self.after}"
            )
        return [tuple(map(sum, zip(x, self.before, self.after, strict=True)))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        sides = list(zip(self.before, self.after, strict=True))
        return [np.pad(x, sides, constant_values=self.fill)]

    def lower(self, plan: Lowering, node: Node) -> None:
        src = plan.read(node.operands[0])
        dst = plan.write(node.output, order_like(src))
        fill, steps = constant(np.array(self.fill, np.float32)), []
        for axis in dst.axis_order:
            start, stop = self.before[axis], self.before[axis] + src.shape[axis]
            for border in dst.narrow(axis, 0, start), dst.narrow(axis, stop, dst.shape[axis]):
                steps += reorder_steps(fill, border, plan.target)
            dst = dst.narrow(axis, start, stop)
        plan.emit(node, "pad", steps + reorder_steps(src, dst, plan.target))


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def shapes(self, *parts: Shape) -> Sequence[Shape]:
        rests = {(len(part), part[: self.axis], part[self.axis + 1 :]) for part in parts}
        if len(rests) != 1 or not 0 <= self.axis < len(parts[0]):
            raise ArgumentError(f"parts must differ only along axis {self.axis}, got {parts}")
        _, lead, tail = rests.pop()
        return [(*lead, sum(part[self.axis] for part in parts), *tail)]

    def evaluate(self, *parts: Array) -> Sequence[Array]:
        return [np.concatenate(parts, self.axis)]

    def lower(self, plan: Lowering, node: Node) -> None:
        largest = max(node.operands, key=lambda part: part.shape[self.axis])
        whole = plan.shared_home(node.output, order_like(plan.read(largest)))
        for part, (start, stop) in self.spans(node):
            plan.copy(part, plan.read(part), whole.narrow(self.axis, start, stop))

    def spans(self, node: Node) -> list[tuple[Value, tuple[int, int]]]:
        bounds = accumulate((part.shape[self.axis] for part in node.operands), initial=0)
        return list(zip(node.operands, pairwise(bounds), strict=True))


def house_concatenated_inputs(graph: Graph, plan: Lowering) -> None:
    """Have each producer write straight into its slice of the concatenation that reads it."""

    def home(whole: Value, axis: int, span: tuple[int, int], order: Shape) -> Region:
        return plan.shared_home(whole, order).narrow(axis, *span)

    for node in graph.nodes:
        if isinstance(node.op, Concat):
            for part, span in node.op.spans(node):
                plan.homes.setdefault(part, partial(home, node.output, node.op.axis, span))


def house_viewed_results(
    graph: Graph, plan: Lowering, results: Iterable[tuple[Value, Region]]
) -> None:
    """Where a result is a view of another value, have that one written into the result's place."""
    producers = graph.producers()
    for value, region in results:
        while (view := producers.get(value)) and isinstance(view.op, Reshape | Transpose):
            (value,), op = view.operands, view.op
            place = (
                region.transpose(*op.inverse.axes)
                if isinstance(op, Transpose)
                else region.reshape(*value.shape)
            )
            if place is None:
                break
            region = place
            plan.homes.setdefault(value, partial(lambda place, _: place, place))


def order_like(region: Region) -> Shape:
    """An axis order for a result that follows this operand's layout, with a real axis last."""
    moving = [a for a in region.axis_order if region.shape[a] > 1 and region.strides[a]]
    return (*(axis for axis in range(region.rank) if axis not in moving), *moving)


def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ArgumentError(f"operands must broadcast together, got shapes {shapes}") from None
