"""Sums of outer products, which is what every weight gradient comes down to.

The register tile is the forward pass's with new roles: the reduction runs over pixels, the
gradients of some output channels are broadcast, and the inputs that they meet are the vectors.
"""

from collections.abc import Sequence
from typing import NamedTuple

from weldnn.jit import Index, Kernel, Value, View, maximum, minimum
from weldnn.kernels.tile import Panels, multiply_row, new_tile


class SumTiling(NamedTuple):
    """The compiled side of a schedule."""

    height: int
    """The rows in a tall tile. Short ones have one fewer, so that together they fit exactly."""
    has_short_tiles: bool
    panels: Panels


class SumBlocking(NamedTuple):
    """The run-time side. An item adds up one share of the terms, for one block of the sums."""

    tiles: Index
    tall_tiles: Index
    block_tiles: Index
    block_columns: Index
    share: Index
    chunk: Index
    """The terms that a tile adds up before it is put aside."""


class Lookahead(NamedTuple):
    """Memory to prefetch: each tile starts `per_tile` elements on, and walks `per_term` a term."""

    start: View
    per_tile: Index
    per_term: Index


class Block:
    """Some rows by some columns of the sums."""

    def __init__(
        self, blocking: SumBlocking, tiling: SumTiling, down: Value, across: Value, columns: Index
    ) -> None:
        first_tile = down * blocking.block_tiles
        end_tile = minimum(first_tile + blocking.block_tiles, blocking.tiles)
        self.top, bottom = (
            tile * (tiling.height - 1) + minimum(tile, blocking.tall_tiles)
            for tile in (first_tile, end_tile)
        )
        self.rows = bottom - self.top
        self.left = across * blocking.block_columns
        self.columns = minimum(columns - self.left, blocking.block_columns)
        self._tall_rows = maximum(blocking.tall_tiles * tiling.height - self.top, 0)
        self._tiling = tiling

    def add_products(
        self,
        k: Kernel,
        factors: View,
        vectors: View,
        sums: View,
        terms: Value,
        is_first: Value,
        ahead: Sequence[Lookahead] = (),
    ) -> None:
        """`sums[row, column] += factors[term, row] * vectors[term, column]`, over `terms`.

        Columns are padded to whole vectors. The first chunk overwrites the sums.
        """
        tall, has_short_tiles, panels = self._tiling
        border, done = minimum(self._tall_rows, self.rows), k.var(0)
        runs: list[tuple[Index, Index, int]] = [(0, border, tall), (border, self.rows, tall - 1)]
        for column in k.loop(0, self.columns, panels.width, never_empty=True):
            for width in panels.widths(k, self.columns - column <= panels.last_width):
                for start, stop, height in runs[: 1 + has_short_tiles]:
                    for row in k.loop(start, stop, height):
                        acc = new_tile(k, height, width)
                        starts = [a.start.shifted(done.value * a.per_tile) for a in ahead]
                        done.value += 1
                        for term in k.loop(terms, never_empty=True):
                            for first, lookahead in zip(starts, ahead, strict=True):
                                first.shifted(term * lookahead.per_term).prefetch(level=2)
                            inputs = factors[term, row:].rows(height)
                            multiply_row(k, inputs, vectors[term, column:], acc)
                        targets = sums[row:, column:].rows(height)
                        with k.when(~is_first):
                            for p, v in acc:
                                acc[p, v] += targets[p][v * k.lanes].load()
                        for p, v in acc:
                            targets[p][v * k.lanes].store(acc[p, v])
