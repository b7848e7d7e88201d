"""Trigonometry and remainders on vectors of floats. All keep NaN."""

import math
from collections.abc import Callable

from weldnn.jit.functions import polynomial, precision_of
from weldnn.jit.kernel import Kernel
from weldnn.jit.types import F64
from weldnn.jit.values import Value, compute, constant, fma, select
from weldnn.jit.vectors import any_lane

_MOST_PERIODS = 2.0**20
"""Beyond this the C library is called, since its range reduction is exact at any size."""
_HALF_PI = (0x1921FB544 / 2**32, 0x10B4611A6 / 2**66, 2.0222662487959506e-21)
"""π/2 as a sum of 33-bit parts, whose multiples are exact."""
_ROUNDER = 1.5 * 2**52


def sin(x: Value) -> Value:
    return _with_libm_fallback("sin", x, _shifted_sine(*_reduce_angle(x)))


def cos(x: Value) -> Value:
    quadrant, sine, cosine = _reduce_angle(x)
    return _with_libm_fallback("cos", x, _shifted_sine(quadrant + 1, sine, cosine))


def tan(x: Value) -> Value:
    quadrant, sine, cosine = _reduce_angle(x)
    is_odd = (quadrant & 1).differs(0)
    return _with_libm_fallback(
        "tan", x, select(is_odd, -cosine, sine) / select(is_odd, sine, cosine)
    )


def _reduce_angle(x: Value) -> tuple[Value, Value, Value]:
    """The nearest count of right angles (low bits only), and the sine and cosine of the rest."""
    precision, rest = precision_of(x), x.to(F64)
    shifted = fma(rest, 2 / math.pi, _ROUNDER)
    for part in _HALF_PI:
        rest = fma(shifted - _ROUNDER, -part, rest)
    rest = rest.to(x.type)
    series = [(-1) ** (n // 2) / math.factorial(n) for n in range(precision.sine_terms)]
    sine, cosine = (polynomial(rest * rest, series[first::2]) for first in (1, 0))
    return shifted.bits_as(precision_of(shifted).integer).to(precision.integer), rest * sine, cosine


def _shifted_sine(quadrant: Value, sine: Value, cosine: Value) -> Value:
    """The sine of an angle plus `quadrant` right angles."""
    size = select((quadrant & 1).differs(0), cosine, sine)
    return select((quadrant & 2).differs(0), -size, size)


def _with_libm_fallback(name: str, x: Value, quick: Value) -> Value:
    return _with_fallback(abs(x) > _MOST_PERIODS, quick, lambda: x.apply(name))


def _with_fallback(is_rare: Value, quick: Value, slow: Callable[[], Value]) -> Value:
    """`quick`, but `slow()` in the `is_rare` lanes. `slow` runs only if there is such a lane."""
    k = Kernel()
    result = k.var(quick)
    with k.when(any_lane(is_rare)):
        result.value = select(is_rare, slow(), quick)
    return result.value


def atan(x: Value) -> Value:
    """The arctangent, by a series after reducing the angle by 0, π/4 or π/2."""
    size, one = abs(x), constant(1.0, x.type)
    is_steep, is_flat = size > math.sqrt(2) + 1, size < math.sqrt(2) - 1
    rise = select(is_flat, size, select(is_steep, -1.0, size - 1.0))
    slope = rise / select(is_flat, 1.0, select(is_steep, size, size + 1.0))
    series = [(-1) ** n / (2 * n + 1) for n in range(precision_of(x).arctangent_terms)]
    turn = select(is_flat, 0.0, select(is_steep, 2.0, one)) * (math.pi / 4)
    return fma(slope, polynomial(slope * slope, series), turn).apply("copysign", x)


def asin(x: Value) -> Value:
    return atan(x / ((1.0 - x) * (1.0 + x)).sqrt())


def acos(x: Value) -> Value:
    return atan(((1.0 - x) / (1.0 + x)).sqrt()) * 2.0


def fmod(a: Value, b: Value) -> Value:
    """C's exact remainder, with the sign of `a`. It corrects a quotient that was rounded up."""
    size, period = abs(a), abs(b)
    periods = (size / period).apply("floor")
    rest = (-periods).apply("fma", period, size)
    rest = select(size < period, size, select(rest < 0.0, rest + period, rest))
    quick = rest.apply("copysign", a)
    return _with_fallback(
        periods > _MOST_PERIODS, quick, lambda: compute(a.type, f"frem {a}, {b.name}")
    )
