"""Reductions, global pooling and softmax."""

import math
from collections.abc import Collection

import numpy as np

from weldnn.core.errors import ModelError
from weldnn.core.expression import Expression, Operand, applied, call
from weldnn.graph.compose import SQUARE, axis_of
from weldnn.graph.ir import Value
from weldnn.onnx.operators.pointwise import as_real, clip
from weldnn.onnx.operators.registry import Ints, Scope, Typed, translates

_X = Operand(0)
_FIRST_OPSET_WITH_ONE_AXIS = 13

_REDUCTIONS: dict[str, tuple[Expression, str, str | None]] = {
    # The term, how terms combine, and a function of the result
    "ReduceL1": (call("abs", 1), "sum", None),
    "ReduceL2": (SQUARE, "sum", "sqrt"),
    "ReduceLogSum": (_X, "sum", "log"),
    "ReduceMax": (_X, "max", None),
    "ReduceMean": (_X, "mean", None),
    "ReduceMin": (_X, "min", None),
    "ReduceProd": (_X, "prod", None),
    "ReduceSum": (_X, "sum", None),
    "ReduceSumSquare": (SQUARE, "sum", None),
}


@translates(*_REDUCTIONS, "ReduceLogSumExp")
def reduction(
    g: Scope, x: Typed, axes: Ints = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    rank = len(x.shape)
    chosen = axes or (() if noop_with_empty_axes else range(rank))
    reduced = {axis_of(axis, rank) for axis in chosen}
    if g.operation.type == "ReduceLogSumExp":
        y = g.cast(_log_sum_exp(g, as_real(g, x), reduced), x.dtype)
    else:
        y = reduce_as(g, g.operation.type, x, reduced)
    return y if keepdims else g.squeeze(y, reduced)


def reduce_as(g: Scope, operator: str, x: Value, axes: Collection[int]) -> Value:
    term, function, last = _REDUCTIONS[operator]
    y = g.reduce(function, axes, as_real(g, x) if last else x, of=term)
    return g.cast(g.apply(last, y), x.dtype) if last else y


def _log_sum_exp(g: Scope, x: Value, axes: Collection[int]) -> Value:
    """`log(sum(exp(x)))`. Subtracting the maximum, clipped to be finite, avoids overflow."""
    largest = float(np.finfo(x.dtype).max)
    top = clip(g, g.reduce("max", axes, x), -largest, largest)
    total = g.reduce("sum", axes, x, top, of=applied("exp", call("subtract", 2)))
    return g.apply("add", g.apply("log", total), top)


@translates("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(g: Scope, x: Typed, *, p: int = 2) -> Value:
    if len(x.shape) < 2:
        raise ModelError(f"the input must be (batch, channels, *spatial), got shape {x.shape}")
    axes = range(2, len(x.shape))
    if g.operation.type == "GlobalLpPool":
        power, root = power_and_root(p)
        return g.formula(root, g.reduce("sum", axes, x, of=power))
    return g.reduce("mean" if g.operation.type == "GlobalAveragePool" else "max", axes, x)


def power_and_root(p: int) -> tuple[Expression, Expression]:
    """The formulas of a p-norm: of each term, and of their sum."""
    if p == 0:
        raise ModelError("p must not be 0")
    if p == 2:
        return SQUARE, call("sqrt", 1)
    return applied("power", call("abs", 1), float(p)), applied("power", _X, 1 / p)


@translates("Softmax", "LogSoftmax")
def softmax(g: Scope, x: Value, *, axis: int | None = None) -> Value:
    lines, axis = lines_along(g, x, axis)
    return g.reshape(g.softmax(lines, axis, log=g.operation.type == "LogSoftmax"), x.shape)


def lines_along(g: Scope, x: Value, axis: int | None) -> tuple[Value, int]:
    """The input of a softmax or hardmax, and its axis. Older opsets merge all the later axes in."""
    is_old = g.opset < _FIRST_OPSET_WITH_ONE_AXIS
    axis = axis_of((1 if is_old else -1) if axis is None else axis, len(x.shape))
    return g.flatten(x, axis) if is_old and math.prod(x.shape[axis + 1 :]) != 1 else x, axis
