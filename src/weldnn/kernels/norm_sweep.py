"""The two walks that every batch-norm kernel makes: element by element, and summing by channel.

A tensor is seen as [group, row, column], with adjacent columns. There are two forms:

- Each column is a channel, and there is one group. This is channels-last, with any row pitch.
- The columns cycle through the `period` channels of their group. This is NCHW with a period of 1,
  the blocked layouts with 8 or 16, and dense channels-last with very few channels.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from weldnn.jit import F64, Index, Kernel, Value, View, constant, minimum, select, shuffle
from weldnn.jit.vectors import first_lanes

DEPTH = 8
"""Vectors that are summed in registers before they join the float64 totals."""
SLOTS = 1024
"""Lanes of totals that a work item has, which bounds its channels."""


class Form(NamedTuple):
    """What a kernel is compiled for."""

    period: int
    """Zero where each column is a channel."""
    width: int
    """Lanes in a vector: a multiple of 8, so that its mask is whole bytes."""
    rest: int = 0
    """Columns left over after the last whole block."""

    @property
    def span(self) -> int:
        """Columns after which vectors meet the same channels again."""
        return math.lcm(self.period or 1, self.width)

    @property
    def block(self) -> int:
        """Columns in one turn of the innermost loop."""
        return DEPTH * self.width // self.span * self.span if self.period else 2 * self.width


class Cut(NamedTuple):
    """The extent of a work item. The columns are whole blocks."""

    groups: int
    rows: int
    columns: int


class Spot(NamedTuple):
    """Where one vector lies, in any of the tensors."""

    group: Index
    row: Index
    column: Index
    used: int
    width: int

    def of(self, tensor: View) -> View:
        return tensor[self.group, self.row, self.column]

    def load(self, tensor: View) -> Value:
        return self.of(tensor).load(self.used, lanes=self.width)

    def store(self, tensor: View, value: Value, *, streams: bool) -> None:
        if streams and self.used == self.width:
            self.of(tensor).stream(value)
        else:
            self.of(tensor).store(value, self.used)

    def trim(self, value: Value) -> Value:
        """Zero the lanes that lie past the end of the row."""
        if self.used == self.width:
            return value
        return select(first_lanes(self.used, self.width), value, 0.0)


class Item(NamedTuple):
    """A work item's start and stop on each axis, and its number among those of its channels."""

    groups: tuple[Index, Index]
    rows: tuple[Index, Index]
    columns: tuple[Index, Index]
    part: Index


class Totals(NamedTuple):
    """Two sums for `used` channels from `channel` on, about `center`. All are float64."""

    channel: Index
    used: int
    center: Value
    sums: Sequence[Value]


