"""Plans a call of batch normalization, on tensors with any layout or strides."""

import ctypes
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from weldnn.api.cache import cached
from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import FLOAT32
from weldnn.core.integers import ceil_div
from weldnn.core.layout import Layout
from weldnn.core.norm import NormProblem
from weldnn.core.target import CACHE_LINE, Target
from weldnn.core.verbose import log_primitive
from weldnn.kernels.movement.layouts import LaidOut, Placement, Staging
from weldnn.kernels.norm.backward import backward_steps
from weldnn.kernels.norm.forward import ChannelVectors, forward_steps
from weldnn.kernels.norm.mask import Mask, move_tails
from weldnn.kernels.norm.sweep import Sweep, outgrows_cache
from weldnn.kernels.reduce.digest import digest_steps
from weldnn.runtime import Program, Region, Step, external, planning_target, temporary
from weldnn.runtime.assembly import Draft, Port, assemble
from weldnn.runtime.plan import FORWARD, Entry, Role

_OUTPUTS = ("y", "dx", "dadd")
_CYCLIC_CHANNELS = (1, 2, 3, 4, 6, 8, 12, 16)
"""So few channels repeat within four vectors, on any processor."""


class NormProgram:
    """A problem made ready for the arrays of `names`.

    The tensors are those in `placements`: x, add, y, dy, dx and dadd. The other arrays are
    contiguous: the workspace, the digests of a dense x, and the vectors mean, variance, scale,
    shift, dscale and dshift.
    """

    def __init__(
        self, problem: NormProblem, placements: Mapping[str, Placement], names: Iterable[str]
    ) -> None:
        self.problem, self.placements, self._names = problem, dict(placements), tuple(names)
        self._target = planning_target()
        self._is_large = outgrows_cache(4 * math.prod(problem.shape), self._target)
        self._outputs = [slot for slot, name in enumerate(self._names) if name in _OUTPUTS]
        self._programs: dict[bool, Program] = {}
        self.is_empty = 0 in problem.shape
        self.nbytes = 0 if self.is_empty else 2 * self._program(self._is_large).nbytes

    def run(self, addresses: Sequence[int]) -> None:
        """The addresses are those of `names`. No output overlaps another array in part."""
        if self.is_empty:
            for name, address in zip(self._names, addresses, strict=True):
                if name in {"dscale", "dshift"}:
                    ctypes.memset(address, 0, 4 * self.problem.shape[1])
            return
        may_stream = (
            self._is_large
            and len(set(addresses)) == len(addresses)
            and not any(addresses[slot] % CACHE_LINE for slot in self._outputs)
        )
        (self._programs.get(may_stream) or self._program(may_stream)).run_at(addresses)

    def _program(self, may_stream: bool) -> Program:
        program = _plan(self.problem, self.placements, self._names, may_stream, self._target)
        return self._programs.setdefault(may_stream, program)


def norm_program(
    problem: NormProblem, placements: Mapping[str, Placement], names: Iterable[str]
) -> NormProgram:
    key = problem, tuple(placements.items()), tuple(names)
    return cached(key, lambda: NormProgram(problem, placements, names))


@np.errstate(invalid="ignore", over="ignore")
def moving_average(average: ArrayLike, batch: ArrayLike, fraction: float) -> Array:
    """`fraction` weights the old value."""
    old, new = np.array((average, batch), np.float64)
    blend: Array = fraction * old + (1 - fraction) * new
    return blend.astype(np.float32)


@np.errstate(over="ignore")
def unbiased(variance: Array, shape: Shape) -> Array:
    """Bessel's correction, for data of `shape`. One value a channel has a variance of zero."""
    size = math.prod(shape) // max(len(variance), 1)
    return variance * (size / max(size - 1, 1))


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
    outside = {name: external(problem.shape[1:2], FLOAT32) for name in names}
    inside = dict(outside)
    for name, placement in placements.items():
        tensor = LaidOut.external(problem.shape, placement)
        outside[name] = tensor.region
        inside[name] = staging.write(tensor) if name in _OUTPUTS else staging.read(tensor)
    mask, packing = None, list[Step]()
    if problem.workspace:
        outside["workspace"] = external((problem.workspace_bytes,), np.uint8)
        mask, packing = _packed_mask(sweep, outside["workspace"], packs=not problem.backward)
    statistics = [
        inside.get(name) or temporary(problem.shape[1:2], FLOAT32) for name in ("mean", "variance")
    ]
    vectors = ChannelVectors(*statistics, *map(inside.get, ("scale", "shift", "dscale", "dshift")))
    if problem.backward:
        steps = packing + backward_steps(
            sweep,
            inside["dy"],
            inside["x"],
            inside["dx"],
            vectors,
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
            vectors,
            problem.epsilon,
            global_statistics=problem.global_statistics,
            add=inside.get("add"),
            activation=problem.activation,
            mask=mask,
            may_stream=may_stream,
        )
        steps += packing
    if "digests" in names:
        digesting, outside["digests"] = digest_steps([outside["x"]])
        steps += digesting
    reordered = [name for name, placement in placements.items() if placement is not problem.layout]
    log_primitive(
        problem,
        f"{target.isa}, {sweep.bundles} bundles of {sweep.bundle} channels in {sweep.parts} parts"
        + (f", reorders {' '.join(reordered)}" if reordered else ""),
    )
    ports = [Port(region, name, *_role(name, problem)) for name, region in outside.items()]
    steps, nbytes = staging.before + steps + staging.after, 4 * math.prod(problem.shape)
    entry = Entry("", "batch norm", problem.shape, nbytes=nbytes, steps=len(steps))
    return Program.load(assemble({FORWARD: Draft(steps, ports)}, entries=[entry]))


def _role(name: str, problem: NormProblem) -> tuple[Role, bool]:
    """A slot's role, and whether it is an output."""
    if name in {"mean", "variance", "workspace"}:
        is_given = problem.backward or (problem.global_statistics and name != "workspace")
        return Role.STATE, not is_given
    if name == "digests":
        return Role.STATE, True
    if name.startswith("d"):
        return Role.GRADIENT, name != "dy"
    return Role.ACTIVATION, name == "y"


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
