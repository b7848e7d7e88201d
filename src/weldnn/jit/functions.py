"""Transcendental functions on vectors, to a few units in the last place. All keep NaN.

Those that use a Taylor series also take float64, with more terms. Fitted ones take float32 only.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Array
from weldnn.jit.types import F32, I32, I64, Type
from weldnn.jit.values import Value, constant, fma, maximum, minimum, select

_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact
_LN2_LOW = -2.1219444005469058e-4
ROUNDER = 1.5 * 2**23  # adding it leaves a rounded integer in the low bits
TAIL_RANGE = 6.0
_ERFC_RANGE, _ERFC_SQUEEZE = 10.0, 0.4


class Precision(NamedTuple):
    """A float type's format, and the terms that each series needs to reach its precision."""

    integer: Type
    places: int
    bias: int
    largest_log: float
    exp_terms: int
    log_terms: int
    sine_terms: int
    arctangent_terms: int


_PRECISIONS = {
    32: Precision(I32, 23, 127, 88.0, 7, 7, 10, 9),
    64: Precision(I64, 52, 1023, 709.0, 14, 17, 18, 20),
}


def precision_of(x: Value) -> Precision:
    return _PRECISIONS[x.type.bits]


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. Coefficients come lowest power first."""
    result = constant(coefficients[-1], x.type)
    for coefficient in coefficients[-2::-1]:
        result = fma(result, x, coefficient)
    return result


def larger(a: Value, b: Value) -> Value:
    """The maximum, which unlike `maximum` is NaN if either operand is."""
    return select(b.is_nan(), b, maximum(a, b))


def smaller(a: Value, b: Value) -> Value:
    return select(b.is_nan(), b, minimum(a, b))


def clamp(x: Value, low: float, high: float) -> Value:
    return minimum(maximum(x, low), high)


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """A power of two and a small fraction with `exp(x) = power * (1 + fraction)`."""
    integer, places, bias, limit, terms, *_ = precision_of(x)
    x = clamp(x, -limit, limit + 1)  # where the power becomes zero and infinity
    rounder = 1.5 * 2**places + bias
    shifted = fma(x, 1 / math.log(2), rounder)
    n = shifted - rounder
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    fraction = fma(r * r, polynomial(r, [1 / math.factorial(i) for i in range(2, terms)]), r)
    return (shifted.bits_as(integer) << places).bits_as(x.type.element), fraction


def exp_below_88(x: Value) -> Value:
    """`exp(x)` for x up to 88, or in float64 up to 709. Denormal results become zero."""
    power, fraction = _split_exponential(x)
    return power * (fraction + 1.0)


def expm1(x: Value) -> Value:
    """`exp(x) - 1` without cancellation near zero, for x below 88."""
    power, fraction = _split_exponential(x)
    return fma(power, fraction, power - 1.0)


def _split_power_of_two(x: Value) -> tuple[Value, Value]:
    """Two factors of `2**x`, for x from -127 to 128, where the first becomes zero and infinity."""
    shifted = x + (ROUNDER + 127)
    fraction = x - (shifted - (ROUNDER + 127))
    return (shifted.bits_as(I32) << 23).bits_as(F32), polynomial(fraction, _exp2_coefficients())


def exp_below_0(x: Value) -> Value:
    """A quicker `exp(x)` for x <= 0. It suits a softmax, where only the absolute error matters."""
    power, rest = _split_power_of_two(maximum(x * (1 / math.log(2)), -127.0))
    return power * rest


def exp2_plus_one(x: Value) -> Value:
    """`2**x + 1`, a sigmoid's denominator, which needs none of `exp`'s exact range reduction."""
    return fma(*_split_power_of_two(clamp(x, -127.0, 128.0)), 1.0)


def normal_tail(x: Value) -> Value:
    """The standard normal's upper tail probability for x in 0 to `TAIL_RANGE`, without division."""
    power, rest = _split_power_of_two(polynomial(x, _tail_coefficients()))
    return power * rest


def tanh(x: Value) -> Value:
    grown = expm1(minimum(x, 10.0 if x.type.bits == 32 else 20.0) * 2.0)
    return grown / (grown + 2.0)


def erfc(x: Value) -> Value:
    size = minimum(abs(x), _ERFC_RANGE)
    t = 1.0 / fma(size, _ERFC_SQUEEZE, 1.0)
    tail = t * polynomial(t, _erfc_coefficients()) * exp_below_88(-(size * size))
    return select(x < 0.0, 2.0 - tail, tail)


@cache
def _erfc_coefficients() -> list[float]:
    """Interpolate `erfc(x) * exp(x²) / t`, which is smooth in t = 1 / (1 + cx)."""

    def remainder(t: float) -> float:
        x = (1 / t - 1) / _ERFC_SQUEEZE
        return math.erfc(x) * math.exp(x * x) / t

    domain = (1 / (1 + _ERFC_SQUEEZE * _ERFC_RANGE), 1.0)
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(remainder), 8, domain)
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef]


@cache
def _exp2_coefficients() -> list[float]:
    x = np.polynomial.chebyshev.chebpts1(32) / 2
    return _fit(x, 2**x, 1.0, 2**-x, degree=5)


@cache
def _tail_coefficients() -> list[float]:
    """Fit the tail's logarithm, nearly a parabola, most closely where the tail is large."""
    x = (np.polynomial.chebyshev.chebpts1(64) + 1) * TAIL_RANGE / 2
    tail = np.array([math.erfc(point / math.sqrt(2)) / 2 for point in x])
    return _fit(x, np.log2(tail), -1.0, tail / (tail + 0.02), degree=7)


def _fit(x: Array, y: Array, at_zero: float, weights: Array, *, degree: int) -> list[float]:
    """A polynomial that is exact at zero, by weighted least squares."""
    series = np.polynomial.polynomial.polyfit(x, y - at_zero, range(1, degree + 1), w=weights)
    return [at_zero, *map(float, series[1:])]
