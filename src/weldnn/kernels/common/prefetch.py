"""Software prefetching, spread evenly over the iterations of an inner loop."""

from weldnn.core.target import CACHE_LINE
from weldnn.jit import I64, U8, Index, Kernel, View, constant, minimum

_LINES_AT_ONCE = 4
_FRACTION_BITS = 20


class Lookahead:
    """Prefetches a list of cache lines: `add` them, `spread` them, and `advance` in the loop."""

    SPARE = _LINES_AT_ONCE
    """The entries that the table needs beyond one for each line."""

    def __init__(self, k: Kernel, table: View) -> None:
        self._k, self._table = k, table
        self._lines, self._position, self._pace = k.var(0), k.var(0), k.var(0)
        table[0].store(table.address)

    def add(self, start: View, count: Index) -> None:
        lines = (count * start.element.nbytes + CACHE_LINE - 1) // CACHE_LINE
        offsets = constant(range(0, _LINES_AT_ONCE * CACHE_LINE, CACHE_LINE), I64)
        for line in self._k.loop(0, lines, _LINES_AT_ONCE, never_empty=True):
            self._table[self._lines.value + line].store(offsets + start.address + line * CACHE_LINE)
        self._lines.value += lines

    def spread(self, iterations: Index) -> None:
        """Pace the list over this many iterations. Each prefetches at most one line."""
        self._pace.value = (minimum(self._lines.value, iterations) << _FRACTION_BITS) // iterations

    def advance(self) -> None:
        self._table[self._position.value >> _FRACTION_BITS].follow(U8).prefetch(level=2)
        self._position.value += self._pace.value


class Prefetcher:
    """Prefetches consecutive memory, such as the next weights, `step` bytes at a time."""

    def __init__(self, k: Kernel, start: View, step: Index, *, per_iteration: int) -> None:
        self._address, self._step, self._per_turn = k.var(start.address), step, per_iteration

    def advance(self) -> None:
        for _ in range(self._per_turn):
            View.at(self._address.value, U8).prefetch(level=2)
            self._address.value += self._step


class Streams:
    """Prefetches `count` equal parts of an array side by side.

    The hardware prefetcher follows each part, which gives a third more bandwidth than one stream.
    """

    COUNT = 8

    def __init__(
        self, k: Kernel, start: View, length: Index, step: Index, count: int = COUNT
    ) -> None:
        self._address, self._step, self._count = k.var(start.address), step, count
        self._part = length * start.element.nbytes // count

    def advance(self) -> None:
        for stream in range(self._count):
            View.at(self._address.value + stream * self._part, U8).prefetch(level=2)
        self._address.value += self._step
