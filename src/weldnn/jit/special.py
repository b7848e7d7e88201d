"""Exponentials, logarithms, powers and hyperbolic functions on float vectors. All keep NaN."""

import math

from weldnn.jit.functions import erfc, exp_below_88, expm1, polynomial, precision_of
from weldnn.jit.values import Value, constant, fma, maximum, minimum, select

_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)
]
_HUGE = 2.0**28  # above this, x² + 1 rounds to x²


def exp(x: Value) -> Value:
    """`exp(x)` over the whole range, by shifting arguments that `exp_below_88` cannot take."""
    precision = precision_of(x)
    is_large, is_small = x > precision.largest_log, x < 8 - precision.largest_log

    def by_size(large: float, small: float, otherwise: float) -> Value:
        return select(is_large, large, select(is_small, constant(small, x.type), otherwise))

    shifted = x - by_size(1, -precision.places, 0)
    return exp_below_88(shifted) * by_size(math.e, math.exp(-precision.places), 1)


def log(x: Value) -> Value:
    """`log(x)`, from `x = 2**n * m` with m between √½ and √2."""
    precision = precision_of(x)
    is_denormal = x < 2.0 ** (1 - precision.bias)
    bits = select(is_denormal, x * 2.0**precision.places, x).bits_as(precision.integer)
    n = (bits - constant(math.sqrt(0.5), x.type).bits_as(precision.integer)) >> precision.places
    m = (bits - (n << precision.places)).bits_as(x.type.element)
    n = select(is_denormal, n - precision.places, n)
    result = fma(n.to(x.type), math.log(2), _log_near_one(m - 1.0))
    result = select(x > 0.0, result, select(x < 0.0, constant(math.nan, x.type), -math.inf))
    return select(x < math.inf, result, x)


def softplus(x: Value) -> Value:
    return maximum(x, 0.0) + _log_near_one(exp(-abs(x)))


def _log_near_one(excess: Value) -> Value:
    """`log(1 + excess)` for an excess from -0.5 to 1, as twice an inverse hyperbolic tangent."""
    s = excess / (excess + 2.0)
    return s * polynomial(s * s, [2 / (2 * n + 1) for n in range(precision_of(s).log_terms)])


def _log1p(x: Value) -> Value:
    return select(abs(x) < 0.5, _log_near_one(x), log(x + 1.0))


def power(x: Value, y: Value) -> Value:
    """`x ** y`, with C's rules for a negative `x`. The error grows with the result's logarithm."""
    size = select(abs(x).equals(1.0) | y.equals(0.0), 1.0, exp(y * log(abs(x))))
    is_whole, half = y.apply("floor").equals(y), y * 0.5
    is_odd = is_whole & half.apply("floor").differs(half)
    signed = select(is_odd, size.apply("copysign", x), size)
    return select((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, signed)


def erf(x: Value) -> Value:
    """The error function, for float32 only."""
    far = (1.0 - erfc(abs(x))).apply("copysign", x)
    return select(abs(x) < 0.5, x * polynomial(x * x, _ERF_SERIES), far)


def cosh(x: Value) -> Value:
    root = exp_below_88(abs(x) * 0.5)  # its square may overflow where half of that does not
    half = root * 0.5 * root
    return half + 0.25 / half


def sinh(x: Value) -> Value:
    grown = expm1(minimum(abs(x), 20.0))
    near = (grown + grown / (grown + 1.0)) * 0.5
    return select(abs(x) < 20.0, near, cosh(x)).apply("copysign", x)


def asinh(x: Value) -> Value:
    square = x * x
    excess = abs(x) + square / ((square + 1.0).sqrt() + 1.0)
    return _log_near_twice(abs(x), excess).apply("copysign", x)


def acosh(x: Value) -> Value:
    excess = (x - 1.0) + ((x - 1.0) * (x + 1.0)).sqrt()
    return select(x < 1.0, math.nan, _log_near_twice(x, excess))


def _log_near_twice(x: Value, excess: Value) -> Value:
    """`log(1 + excess)`, where the excess tends to `2 * x`, and may have overflowed."""
    is_huge = x > _HUGE
    result = _log1p(select(is_huge, x - 1.0, excess))
    return select(is_huge, result + math.log(2), result)


def atanh(x: Value) -> Value:
    return (_log1p(2.0 * abs(x) / (1.0 - abs(x))) * 0.5).apply("copysign", x)
