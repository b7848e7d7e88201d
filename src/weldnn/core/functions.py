"""The functions that a formula can apply, activations included, each in one record.

Their vector code needs the kernel language, so `kernels/common/formula.py` finds it by their names.
"""

import math
from collections.abc import Callable, Set
from enum import Flag, auto
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from weldnn.core import derivatives
from weldnn.core.activation import Activation
from weldnn.core.arrays import Array
from weldnn.core.derivatives import of_maximum, where_between
from weldnn.core.dtype import (
    BOOL,
    COMPUTED,
    FLOAT32,
    FLOATS,
    INTEGERS,
    NUMBERS,
    UINT16,
    DType,
    bfloat16,
)
from weldnn.core.expression import (
    Expression,
    Operand,
    add,
    applied,
    cast,
    divide,
    functions_of,
    multiply,
    negative,
    subtract,
    where_positive,
)

_Derivative = Callable[..., Expression | tuple[Expression, ...]]


class Trait(Flag):
    """What the passes may assume of a function."""

    NONE = 0
    TOLERATES_BFLOAT16 = auto()
    """Rounding an argument to bfloat16 hardly changes the result. Not so for a comparison."""
    TOLERATES_FLUSHING = auto()
    """Flushing a denormal argument to zero hardly changes the result. Not so for a logarithm."""
    CHEAP = auto()
    """It is quicker to compute than to look up in a table."""


class Function(NamedTuple):
    """All that is known of an elementwise function, apart from its vector code.

    An activation's parameters follow its argument, in `definition` and in `derivative`.
    """

    definition: Callable[..., Array]
    """The function in NumPy. It gets float64 in place of any float."""
    takes: Set[DType] = frozenset({FLOAT32})
    """The types that its arguments may have."""
    traits: Trait = Trait.NONE
    derivative: _Derivative | None = None
    """Each argument's gradient, from the result's gradient `g`, the result `y` and the arguments.

    At a kink it agrees with PyTorch. It reads the result in place of the argument where it can,
    since the next layer keeps the result in any case.
    """
    gives: DType | None = None
    """The result's type, if it is not that of the arguments."""


def look_up(function: str | Activation) -> tuple[Function, tuple[float, ...]]:
    """A function's record, and its parameters if it is an activation."""
    if isinstance(function, Activation):
        return FUNCTIONS[function.name], function.parameters
    return FUNCTIONS.get(function) or casts()[function], ()


def gradient_formula(activation: Activation) -> Expression:
    """The gradient of an activation's input. Operands: its result's gradient, and the input."""
    record, parameters = look_up(activation)
    assert record.derivative
    dy, x = Operand(0), Operand(1)
    formula: Any = record.derivative(dy, applied(activation, x), x, *parameters)
    return formula  # type: ignore[no-any-return]


def has_trait(formula: Expression, trait: Trait) -> bool:
    """Whether every function in the formula has the trait."""
    return all(trait in look_up(function)[0].traits for function in functions_of(formula))


def prelu(x: Array, slope: Array) -> Array:
    return np.where(x < 0, x * slope, x)


def nearest_within(x: Array, low: Any, high: Any) -> Array:
    """`x` clamped and rounded. Ties go to even, and NaN to `low`."""
    return np.asarray(np.rint(np.minimum(np.fmax(x, low), high)))


def _where_positive(test: Array, a: Array, b: Array) -> Array:
    """`a` where `test` is positive or NaN, and `b` elsewhere."""
    return np.where(test <= 0, b, a)


