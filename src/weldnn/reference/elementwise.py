"""Elementwise formulas, with NumPy's broadcasting."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array
from weldnn.core.dtype import BFLOAT16, DType
from weldnn.core.expression import Expression, interpret
from weldnn.core.formula_types import CASTS, TRIGONOMETRY
from weldnn.core.stored.derivations import derived
from weldnn.reference.activation import activate, prelu
from weldnn.reference.quantized import nearest_within

_erf = np.vectorize(math.erf, [np.float64])
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": lambda a, b: _whole_quotient(a, b) if a.dtype.kind in "iu" else a / b,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply_add": lambda a, b, c: a * b + c,
    "negative": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "power": lambda x, y: _whole_power(x, y) if x.dtype.kind in "iu" else np.power(x, y),
    "remainder": np.fmod,
    "modulo": np.mod,
    "tanh": np.tanh,
    **{name: getattr(np, name.replace("a", "arc", name[0] == "a")) for name in TRIGONOMETRY},
    "softplus": lambda x: np.logaddexp(x, 0),
    "erf": _erf,
    "gelu_slope": lambda x: (
        (1 + _erf(x / 2**0.5)) / 2 + x * np.exp(-x * x / 2) / (2 * np.pi) ** 0.5
    ),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "nearest_within": lambda *arguments: nearest_within(*arguments).astype(int).astype(np.uint16),
    "sign": np.sign,
    "prelu": prelu,
    "where_positive": lambda test, a, b: np.asarray(np.where(test <= 0, b, a)),
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "is_nan": np.isnan,
    "where": np.where,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "invert": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "round_to_float16": lambda x: x.astype(np.float16),
    "round_to_bfloat16": lambda x: x.astype(BFLOAT16),
    "keep_float32": lambda x: x,
    **{name: partial(lambda dtype, x: _cast(x, dtype), dtype) for name, dtype in CASTS.items()},
}


def evaluate(expression: Expression, operands: Sequence[Array]) -> Array:
    """Floats are computed in float64, and other types as they are."""
    return derived(_evaluate, expression, operands)  # to repeat this, no compiler need be imported


def _evaluate(expression: Expression, operands: Sequence[Array]) -> Array:
    arrays: list[Any] = [*map(_widened, operands)]
    with np.errstate(all="ignore"):
        return _widened(interpret(expression, arrays, float, _apply))


def _widened(operand: ArrayLike) -> Array:
    array = np.asarray(operand)
    is_float = array.dtype.kind == "f" or array.dtype == BFLOAT16
    return array.astype(np.float64, copy=False) if is_float else array


def _apply(function: str | Activation, *arguments: Any) -> Array:
    typed = [a for a in arguments[function == "where" :] if isinstance(a, np.ndarray)]
    dtype = typed[0].dtype if typed else np.float64
    arrays = [a if isinstance(a, np.ndarray) else np.array(a).astype(dtype) for a in arguments]
    if isinstance(function, Activation):
        return _widened(activate(arrays[0], function))
    return _widened(_FUNCTIONS[function](*arrays))


def _whole_quotient(a: Array, b: Array) -> Array:
    """Toward zero. Dividing by zero gives zero."""
    return np.asarray((a - np.fmod(a, b)) // b)


def _whole_power(x: Array, y: Array) -> Array:
    """Toward zero. Past the 63rd power, only those of -1, 0 and 1 fit, and only parity counts."""
    result = np.power(x, np.where((y < 0) | (y > 63), 62 + y % 2, y).astype(x.dtype))
    return np.where((y < 0) & (abs(x) != 1), 0, result).astype(x.dtype)


def _cast(x: Array, dtype: DType) -> Array:
    if x.dtype.kind == "f" and dtype.kind in "iu":
        limits, x = np.iinfo(dtype), np.nan_to_num(x)
        return np.where(x >= limits.max, dtype.type(limits.max), x.clip(limits.min).astype(dtype))
    return x.astype(dtype)
