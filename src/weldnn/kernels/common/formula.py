"""Emits formulas and activations, on vectors of any type that all have as many lanes.

A bool is a byte of 0 or 1. Every activation keeps NaN.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from weldnn.core.activation import Activation
from weldnn.core.dtype import BFLOAT16, NUMBERS
from weldnn.core.expression import Expression, Operand, cast, interpret
from weldnn.core.functions import gradient_formula
from weldnn.jit import (
    BF16,
    F16,
    F32,
    U8,
    U16,
    Kernel,
    Type,
    Value,
    constant,
    fma,
    maximum,
    minimum,
    periodic,
    select,
    special,
)
from weldnn.jit.functions import (
    TAIL_RANGE,
    clamp,
    exp2_plus_one,
    exp_below_0,
    expm1,
    larger,
    normal_tail,
    smaller,
    tanh,
)
from weldnn.jit.integers import bounded, nearest

_LOG2_E = 1 / math.log(2)


def compute(k: Kernel, expression: Expression, operands: list[Any], element: Type) -> Value:
    """The formula's result. Operands of 16 bits widen, and a bare number has the type `element`."""
    if not isinstance(expression, Operand):  # a copy keeps every bit
        operands = [x.widened() if isinstance(x, Value) else x for x in operands]
    result = interpret(expression, operands, lambda number: number, partial(_apply, k))
    return result if isinstance(result, Value) else constant(result, element.times(k.lanes))


def _apply(k: Kernel, function: str | Activation, *arguments: Any) -> Any:
    typed = [a.type for a in arguments[function == "where" :] if isinstance(a, Value)]
    type_ = typed[0] if typed else F32.times(k.lanes)
    vectors = [a if isinstance(a, Value) else constant(a, type_) for a in arguments]
    if isinstance(function, Activation):
        return activate(vectors[0], function)
    return emitter(function)(*vectors)


def activate(x: Value, activation: Activation | None) -> Value:
    return x if activation is None else emitter(activation.name)(x, *activation.parameters)


def activation_gradient(k: Kernel, dy: Value, x: Value, activation: Activation) -> Value:
    """The gradient of an activation's input `x`, from that of its result."""
    return compute(k, gradient_formula(activation), [dy, x], F32)


def emitter(name: str) -> Callable[..., Value]:
    """The vector code of one of `core/functions.py`."""
    return _EMITTERS.get(name) or getattr(special, name, None) or getattr(periodic, name)


def divide(a: Value, b: Value) -> Value:
    """Integers round toward zero. Dividing them by zero gives zero, where a processor traps."""
    if a.type.is_float:
        return a / b
    size = abs(a) // select(b.equals(0), 1, abs(b))  # as unsigned numbers, so none overflows
    return select(b.equals(0), 0, select((a < 0) ^ (b < 0), -size, size))


def _remainder(a: Value, b: Value) -> Value:
    """With the sign of `a`. That of integers by zero is zero."""
    if a.type.is_float:
        return periodic.fmod(a, b)
    size = abs(a) % select(b.equals(0), 1, abs(b))
    return select(a < 0, -size, size)


def _modulo(a: Value, b: Value) -> Value:
    """With the sign of `b`."""
    rest = _remainder(a, b)
    rest = select(rest.differs(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    return rest.apply("copysign", b) if a.type.is_float else rest


def _power(x: Value, y: Value) -> Value:
    """Integers by squaring. Past the 63rd power, only those of -1, 0 and 1 fit."""
    if x.type.is_float:
        return special.power(x, y)
    exponent, result, square = select(y.within(64), y, y & 1 | 62), constant(1, x.type), x
    for bit in range(6):
        result = select((exponent & 1 << bit).differs(0), result * square, result)
        square *= square
    return select((y < 0) & abs(x).differs(1), 0, result)


def _shift_right(x: Value, count: Value) -> Value:
    """Any count outside the type's bits shifts them all out."""
    return select(count.within(x.type.bits), x >> count, select(x < 0, constant(-1, x.type), 0))


def _hard_sigmoid(x: Value, slope: float, offset: float) -> Value:
    return clamp(fma(x, slope, offset), 0.0, 1.0)


def _gelu(x: Value) -> Value:
    size = minimum(abs(x), TAIL_RANGE)
    return fma(-size, normal_tail(size), maximum(x, 0.0))


def prelu(x: Value, slope: Value) -> Value:
    return select(x < 0.0, x * slope, x)


def _gelu_slope(x: Value) -> Value:
    size = minimum(abs(x), TAIL_RANGE)
    density = exp_below_0(size * size * -0.5) * (2 * math.pi) ** -0.5
    below = select(size >= TAIL_RANGE, 0.0, fma(-size, density, normal_tail(size)))
    return select(x < 0.0, below, 1.0 - below)


def _gelu_tanh(x: Value) -> Value:
    scale = -2 * math.sqrt(2 / math.pi) * _LOG2_E  # (1 + tanh(z)) / 2 is sigmoid(2z)
    return x / exp2_plus_one(x * fma(x * x, 0.044715 * scale, scale))


_EMITTERS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": divide,
    "maximum": larger,
    "minimum": smaller,
    "multiply_add": fma,
    "negative": operator.neg,
    "abs": abs,
    "sqrt": Value.sqrt,
    "expm1": lambda x: select(x > 20.0 * x.type.bits / 32, special.exp(x), expm1(x)),
    "power": _power,
    "remainder": _remainder,
    "modulo": _modulo,
    "gelu_slope": _gelu_slope,
    "floor": lambda x: x.apply("floor"),
    "ceil": lambda x: x.apply("ceil"),
    "round": lambda x: x.apply("nearbyint"),
    "nearest_within": lambda x, low, high: nearest(bounded(x, low, high), U16),
    "sign": lambda x: select(x > 0, 1, select(x < 0, -1, x)),
    "prelu": prelu,
    "where_positive": lambda test, a, b: select(test <= 0.0, b, a),
    "equal": lambda a, b: a.equals(b).to(U8),
    "less": lambda a, b: (a < b).to(U8),
    "less_equal": lambda a, b: (a <= b).to(U8),
    "is_nan": lambda x: x.is_nan().to(U8),
    "where": lambda condition, a, b: select(condition.differs(0), a, b),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "invert": operator.invert,
    "shift_left": lambda x, count: select(count.within(x.type.bits), x << count, 0),
    "shift_right": _shift_right,
    "round_to_float16": lambda x: x.to(F16).to(F32),
    "round_to_bfloat16": lambda x: x.to(BF16).to(F32),
    "float16_from_bits": lambda x: x.bits_as(F16).to(F32),
    "bfloat16_from_bits": lambda x: x.bits_as(BF16).to(F32),
    "keep_float32": lambda x: x,
    **{cast(dtype): operator.methodcaller("to", Type.of(dtype)) for dtype in (*NUMBERS, BFLOAT16)},
    "to_bool": lambda x: x.differs(0).to(U8),
    "relu": lambda x: maximum(x, 0.0),
    "relu6": lambda x: clamp(x, 0.0, 6.0),
    "leaky_relu": prelu,
    "elu": lambda x, alpha: select(x < 0.0, expm1(minimum(x, 0.0)) * alpha, x),
    "clip": clamp,
    "sigmoid": lambda x: 1.0 / exp2_plus_one(x * -_LOG2_E),
    "silu": lambda x: x / exp2_plus_one(x * -_LOG2_E),
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "tanh": tanh,
}
"""Any other function has vector code of its own name in `jit/special.py` or `jit/periodic.py`."""
