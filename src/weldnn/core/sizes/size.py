"""Sizes as symbols: planning computes with them as with ints, and a trace records what it did.

A comparison gives the answer for the sizes at hand, and leaves a guard. Whatever needs a true int,
such as `range` or NumPy, pins the size with a guard. A plan thus serves all sizes that pass its
guards, and code that knows nothing of symbols stays right.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from enum import IntEnum
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from weldnn.core.sizes.trace import SizeTrace

LARGEST_PRODUCT = 2**56
"""Native code refuses sizes that would pass it, so that no sum of products can overflow."""
UNBOUNDED = 2**62


class Opcode(IntEnum):
    """What a row of a trace does. Each but the first two takes the results of two earlier rows."""

    NUMBER = 0
    SYMBOL = 1
    ADD = 2
    SUBTRACT = 3
    MULTIPLY = 4
    DIVIDE = 5
    MODULO = 6
    MINIMUM = 7
    MAXIMUM = 8
    IS_LESS = 9
    IS_NO_LESS = 10
    IS_EQUAL = 11
    IS_UNEQUAL = 12


_FUNCTIONS: dict[Opcode, Callable[[int, int], int]] = {
    Opcode.ADD: operator.add,
    Opcode.SUBTRACT: operator.sub,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: lambda a, b: a // (b or 1),  # a probe may divide by zero
    Opcode.MODULO: lambda a, b: a % (b or 1),
    Opcode.MINIMUM: min,
    Opcode.MAXIMUM: max,
}


class Probes(NamedTuple):
    """What a size comes to at three fixed values of the symbols."""

    low: int
    middle: int
    """Plans are tuned to it, whatever sizes they are made for."""
    high: int


def computed(code: Opcode, a: Any, b: Any, **form: Any) -> Any:
    """The result of one row. `form` has attributes of it that later arithmetic simplifies by."""
    trace = _trace_of(a, b)
    row = trace.row(code, trace.row_of(a), trace.row_of(b))
    if (size := trace.results.get(row)) is None:
        function = _FUNCTIONS[code]
        probes = Probes(*map(function, probes_of(a), probes_of(b)))
        bounds = _bounds_of_result(code, bounds_of(a), bounds_of(b))
        size = Size(trace, row, function(value_of(a), value_of(b)), probes, *bounds)
        trace.results[row], size.origin = size, (code, a, b) if trace.is_loop else None
        for name, part in form.items():
            setattr(size, name, part)
        size.is_pinned = size.least == size.most
        if trace.finds_constants and probes.low == probes.middle == probes.high:
            _ = size == probes.low
    return settled(size)


def _trace_of(a: Any, b: Any) -> SizeTrace:
    is_first = type(b) is not Size or (type(a) is Size and not b.trace.is_loop)
    return (a if is_first else b).trace  # type: ignore[no-any-return]


def _bounds_of_result(code: Opcode, a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    """All but the remainder take their extremes at the corners, since divisors are positive."""
    if code is Opcode.MODULO:
        return 0, b[1] - 1
    corners = [_FUNCTIONS[code](x, y) for x in a for y in b]
    return max(min(corners), -UNBOUNDED), min(max(corners), UNBOUNDED)


def _add(a: Any, b: Any) -> Any:
    if type(a) is int or type(b) is int:
        size, number = (b, a) if type(a) is int else (a, b)
        base, offset = size.stem, size.offset + number
        return computed(Opcode.ADD, base, offset, base=base, offset=offset) if offset else base
    first, second = sorted([a.stem, b.stem], key=_position)
    return computed(Opcode.ADD, first, second, terms=(first, second)) + (a.offset + b.offset)


def _subtract(a: Any, b: Any) -> Any:
    if type(b) is int:
        return _add(a, -b)
    if type(a) is int:
        return computed(Opcode.SUBTRACT, a, b)
    first, second, offset = a.stem, b.stem, a.offset - b.offset
    if first is second:
        return offset
    for term, other in zip(first.terms, first.terms[::-1], strict=True):
        if term is second:
            return other + offset
    return computed(Opcode.SUBTRACT, a, b)


def _multiply(a: Any, b: Any) -> Any:
    (scale, factors), (other_scale, others) = _as_product(a), _as_product(b)
    return _product(scale * other_scale, (*factors, *others))


def _divide(a: Any, b: Any) -> Any:
    if (quotient := _exact_quotient(a, b)) is not None:
        return quotient
    if type(b) is int and a.base is not None and a.base.scale % b == 0:
        return a.base // b + a.offset // b
    return computed(Opcode.DIVIDE, a, b)


def _modulo(a: Any, b: Any) -> Any:
    return 0 if _exact_quotient(a, b) is not None else computed(Opcode.MODULO, a, b)


def _exact_quotient(a: Any, b: Any) -> Any:
    """None unless it follows from their factors."""
    (scale, factors), (divisor, others) = _as_product(a), _as_product(b)
    rest = dict(enumerate(factors))
    for other in others:
        if rest.pop(next((n for n, f in rest.items() if f is other), -1), None) is None:
            return None
    return None if scale % divisor else _product(scale // divisor, (*rest.values(),))


def without_common_factors(a: Any, b: Any) -> tuple[Any, Any]:
    """Two products in the same ratio, from which all the factors that both have are taken."""
    for factor in _as_product(settled(a))[1]:
        if (rest := _exact_quotient(settled(b), factor)) is not None:
            a, b = _exact_quotient(a, factor), rest
    return a, b


def _as_product(number: Any) -> tuple[int, tuple[Size, ...]]:
    return (number, ()) if type(number) is int else (number.scale, number.factors or (number,))


def _product(scale: int, factors: tuple[Size, ...]) -> Any:
    """Always built in the same order, so that equal products are one row."""
    if not (scale and factors):
        return scale
    result: Any
    result, *rest = factors = tuple(sorted(factors, key=_position))
    for count, factor in enumerate(rest, 2):
        result = computed(Opcode.MULTIPLY, result, factor, factors=factors[:count])
    if scale == 1 or type(result) is int:
        return settled(result) if scale == 1 else result * scale
    return computed(Opcode.MULTIPLY, result, scale, scale=scale, factors=factors)


def _position(size: Size) -> tuple[bool, int]:
    return size.trace.is_loop, size.row


def _arithmetic(
    on_numbers: Callable[[Any, Any], Any], on_sizes: Callable[[Any, Any], Any]
) -> tuple[Any, Any]:
    """An operator's method, and its reflected one."""
    divides = on_sizes in {_divide, _modulo}

    def apply(a: Any, b: Any) -> Any:
        a, b = settled(a), settled(b)
        if type(a) is not Size and type(b) is not Size:
            return on_numbers(a, b)
        if type(a) not in _WHOLE or type(b) not in _WHOLE:
            is_real = all(isinstance(x, Real | Size | Estimate) for x in (a, b))
            return Estimate.of(on_numbers, a, b) if is_real else NotImplemented
        x, y = value_of(a), value_of(b)
        if (divides and not b > 0) or max(abs(x), abs(y), abs(on_numbers(x, y))) > LARGEST_PRODUCT:
            return on_numbers(int(a), int(b))
        return settled(on_sizes(a, b))

    return apply, lambda a, b: apply(b, a)


