"""Sizes as symbols: planning computes with them as with ints, and a trace records what it did.

A comparison gives the answer for the sizes at hand, and leaves a guard. Whatever needs a true int,
such as `range` or NumPy, pins the size with a guard. A plan thus serves all sizes that pass its
guards, and code that knows nothing of symbols stays right.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from numbers import Real
from typing import Any, NamedTuple

_LARGEST_FACTOR = 2**40  # beyond it, 64 bits might not hold a result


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
    """What a size comes to at three fixed points of the symbols' classes."""

    low: int
    middle: int
    """It leans to the larger sizes, which take most of the time."""
    high: int


def size_class(size: int) -> int:
    """The power of two that it does not exceed. Numbers below 3 are classes of their own."""
    return size if size < 3 else 1 << (size - 1).bit_length()


_subject = ContextVar[object]("subject", default="an optimization")


@contextmanager
def attributing(subject: object) -> Iterator[None]:
    """Sizes that are pinned within this are put down to `subject`, such as a node."""
    token = _subject.set(subject)
    try:
        yield
    finally:
        _subject.reset(token)


class SizeTrace:
    """An `exact` one is for the sizes at hand alone, so its plan is tuned to them."""

    def __init__(self, *, exact: bool) -> None:
        self.is_exact, self.is_open, self.symbols = exact, True, 0
        self.finds_constants = True
        """Whether a result that is the same at all probes becomes an int, under a guard.

        That keeps channels out of shapes' symbols, but would split classes over blocks and cuts.
        """
        self.rows: dict[tuple[Opcode, int, int], int] = {}
        self._sizes: dict[tuple[Opcode, int, int], Any] = {}
        self.pinned_by: dict[str, None] = {}
        """What has needed the very number of a size that varies within its class."""

    def symbol(self, value: int) -> Any:
        """The next of the numbers that each run brings. The caller vouches for its class."""
        high, self.symbols = size_class(value), self.symbols + 1
        if value < 3:
            return value
        row = self.row(Opcode.SYMBOL, self.symbols - 1)
        return Size(self, row, value, Probes(high // 2 + 1, high * 7 // 8, high))

    def row(self, code: Opcode, a: int, b: int = 0) -> int:
        return self.rows.setdefault((code, a, b), len(self.rows))

    def row_of(self, number: Size | int) -> int:
        return number.row if type(number) is Size else self.row(Opcode.NUMBER, number)  # type: ignore[arg-type]

    def guard(self, code: Opcode, a: Size | int, b: Size | int) -> None:
        self.row(code, self.row_of(a), self.row_of(b))

    def compute(self, code: Opcode, a: Size | int, b: Size | int) -> Any:
        key = code, self.row_of(a), self.row_of(b)
        if (size := self._sizes.get(key)) is None:
            function = _FUNCTIONS[code]
            probes = Probes(*map(function, probes_of(a), probes_of(b)))
            size = Size(self, self.row(*key), function(value_of(a), value_of(b)), probes)
            self._sizes[key] = size
            if self.finds_constants and probes.low == probes.middle == probes.high:
                _ = size == probes.low
        return settled(size)

    def close(self) -> None:
        """Its sizes become plain numbers, in whatever cache they may linger."""
        self.is_open, self.rows, self._sizes = False, {}, {}


def _arithmetic(code: Opcode, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    on_numbers = {Opcode.DIVIDE: operator.floordiv, Opcode.MODULO: operator.mod}.get(code)
    function = on_numbers or _FUNCTIONS[code]
    neutral = {Opcode.ADD: 0, Opcode.SUBTRACT: 0, Opcode.MULTIPLY: 1, Opcode.DIVIDE: 1}.get(code)
    commutes = code in {Opcode.ADD, Opcode.MULTIPLY}

    def apply(a: Any, b: Any) -> Any:
        a, b = settled(a), settled(b)
        a, b = (b, a) if (type(a) is not Size if commutes else reflected) else (a, b)
        if type(a) is not Size and type(b) is not Size:
            return function(a, b)
        if type(a) not in _WHOLE or type(b) not in _WHOLE:
            is_real = all(isinstance(x, Real | Size | Estimate) for x in (a, b))
            return Estimate.of(function, a, b) if is_real else NotImplemented
        if type(b) is int and b == neutral:
            return a
        if code is Opcode.MULTIPLY and type(b) is int and b == 0:
            return 0
        if max(abs(value_of(a)), abs(value_of(b))) > _LARGEST_FACTOR or (on_numbers and not b > 0):
            return function(int(a), int(b))
        return (a if type(a) is Size else b).trace.compute(code, a, b)

    return apply


def _ordering(*, reflected: bool, negated: bool) -> Callable[[Any, Any], bool]:
    def compare(a: Any, b: Any) -> bool:
        a, b = (settled(b), settled(a)) if reflected else (settled(a), settled(b))
        if type(a) not in _WHOLE or type(b) not in _WHOLE:
            return bool(float(a) >= float(b) if negated else float(a) < float(b))
        is_less = value_of(a) < value_of(b)
        if (
            a is not b
            and (size := a if type(a) is Size else b if type(b) is Size else None) is not None
        ):
            size.trace.guard(Opcode.IS_LESS if is_less else Opcode.IS_NO_LESS, a, b)
        return is_less != negated

    return compare


class Size:
    """Stands for an int. Sets and dicts tell it from an equal one, so compare sizes with `==`."""

    __slots__ = ("is_pinned", "probes", "row", "trace", "value")

    def __init__(self, trace: SizeTrace, row: int, value: int, probes: Probes) -> None:
        self.trace, self.row, self.value, self.probes = trace, row, value, probes
        self.is_pinned = False

    __add__ = __radd__ = _arithmetic(Opcode.ADD)
    __mul__ = __rmul__ = _arithmetic(Opcode.MULTIPLY)
    __sub__, __rsub__ = _arithmetic(Opcode.SUBTRACT), _arithmetic(Opcode.SUBTRACT, reflected=True)
    __floordiv__, __rfloordiv__ = (
        _arithmetic(Opcode.DIVIDE),
        _arithmetic(Opcode.DIVIDE, reflected=True),
    )
    __mod__, __rmod__ = _arithmetic(Opcode.MODULO), _arithmetic(Opcode.MODULO, reflected=True)
    __lt__, __ge__ = (_ordering(reflected=False, negated=negated) for negated in (False, True))
    __gt__, __le__ = (_ordering(reflected=True, negated=negated) for negated in (False, True))

    def __eq__(self, other: Any) -> bool:
        a, b = settled(self), settled(other)
        if type(b) not in _WHOLE:
            return isinstance(b, float | Estimate) and float(self) == float(b)
        is_equal = value_of(a) == value_of(b)
        a, b = (a, b) if type(a) is Size else (b, a)
        if type(a) is Size and a is not b:
            a.trace.guard(Opcode.IS_EQUAL if is_equal else Opcode.IS_UNEQUAL, a, b)
            a.is_pinned = is_equal and type(b) is int
            if a.is_pinned and a.probes.low != a.probes.high:
                a.trace.pinned_by[str(_subject.get())] = None
        return is_equal

    def __hash__(self) -> int:
        """No cache may take it for the int, but `in {0, 1}` has to work."""
        return self.value if self in (0, 1) else id(self)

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
