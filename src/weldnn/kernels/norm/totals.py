"""Sums a work item's elements by channel: in registers first, and then in float64."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from weldnn.core.target import LINE_FLOATS
from weldnn.jit import F64, Index, Kernel, Value, View, constant
from weldnn.kernels.norm.walk import DEPTH, Item, SweepKind, VectorSite, blocks, cycle_of

SLOTS = 1024
"""The float64 totals that a work item has of each sum, which limits its channels."""


class Totals(NamedTuple):
    """Two sums for `used` channels from `channel` on, centred on `center`. All are float64."""

    channel: Index
    used: int
    center: Value
    sums: Sequence[Value]


Terms = Callable[[list[VectorSite], Value], Sequence[Value]]
"""Maps some vectors of the same channels, and their centers, to two float64 terms to add."""


def sum_by_channel(
    k: Kernel, item: Item, kind: SweepKind, centers: Callable[[Index], View], terms: Terms
) -> Iterator[Totals]:
    """Yield the sums of `terms`. `centers(group)` gives each channel's center for them."""
    totals = k.local(2, SLOTS, element=F64)
    first, last = item.groups if kind.period else item.columns
    for slot in k.loop(0, (last - first) * (kind.span if kind.period else 1), kind.width):
        for i in range(2):
            totals[i, slot].store(constant(0, F64.times(kind.width)))

    def add(slot: Index, sites: list[VectorSite], center: Value) -> None:
        for i, term in enumerate(terms(sites, center)):
            totals[i, slot].store(totals[i, slot].load(lanes=kind.width) + term)

    walk = _sum_cycles if kind.period else _sum_columns
    yield from walk(k, item, kind, centers, add, totals)


_Add = Callable[[Index, list[VectorSite], Value], None]


def _sum_cycles(
    k: Kernel,
    item: Item,
    kind: SweepKind,
    centers: Callable[[Index], View],
    add: _Add,
    totals: View,
) -> Iterator[Totals]:
    for row in k.loop(*item.rows):
        for group in k.loop(*item.groups):
            cycle, slot = cycle_of(centers(group), kind), (group - item.groups[0]) * kind.span
            for block in blocks(k, item, kind):
                sites = [kind.site(group, row, block, i, (1, 0)) for i in range(len(block))]
                for phase, center in enumerate(cycle[: len(sites)]):
                    add(slot + phase * kind.width, sites[phase :: len(cycle)], center)
    for group in k.loop(*item.groups):
        for channel in k.loop(kind.period):
            lanes = totals[:, (group - item.groups[0]) * kind.span + channel :]
            repeats = range(0, kind.span, kind.period)
            sums = [add_up([lanes[i, j].scalar() for j in repeats]) for i in range(2)]
            center = centers(group)[channel].scalar().to(F64)
            yield Totals(group * kind.period + channel, 1, center, sums)


def _sum_columns(
    k: Kernel,
    item: Item,
    kind: SweepKind,
    centers: Callable[[Index], View],
    add: _Add,
    totals: View,
) -> Iterator[Totals]:
    group, (top, bottom) = item.groups[0], item.rows
    middle = bottom - (bottom - top) % DEPTH
    for start, stop, depth in (top, middle, DEPTH), (middle, bottom, 1):
        for row in k.loop(start, stop, depth):
            for block in blocks(k, item, kind):
                for j, (column, count) in enumerate(block):
                    sites = [
                        kind.site(group, row + i, block, j, _next_rows(kind, i, column))
                        for i in range(depth)
                    ]
                    center = centers(group)[column].load(count, lanes=kind.width).widened()
                    add(column - item.columns[0], sites, center)
    for block in blocks(k, item, kind):
        for column, count in block:
            sums = [totals[i, column - item.columns[0]].load(lanes=kind.width) for i in range(2)]
            center = centers(group)[column].load(count, lanes=kind.width).widened()
            yield Totals(column, count, center.to(F64), sums)


def add_up(values: Sequence[Value]) -> Value:
    """The pairwise sum, which keeps both the error and the chain of additions short."""
    half = len(values) // 2
    return add_up(values[:half]) + add_up(values[half:]) if half else values[0]


def _next_rows(kind: SweepKind, row: int, column: Index) -> tuple[int, Index]:
    """The offset in rows and columns to prefetch from one of `DEPTH` rows read side by side.

    That order is slow from memory, so dense rows prefetch the next ones in address order.
    """
    if not kind.dense:
        return DEPTH, 0
    return DEPTH - row, (DEPTH - 1) * column + row * max(kind.width, LINE_FLOATS) + kind.lead // 2
