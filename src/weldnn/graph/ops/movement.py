"""Operations that only rearrange elements. Most are views, and cost no step."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise, zip_longest

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import DType
from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.sizes.symbolic import Span, at_least, is_positive, known, typical
from weldnn.core.stored.derivations import derived
from weldnn.graph.ir import Node, Value
from weldnn.graph.lowering import KernelOp, Lowering, channels_last
from weldnn.kernels.movement.reorder import reorder_steps
from weldnn.runtime import Region, Step, constant
from weldnn.runtime.steps import only_if


class Movement(KernelOp):
    """An operation that only moves elements. Its inputs may have any type, but all the same."""

    def dtypes(self, *inputs: DType) -> Sequence[DType]:
        if len(set(inputs)) > 1:
            raise ArgumentTypeError(
                f"{self.label} takes one type, got {' and '.join(map(str, inputs))}"
            )
        return inputs[:1]


@dataclass(frozen=True)
class Reshape(Movement):
    shape: Shape

    def shapes(self, x: Shape) -> Sequence[Shape]:
        if math.prod(x) != math.prod(self.shape) or any(n < 0 for n in self.shape):
            raise ArgumentError(f"a tensor of shape {x} cannot take the shape {[*self.shape]}")
        return [self.shape]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [derived(np.reshape, x, self.shape)]

    def lower(self, plan: Lowering, node: Node) -> None:
        (x,) = node.operands
        src, y = plan.read(x), node.output
        if view := src.reshape(*self.shape):
            plan.bind(y, view)
            return
        # A copy is needed, as after a pixel shuffle. Convolutions want images channels-last.
        rank, dst = len(y.shape), None
        if rank > 3 and typical(y.shape[1]) >= plan.target.lanes // 2:
            order = channels_last(rank)
            order = order_like(plan.placements[y](order)) if y in plan.placements else order
            dst = plan.write(y, order).reshape(*x.shape)
        dst = dst or plan.write(y, range(rank), dense=True).reshape(*x.shape)
        assert dst
        plan.copy(y, src, dst)


@dataclass(frozen=True)
class Transpose(Movement):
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
class Slice(Movement):
    bounds: tuple[tuple[int | None, int | None, int | None], ...]
    """The arguments of a Python slice, for each axis."""

    @property
    def key(self) -> tuple[slice, ...]:
        return tuple(slice(*axis) for axis in self.bounds)

    def shapes(self, x: Shape) -> Sequence[Shape]:
        if len(self.bounds) != len(x) or any(step == 0 for _, _, step in self.bounds):
            raise ArgumentError(f"{len(x)} slices with nonzero steps are needed, got {self.key}")
        return [tuple(Span.of(size, part).length for size, part in zip(x, self.key, strict=True))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [x[self.key]]

    def lower(self, plan: Lowering, node: Node) -> None:
        plan.bind(node.output, plan.read(node.operands[0])[self.key])


@dataclass(frozen=True)
class Expand(Movement):
    shape: Shape

    def shapes(self, x: Shape) -> Sequence[Shape]:
        if broadcast_shape(x, self.shape) != self.shape or any(n < 0 for n in self.shape):
            raise ArgumentError(f"shape must be one that {x} broadcasts to, got {self.shape}")
        return [self.shape]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [np.broadcast_to(x, self.shape)]

    def lower(self, plan: Lowering, node: Node) -> None:
        plan.bind(node.output, plan.read(node.operands[0]).broadcast_to(self.shape))


@dataclass(frozen=True)
class PadOp(Movement):
    """The base of `Pad` and `Extend`. To crop, use `Slice`."""

    before: Shape
    after: Shape

    def shapes(self, x: Shape) -> Sequence[Shape]:
        sides = self.before + self.after
        if not len(x) == len(self.before) == len(self.after) or any(n < 0 for n in sides):
            raise ArgumentError(
                f"padding must be {len(x)} pairs from 0 up, got {self.before} and {self.after}"
            )
        return [tuple(map(sum, zip(x, self.before, self.after, strict=True)))]

    def interior(self, padded: Shape) -> tuple[slice, ...]:
        axes = zip(self.before, padded, self.after, strict=True)
        return tuple(slice(before, size - after) for before, size, after in axes)

    @abstractmethod
    def border_steps(
        self, plan: Lowering, src: Region, dst: Region, border: tuple[slice, ...]
    ) -> list[Step]:
        """The steps that fill `dst[border]`. `src` is the interior, which is already there."""

    def lower(self, plan: Lowering, node: Node) -> None:
        (x,), y = node.operands, node.output
        src = plan.read(x)
        dst = plan.shared_place(y, order_like(src))
        inside, part = self.interior(y.shape), [slice(0, size) for size in y.shape]
        plan.copy(x, src, dst[inside])
        steps = []
        for axis in dst.axis_order:
            for width, is_after in (self.before[axis], False), (self.after[axis], True):
                # An open width may be 0. Its steps are for one cell then, and have no items.
                cells = at_least(width, 1)
                start = y.shape[axis] - cells if is_after else 0
                part[axis] = slice(start, start + cells)
                if known(width) != 0 and dst[tuple(part)].size:
                    border = self.border_steps(plan, dst[inside], dst, tuple(part))
                    steps += only_if(is_positive(width), border)
            part[axis] = inside[axis]
        plan.emit(node, self.label, steps)


@dataclass(frozen=True)
class Pad(PadOp):
    """Surrounds a tensor with a constant."""

    fill: float = 0.0

    def evaluate(self, x: Array) -> Sequence[Array]:
        sides = list(zip(self.before, self.after, strict=True))
        return [derived(partial(np.pad, constant_values=self.fill), x, sides)]

    def border_steps(
        self, plan: Lowering, src: Region, dst: Region, border: tuple[slice, ...]
    ) -> list[Step]:
        return reorder_steps(constant(np.array(self.fill, dst.dtype)), dst[border], plan.target)


@dataclass(frozen=True)
class Concat(Movement):
    axis: int

    def shapes(self, *parts: Shape) -> Sequence[Shape]:
        rests = [(len(part), part[: self.axis], part[self.axis + 1 :]) for part in parts]
        if not parts or rests.count(rests[0]) < len(parts) or not 0 <= self.axis < len(parts[0]):
            raise ArgumentError(f"parts must differ only along axis {self.axis}, got {parts}")
        _, lead, tail = rests[0]
        return [(*lead, sum(part[self.axis] for part in parts), *tail)]

    def evaluate(self, *parts: Array) -> Sequence[Array]:
        return [derived(np.concatenate, parts, self.axis)]

    def lower(self, plan: Lowering, node: Node) -> None:
        largest = max(node.operands, key=lambda part: typical(part.shape[self.axis]))
        whole = plan.shared_place(node.output, order_like(plan.read(largest)))
        for part, (start, stop) in self.spans(node):
            plan.copy(part, plan.read(part), whole.narrow(self.axis, start, stop))

    def spans(self, node: Node) -> list[tuple[Value, tuple[int, int]]]:
        """Each input, with its start and stop in the result."""
        bounds = accumulate((part.shape[self.axis] for part in node.operands), initial=0)
        return list(zip(node.operands, pairwise(bounds), strict=True))


def order_like(region: Region) -> Shape:
    """This region's axis order, slowest first, but with size-1 and broadcast axes in front."""
    axes = zip(map(known, region.shape), map(known, region.strides), strict=True)
    moves = [size not in {0, 1} and stride != 0 for size, stride in axes]
    moving = [a for a in region.axis_order if moves[a]]
    return (*(axis for axis in range(region.rank) if axis not in moving), *moving)


def broadcast_shape(*shapes: Shape) -> Shape:
    whole = shapes[0] if shapes else ()
    for shape in shapes[1:]:
        sizes = []
        for a, b in zip_longest(whole[::-1], shape[::-1], fillvalue=1):
            # In this order, an open size meets as few guards as can be.
            if known(b) == 1 or known(a) == 1:
                sizes.append(a if known(b) == 1 else b)
            elif a == b or b == 1 or a == 1:
                sizes.append(a if a == b or b == 1 else b)
            else:
                raise ArgumentError(f"operands must broadcast together, got shapes {shapes}")
        whole = tuple(sizes[::-1])
    return whole


def check_fillable(x: Shape, y: Shape) -> Shape:
    """Return `y`, the shape of a result that is made of the cells of `x`, if `x` has any."""
    if 0 in x and 0 not in y:
        raise ArgumentError(f"x must have cells to fill shape {y} with, got shape {x}")
    return y


def slice_along(axis: int, rank: int, start: int | None, stop: int | None, step: int = 1) -> Slice:
    return Slice(tuple((start, stop, step) if i == axis else (None, None, 1) for i in range(rank)))
