"""Elementwise formulas over operands that broadcast."""

import operator
from collections.abc import Callable, Sequence

from weldnn.core.activation import Activation
from weldnn.core.expression import Expression, interpret
from weldnn.jit import F32, I64, Index, Kernel, Value, View, constant, fma, minimum, select
from weldnn.jit.functions import exp, expm1, larger, smaller
from weldnn.jit.special import erf, log, power, softplus
from weldnn.kernels.activation import activate
from weldnn.runtime import kernel

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": larger,
    "minimum": smaller,
    "multiply_add": fma,
    "negative": operator.neg,
    "abs": abs,
    "sqrt": Value.sqrt,
    "exp": exp,
    "expm1": lambda x: select(x > 20.0, exp(x), expm1(x)),
    "log": log,
    "power": power,
    "softplus": softplus,
    "erf": erf,
    "floor": lambda x: x.apply("floor"),
    "ceil": lambda x: x.apply("ceil"),
    "round": lambda x: x.apply("roundeven"),
    "sign": lambda x: select(x > 0.0, 1.0, select(x < 0.0, -1.0, x)),
    "prelu": lambda x, slope: select(x < 0.0, x * slope, x),
    "where_positive": lambda test, a, b: select(test <= 0.0, b, a),
}


@kernel
def map_elements(
    k: Kernel,
    operands: tuple[View, ...],
    dst: View,
    block: tuple[Value, Value],
    *,
    expression: Expression,
    repeats: tuple[bool, ...],
) -> None:
    """An item is a block of the last two axes. `repeats` marks operands constant along the last."""
    *outer, height, width = dst.shape
    rows, run = block
    for *index, down, across in k.work(
        *outer, (height + rows - 1) // rows, (width + run - 1) // run
    ):
        for row in k.loop(down * rows, minimum((down + 1) * rows, height)):
            *sources, target = (view[*index, row, across * run :] for view in (*operands, dst))
            for i, count in k.vectors(minimum(target.shape[0], run)):
                vectors = load_operands(k, sources, repeats, i, count)
                target[i].store(compute(k, expression, vectors), count)


def compute(k: Kernel, expression: Expression, operands: list[Value]) -> Value:
    return interpret(expression, operands, lambda x: constant(x, F32.times(k.lanes)), _apply)


def load_operands(
    k: Kernel, runs: Sequence[View], repeats: Sequence[bool], start: Index, count: Index
) -> list[Value]:
    return [
        run.broadcast() if repeated else load_strided(k, run[start:], count)
        for run, repeated in zip(runs, repeats, strict=True)
    ]


def load_strided(k: Kernel, run: View, count: Index) -> Value:
    (stride,) = run.strides
    if isinstance(stride, int) and stride == 1:
        return run.load(count)
    return run.gather(constant(range(k.lanes), I64) * stride, count)


def _apply(function: str | Activation, *arguments: Value) -> Value:
    if isinstance(function, Activation):
        return activate(arguments[0], function)
    return _FUNCTIONS[function](*arguments)
