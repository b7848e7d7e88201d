"""The loops with which the norms' kernels traverse a tensor.

A tensor is seen as [group, row, column], with adjacent columns. There are two forms:

- Each column is a channel, and a work item has one group. This is channels-last, with any pitch.
- The columns cycle through the `period` channels of their group. This is NCHW with a period of 1,
  the blocked layouts with 8 or 16, and dense channels-last with very few channels.

In the first form a group may be an image with statistics of its own, as in instance and group norm.
Its columns then count as further channels, which follow those of the image before. Or each row has
its own statistics, as in layer norm.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from weldnn.core.target import LINE_FLOATS
from weldnn.jit import Index, Kernel, Value, View, minimum, shuffle
from weldnn.jit.vectors import fill_tail

DEPTH = 4
"""The rows that are read side by side. More would exceed the ways of one L1 set."""
_CYCLE_VECTORS = 8  # summed in registers before they join the float64 totals

_Block = list[tuple[Index, int]]
"""The column of each vector in one iteration of a loop, and its lanes in use."""
_Ahead = tuple[int, Index] | None
"""How many rows and columns further on a load prefetches, if it does."""


class SweepKind(NamedTuple):
    """What a kernel is compiled for."""

    period: int
    """The channels that a group's columns cycle through, or 0 if each column is a channel."""
    width: int
    """Lanes in a vector: a multiple of 8, so that its mask is whole bytes."""
    rest: int = 0
    """Columns left over after the last whole block."""
    dense: bool = False
    """Whether a work item's rows follow each other in memory."""
    by_image: bool = False
    """Whether each group is an image whose channels have their own entries in the vectors."""
    cache: int = 2
    """The level to prefetch into. On most cores L2 tracks more misses than L1."""

    @property
    def lead(self) -> int:
        """The prefetch distance in elements."""
        return 2048 if self.cache == 1 else 4096

    @property
    def span(self) -> int:
        """Columns after which vectors meet the same channels again."""
        return math.lcm(self.period or 1, self.width)

    @property
    def block(self) -> int:
        """Columns in one iteration of the innermost loop."""
        cycles = _CYCLE_VECTORS * self.width // self.span
        return cycles * self.span if self.period else 2 * self.width

    def site(
        self, group: Index, row: Index, block: "_Block", index: int, ahead: "_Ahead"
    ) -> "VectorSite":
        """One vector of a block. Only one vector in each cache line prefetches."""
        leads = index * self.width % LINE_FLOATS == 0
        return VectorSite(
            group, row, *block[index], self.width, ahead if leads else None, self.cache
        )


class ItemShape(NamedTuple):
    """The extent of a work item. The columns are whole blocks."""

    groups: int
    rows: int
    columns: int


class VectorSite(NamedTuple):
    """The position of one vector, which is the same in each of the tensors."""

    group: Index
    row: Index
    column: Index
    used: int
    width: int
    ahead: _Ahead
    cache: int

    def of(self, tensor: View) -> View:
        return tensor[self.group, self.row, self.column]

    def load(self, tensor: View) -> Value:
        if self.ahead:
            rows, columns = self.ahead
            tensor[self.group, self.row + rows, self.column + columns].prefetch(level=self.cache)
        return self.of(tensor).load(self.used, lanes=self.width).widened()

    def entries(self, vector: View) -> Value:
        """Those for its columns, where each column is a channel."""
        return vector[self.column].load(self.used, lanes=self.width)

    def store(self, tensor: View, value: Value, *, streams: int) -> None:
        """Store `value`, in non-temporal stores of `streams` lanes unless that is 0."""
        value = value.to(tensor.element)
        if streams and self.used % streams == 0:
            for lane in range(0, self.used, streams):
                self.of(tensor).shifted(lane).stream(shuffle(value, range(lane, lane + streams)))
        else:
            self.of(tensor).store(value, self.used)

    def trim(self, value: Value) -> Value:
        """Zero the lanes that lie past the end of the row."""
        return fill_tail(value, self.used, 0.0)


