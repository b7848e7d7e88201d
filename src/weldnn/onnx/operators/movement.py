"""Operators that rearrange elements."""

from collections.abc import Sequence
from itertools import accumulate

from weldnn.core.dtype import BOOL
from weldnn.core.errors import ModelError
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import Span, always_equal, at_least, at_most, known
from weldnn.graph.compose import axes_of, axis_of
from weldnn.graph.ir import Value
from weldnn.graph.ops.movement import Expand, Slice, broadcast_shape
from weldnn.onnx.operators.registry import (
    Ints,
    Scope,
    Sizes,
    Typed,
    check_shape_limits,
    translates,
)

_TO_THE_END = (2**31 - 1, 2**63 - 1)
"""The ends of a slice that ONNX Runtime reads as "all the way", also when going backward."""


@translates("Transpose")
def transpose(g: Scope, x: Typed, *, perm: Ints = None) -> Value:
    return g.transpose(x, perm or reversed(range(len(x.shape))))


@translates("Concat")
def concat(g: Scope, *parts: Typed, axis: int) -> Value:
    """As in ONNX Runtime, the other axes of an empty part need not match."""
    leader = next((part for part in parts if 0 not in part.shape), parts[0])
    axis, kept = axis_of(axis, len(leader.shape)), []
    for part in parts:
        if part is not leader and 0 in part.shape:
            length = part.shape[axis] if axis < len(part.shape) else 0
            if length == 0:
                continue
            fitting = (*leader.shape[:axis], length, *leader.shape[axis + 1 :])
            part = g.reshape(part, fitting) if 0 in fitting else part
        kept.append(part)
    return g.concat(axis, *kept) if len(kept) > 1 else leader


@translates("Split")
def split_up(
    g: Scope, x: Typed, split: Sizes = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    axis, count = axis_of(axis, len(x.shape)), len(g.operation.outputs)
    size = x.shape[axis]
    if not split:
        each = ceil_div(size, count)
        split = [each] * (count - 1) + [size - each * (count - 1) if num_outputs else each]
    if (
        len(split) != count
        or sum(split) != size
        or any(part < 0 for part in split)
        or num_outputs not in {None, count}
    ):
        raise ModelError(f"{size} cells cannot be split into {count} outputs of sizes {split}")
    spans = map(Span, accumulate(split, initial=0), split)
    return [_narrow(g, x, {axis: span}) for span in spans]


@translates("Slice")
def slice_of(
    g: Scope, x: Typed, starts: Sizes, ends: Sizes, axes: Ints = None, steps: Ints = None
) -> Value:
    starts, ends = starts or [], ends or []
    axes = axes_of(axes or [*range(len(starts))], len(x.shape))
    steps = steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ModelError(
            f"starts {starts}, ends {ends}, axes {axes} and steps {steps} must be equally many, "
            "with no step 0"
        )
    cells = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        if step < 0 and any(end == mark for mark in _TO_THE_END):
            end = -size - 1
        # Unlike Python, ONNX moves a start from before the first cell onto it when going backward.
        cells[axis] = Span.of(
            size, slice(at_least(start, -size) if start < 0 else start, end, step)
        )
    return _narrow(g, x, cells)


def _narrow(g: Scope, x: Value, cells: dict[int, Span]) -> Value:
    parts = {
        axis: span.as_slice
        for axis, span in cells.items()
        if not all(map(always_equal, span, Span(0, x.shape[axis])))
    }
    slices = [parts.get(axis, slice(None, None, 1)) for axis in range(len(x.shape))]
    return g.add(Slice(tuple((s.start, s.stop, s.step) for s in slices)), x) if parts else x


@translates("Expand")
def expand(g: Scope, x: Typed, shape: Sizes) -> Value:
    check_shape_limits(shape or ())
    return g.expand(x, broadcast_shape(x.shape, tuple(shape or ())))


@translates("Tile")
def tile(g: Scope, x: Typed, repeats: Sizes) -> Value:
    repeats = repeats or []
    if len(repeats) != len(x.shape) or any(times < 0 for times in repeats):
        raise ModelError(f"repeats must be {len(x.shape)} numbers from 0 up, got {repeats}")
    pairs = list(zip(repeats, x.shape, strict=True))
    x = g.reshape(x, (n for _, size in pairs for n in (1, size)))
    x = g.add(Expand(tuple(n for pair in pairs for n in pair)), x)
    return g.reshape(x, (times * size for times, size in pairs))


@translates("Pad", mode=["constant", "reflect", "edge", "wrap"])
def pad(
    g: Scope,
    x: Typed,
    pads: Sizes,
    constant_value: Typed | None = None,
    axes: Ints = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Value:
    rank, pads = len(x.shape), pads or []
    padded: Sequence[int] = range(rank) if axes is None else axes_of(axes, rank)
    if len(pads) != 2 * len(padded):
        raise ModelError(f"pads must be {2 * len(padded)} numbers, got {pads}")
    before, after, kept = [0] * rank, [0] * rank, {}
    for axis, first, last in zip(padded, pads, pads[len(padded) :], strict=False):
        size = x.shape[axis] + first + last
        if size < 0:
            raise ModelError(f"pads {pads} crop more than there is of shape {x.shape}")
        # A crop may reach on into the other side's padding.
        before[axis], after[axis] = (at_most(at_least(n, 0), size) for n in (first, last))
        kept[axis] = Span(at_least(-first, 0), size - before[axis] - after[axis])
    x, sides = _narrow(g, x, kept), (tuple(before), tuple(after))
    if all(known(side) == 0 for side in before + after):
        return x
    if constant_value and 0 not in constant_value.shape and mode == "constant":
        if constant_value.data is None:
            is_inside = g.pad(g.full(x.shape, True, BOOL), *sides)
            return g.apply("where", is_inside, g.pad(x, *sides), g.reshape(constant_value, ()))
        value = constant_value.data.item(0)
    return g.pad(x, *sides, mode, value)


@translates("DepthToSpace", "SpaceToDepth")
def move_blocks(g: Scope, x: Typed, *, blocksize: int, mode: str = "DCR") -> Value:
    move = g.depth_to_space if g.operation.type == "DepthToSpace" else g.space_to_depth
    return move(x, blocksize, mode)
