"""Batch normalization forward: the moments of each work item, their merging, and the result."""

from collections.abc import Sequence

from weldnn.core.activation import Activation
from weldnn.jit import F32, F64, Index, Kernel, Value, View, constant, fma, maximum
from weldnn.jit.values import sum_of_products
from weldnn.jit.vectors import fill_tail
from weldnn.kernels.common.formula import activate
from weldnn.kernels.norm.mask import Mask, write_mask
from weldnn.kernels.norm.sweep import Sweep
from weldnn.kernels.norm.totals import add_up, sum_by_channel
from weldnn.kernels.norm.walk import (
    Item,
    ItemShape,
    Spot,
    SweepKind,
    channel_vectors,
    elements,
    items,
)
from weldnn.runtime import Region, Step, kernel


@kernel
def take_moments(k: Kernel, x: View, moments: View, extent: ItemShape, *, kind: SweepKind) -> None:
    """`moments` is [part, 3, channel]: a count, a mean and a sum of squared deviations.

    The sums are float64 and about the item's first value, so one pass is enough however large the
    mean, and a constant channel gives exactly zero.
    """

    def powers(spots: list[Spot], center: Value) -> Sequence[Value]:
        deviations = [spot.trim(spot.load(x).to(F64) - center.to(F64)) for spot in spots]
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
                moments[item.part, i, channel].store(result, count)

    for item in items(k, x.shape, extent, kind):
        store_moments(item)


@kernel
def merge_moments(k: Kernel, moments: View, merged: View, bundle: int) -> None:
    """Make one part of many, for a later merge with the parts of other processes."""
    for c, count, _ in channel_vectors(k, merged.shape[1], merged.shape[1], bundle):
        n, mean, variance = _merge(k, moments[:, :, c:], count)
        for i, moment in enumerate((n, mean, variance * n)):
            merged[i, c].store(moment, count)


@kernel
def find_coefficients(
    k: Kernel,
    moments: View | None,
    mean: View,
    variance: View,
    scale: View | None,
    shift: View | None,
    table: View,
    epsilon: Value,
    bundle: int,
) -> None:
    """Fill `table` with the center, gain and offset of each channel, and with zeros for padding.

    `mean` and `variance` are written if there are `moments` to merge, and read otherwise.
    """
    for c, count, real in channel_vectors(k, mean.shape[0], table.shape[1], bundle):
        if moments is None:
            exact, spread = mean[c].load(real).to(F64), variance[c].load(real).to(F64)
        else:
            _, exact, spread = _merge(k, moments[:, :, c:], real)
            mean[c].store(exact.to(F32), real)
            variance[c].store(spread.to(F32), real)
        gain = inverse_deviation(spread, epsilon)
        if scale is not None:
            gain *= scale[c].load(real).to(F64)
        center = exact.to(F32)
        offset = k.zeros(F64) if shift is None else shift[c].load(real).to(F64)
        if moments is not None:
            offset -= (exact - center.to(F64)) * gain  # what rounding took from the mean
        store_columns(table[:, c:], [center, gain, offset], count, real)


@kernel
def normalize(
    k: Kernel,
    x: View,
    add: View | None,
    y: View,
    mask: Mask[View] | None,
    table: View,
    extent: ItemShape,
    *,
    kind: SweepKind,
    activation: Activation | None,
    streams: int,
    backwards: bool,
) -> None:
    """`y = activation((x - center) * gain + offset + add)`. `y` may be `x` or `add`."""
    for item in items(k, x.shape, extent, kind, backwards=backwards):
        for spot, (center, gain, offset) in elements(k, item, kind, [table[i] for i in range(3)]):
            value = fma(spot.load(x) - center, gain, offset)
            if add is not None:
                value += spot.load(add)
            spot.store(y, activate(value, activation), streams=streams)
            if mask is not None and activation is not None:
                write_mask(mask, spot, value, activation)
    if streams:
        k.fence()


def inverse_deviation(variance: Value, epsilon: Value) -> Value:
    return 1.0 / (variance + epsilon.to(F64)).sqrt()


def store_columns(table: View, rows: Sequence[Value], count: Value, real: Value) -> None:
    """Store a vector in each row of `table`: `real` lanes of it, then zeros up to `count`."""
    for i, row in enumerate(rows):
        table[i].store(fill_tail(row.to(F32), real, 0.0), count)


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
    mean: Region,
    variance: Region,
    scale: Region | None,
    shift: Region | None,
    epsilon: float,
    *,
    global_statistics: bool = False,
    add: Region | None = None,
    activation: Activation | None = None,
    mask: Mask[Region] | None = None,
    may_stream: bool = False,
) -> list[Step]:
    """`mean` and `variance` are read with `global_statistics`, and written otherwise."""
    table, moments = sweep.new_table(), None if global_statistics else sweep.new_partials(3)
    steps = [
        coefficients_step(sweep, moments, mean, variance, scale, shift, table, epsilon),
        normalize_step(
            sweep, x, y, table, add=add, activation=activation, mask=mask, may_stream=may_stream
        ),
    ]
    return sweep.chain([moments_step(sweep, x, moments), *steps]) if moments else steps


def moments_step(sweep: Sweep, x: Region, moments: Region) -> Step:
    return sweep.per_item(take_moments(sweep.shaped(x), moments, sweep.item, kind=sweep.form_of(x)))


def merge_step(sweep: Sweep, moments: Region, merged: Region) -> Step:
    return sweep.per_merge(merge_moments(moments, merged, sweep.merged_at_once), moments)


def coefficients_step(
    sweep: Sweep,
    moments: Region | None,
    mean: Region,
    variance: Region,
    scale: Region | None,
    shift: Region | None,
    table: Region,
    epsilon: float,
) -> Step:
    """Merge `moments`, of any number of parts, into `mean` and `variance`; or read those."""
    step = find_coefficients(
        moments, mean, variance, scale, shift, table, float(epsilon), sweep.merged_at_once
    )
    return sweep.per_merge(step, moments)


def normalize_step(
    sweep: Sweep,
    x: Region,
    y: Region,
    table: Region,
    *,
    add: Region | None = None,
    activation: Activation | None = None,
    mask: Mask[Region] | None = None,
    may_stream: bool = False,
) -> Step:
    """`may_stream` says that `y` had best bypass the caches, and its buffer starts on a line."""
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