class Item(NamedTuple):
    """A work item's start and stop on each axis, and its number among those of its channels."""

    groups: tuple[Index, Index]
    rows: tuple[Index, Index]
    columns: tuple[Index, Index]
    part: Index
    first_channel: Index
    """The entry in the vectors that belongs to column 0."""


def items(
    k: Kernel,
    shape: Sequence[Index],
    extent: ItemShape,
    kind: SweepKind,
    *,
    backwards: bool = False,
) -> Iterator[Item]:
    """Loop over work items. A second pass goes `backwards`, to start with what is still cached."""
    groups, rows, columns = ((n + size - 1) // size for n, size in zip(shape, extent, strict=True))
    for group, column, row in k.work(groups, columns, rows):
        if backwards:
            row = rows - 1 - row
        axes = zip((group, row, column), extent, shape, strict=True)
        bounds = [(i * size, minimum((i + 1) * size, n)) for i, size, n in axes]
        if kind.by_image:
            yield Item(bounds[0], bounds[1], bounds[2], row, group * shape[2])
        else:
            part = (column if kind.period else group) * rows + row
            yield Item(bounds[0], bounds[1], bounds[2], part, 0)


def elements(
    k: Kernel,
    item: Item,
    kind: SweepKind,
    tables: Sequence[View],
    row_entries: Callable[[Index, Index], list[Value]] | None = None,
) -> Iterator[tuple[VectorSite, list[Value]]]:
    """Each vector of an item, with the entries for its channels from every one of `tables`.

    `row_entries(group, row)` gives entries that come before those. It is the one to prefetch.
    """
    ahead = None if row_entries else (1, 0) if kind.period else (0, kind.lead)
    tables = [table[item.first_channel :] for table in tables]
    for row in k.loop(*item.rows):
        for group in k.loop(*item.groups):
            cycles = [cycle_of(table[group * kind.period], kind) for table in tables if kind.period]
            own = row_entries(group, row) if row_entries else []
            for block in blocks(k, item, kind):
                for i in range(len(block)):
                    site = kind.site(group, row, block, i, ahead)
                    if kind.period:
                        yield site, [cycle[i % len(cycle)] for cycle in cycles]
                    else:
                        yield site, [*own, *map(site.entries, tables)]


def channel_vectors(
    k: Kernel, channels: Index, padded: Index, bundle: Index
) -> Iterator[tuple[Value, Value, Value]]:
    """Yield (channel, lanes in use, lanes that are not padding). An item is `bundle` channels."""
    for item in k.loop(k.begin, k.end):
        stop = minimum((item + 1) * bundle, padded)
        for channel in k.loop(item * bundle, stop, k.lanes):
            count = minimum(stop - channel, k.lanes)
            yield channel, count, minimum(count, channels - channel)


def blocks(k: Kernel, item: Item, kind: SweepKind) -> Iterator[_Block]:
    """The blocks of one row. A last, short one is a second copy of the loop's body."""

    def vectors(start: Index, size: int) -> _Block:
        return [(start + i, min(kind.width, size - i)) for i in range(0, size, kind.width)]

    left, right = item.columns
    whole = right - (right - left) % kind.block
    for column in k.loop(left, whole, kind.block):
        yield vectors(column, kind.block)
    if kind.rest:
        with k.when(whole < right):
            yield vectors(whole, kind.rest)


def cycle_of(entries: View, kind: SweepKind) -> list[Value]:
    """A group's per-channel entries, repeated over the vectors of one span."""
    if kind.period == 1:
        return [entries.scalar().widened().splat(kind.width)]
    once = entries.load(lanes=kind.period).widened()
    starts = range(0, kind.span, kind.width)
    return [shuffle(once, [(s + i) % kind.period for i in range(kind.width)]) for s in starts]
