"""Elementwise formulas over operands that broadcast."""

import operator
from collections.abc import Callable

from weldnn.core.activation import Activation
from weldnn.core.expression import Expression, interpret
from weldnn.jit import F32, I64, Index, Kernel, Value, View, constant, fma, minimum
from weldnn.jit.functions import exp, larger, smaller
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
                vectors = [
                    source.broadcast() if repeated else load_strided(k, source[i:], count)
                    for source, repeated in zip(sources, repeats, strict=True)
                ]
                target[i].store(compute(k, expression, vectors), count)


def compute(k: Kernel, expression: Expression, operands: list[Value]) -> Value:
    return interpret(expression, operands, lambda x: constant(x, F32.times(k.lanes)), _apply)


def load_strided(k: Kernel, run: View, count: Index) -> Value:
    (stride,) = run.strides
    if isinstance(stride, int) and stride == 1:
        return run.load(count)
    return run.gather(constant(range(k.lanes), I64) * stride, count)


def _apply(function: str | Activation, *arguments: Value) -> Value:
    if isinstance(function, Activation):
        return activate(arguments[0], function)
    return _FUNCTIONS[function](*arguments)
