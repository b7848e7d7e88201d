"""Chooses how to compute a weight gradient: a pure function of the problem and the target."""

import math
from typing import NamedTuple, Protocol, runtime_checkable

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.primitives.depthwise import Narrow, schedule_narrow
from weldnn.primitives.depthwise_gradient import NarrowGradient
from weldnn.primitives.direct_gradient import DirectGradient
from weldnn.primitives.first_layer_gradient import schedule_first_layer_gradient
from weldnn.primitives.row_sums import zero_steps
from weldnn.primitives.schedule import Declined
from weldnn.primitives.winograd_gradient import WinogradGradient, schedule_winograd_gradient
from weldnn.runtime import Region, Step

WINOGRAD_TILES = {
    "auto": [(6, 6), (6, 4), (4, 4)],
    "direct": [],
    "winograd": [(6, 6), (6, 4), (4, 4)],
    "winograd_f4": [(6, 6)],
    "winograd_f2": [(4, 4)],
}
_WORTHWHILE = 0.9  # Winograd is less exact, so it has to win clearly
_LEAST_WINOGRAD_CYCLES = 50_000


class GradientSchedule(Protocol):
    @property
    def name(self) -> str: ...

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        """Images are (batch, *spatial, channels), and `dst` is shaped like the weight.

        All may have any strides.
        """


@runtime_checkable
class BandedGradient(GradientSchedule, Protocol):
    """A schedule that can also take its images a band of rows at a time, inside `fuse`."""

    @property
    def sums_shape(self) -> Shape: ...

    def band_step(
        self, window: Window, dy: Region, x: Region, sums: Region, *, first: bool
    ) -> Step:
        """Adds each image's band to its own `sums`, which are (batch, *sums_shape).

        The `first` band overwrites them. Items go through the images in order. The pixels of a
        band lie at one pitch, and have adjacent channels.
        """

    def finish_steps(self, sums: Region, dst: Region) -> list[Step]:
        """Adds up dense sums of (any number, *sums_shape)."""


def choose_weight_gradient(
    problem: ConvProblem, target: Target, algorithm: str = "auto"
) -> GradientSchedule:
    if not math.prod(problem.input_shape):
        return _Empty(target)
    candidates = [schedule_winograd_gradient(problem, target, t) for t in WINOGRAD_TILES[algorithm]]
    accepted = [candidate for candidate in candidates if isinstance(candidate, WinogradGradient)]
    best = min(accepted, key=lambda candidate: candidate.cycles, default=None)
    vectors = ceil_div(problem.window.taps * problem.in_channels, target.lanes)
    direct_cycles = problem.pixels * vectors * (problem.out_channels / 2 + 2)
    is_worthwhile = best and max(best.cycles, _LEAST_WINOGRAD_CYCLES) < _WORTHWHILE * direct_cycles
    if best and (is_worthwhile or algorithm != "auto"):
        return best
    if isinstance(narrow := schedule_narrow(problem, target), Narrow):
        return NarrowGradient(f"{narrow.name} weight gradient", problem, narrow.groups, target)
    if not isinstance(first := schedule_first_layer_gradient(problem, target), Declined):
        return first
    return DirectGradient(problem, target)


class _Empty(NamedTuple):
    target: Target
    name: str = "zeros"

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        return zero_steps(dst, self.target)