def items(
    k: Kernel, shape: Sequence[Index], cut: Cut, form: Form, *, backwards: bool = False
) -> Iterator[Item]:
    """A second pass goes `backwards`, to begin with what the first left in the cache."""
    groups, rows, columns = ((n + size - 1) // size for n, size in zip(shape, cut, strict=True))
    for group, column, row in k.work(groups, columns, rows):
        if backwards:
            row = rows - 1 - row
        axes = zip((group, row, column), cut, shape, strict=True)
        bounds = [(i * size, minimum((i + 1) * size, n)) for i, size, n in axes]
        yield Item(bounds[0], bounds[1], bounds[2], column * rows + row if form.period else row)


def elements(
    k: Kernel, item: Item, form: Form, tables: Sequence[View]
) -> Iterator[tuple[Spot, list[Value]]]:
    """Each vector of an item, with the entries for its channels from every one of `tables`."""
    for row in k.loop(*item.rows):
        for group in k.loop(*item.groups):
            cycles = [_cycle(table[group * form.period], form) for table in tables if form.period]
            for block in _blocks(k, item, form):
                for i, (column, count) in enumerate(block):
                    if form.period:
                        entries = [cycle[i % len(cycle)] for cycle in cycles]
                    else:
                        entries = [table[column].load(count, lanes=form.width) for table in tables]
                    yield Spot(group, row, column, count, form.width), entries


Terms = Callable[[list[Spot], Value], Sequence[Value]]
"""From some vectors of the same channels, and their centers, to two float64 vectors to add up."""


def sum_by_channel(
    k: Kernel, item: Item, form: Form, centers: Callable[[Index], View], terms: Terms
) -> Iterator[Totals]:
    """`centers(group)` holds a value for each channel of the group, which `terms` is handed."""
    totals = k.local(2, SLOTS, element=F64)
    first, last = item.groups if form.period else item.columns
    for slot in k.loop(0, (last - first) * (form.span if form.period else 1), form.width):
        for i in range(2):
            totals[i, slot].store(constant(0, F64.times(form.width)))

    def add(slot: Index, spots: list[Spot], center: Value) -> None:
        for i, term in enumerate(terms(spots, center)):
            totals[i, slot].store(totals[i, slot].load(lanes=form.width) + term)

    walk = _sum_cycles if form.period else _sum_columns
    yield from walk(k, item, form, centers, add, totals)


_Add = Callable[[Index, list[Spot], Value], None]


def _sum_cycles(
    k: Kernel, item: Item, form: Form, centers: Callable[[Index], View], add: _Add, totals: View
) -> Iterator[Totals]:
    for row in k.loop(*item.rows):
        for group in k.loop(*item.groups):
            cycle, slot = _cycle(centers(group), form), (group - item.groups[0]) * form.span
            for block in _blocks(k, item, form):
                spots = [Spot(group, row, column, count, form.width) for column, count in block]
                for phase, center in enumerate(cycle[: len(spots)]):
                    add(slot + phase * form.width, spots[phase :: len(cycle)], center)
    for group in k.loop(*item.groups):
        for channel in k.loop(form.period):
            lanes = totals[:, (group - item.groups[0]) * form.span + channel :]
            repeats = range(0, form.span, form.period)
            sums = [add_up([lanes[i, j].scalar() for j in repeats]) for i in range(2)]
            center = centers(group)[channel].scalar().to(F64)
            yield Totals(group * form.period + channel, 1, center, sums)


def _sum_columns(
    k: Kernel, item: Item, form: Form, centers: Callable[[Index], View], add: _Add, totals: View
) -> Iterator[Totals]:
    top, bottom = item.rows
    middle = bottom - (bottom - top) % DEPTH
    for start, stop, depth in (top, middle, DEPTH), (middle, bottom, 1):
        for row in k.loop(start, stop, depth):
            for block in _blocks(k, item, form):
                for column, count in block:
                    spots = [Spot(0, row + i, column, count, form.width) for i in range(depth)]
                    center = centers(0)[column].load(count, lanes=form.width)
                    add(column - item.columns[0], spots, center)
    for block in _blocks(k, item, form):
        for column, count in block:
            sums = [totals[i, column - item.columns[0]].load(lanes=form.width) for i in range(2)]
            center = centers(0)[column].load(count, lanes=form.width)
            yield Totals(column, count, center.to(F64), sums)


def channel_vectors(
    k: Kernel, channels: Index, padded: Index, bundle: Index
) -> Iterator[tuple[Value, Value, Value]]:
    """An item is `bundle` channels. Yields a channel, the lanes in use, and how many are real."""
    for item in k.loop(k.begin, k.end):
        stop = minimum((item + 1) * bundle, padded)
        for channel in k.loop(item * bundle, stop, k.lanes):
            count = minimum(stop - channel, k.lanes)
            yield channel, count, minimum(count, channels - channel)


def add_up(values: Sequence[Value]) -> Value:
    """The sum, by halves, which keeps both the error and the chain of additions short."""
    half = len(values) // 2
    return add_up(values[:half]) + add_up(values[half:]) if half else values[0]


def _blocks(k: Kernel, item: Item, form: Form) -> Iterator[list[tuple[Index, int]]]:
    """The (column, count) of each vector in a block. A last, short block is a second body."""

    def vectors(start: Index, size: int) -> list[tuple[Index, int]]:
        return [(start + i, min(form.width, size - i)) for i in range(0, size, form.width)]

    left, right = item.columns
    whole = right - (right - left) % form.block
    for column in k.loop(left, whole, form.block):
        yield vectors(column, form.block)
    if form.rest:
        with k.when(whole < right):
            yield vectors(whole, form.rest)


def _cycle(entries: View, form: Form) -> list[Value]:
    """A group's entries, repeated over the vectors of one span."""
    if form.period == 1:
        return [entries.scalar().splat(form.width)]
    once = entries.load(lanes=form.period)
    starts = range(0, form.span, form.width)
    return [shuffle(once, [(s + i) % form.period for i in range(form.width)]) for s in starts]
