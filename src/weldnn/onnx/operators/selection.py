"""Operators that find indices, or that choose elements by their position."""

import math

from weldnn.core.dtype import BOOL, INT64
from weldnn.core.errors import ModelError
from weldnn.graph.compose import axis_of
from weldnn.graph.ir import Value
from weldnn.graph.ops.indexing.along_axis import ArgBest, CumSum, TopK
from weldnn.graph.ops.indexing.counted import NonMaxSuppression, NonZero
from weldnn.graph.ops.movement import slice_along
from weldnn.onnx.operators.indexing import gather_elements
from weldnn.onnx.operators.reductions import lines_along
from weldnn.onnx.operators.registry import (
    Floats,
    Ints,
    Scope,
    Sizes,
    Trimmed,
    Typed,
    one_number,
    translates,
)


@translates("TopK", ignored=["sorted"])
def top_k(g: Scope, x: Typed, k: Sizes, *, axis: int = -1, largest: int = 1) -> list[Value]:
    count = k if isinstance(k, int) else one_number("k", k, 0)  # an attribute before opset 10
    axis = axis_of(axis, len(x.shape))
    is_argmax = count == 1 and largest and x.shape[axis] > 0
    places = g.add(ArgBest(axis) if is_argmax else TopK(axis, count, bool(largest)), x)
    return [gather_elements(g, x, places, axis=axis), places]


@translates("ArgMax", "ArgMin")
def arg_best(
    g: Scope, x: Typed, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    axis = axis_of(axis, len(x.shape))
    y = g.add(ArgBest(axis, g.operation.type == "ArgMax", bool(select_last_index)), x)
    return y if keepdims else g.squeeze(y, [axis])


@translates("NonZero")
def non_zero(g: Scope, x: Typed) -> Trimmed:
    """A scalar has no coordinates, so its result has no rows."""
    padded, length = g.outputs_of(NonZero(), g.reshape(g.cast(x, BOOL), x.shape or (1,)))
    return Trimmed(padded if x.shape else g.narrow(padded, 0, 0, 0), 1, length)


@translates("Compress")
def compress(g: Scope, x: Typed, condition: Typed, *, axis: int | None = None) -> Trimmed:
    if len(condition.shape) != 1:
        raise ModelError(f"the condition must have one axis, got shape {condition.shape}")
    x = g.flatten(x, 0) if axis is None else x
    axis = axis_of(axis or 0, len(x.shape))
    if condition.shape[0] > x.shape[axis]:
        condition = g.narrow(condition, 0, 0, x.shape[axis])
    places, length = g.outputs_of(NonZero(clears=True), condition)
    return Trimmed(g.gather(x, g.reshape(places, condition.shape), axis), axis, length)


@translates("NonMaxSuppression", center_point_box=[0, 1])
def non_max_suppression(
    g: Scope,
    boxes: Value,
    scores: Value,
    most: Ints = None,
    iou_threshold: Floats = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Trimmed:
    least = None
    if score_threshold and 0 not in score_threshold.shape:
        threshold = _scalar(g, "score_threshold", score_threshold)
        least = -math.inf if score_threshold.data is None else score_threshold.data.item()
        if score_threshold.data is None:
            scores = g.apply("where", g.apply("less", threshold, scores), scores, -math.inf)
    op = NonMaxSuppression(
        max(one_number("max_output_boxes_per_class", most, 0), 0),
        one_number("iou_threshold", iou_threshold, 0.0),
        least,
        bool(center_point_box),
    )
    padded, length = g.outputs_of(op, boxes, scores)
    return Trimmed(padded, 0, length)


@translates("CumSum")
def cum_sum(g: Scope, x: Typed, axis: Ints, *, exclusive: int = 0, reverse: int = 0) -> Value:
    along = axis_of(one_number("axis", axis, 0), len(x.shape))
    op, flip = CumSum(along, bool(exclusive)), slice_along(along, len(x.shape), None, None, -1)
    return g.add(flip, g.add(op, g.add(flip, x))) if reverse else g.add(op, x)


@translates("Trilu")
def trilu(g: Scope, x: Typed, k: Typed | None = None, *, upper: int = 1) -> Value:
    if len(x.shape) < 2:
        raise ModelError(f"the input must have at least 2 axes, got shape {x.shape}")
    diagonal, edge = diagonals(g, *x.shape[-2:]), _scalar(g, "k", k) if k else 0
    is_kept = g.apply("less_equal", *((edge, diagonal) if upper else (diagonal, edge)))
    return g.apply("where", is_kept, x, 0)


@translates("OneHot")
def one_hot(g: Scope, indices: Typed, depth: Floats, values: Typed, *, axis: int = -1) -> Value:
    shape, size = indices.shape, one_number("depth", depth, 0.0)
    if not 1 <= size < 2**63 or values.shape != (2,):
        raise ModelError(
            f"depth must be positive and values a pair, got {size} and shape {values.shape}"
        )
    axis = axis_of(axis, len(shape) + 1)
    hot = g.unsqueeze(g.cast(indices, INT64), [axis])
    from_end = g.apply("add", hot, int(size))
    hot = g.apply("where", g.apply("less", hot, 0), from_end, hot)
    off, on = (g.select(values, 0, i) for i in range(2))
    is_hot = g.apply("equal", hot, g.positions(int(size), len(shape) - axis))
    return g.apply("where", is_hot, on, off)


@translates("Hardmax")
def hardmax(g: Scope, x: Typed, *, axis: int | None = None) -> Value:
    lines, axis = lines_along(g, x, axis)
    if 0 in x.shape:
        return x
    places = g.positions(lines.shape[axis], len(lines.shape) - 1 - axis)
    is_best = g.apply("equal", g.add(ArgBest(axis), lines), places)
    return g.reshape(g.cast(is_best, x.dtype), x.shape)


def diagonals(g: Scope, rows: int, columns: int) -> Value:
    """Each cell's column minus its row: 0 on the main diagonal, and positive above it."""
    return g.apply("subtract", g.positions(columns), g.positions(rows, 1))


def _scalar(g: Scope, name: str, x: Value) -> Value:
    if (count := math.prod(x.shape)) != 1:
        raise ModelError(f"{name} must be one number, got {count}")
    return g.reshape(x, ())
