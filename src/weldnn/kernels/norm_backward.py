"""Batch normalization backward: the sums of each work item, their merging, and the gradient.

With g the gradient behind the activation and d = x - mean, over the n elements of a channel:

    dshift = Σ g        dscale = r Σ g d        dx = scale r (g - Σ g / n - d r² Σ g d / n)

where r = 1 / sqrt(variance + epsilon). Global statistics are constants: then dx = scale r g.
"""

from collections.abc import Sequence

from weldnn.core.activation import Activation
from weldnn.jit import F32, F64, Index, Kernel, Value, View, fma
from weldnn.kernels.norm_forward import inverse_deviation, store_columns
from weldnn.kernels.norm_mask import Mask, gate
from weldnn.kernels.norm_sweep import Cut, Form, Spot, channel_vectors, elements, items
from weldnn.kernels.norm_totals import add_up, sum_by_channel
from weldnn.runtime import kernel


@kernel
def take_sums(
    k: Kernel,
    dy: View,
    x: View,
    mask: Mask[View] | None,
    gated: View | None,
    mean: View,
    sums: View,
    cut: Cut,
    *,
    form: Form,
    activation: Activation | None,
    streams: int,
) -> None:
    """`sums` is [part, 2, channel]: Σ g and Σ g d. `gated` gets g, and may be `dy`."""

    def products(spots: list[Spot], center: Value) -> Sequence[Value]:
        gradients, moment = [], None
        for spot in spots:
            g, d = _gradient(spot, dy, mask, activation), spot.trim(spot.load(x) - center)
            moment = g * d if moment is None else fma(g, d, moment)
            gradients.append(g)
            if gated is not None:
                spot.store(gated, g, streams=streams)
        assert moment is not None
        return add_up(gradients).to(F64), moment.to(F64)

    def means(group: Index) -> View:
        return mean[group * form.period :]

    for item in items(k, x.shape, cut, form):
        for totals in sum_by_channel(k, item, form, means, products):
            for i, total in enumerate(totals.sums):
                sums[item.part, i, totals.channel].store(total, totals.used)
    if streams:
        k.fence()


@kernel
def find_gradient_coefficients(
    k: Kernel,
    sums: View | None,
    mean: View,
    variance: View,
    scale: View | None,
    dscale: View | None,
    dshift: View | None,
    table: View | None,
    epsilon: Value,
    size: Value,
    bundle: int,
) -> None:
    """Fill `table` with the gain of each channel and, if it has sums, its mean, drift and slope.

    `dscale` and `dshift` are written if there are `sums` to merge, and read otherwise.
    """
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
    table: View,
    cut: Cut,
    *,
    form: Form,
    activation: Activation | None,
    streams: int,
    backwards: bool,
) -> None:
    """Without `x`, the statistics are constants. `dx` and `dadd` may each be `dy` or `x`."""
    rows = [table[i] for i in range(1 if x is None else 4)]
    for item in items(k, dy.shape, cut, form, backwards=backwards):
        for spot, (gain, *batch_terms) in elements(k, item, form, rows):
            value = g = _gradient(spot, dy, mask, activation)
            if x is not None:
                mean, drift, slope = batch_terms
                value = fma(spot.load(x) - mean, slope, g - drift)
            spot.store(dx, value * gain, streams=streams)
            if dadd is not None:
                spot.store(dadd, g, streams=streams)
    if streams:
        k.fence()


@kernel
def apply_mask(
    k: Kernel, dy: View, mask: Mask[View], dx: View, cut: Cut, *, form: Form, activation: Activation
) -> None:
    """The gradient of the activation alone. `dx` may be `dy`."""
    for item in items(k, dy.shape, cut, form):
        for spot, _ in elements(k, item, form, []):
            spot.store(dx, _gradient(spot, dy, mask, activation), streams=0)


def _gradient(
    spot: Spot, dy: View, mask: Mask[View] | None, activation: Activation | None
) -> Value:
    if mask is None or activation is None:
        return spot.load(dy)
    return gate(mask, spot, spot.load(dy), activation)
