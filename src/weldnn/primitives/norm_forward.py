"""Batch normalization forward as steps, whole or piece by piece."""

from weldnn.core.activation import Activation
from weldnn.kernels.norm_forward import find_coefficients, merge_moments, normalize, take_moments
from weldnn.kernels.norm_mask import Mask
from weldnn.primitives.norm_sweep import Sweep
from weldnn.runtime import Region, Step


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
    return sweep.per_item(take_moments(sweep.fold(x), moments, sweep.cut, form=sweep.form_of(x)))


def merge_step(sweep: Sweep, moments: Region, merged: Region) -> Step:
    return sweep.per_bundle(merge_moments(moments, merged, sweep.bundle), moments)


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
        moments, mean, variance, scale, shift, table, float(epsilon), sweep.bundle
    )
    return sweep.per_bundle(step, moments)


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
        sweep.fold(x),
        add and sweep.fold(add),
        sweep.fold(y),
        mask,
        table,
        sweep.cut,
        form=sweep.form,
        activation=activation,
        streams=sweep.streamed_lanes([y], [x, add]) if may_stream else 0,
        backwards=sweep.goes_backwards,
    )
    return sweep.per_item(step)
