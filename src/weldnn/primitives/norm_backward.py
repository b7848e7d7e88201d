"""Batch normalization backward as steps, whole or piece by piece."""

import math

from weldnn.core.activation import Activation
from weldnn.kernels.norm_backward import (
    apply_gradient,
    apply_mask,
    find_gradient_coefficients,
    take_sums,
)
from weldnn.kernels.norm_mask import Mask
from weldnn.primitives.norm_sweep import Sweep
from weldnn.primitives.reorder import reorder_steps
from weldnn.runtime import Region, Step, temporary


def backward_steps(
    sweep: Sweep,
    dy: Region,
    x: Region,
    dx: Region,
    mean: Region,
    variance: Region,
    scale: Region | None,
    dscale: Region | None,
    dshift: Region | None,
    epsilon: float,
    *,
    global_statistics: bool = False,
    dadd: Region | None = None,
    activation: Activation | None = None,
    mask: Mask[Region] | None = None,
    may_stream: bool = False,
) -> list[Step]:
    """`activation` and `mask` come together, as the forward pass had them."""
    table = sweep.new_table()
    sums = sweep.new_partials(2) if dscale or dshift or not global_statistics else None
    steps = [
        gradient_coefficients_step(
            sweep, sums, mean, variance, scale, dscale, dshift, table, epsilon
        ),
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
    centers, padding = mean, []
    if sweep.padded_channels > sweep.channels:
        centers = temporary((sweep.padded_channels,))
        padding = reorder_steps(mean, centers[: sweep.channels], sweep.target)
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
    gated: Region | None = None,
    may_stream: bool = False,
) -> Step:
    """`mean` has an entry for each padded channel. `gated` gets what passed the mask."""
    step = take_sums(
        sweep.fold(dy),
        sweep.fold(x),
        mask,
        gated and sweep.fold(gated),
        mean,
        sums,
        sweep.cut,
        form=sweep.form_of(dy, x),
        activation=activation,
        streams=sweep.streamed_lanes([gated], [dy]) if may_stream and gated else 0,
    )
    return sweep.per_item(step)


def gradient_coefficients_step(
    sweep: Sweep,
    sums: Region | None,
    mean: Region,
    variance: Region,
    scale: Region | None,
    dscale: Region | None,
    dshift: Region | None,
    table: Region | None,
    epsilon: float,
) -> Step:
    size = math.prod(sweep.shape) // sweep.padded_channels
    step = find_gradient_coefficients(
        sums, mean, variance, scale, dscale, dshift, table, float(epsilon), size, sweep.bundle
    )
    return sweep.per_bundle(step, sums)


def gradient_step(
    sweep: Sweep,
    dy: Region,
    x: Region | None,
    dx: Region,
    table: Region,
    *,
    dadd: Region | None = None,
    activation: Activation | None = None,
    mask: Mask[Region] | None = None,
    may_stream: bool = False,
) -> Step:
    """Without `x`, the statistics are constants."""
    step = apply_gradient(
        sweep.fold(dy),
        x and sweep.fold(x),
        mask,
        sweep.fold(dx),
        dadd and sweep.fold(dadd),
        table,
        sweep.cut,
        form=sweep.form,
        activation=activation,
        streams=sweep.streamed_lanes([dx, dadd], [dy, x]) if may_stream else 0,
        backwards=sweep.goes_backwards,
    )
    return sweep.per_item(step)


def mask_step(
    sweep: Sweep, dy: Region, mask: Mask[Region], dx: Region, activation: Activation
) -> Step:
    tensors = sweep.fold(dy), mask, sweep.fold(dx)
    return sweep.per_item(apply_mask(*tensors, sweep.cut, form=sweep.form, activation=activation))