def _divide(a: Array, b: Array) -> Array:
    """Integers round toward zero, and dividing them by zero gives zero."""
    return np.asarray((a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b)


def _power(x: Array, y: Array) -> Array:
    """Integers round toward zero."""
    if x.dtype.kind not in "iu":
        return np.asarray(np.power(x, y))
    # Past the 63rd power, only those of -1, 0 and 1 fit, and only parity counts.
    result = np.power(x, np.where((y < 0) | (y > 63), 62 + y % 2, y).astype(x.dtype))
    return np.where((y < 0) & (abs(x) != 1), 0, result).astype(x.dtype)


def _convert(dtype: DType, x: Array) -> Array:
    """Floats truncate and saturate, integers wrap, and all but zero is true."""
    if x.dtype.kind == "f" and dtype.kind in "iu":
        limits, x = np.iinfo(dtype), np.nan_to_num(x)
        return np.where(x >= limits.max, dtype.type(limits.max), x.clip(limits.min).astype(dtype))
    return x.astype(dtype)


@cache
def casts() -> dict[str, Function]:
    """They are not among `FUNCTIONS`, so that formulas without one do not load bfloat16."""
    return {cast(dtype): _cast(dtype) for dtype in (*COMPUTED, bfloat16())}


def _cast(dtype: DType) -> Function:
    """Only casts between float32 and bfloat16 have a derivative, which is the opposite cast."""
    function = Function(partial(_convert, dtype), COMPUTED | {bfloat16()}, gives=dtype)
    if dtype not in {FLOAT32, bfloat16()}:
        return function
    back = cast(bfloat16() if dtype == FLOAT32 else FLOAT32)
    return function._replace(traits=_CONTINUOUS, derivative=lambda g, y, x: applied(back, g))


def _from_bits(definition: Callable[..., Array]) -> Function:
    """Widens a 16-bit float that a graph holds as an integer."""
    return Function(definition, frozenset({UINT16}), gives=FLOAT32)


def _activation(definition: Callable[..., Array], derivative: _Derivative) -> Function:
    return Function(definition, _FLOAT32, _TOLERANT, derivative)


def _cheap_activation(definition: Callable[..., Array], derivative: _Derivative) -> Function:
    return Function(definition, _FLOAT32, _SIMPLE, derivative)


_erf, _erfc = (np.vectorize(function, [np.float64]) for function in (math.erf, math.erfc))
_FLOAT32, _BITS = frozenset({FLOAT32}), INTEGERS | {BOOL}
_CONTINUOUS = Trait.TOLERATES_BFLOAT16
_TOLERANT = _CONTINUOUS | Trait.TOLERATES_FLUSHING
_SIMPLE = _TOLERANT | Trait.CHEAP

TRIGONOMETRY = (
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "asinh", "acosh", "atanh"),
)

