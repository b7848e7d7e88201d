"""What layer norm adds to the sweeps: statistics over the channels of one pixel, which is a row.

After Ba, Kiros and Hinton, "Layer Normalization" (2016). A sweep takes them just before it visits
the row, which then lies in L1. They stand where batch norm has its tables for each channel.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from weldnn.jit import F32, Index, Kernel, Value, View, constant, maximum, reduce_lanes
from weldnn.jit.values import as_value
from weldnn.kernels.norm.walk import Item, SweepKind, VectorSite, blocks

MOST_CHANNELS = 8192
"""The longest row, since its sums are in float32."""


class PixelNorm(NamedTuple):
    """A layer norm's operands besides its images: regions, or in a kernel views."""

    statistics: Any
    """[group, row, 2]: each row's mean and inverse deviation."""
    scale: Any
    shift: Any
    epsilon: Any


def forward_entries(
    k: Kernel, item: Item, kind: SweepKind, x: View, norm: PixelNorm, group: Index, row: Index
) -> list[Value]:
    """The center, gain and offset that standardize a row. It also writes the row's statistics."""

    def deviations(site: VectorSite) -> list[Value]:
        return [deviation := site.load(x) - rough, deviation * deviation]

    (rough,) = _means(k, item, kind, group, row, lambda site: [site.load(x)], prefetches=True)
    error, square = _means(k, item, kind, group, row, deviations)
    inverse = 1.0 / (maximum(square - error * error, 0.0) + norm.epsilon).sqrt()
    mean = rough + error
    norm.statistics[group, row, 0].store(mean)
    norm.statistics[group, row, 1].store(inverse)
    offset = (mean - rough - error) * inverse  # corrects for the mean's rounding
    return [entry.splat(kind.width) for entry in (mean, inverse, offset)]


def gradient_entries(
    k: Kernel,
    item: Item,
    kind: SweepKind,
    operands: tuple[View, View, View | None, View],
    group: Index,
    row: Index,
) -> list[Value]:
    """The gain, mean, drift and slope of a row's dx, from dy, x, the scale and the statistics."""
    dy, x, scale, statistics = operands

    def terms(site: VectorSite) -> list[Value]:
        scaled = site.load(dy) * site.entries(scale) if scale else site.load(dy)
        return [scaled, scaled * standardized(site, x, statistics)]

    drift, moment = _means(k, item, kind, group, row, terms, prefetches=True)
    mean, inverse = (statistics[group, row, i].scalar() for i in range(2))
    return [entry.splat(kind.width) for entry in (inverse, mean, drift, -(moment * inverse))]


def standardized(site: VectorSite, x: View, statistics: View) -> Value:
    mean, inverse = (statistics[site.group, site.row, i].scalar() for i in range(2))
    return (site.load(x) - mean) * inverse


def _means(
    k: Kernel,
    item: Item,
    kind: SweepKind,
    group: Index,
    row: Index,
    terms: Callable[[VectorSite], Sequence[Value]],
    *,
    prefetches: bool = False,
) -> list[Value]:
    """A row's means of one or two kinds of terms. A block's vectors sum apart, to hide latency."""
    zeros, kinds = constant(0, F32.times(kind.width)), 0
    totals = [[k.var(zeros) for _ in range(2)] for _ in range(kind.block // kind.width)]
    for block in blocks(k, item, kind):
        for i in range(len(block)):
            site = kind.site(group, row, block, i, (0, kind.lead) if prefetches else None)
            for total, term in zip(totals[i], found := terms(site), strict=False):
                total.value += site.trim(term)
            kinds = len(found)
    count = as_value(item.columns[1]).to(F32)
    return [reduce_lanes(a.value + b.value) / count for a, b in zip(*totals, strict=True)][:kinds]
