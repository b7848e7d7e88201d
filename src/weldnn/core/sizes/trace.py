"""The record of what planning computed from open sizes, and of the guards that it relied on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from weldnn.core.sizes.size import UNBOUNDED, Opcode, Probes, Size

_LONG = 4096
CLASS_STARTS = 1, 2, _LONG
"""The sizes at which `size_class` changes."""
_SMALL_SIDE = 64
_FIRST_MIDDLE = 14
_BATCH, _SIDE, _LENGTH = Probes(3, 8, 61), Probes(65, 320, 1535), Probes(8193, 48000, 393215)
"""However often a side is halved, rounding up or down, it is odd at one and even at another."""


def size_class(size: int) -> int:
    """Sizes from 2 to 4,095 are one class, and larger ones another. Others are their own."""
    return min(size, 2) if size < _LONG else _LONG


def typical_size(size: int) -> int:
    """The middle of a size's narrow class, which reaches from half of that to twice it.

    They are 4, 14, 56, 224, 896 and so on, and 0 and 1 are their own.
    """
    if size < _FIRST_MIDDLE // 2:
        return size if size < 2 else 4
    middle = _FIRST_MIDDLE
    while size >= 2 * middle:
        middle *= 4
    return middle


class GuardInLoop(Exception):
    """Code has branched on a size that changes from one turn of a native loop to the next."""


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
    """That of a native loop has no guards, and reads the plan's own sizes as numbers."""

    def __init__(self, *, is_loop: bool = False) -> None:
        self.is_loop, self.is_open, self.symbols = is_loop, True, 0
        self.finds_constants = not is_loop
        """Whether a result that is the same at all probes becomes an int, under a guard.

        That keeps channels out of shapes' symbols, but would add guards on blocks and cuts.
        """
        self.rows: list[tuple[Opcode, Any, int]] = []
        self.pinned_by: dict[str, None] = {}
        """What has needed the very number of a size that varies within its class."""
        self._numbers: dict[tuple[Opcode, Any, int], int] = {}
        self.results: dict[int, Size] = {}
        """By row."""

    def symbol(self, value: int, axis: int | None = None, *, is_small: bool = False) -> Any:
        """The next of the numbers that each run brings. The caller vouches for its class."""
        if value < 2:
            self.symbols += 1
            return value
        low, middle, high = _LENGTH if value >= _LONG else _BATCH if axis == 0 else _SIDE
        middle = min(middle, _SMALL_SIDE) if is_small else middle
        probes = Probes(low + 64 * (axis or 0), middle, high)  # a height is not taken for a width
        bounds = (2, _LONG - 1) if value < _LONG else (_LONG, UNBOUNDED)
        return self.counter(value, probes, *bounds)

    def narrow_symbol(self, value: int) -> Any:
        """As `symbol`, but tuned to the `typical_size`, which the caller puts in the plan's key.

        Training runs long enough to repay a plan for each such class.
        """
        if value < 2:
            return self.symbol(value)
        middle = typical_size(value)
        probes = Probes(_SIDE.low + 64 * self.symbols, middle, _SIDE.high)
        return self.counter(value, probes, middle // 2, 2 * middle - 1)

    @contextmanager
    def narrow_symbols(self, values: Sequence[int]) -> Iterator[list[Any]]:
        """A `narrow_symbol` for each value. The trace is closed afterwards."""
        try:
            yield [*map(self.narrow_symbol, values)]
        finally:
            self.close()

    def counter(self, value: int, probes: Probes, least: int, most: int = UNBOUNDED) -> Any:
        """The next symbol, which stays within these bounds."""
        self.symbols += 1
        return Size(self, self.row(Opcode.SYMBOL, self.symbols - 1), value, probes, least, most)

    def row(self, code: Opcode, a: Any, b: int = 0) -> int:
        key = code, a if type(a) is int else (id(a),), b
        if (number := self._numbers.setdefault(key, len(self.rows))) == len(self.rows):
            self.rows.append((code, a, b))
        return number

    def row_of(self, number: Any) -> int:
        is_own = type(number) is Size and number.trace is self
        return number.row if is_own else self.row(Opcode.NUMBER, number)

    def guard(self, code: Opcode, a: Any, b: Any) -> None:
        if self.is_loop:
            raise GuardInLoop(f"{code.name} of {a} and {b}")
        self.row(code, self.row_of(a), self.row_of(b))

    def note_pin(self) -> None:
        self.pinned_by[str(_subject.get())] = None

    def close(self) -> None:
        """Its sizes become plain numbers, in whatever cache they may linger."""
        self.is_open, self.rows, self._numbers, self.results = False, [], {}, {}
