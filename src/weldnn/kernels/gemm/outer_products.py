"""Sums of outer products, the form of a weight gradient.

They use the forward pass's microkernel with other roles: the reduction runs over pixels, the
gradients of some output channels are broadcast, and the inputs that they meet are the vectors.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from weldnn.jit import Accumulators, Index, Kernel, Value, View, minimum
from weldnn.kernels.common.prefetch import Lookahead
from weldnn.kernels.gemm.microkernel import Panels, multiply_row, new_accumulators
from weldnn.kernels.gemm.skipping import FiniteCheck, drop_sign_of_zero


class SumTiling(NamedTuple):
    """The part of a schedule that is compiled into the kernel."""

    height: int
    """The rows in a tall microtile. Short ones have one fewer, so that together they fit."""
    has_short_tiles: bool
    panels: Panels
    unroll: int
    """The terms in each iteration of the innermost loop."""


class SumBlocking(NamedTuple):
    """A schedule's run-time part. A work item sums one share of the terms for one block."""

    blocks: tuple[Index, Index]
    block_columns: Index
    share: Index
    chunk: Index
    """The terms that a microtile sums in registers before it stores them."""


class Chunk(NamedTuple):
    start: Value
    stop: Value
    next_stop: Value
    is_first: Value
    is_last: Value

    @property
    def terms(self) -> Value:
        return self.stop - self.start


def chunks(k: Kernel, blocking: SumBlocking, share: Value, terms: Index) -> Iterator[Chunk]:
    first = share * blocking.share
    last = minimum(first + blocking.share, terms)
    for start in k.loop(first, last, blocking.chunk, never_empty=True):
        stop, next_stop = (minimum(start + count * blocking.chunk, last) for count in (1, 2))
        yield Chunk(start, stop, next_stop, start.equals(first), stop >= last)


def block_top(number: Index, blocks: Index, rows: Index, lanes: int) -> Any:
    """The first row of a block, when whole vectors of rows are divided evenly among blocks."""
    return number * ((rows + lanes - 1) // lanes) // blocks * lanes


class SumBlock:
    """A rectangle of the sums, whose first row and column are multiples of a vector."""

    def __init__(
        self,
        k: Kernel,
        blocking: SumBlocking,
        tiling: SumTiling,
        place: tuple[Value, Value],
        shape: tuple[Index, Index],
    ) -> None:
        (down, across), (rows, columns) = place, shape
        self.top, bottom = (block_top(down + i, blocking.blocks[0], rows, k.lanes) for i in (0, 1))
        self.rows = minimum(bottom, rows) - self.top
        self.left = across * blocking.block_columns
        self.columns = minimum(columns - self.left, blocking.block_columns)
        tiles = (self.rows + tiling.height - 1) // tiling.height
        self._tall_rows = (self.rows - tiles * (tiling.height - 1)) * tiling.height
        self._tiles = tiles * ((self.columns + tiling.panels.width - 1) // tiling.panels.width)
        self._k, self._tiling = k, tiling

    def iterations(self, terms: Index) -> Any:
        """How often the innermost loop of `add_products` runs for this many terms."""
        return self._tiles * ((terms + self._tiling.unroll - 1) // self._tiling.unroll)

    def add_products(
        self,
        factors: Callable[[Index, int], Sequence[View]],
        vectors: View,
        sums: View,
        terms: Index,
        is_first: Value,
        ahead: Lookahead,
        *,
        drops_sign: bool = False,
    ) -> None:
        """`sums[row, column] += factor[row][term] * vectors[term, column]`, over `terms`.

        `factors(row, count)` returns `count` rows. Columns are padded to whole vectors.
        """
        k, (tall, has_short_tiles, panels, unroll) = self._k, self._tiling
        border = self._tall_rows
        runs: list[tuple[Index, Index, int]] = [(0, border, tall), (border, self.rows, tall - 1)]
        for column in k.loop(0, self.columns, panels.width, never_empty=True):
            for width in panels.widths(k, self.columns - column <= panels.last_width):
                for start, stop, height in runs[: 1 + has_short_tiles]:
                    for row in k.loop(start, stop, height):
                        acc, rows = new_accumulators(k, height, width), factors(row, height)
                        for first, count in k.vectors(
                            terms, unroll, rest=0 if unroll == 1 else None
                        ):
                            ahead.advance()
                            for term in k.each(count):
                                inputs = [factor[first:][term] for factor in rows]
                                multiply_row(k, inputs, vectors[first:, column:][term], acc)
                        targets = sums[row:, column:].rows(height)
                        add_to_rows(k, acc, targets, is_first, drops_sign)

    def store(self, sums: View, target: View, adds: Value | bool = False) -> None:
        for adding in self._k.branch(adds):
            for row in self._k.loop(self.rows, never_empty=True):
                for c, count in self._k.vectors(self.columns):
                    total, place = sums[row, c].load(), target[row, c]
                    place.store(total + place.load(count) if adding else total, count)


def add_to_rows(
    k: Kernel, acc: Accumulators, rows: Sequence[View], is_first: Value, drops_sign: bool
) -> None:
    """Add a chunk's sums to `rows`, or overwrite them. With `drops_sign`, no total is ever -0."""
    for first in k.branch(is_first):
        if first and drops_sign:
            drop_sign_of_zero(acc)
        for p, v in () if first else acc:
            acc[p, v] += rows[p][v * k.lanes].load()
    for p, v in acc:
        rows[p][v * k.lanes].store(acc[p, v])


def factor_rows(factors: View) -> Callable[[Index, int], list[View]]:
    """The `factors` argument of `add_products`, for a view of [term, row]."""
    return lambda row, count: [factors[:, row:][:, p] for p in range(count)]


def copy_padded(
    k: Kernel, source: View, target: View, length: Index, check: FiniteCheck | None = None
) -> None:
    """Copy `length` elements, and zero the rest of the last vector. `check` gets to see them."""
    for c, count in k.vectors(length):
        vector = source[c].load(count)
        target[c].store(vector)
        if check:
            check.include(vector)
