"""A norm's backward pass: the sums of each work item, their merging, and the gradient.

With g the gradient of the activation's input and d = x - mean, over the n elements of a channel:

    dshift = Σ g        dscale = r Σ g d        dx = scale r (g - Σ g / n - d r² Σ g d / n)

where r = 1 / sqrt(variance + epsilon). Global statistics are constants: then dx = scale r g.
In a group norm the scale varies within the elements that share statistics, so it moves inside: it
multiplies g, and the sums are those of the group's scaled g. So it is in a layer norm, whose
groups are rows. Its dscale and dshift are those of a batch norm of the standardized rows.
"""

from collections.abc import Sequence
from functools import partial

from weldnn.core.activation import Activation
from weldnn.core.dtype import FLOAT32
from weldnn.jit import F32, F64, Index, Kernel, Value, View, fma
from weldnn.kernels.common.formula import activation_gradient
from weldnn.kernels.movement.reorder import reorder_steps
from weldnn.kernels.norm.forward import ChannelVectors, inverse_deviation, store_columns
from weldnn.kernels.norm.mask import Mask, gate
from weldnn.kernels.norm.pixels import gradient_entries, standardized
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
from weldnn.runtime import Region, Step, kernel, temporary


@kernel
def take_sums(
    k: Kernel,
    dy: View,
    x: View,
    mask: Mask[View] | None,
    table: View | None,
    gated: View | None,
    statistics: View | None,
    mean: View,
    sums: View,
    extent: ItemShape,
    *,
    kind: SweepKind,
    activation: Activation | None,
    streams: int,
) -> None:
    """Write Σ g and Σ g d to `sums`, [part, 2, channel]. `gated` gets g, and may be `dy`.

    An activation needs its `mask`, or else the forward pass's `table` to compute its input again.
    With a layer norm's `statistics`, x is standardized first.
    """

    def gradient(item: Item, site: VectorSite, distance: Value) -> Value:
        if table is None or activation is None:
            return _gradient(site, dy, mask, activation)
        gain, offset = (site.entries(table[row, item.first_channel :]) for row in (1, 2))
        return activation_gradient(k, site.load(dy), fma(distance, gain, offset), activation)

    def products(item: Item, sites: list[VectorSite], center: Value) -> Sequence[Value]:
        gradients, moment = [], None
        for site in sites:
            d = site.trim(
                standardized(site, x, statistics) if statistics else site.load(x) - center
            )
            g = gradient(item, site, d)
            moment = g * d if moment is None else fma(g, d, moment)
            gradients.append(g)
            if gated is not None:
                site.store(gated, g, streams=streams)
        assert moment is not None
        return add_up(gradients).to(F64), moment.to(F64)

    def means(item: Item, group: Index) -> View:
        return mean[item.first_channel + group * kind.period :]

    for item in items(k, x.shape, extent, kind):
        for totals in sum_by_channel(k, item, kind, partial(means, item), partial(products, item)):
            for i, total in enumerate(totals.sums):
                sums[item.part, i, item.first_channel + totals.channel].store(total, totals.used)
    if streams:
        k.fence()


@kernel
def find_gradient_coefficients(
    k: Kernel,
    sums: View | None,
    vectors: ChannelVectors,
    table: View | None,
    epsilon: Value,
    size: Value,
    bundle: int,
) -> None:
    """Fill `table` with each channel's gain and, given sums, the mean, drift and slope of dx.

    `dx = gain * (g - drift + (x - mean) * slope)`. `dscale` and `dshift` are written if there are
    `sums` to merge, and read otherwise.
    """
    mean, variance, scale, _, dscale, dshift = vectors
    padded = mean.shape[0] if table is None else table.shape[1]
    for c, count, real in channel_vectors(k, mean.shape[0], padded, bundle):
        r = inverse_deviation(variance[c].load(real).to(F64), epsilon)
        rows = [r if scale is None else r * scale[c].load(real).to(F64)]
        if sums is not None:
            total, moment = k.var(k.zeros(F64)), k.var(k.zeros(F64))
            for part in k.loop(sums.shape[0]):
                total.value += sums[part, 0, c].load(real)
                moment.value += sums[part, 1, c].load(real)
            for output, value in (dshift, total.value), (dscale, moment.value * r):
                if output is not None:
                    output[c].store(value.to(F32), real)
            found = [total.value, moment.value * r]
        else:
            found = [v[c].load(real).to(F64) for v in (dshift, dscale) if v is not None]
        if found:
            n = size.to(F64)
            rows += [mean[c].load(real), found[0] / n, -(found[1] * r / n)]
        if table is not None:
            store_columns(table[:, c:], rows, count, real)


