"""Batch normalization as a whole program, for tensors that lie in any way."""

import math
from collections.abc import Mapping

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.integers import ceil_div
from weldnn.core.layout import Layout
from weldnn.core.norm import NormProblem
from weldnn.core.target import CACHE_LINE, Target
from weldnn.jit.host import active_target
from weldnn.kernels.norm_mask import Mask, move_tails
from weldnn.primitives.cache import cached
from weldnn.primitives.layouts import Placement, Staging, Stored
from weldnn.primitives.norm_steps import Sweep, backward_steps, forward_steps
from weldnn.primitives.verbose import log_primitive
from weldnn.runtime import Program, Region, Step, external, temporary
from weldnn.runtime.memory import address_of

_OUTPUTS = ("y", "dx", "dadd")
_CYCLIC_CHANNELS = (1, 2, 3, 4, 6, 8, 12, 16)
"""So few channels repeat within four vectors, on any processor."""


def run_norm(
    problem: NormProblem, placements: Mapping[str, Placement], arrays: Mapping[str, Array]
) -> None:
    """Run on arrays that have been checked, and of which no output overlaps another partly.

    The tensors are those in `placements`: x, add, y, dy, dx and dadd. The other arrays are
    contiguous: the workspace, and the vectors mean, variance, scale, shift, dscale and dshift.
    """
    if 0 in problem.shape:
        for name in {"dscale", "dshift"} & arrays.keys():
            arrays[name].fill(0)
        return
    addresses = {name: address_of(array) for name, array in arrays.items()}
    written = [addresses[name] for name in _OUTPUTS if name in addresses]
    distinct = len(set(addresses.values())) == len(addresses)
    may_stream = distinct and not any(address % CACHE_LINE for address in written)
    norm_program(problem, placements, tuple(arrays), may_stream).run_at([*addresses.values()])


def norm_program(
    problem: NormProblem,
    placements: Mapping[str, Placement],
    names: tuple[str, ...],
    may_stream: bool,
) -> Program:
    """A program whose arrays are those of `names`, in order."""
    target = active_target()
    may_stream = may_stream and 4 * math.prod(problem.shape) > target.l3 // 2
    return cached(
        (problem, tuple(placements.items()), names, may_stream),
        lambda: _plan(problem, placements, names, may_stream, target),
    )


def choose_sweep(problem: NormProblem, target: Target) -> Sweep:
    """The shape of the sweep orders the workspace, so it follows from the problem alone."""
    batch, channels, *spatial = problem.shape
    pixels = math.prod(spatial)
    if block := problem.layout.block:
        return Sweep.over_blocks(batch, channels, pixels, block, target)
    if problem.layout is Layout.CHANNELS_FIRST and pixels > 1:
        return Sweep.over_blocks(batch, channels, pixels, 1, target)
    if channels in _CYCLIC_CHANNELS:
        return Sweep.over_blocks(1, channels, batch * pixels, channels, target)
    return Sweep.over_pixels(batch * pixels, channels, target)


def _plan(
    problem: NormProblem,
    placements: Mapping[str, Placement],
    names: tuple[str, ...],
    may_stream: bool,
    target: Target,
) -> Program:
    sweep, staging = choose_sweep(problem, target), Staging(problem.layout, target)
    outside = {name: external(problem.shape[1:2]) for name in names}
    inside = dict(outside)
    for name, placement in placements.items():
        tensor = Stored.external(problem.shape, placement)
        outside[name] = tensor.region
        inside[name] = staging.write(tensor) if name in _OUTPUTS else staging.read(tensor)
    mask, packing = None, list[Step]()
    if problem.workspace:
        outside["workspace"] = external((problem.workspace_bytes,), np.uint8)
        mask, packing = _packed_mask(sweep, outside["workspace"], packs=not problem.backward)
    statistics = [
        inside.get(name) or temporary(problem.shape[1:2]) for name in ("mean", "variance")
    ]
    if problem.backward:
        steps = packing + backward_steps(
            sweep,
            inside["dy"],
            inside["x"],
            inside["dx"],
            statistics[0],
            statistics[1],
            inside.get("scale"),
            inside.get("dscale"),
            inside.get("dshift"),
            problem.epsilon,
            global_statistics=problem.global_statistics,
            dadd=inside.get("dadd"),
            activation=problem.activation,
            mask=mask,
            may_stream=may_stream,
        )
    else:
        steps = forward_steps(
            sweep,
            inside["x"],
            inside["y"],
            statistics[0],
            statistics[1],
            inside.get("scale"),
            inside.get("shift"),
            problem.epsilon,
            global_statistics=problem.global_statistics,
            add=inside.get("add"),
            activation=problem.activation,
            mask=mask,
            may_stream=may_stream,
        )
        steps += packing
    reordered = [name for name, placement in placements.items() if placement is not problem.layout]
    log_primitive(
        problem,
        f"{target.isa}, {sweep.bundles} bundles of {sweep.bundle} channels in {sweep.parts} parts"
        + (f", reorders {' '.join(reordered)}" if reordered else ""),
    )
    return Program(staging.before + steps + staging.after, list(outside.values()))


def _packed_mask(
    sweep: Sweep, workspace: Region, *, packs: bool
) -> tuple[Mask[Region], list[Step]]:
    """Exactly one bit an element: the whole bytes of every row, and then their tails end to end.

    Rows that share a byte belong to different threads, so the tails pass through a byte each.
    """
    groups, rows, columns = sweep.shape
    lines, (whole, bits) = groups * rows, divmod(columns, 8)
    tails = temporary((lines if bits else 0,), np.uint8)
    mask = Mask(workspace.split_axis(0, groups, rows, whole), tails.split_axis(0, groups, rows))
    if not bits:
        return mask, []
    step = move_tails(tails, workspace[lines * whole :], bits, packs=packs)
    return mask, [step.over(ceil_div(lines, 8), cycles=30)]