FUNCTIONS: dict[str, Function] = {
    # Arithmetic
    "add": Function(np.add, NUMBERS, _SIMPLE, lambda g, y, a, b: (g, g)),
    "subtract": Function(np.subtract, NUMBERS, _SIMPLE, lambda g, y, a, b: (g, negative(g))),
    "multiply": Function(
        np.multiply, NUMBERS, _SIMPLE, lambda g, y, a, b: (multiply(g, b), multiply(g, a))
    ),
    "divide": Function(
        _divide,
        NUMBERS,
        _CONTINUOUS,
        lambda g, y, a, b: (divide(g, b), negative(multiply(g, divide(divide(a, b), b)))),
    ),
    "multiply_add": Function(
        lambda a, b, c: a * b + c,
        NUMBERS,
        _TOLERANT,
        lambda g, y, a, b, c: (multiply(g, b), multiply(g, a), g),
    ),
    "negative": Function(np.negative, NUMBERS, _CONTINUOUS, lambda g, y, x: negative(g)),
    "abs": Function(np.abs, NUMBERS, _CONTINUOUS, lambda g, y, x: multiply(g, applied("sign", x))),
    "sign": Function(np.sign, NUMBERS),
    "remainder": Function(np.fmod, NUMBERS),
    "modulo": Function(np.mod, NUMBERS),
    "power": Function(_power, NUMBERS),
    "sqrt": Function(np.sqrt, FLOATS, _CONTINUOUS, lambda g, y, x: divide(g, add(y, y))),
    # Transcendental functions
    "exp": Function(np.exp, FLOATS, derivative=lambda g, y, x: multiply(g, y)),
    "expm1": Function(np.expm1, FLOATS),
    "log": Function(np.log, FLOATS, derivative=lambda g, y, x: divide(g, x)),
    "softplus": Function(
        lambda x: np.logaddexp(x, 0),
        FLOATS,
        _CONTINUOUS,
        lambda g, y, x: multiply(g, applied(Activation("sigmoid"), x)),
    ),
    "erf": Function(_erf, _FLOAT32, _CONTINUOUS),
    "gelu_slope": Function(
        lambda x: (1 + _erf(x / 2**0.5)) / 2 + x * np.exp(-x * x / 2) / (2 * np.pi) ** 0.5,
        traits=_CONTINUOUS,
    ),
    **{name: Function(getattr(np, name), FLOATS) for name in TRIGONOMETRY},
    # Comparisons and selections
    "equal": Function(np.equal, COMPUTED, gives=BOOL),
    "less": Function(np.less, NUMBERS, gives=BOOL),
    "less_equal": Function(np.less_equal, NUMBERS, gives=BOOL),
    "is_nan": Function(np.isnan, FLOATS, gives=BOOL),
    "where": Function(np.where, COMPUTED),
    "where_positive": Function(_where_positive, traits=_CONTINUOUS),
    "maximum": Function(
        np.maximum,
        COMPUTED,
        _TOLERANT,
        lambda g, y, a, b: (of_maximum(g, a, b), of_maximum(g, b, a)),
    ),
    "minimum": Function(
        np.minimum,
        COMPUTED,
        _TOLERANT,
        lambda g, y, a, b: (of_maximum(g, b, a), of_maximum(g, a, b)),
    ),
    "prelu": Function(
        prelu,
        NUMBERS,
        _TOLERANT,
        lambda g, y, x, slope: (
            where_positive(x, g, multiply(g, slope)),
            where_positive(x, 0.0, multiply(g, x)),
        ),
    ),
    # Bits
    "and": Function(np.bitwise_and, _BITS),
    "or": Function(np.bitwise_or, _BITS),
    "xor": Function(np.bitwise_xor, _BITS),
    "invert": Function(np.invert, INTEGERS),
    "shift_left": Function(np.left_shift, INTEGERS),
    "shift_right": Function(np.right_shift, INTEGERS),
    # Roundings
    "floor": Function(np.floor, FLOATS),
    "ceil": Function(np.ceil, FLOATS),
    "round": Function(np.rint, FLOATS),
    "nearest_within": Function(  # the low bits of a whole number, which a cast then takes
        lambda *arguments: nearest_within(*arguments).astype(int).astype(UINT16), gives=UINT16
    ),
    "round_to_float16": Function(lambda x: x.astype(np.float16), _FLOAT32, _CONTINUOUS),
    "round_to_bfloat16": Function(
        lambda x: x.astype(bfloat16()), _FLOAT32, _CONTINUOUS, lambda g, y, x: g
    ),
    "float16_from_bits": _from_bits(lambda bits: bits.view(np.float16)),
    "bfloat16_from_bits": _from_bits(lambda bits: bits.view(bfloat16())),
    "keep_float32": Function(  # a copy, whose argument is never stored in bfloat16
        lambda x: x, derivative=lambda g, y, x: applied("keep_float32", g)
    ),
    # Activations, which all keep NaN
    "relu": _cheap_activation(
        lambda x: np.maximum(x, 0), lambda g, y, x: where_positive(y, g, 0.0)
    ),
    "relu6": _cheap_activation(
        lambda x: np.clip(x, 0, 6), lambda g, y, x: where_between(y, 0.0, 6.0, g)
    ),
    "clip": _cheap_activation(np.clip, lambda g, y, x, low, high: where_between(y, low, high, g)),
    "leaky_relu": _cheap_activation(
        prelu,
        lambda g, y, x, slope: where_positive(y if slope >= 0 else x, g, multiply(g, slope)),
    ),
    "elu": _activation(
        lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
        lambda g, y, x, a: where_positive(y if a >= 0 else x, g, multiply(g, add(y, a))),
    ),
    "sigmoid": _activation(
        lambda x: 1 / (1 + np.exp(-x)),
        lambda g, y, x: multiply(g, multiply(y, subtract(1.0, y))),
    ),
    "tanh": Function(
        np.tanh, FLOATS, _TOLERANT, lambda g, y, x: multiply(g, subtract(1.0, multiply(y, y)))
    ),
    "silu": _activation(
        lambda x: x / (1 + np.exp(-x)),
        lambda g, y, x: derivatives.of_sigmoid_gate(g, x, x),
    ),
    "hard_sigmoid": _activation(
        lambda x, slope, offset: np.clip(slope * x + offset, 0, 1),
        lambda g, y, x, slope, _: where_between(y, 0.0, 1.0, multiply(g, slope)),
    ),
    "hard_swish": _activation(lambda x: x * np.clip(x / 6 + 0.5, 0, 1), derivatives.of_hard_swish),
    "gelu": _activation(
        lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
        lambda g, y, x: multiply(g, applied("gelu_slope", x)),
    ),
    "gelu_tanh": _activation(
        lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
        derivatives.of_gelu_tanh,
    ),
}
