"""A norm's forward pass: the moments of each work item, their merging, and the result."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from weldnn.core.activation import Activation
from weldnn.jit import F32, F64, Index, Kernel, Value, View, constant, fma, maximum, select
from weldnn.jit.values import sum_of_products
from weldnn.jit.vectors import first_lanes
from weldnn.kernels.common.formula import activate
from weldnn.kernels.norm.mask import Mask, write_mask
from weldnn.kernels.norm.pixels import PixelNorm, forward_entries
from weldnn.kernels.norm.sweep import Sweep
from weldnn.kernels.norm.totals import add_up, sum_by_channel
from weldnn.kernels.norm.walk import (
    Item,
    ItemShape,
    SweepKind,
    VectorSite,
    channel_vectors,
    elements,
    items,
)
from weldnn.runtime import Region, Step, kernel


class ChannelVectors(NamedTuple):
    """A batch norm's operands with one entry per channel: regions, or in a kernel views."""

    mean: Any
    variance: Any
    scale: Any = None
    shift: Any = None
    dscale: Any = None
    dshift: Any = None


@kernel
def take_moments(k: Kernel, x: View, moments: View, extent: ItemShape, *, kind: SweepKind) -> None:
    """Write each part's count, mean and squared deviations to `moments`, [part, 3, channel].

    The sums are float64, and centred on the item's first value. So one pass is enough for any
    mean, and a constant channel gives exactly zero.
    """

    def powers(sites: list[VectorSite], center: Value) -> Sequence[Value]:
        deviations = [site.trim(site.load(x).to(F64) - center.to(F64)) for site in sites]
        squares = sum_of_products(zip(deviations, deviations, strict=True))
        return add_up(deviations), squares

    def store_moments(item: Item) -> None:
        (top, bottom), (left, right) = item.rows, item.columns
        size = (bottom - top) * ((right - left) // kind.period if kind.period else 1)
        n = (constant(0) + size).to(F64)

        def first_values(group: Index) -> View:
            return x[group, top, left if kind.period else 0 :]

        for channel, count, center, (s1, s2) in sum_by_channel(k, item, kind, first_values, powers):
            results = (n.splat(center.type.lanes), center + s1 / n, maximum(s2 - s1 * s1 / n, 0.0))
            for i, result in enumerate(results):
                moments[item.part, i, item.first_channel + channel].store(result, count)

    for item in items(k, x.shape, extent, kind):
        store_moments(item)


@kernel
def merge_moments(k: Kernel, moments: View, merged: View, bundle: int) -> None:
    """Merge many parts' moments into one, to be merged later with those of other processes."""
    for c, count, _ in channel_vectors(k, merged.shape[1], merged.shape[1], bundle):
        n, mean, variance = _merge(k, moments[:, :, c:], count)
        for i, moment in enumerate((n, mean, variance * n)):
            merged[i, c].store(moment, count)


@kernel
def find_coefficients(
    k: Kernel,
    moments: View | None,
    vectors: ChannelVectors,
    table: View,
    epsilon: Value,
    bundle: int,
) -> None:
    """Fill `table` with the center, gain and offset of each channel, and with zeros for padding.

    `mean` and `variance` are written if there are `moments` to merge, and read otherwise.
    """
    mean, variance, scale, shift, _, _ = vectors
    for c, count, real in channel_vectors(k, mean.shape[0], table.shape[1], bundle):
        if moments is None:
            wide_mean, wide_variance = mean[c].load(real).to(F64), variance[c].load(real).to(F64)
        else:
            _, wide_mean, wide_variance = _merge(k, moments[:, :, c:], real)
            mean[c].store(wide_mean.to(F32), real)
            variance[c].store(wide_variance.to(F32), real)
        gain = inverse_deviation(wide_variance, epsilon)
        if scale is not None:
            gain *= scale[c].load(real).to(F64)
        center = wide_mean.to(F32)
        offset = k.zeros(F64) if shift is None else shift[c].load(real).to(F64)
        if moments is not None:
            offset -= (wide_mean - center.to(F64)) * gain  # corrects for the mean's rounding
        store_columns(table[:, c:], [center, gain, offset], count, real)


@kernel
def normalize(
    k: Kernel,
    x: View,
    add: View | None,
    y: View,
    mask: Mask[View] | None,
    table: View | PixelNorm,
    extent: ItemShape,
    *,
    kind: SweepKind,
    activation: Activation | None,
    streams: int,
    backwards: bool,
) -> None:
    """`y = activation((x - center) * gain + offset + add)`. `y` may be `x` or `add`.

    A layer norm has no `table`. It finds those three for each row, and then scales and shifts.
    """
    for item in items(k, x.shape, extent, kind, backwards=backwards):
        if isinstance(table, PixelNorm):
            scale, shift = table.scale, table.shift
            walk = elements(k, item, kind, [], partial(forward_entries, k, item, kind, x, table))
        else:
            scale, shift, walk = None, None, elements(k, item, kind, [table[i] for i in range(3)])
        for site, (center, gain, offset) in walk:
            value = fma(site.load(x) - center, gain, offset)
            value = value * site.entries(scale) if scale else value
            value = value + site.entries(shift) if shift else value
            if add is not None:
                value += site.load(add)
            site.store(y, activate(value, activation), streams=streams)
            if mask is not None and activation is not None:
                write_mask(mask, site, value, activation)
    if streams:
        k.fence()


def inverse_deviation(variance: Value, epsilon: Value) -> Value:
    return 1.0 / (variance + epsilon.to(F64)).sqrt()


def store_columns(table: View, rows: Sequence[Value], count: Value, real: Value) -> None:
    """Store a vector in each row of `table`: `real` lanes of it, then zeros up to `count`."""
    for i, row in enumerate(rows):
        table[i].store(select(first_lanes(real, row.type.lanes), row.to(F32), 0.0), count)


def _merge(k: Kernel, moments: View, count: Value) -> tuple[Value, Value, Value]:
    """The count, the mean and the biased variance of all parts together."""
    center = moments[0, 1].load(count)
    total, s1, s2 = (k.var(k.zeros(F64)) for _ in range(3))
    for part in k.loop(moments.shape[0]):
        n, mean, squares = (moments[part, i].load(count) for i in range(3))
        distance = mean - center
        total.value += n
        s1.value += n * distance
        s2.value += fma(n * distance, distance, squares)
    drift = s1.value / total.value
    return total.value, center + drift, maximum(s2.value / total.value - drift * drift, 0.0)


def forward_steps(
    sweep: Sweep,
    x: Region,
    y: Region,
    vectors: ChannelVectors,
    epsilon: float,
    *,
    global_statistics: bool = False,
    add: Region | None = None,
    activation: Activation | None = None,
    mask: Mask[Region] | None = None,
    may_stream: bool = False,
) -> list[Step]:
    """The whole forward pass. It writes the mean and variance, or reads them if they are global."""
    table, moments = sweep.new_table(), None if global_statistics else sweep.new_partials(3)
    steps = [
        coefficients_step(sweep, moments, vectors, table, epsilon),
        normalize_step(
            sweep, x, y, table, add=add, activation=activation, mask=mask, may_stream=may_stream
        ),
    ]
    return sweep.chain([moments_step(sweep, x, moments), *steps]) if moments else steps


def moments_step(sweep: Sweep, x: Region, moments: Region) -> Step:
    return sweep.per_item(
        take_moments(sweep.shaped(x), moments, sweep.item, kind=sweep.kind_for(x))
    )


def merge_step(sweep: Sweep, moments: Region, merged: Region) -> Step:
    return sweep.per_merge(merge_moments(moments, merged, sweep.merged_at_once), moments)


def coefficients_step(
    sweep: Sweep, moments: Region | None, vectors: ChannelVectors, table: Region, epsilon: float
) -> Step:
    """A step of `find_coefficients`. `moments` may have any number of parts."""
    step = find_coefficients(moments, vectors, table, float(epsilon), sweep.merged_at_once)
    return sweep.per_merge(step, moments)


def normalize_step(
    sweep: Sweep,
    x: Region,
    y: Region,
    table: Region | PixelNorm,
    *,
    add: Region | None = None,
    activation: Activation | None = None,
    mask: Mask[Region] | None = None,
    may_stream: bool = False,
) -> Step:
    """A step of `normalize`. `may_stream` allows non-temporal stores to a line-aligned `y`."""
    step = normalize(
        sweep.shaped(x),
        add and sweep.shaped(add),
        sweep.shaped(y),
        mask,
        table,
        sweep.item,
        kind=sweep.kind,
        activation=activation,
        streams=sweep.streamed_lanes([y], [x, add]) if may_stream else 0,
        backwards=sweep.goes_backwards,
    )
    return sweep.per_item(step)
