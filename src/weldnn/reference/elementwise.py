"""Elementwise formulas, with NumPy's broadcasting."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array
from weldnn.core.expression import Expression, interpret
from weldnn.reference.activation import activate

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply_add": lambda a, b, c: a * b + c,
    "negative": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "power": np.power,
    "softplus": lambda x: np.logaddexp(x, 0),
    "erf": np.vectorize(math.erf, [np.float64]),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sign": np.sign,
    "prelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "where_positive": lambda test, a, b: np.asarray(np.where(test <= 0, b, a)),
}


def evaluate(expression: Expression, operands: Sequence[Array]) -> Array:
    arrays = [np.asarray(operand, np.float64) for operand in operands]
    with np.errstate(all="ignore"):
        return np.asarray(interpret(expression, arrays, np.asarray, _apply))


def _apply(function: str | Activation, *arguments: Array) -> Array:
    if isinstance(function, Activation):
        return activate(arguments[0], function)
    return _FUNCTIONS[function](*arguments)