def _pinned_arithmetic(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return lambda a, b: function(int(a), b), lambda a, b: function(b, int(a))


def _is_less(a: Any, b: Any) -> bool:
    a, b = settled(a), settled(b)
    if type(a) not in _WHOLE or type(b) not in _WHOLE:
        return bool(float(a) < float(b))
    (least, most), (other_least, other_most) = bounds_of(a), bounds_of(b)
    is_less = value_of(a) < value_of(b)
    if not (most < other_least or least >= other_most or _differ_by_a_number(a, b)):
        _trace_of(a, b).guard(Opcode.IS_LESS if is_less else Opcode.IS_NO_LESS, a, b)
        smaller, larger = (a, b) if is_less else (b, a)
        _narrow(smaller, -UNBOUNDED, bounds_of(larger)[1] - is_less)
        _narrow(larger, bounds_of(smaller)[0] + is_less, UNBOUNDED)
    return is_less


def _differ_by_a_number(a: Any, b: Any) -> bool:
    return type(a) is type(b) is Size and a.stem is b.stem


def _narrow(size: Any, least: int, most: int) -> None:
    """Note what a guard has shown, which spares later guards."""
    if type(size) is Size:
        size.least, size.most = max(size.least, least), min(size.most, most)
        size.is_pinned |= size.least == size.most
        if size.base is not None:
            _narrow(size.base, size.least - size.offset, size.most - size.offset)


class Size:
    """Stands for an int. Sets and dicts tell it from an equal one, so compare sizes with `==`.

    It knows its bounds, and its form as a sum or a product, so that most comparisons need no guard.
    """

    base: Size | None = None
    offset = 0
    """It is `base + offset`, if it has a base."""
    terms: tuple[Size, ...] = ()
    """It is their sum, if there are two."""
    scale = 1
    factors: tuple[Size, ...] = ()
    """It is `scale` times their product, if there are any."""
    origin: tuple[Opcode, Any, Any] | None = None
    """In a loop, how it is computed."""
    is_pinned = False

    def __init__(
        self, trace: SizeTrace, row: int, value: int, probes: Probes, least: int, most: int
    ) -> None:
        self.trace, self.row, self.value, self.probes = trace, row, value, probes
        self.least, self.most = least, most

    @property
    def stem(self) -> Size:
        """Itself without its offset."""
        return self if self.base is None else self.base

    __add__, __radd__ = _arithmetic(operator.add, _add)
    __sub__, __rsub__ = _arithmetic(operator.sub, _subtract)
    __mul__, __rmul__ = _arithmetic(operator.mul, _multiply)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, _divide)
    __mod__, __rmod__ = _arithmetic(operator.mod, _modulo)
    __pow__, __rpow__ = _pinned_arithmetic(operator.pow)
    __lt__ = _is_less

    def __gt__(self, other: Any) -> bool:
        return _is_less(other, self)

    def __le__(self, other: Any) -> bool:
        return not _is_less(other, self)

    def __ge__(self, other: Any) -> bool:
        return not _is_less(self, other)

    def __eq__(self, other: Any) -> bool:
        a, b = settled(self), settled(other)
        if type(b) not in _WHOLE:
            return isinstance(b, float | Estimate) and float(self) == float(b)
        is_equal = value_of(a) == value_of(b)
        a, b = (a, b) if type(a) is Size else (b, a)
        least, most = bounds_of(b)
        if type(a) is not Size or a.most < least or most < a.least or _differ_by_a_number(a, b):
            return is_equal
        _trace_of(a, b).guard(Opcode.IS_EQUAL if is_equal else Opcode.IS_UNEQUAL, a, b)
        if type(b) is int and is_equal:
            a.is_pinned = True
            if a.probes.low != a.probes.high:
                a.trace.note_pin()
        elif type(b) is int:
            _narrow(a, a.least + (a.least == b), a.most - (a.most == b))
        return is_equal

    def __hash__(self) -> int:
        return id(self)

    def __index__(self) -> int:
        _ = self == self.value
        return self.value

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __truediv__(self, other: Any) -> Any:
        return Estimate.of(operator.truediv, self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return Estimate.of(operator.truediv, other, self)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __repr__(self) -> str:
        return str(self.value)


_WHOLE = frozenset({int, Size})


def _estimating(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return lambda a, b: Estimate.of(function, a, b), lambda a, b: Estimate.of(function, b, a)


def _pinning(function: Callable[[float, float], bool]) -> Callable[[Any, Any], bool]:
    return lambda a, b: function(float(a), float(b))


class Estimate:
    """A float that comes from sizes, such as cycles. Only `typical` reads it without a pin."""

    def __init__(self, value: float, middle: float, sources: tuple[Size, ...]) -> None:
        self.value, self.middle, self.sources = value, middle, sources

    @staticmethod
    def of(function: Callable[[Any, Any], Any], *pair: Any) -> Any:
        parts = [
            Estimate(x.value, x.probes.middle or 1, (x,)) if type(x) is Size else x
            for x in map(settled, pair)
        ]
        sources = tuple(size for x in parts for size in getattr(x, "sources", ()))
        value, middle = (
            function(*(getattr(x, name, x) for x in parts)) for name in ("value", "middle")
        )
        return Estimate(value, middle, sources) if sources else value

    __add__, __radd__ = _estimating(operator.add)
    __sub__, __rsub__ = _estimating(operator.sub)
    __mul__, __rmul__ = _estimating(operator.mul)
    __truediv__, __rtruediv__ = _estimating(operator.truediv)
    __lt__, __le__, __gt__, __ge__, __eq__ = map(
        _pinning, (operator.lt, operator.le, operator.gt, operator.ge, operator.eq)
    )

    def __hash__(self) -> int:
        return hash(float(self))

    def __float__(self) -> float:
        for size in self.sources:
            int(size)
        return float(self.value)

    def __int__(self) -> int:
        return int(float(self))

    def __bool__(self) -> bool:
        return bool(float(self))


def settled(number: Any) -> Any:
    """As an int, unless it is still open or no whole number."""
    if type(number) is Size:
        return number.value if number.is_pinned or not number.trace.is_open else number
    return number if type(number) is int or not hasattr(number, "__index__") else int(number)


def value_of(number: Any) -> int:
    """For the sizes at hand, without a guard."""
    return number.value if type(number) is Size else number


def probes_of(number: Any) -> tuple[int, ...]:
    return number.probes if type(number) is Size else (number,) * 3


def bounds_of(number: Any) -> tuple[int, int]:
    return (number.least, number.most) if type(number) is Size else (number, number)


def in_loop(number: Any) -> bool:
    """Whether it changes from one turn of a native loop to the next."""
    return type(number) is Size and number.trace.is_loop and not number.is_pinned