@kernel
def apply_gradient(
    k: Kernel,
    dy: View,
    x: View | None,
    mask: Mask[View] | None,
    dx: View,
    dadd: View | None,
    addend: View | None,
    table: View,
    inner_scale: View | None,
    extent: ItemShape,
    *,
    kind: SweepKind,
    activation: Activation | None,
    by_row: bool,
    streams: int,
    backwards: bool,
) -> None:
    """Compute `dx`, with constant statistics if `x` is None. Outputs may overwrite `dy` or `x`.

    `addend` joins `dx`. With `by_row`, `table` has the statistics of a layer norm.
    """
    rows = [] if by_row else [table[i] for i in range(1 if x is None else 4)]
    rows += [inner_scale] if inner_scale else []
    for item in items(k, dy.shape, extent, kind, backwards=backwards):
        row_entries = None
        if by_row and x is not None:
            row_entries = partial(gradient_entries, k, item, kind, (dy, x, inner_scale, table))
        for site, (gain, *batch_terms) in elements(k, item, kind, rows, row_entries):
            value = g = _gradient(site, dy, mask, activation)
            if x is not None:
                mean, drift, slope, *scale = batch_terms
                level = fma(g, scale[0], -drift) if scale else g - drift
                value = fma(site.load(x) - mean, slope, level)
            value = fma(value, gain, site.load(addend)) if addend else value * gain
            site.store(dx, value, streams=streams)
            if dadd is not None:
                site.store(dadd, g, streams=streams)
    if streams:
        k.fence()


@kernel
def apply_mask(
    k: Kernel,
    dy: View,
    mask: Mask[View],
    dx: View,
    extent: ItemShape,
    *,
    kind: SweepKind,
    activation: Activation,
) -> None:
    """The gradient of the activation alone. `dx` may be `dy`."""
    for item in items(k, dy.shape, extent, kind):
        for site, _ in elements(k, item, kind, []):
            site.store(dx, _gradient(site, dy, mask, activation), streams=0)


def _gradient(
    site: VectorSite, dy: View, mask: Mask[View] | None, activation: Activation | None
) -> Value:
    if mask is None or activation is None:
        return site.load(dy)
    return gate(mask, site, site.load(dy), activation)


def backward_steps(
    sweep: Sweep,
    dy: Region,
    x: Region,
    dx: Region,
    vectors: ChannelVectors,
    epsilon: float,
    *,
    global_statistics: bool = False,
    dadd: Region | None = None,
    activation: Activation | None = None,
    mask: Mask[Region] | None = None,
    may_stream: bool = False,
) -> list[Step]:
    """The whole backward pass. `activation` and `mask` are the forward pass's, or both None."""
    table = sweep.new_table()
    needs_sums = vectors.dscale or vectors.dshift or not global_statistics
    sums = sweep.new_partials(2) if needs_sums else None
    steps = [
        gradient_coefficients_step(sweep, sums, vectors, table, epsilon),
        gradient_step(
            sweep,
            dy,
            None if global_statistics else x,
            dx,
            table,
            dadd=dadd,
            activation=activation,
            mask=mask,
            may_stream=may_stream,
        ),
    ]
    if sums is None:
        return steps
    centers, padding = vectors.mean, []
    if sweep.padded_channels > sweep.channels:
        centers = temporary((sweep.padded_channels,), FLOAT32)
        padding = reorder_steps(vectors.mean, centers[: sweep.channels], sweep.target)
    summing = sums_step(sweep, dy, x, centers, sums, activation=activation, mask=mask)
    return padding + sweep.chain([summing, *steps])


def sums_step(
    sweep: Sweep,
    dy: Region,
    x: Region,
    mean: Region,
    sums: Region,
    *,
    activation: Activation | None = None,
    mask: Mask[Region] | None = None,
    table: Region | None = None,
    gated: Region | None = None,
    statistics: Region | None = None,
    may_stream: bool = False,
) -> Step:
    """A step of `take_sums`. `mean` has an entry for each padded channel."""
    step = take_sums(
        sweep.shaped(dy),
        sweep.shaped(x),
        mask,
        table,
        gated and sweep.shaped(gated),
        statistics and sweep.by_row(statistics, 2),
        mean,
        sums,
        sweep.item,
        kind=sweep.kind_for(dy, x),
        activation=activation,
        streams=sweep.streamed_lanes([gated], [dy]) if may_stream and gated else 0,
    )
    return sweep.per_item(step)


def gradient_coefficients_step(
    sweep: Sweep, sums: Region | None, vectors: ChannelVectors, table: Region | None, epsilon: float
) -> Step:
    step = find_gradient_coefficients(
        sums, vectors, table, float(epsilon), sweep.channel_size, sweep.merged_at_once
    )
    return sweep.per_merge(step, sums)


def gradient_step(
    sweep: Sweep,
    dy: Region,
    x: Region | None,
    dx: Region,
    table: Region,
    *,
    by_row: bool = False,
    inner_scale: Region | None = None,
    addend: Region | None = None,
    dadd: Region | None = None,
    activation: Activation | None = None,
    mask: Mask[Region] | None = None,
    may_stream: bool = False,
) -> Step:
    """A step of `apply_gradient`. Without `x`, the statistics are constants."""
    step = apply_gradient(
        sweep.shaped(dy),
        x and sweep.shaped(x),
        mask,
        sweep.shaped(dx),
        dadd and sweep.shaped(dadd),
        addend and sweep.shaped(addend),
        sweep.by_row(table, 2) if by_row else table,
        inner_scale,
        sweep.item,
        kind=sweep.kind,
        activation=activation,
        by_row=by_row,
        streams=sweep.streamed_lanes([dx, dadd], [dy, x, addend]) if may_stream else 0,
        backwards=sweep.goes_backwards,
    )
    return sweep.per_item(step)


def mask_step(
    sweep: Sweep, dy: Region, mask: Mask[Region], dx: Region, activation: Activation
) -> Step:
    tensors = sweep.shaped(dy), mask, sweep.shaped(dx)
    return sweep.per_item(apply_mask(*tensors, sweep.item, kind=sweep.kind, activation=activation))
