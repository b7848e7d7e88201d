"""Reductions, global pooling and softmax."""

import math

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.errors import ModelError
from weldnn.core.expression import Apply, Expression, Operand, call
from weldnn.graph.ir import Value
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.ops.softmax import Softmax
from weldnn.onnx.operators.pointwise import as_real, clip
from weldnn.onnx.operators.registry import Ints, Scope, Typed, axis_of, translates

_X = Operand(0)
_SQUARE = Apply("multiply", (_X, _X))
_FIRST_OPSET_WITH_ONE_AXIS = 13

_REDUCTIONS: dict[str, tuple[Expression, str, str | None]] = {
    # The term, how terms combine, and a function of the result
    "ReduceL1": (call("abs", 1), "sum", None),
    "ReduceL2": (_SQUARE, "sum", "sqrt"),
    "ReduceLogSum": (_X, "sum", "log"),
    "ReduceMax": (_X, "max", None),
    "ReduceMean": (_X, "mean", None),
    "ReduceMin": (_X, "min", None),
    "ReduceProd": (_X, "prod", None),
    "ReduceSum": (_X, "sum", None),
    "ReduceSumSquare": (_SQUARE, "sum", None),
}


@translates(*_REDUCTIONS, "ReduceLogSumExp")
def reduction(
    g: Scope, x: Typed, axes: Ints = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    rank = len(x.shape)
    chosen = axes or (() if noop_with_empty_axes else range(rank))
    reduced = tuple(sorted({axis_of(axis, rank) for axis in chosen}))
    if g.operation.type == "ReduceLogSumExp":
        y = g.cast(_log_sum_exp(g, as_real(g, x), reduced), x.dtype)
    else:
        y = reduce_as(g, g.operation.type, x, reduced)
    return y if keepdims else g.reshape(y, (n for a, n in enumerate(x.shape) if a not in reduced))


def reduce_as(g: Scope, operator: str, x: Value, axes: Shape) -> Value:
    term, function, last = _REDUCTIONS[operator]
    y = g.add(Reduce(function, axes, term), as_real(g, x) if last else x)
    return g.cast(g.apply(last, y), x.dtype) if last else y


def _log_sum_exp(g: Scope, x: Value, axes: Shape) -> Value:
    """Taking out the maximum keeps the terms finite, provided that it is finite itself."""
    largest = float(np.finfo(x.dtype).max)
    top = clip(g, g.add(Reduce("max", axes), x), -largest, largest)
    total = g.add(Reduce("sum", axes, Apply("exp", (call("subtract", 2),))), x, top)
    return g.apply("add", g.apply("log", total), top)


@translates("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(g: Scope, x: Typed, *, p: int = 2) -> Value:
    if len(x.shape) < 2:
        raise ModelError(f"the input must be (batch, channels, *spatial), got shape {x.shape}")
    axes = tuple(range(2, len(x.shape)))
    if g.operation.type == "GlobalLpPool":
        power, root = power_and_root(p)
        return g.formula(root, g.add(Reduce("sum", axes, power), x))
    return g.add(Reduce("mean" if g.operation.type == "GlobalAveragePool" else "max", axes), x)


def power_and_root(p: int) -> tuple[Expression, Expression]:
    """The formulas of a p-norm: of each term, and of their sum."""
    if p == 0:
        raise ModelError("p must not be 0")
    if p == 2:
        return _SQUARE, call("sqrt", 1)
    return Apply("power", (call("abs", 1), float(p))), Apply("power", (_X, 1 / p))


@translates("Softmax", "LogSoftmax")
def softmax(g: Scope, x: Value, *, axis: int | None = None) -> Value:
    """In older opsets it runs over all the axes from `axis` on."""
    is_old, log = g.opset < _FIRST_OPSET_WITH_ONE_AXIS, g.operation.type == "LogSoftmax"
    axis = axis_of((1 if is_old else -1) if axis is None else axis, len(x.shape))
    if not is_old or math.prod(x.shape[axis + 1 :]) == 1:
        return g.add(Softmax(axis, log), x)
    rows = g.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return g.reshape(g.add(Softmax(axis, log), rows), x.shape)
