"""The derivatives that are too long for the table in `functions.py`.

In both files, `g` is the gradient of a function's result `y`, and `x` is its argument.
"""

import math

from weldnn.core.activation import Activation
from weldnn.core.expression import (
    Expression,
    add,
    applied,
    multiply,
    multiply_add,
    negative,
    subtract,
    where_positive,
)


def where_between(x: Expression, low: float, high: float, g: Expression) -> Expression:
    """`g` where `low < x < high`, and 0 elsewhere."""
    return where_positive(subtract(x, low), where_positive(subtract(high, x), g, 0.0), 0.0)


def of_maximum(g: Expression, a: Expression, b: Expression) -> Expression:
    """The gradient of `a` in `maximum(a, b)`: `g`, half of it in a tie, or 0 even if `g` is NaN."""
    lead = subtract(a, b)
    return where_positive(lead, g, where_positive(negative(lead), 0.0, multiply(g, 0.5)))


def of_sigmoid_gate(g: Expression, z: Expression, x_times_dz: Expression) -> Expression:
    """The gradient of `x` in `x * sigmoid(z)`, where `z` is a function of `x`."""
    gate, rest = (applied(Activation("sigmoid"), t) for t in (z, negative(z)))
    return multiply(multiply(g, gate), multiply_add(x_times_dz, rest, 1.0))


def of_gelu_tanh(g: Expression, y: Expression, x: Expression) -> Expression:
    def cubic(factor: float) -> Expression:
        scale = 2 * math.sqrt(2 / math.pi)
        return multiply(x, multiply_add(multiply(x, x), factor * scale, scale))

    return of_sigmoid_gate(g, cubic(0.044715), cubic(3 * 0.044715))


def of_hard_swish(g: Expression, y: Expression, x: Expression) -> Expression:
    ramp = multiply(g, multiply_add(x, 1 / 3, 0.5))
    return where_positive(add(x, 3.0), where_positive(subtract(3.0, x), ramp, g), 0.0)
