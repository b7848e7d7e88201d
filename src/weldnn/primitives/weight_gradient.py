"""Chooses how to compute a weight gradient: a pure function of the problem and the target."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.primitives.conv import LEAST_WINOGRAD_CYCLES, WINOGRAD_TILES, WORTHWHILE
from weldnn.primitives.depthwise import Narrow, schedule_narrow
from weldnn.primitives.depthwise_gradient import NarrowGradient
from weldnn.primitives.direct_gradient import DirectGradient
from weldnn.primitives.first_layer_gradient import schedule_first_layer_gradient
from weldnn.primitives.phased_gradient import PhasedGradient, Unphased
from weldnn.primitives.row_sums import zero_steps
from weldnn.primitives.schedule import Declined
from weldnn.primitives.winograd_gradient import WinogradGradient, schedule_winograd_gradient
from weldnn.runtime import Region, Step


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
        self,
        window: Window,
        dy: Region,
        x: Region,
        sums: Region,
        *,
        first: bool,
        banded: Sequence[Region] = (),
    ) -> Step:
        """Adds each image's band to its own `sums`, which are (batch, *sums_shape).

        The `first` band overwrites them. Items go through the images in order. The pixels of a
        band lie at one pitch, and have adjacent channels. `banded` has this band's rows of
        whatever images come from memory. The next band's are prefetched meanwhile.
        """

    def finish_steps(self, sums: Region, dst: Region) -> list[Step]:
        """Adds up dense sums of (any number, *sums_shape)."""


def choose_weight_gradient(
    problem: ConvProblem, target: Target, algorithm: str = "auto"
) -> GradientSchedule:
    if not math.prod(problem.input_shape):
        return _Empty(target)
    quickest = _quickest(problem, target, algorithm)
    if algorithm.startswith("winograd") and not isinstance(quickest, DirectGradient):
        return quickest
    if isinstance(narrow := schedule_narrow(problem, target), Narrow):
        return NarrowGradient(f"{narrow.name} weight gradient", problem, narrow.groups, target)
    first = schedule_first_layer_gradient(problem, target)
    return quickest if isinstance(first, Declined) else first


def _quickest(problem: ConvProblem, target: Target, algorithm: str) -> Unphased | PhasedGradient:
    direct = DirectGradient(problem, target)
    if not PhasedGradient.takes(problem.window):
        return _unphased(problem, target, algorithm)
    phased = PhasedGradient(problem, target, partial(_unphased, target=target, algorithm=algorithm))
    return phased if phased.has_winograd and _wins(phased.cycles, direct, algorithm) else direct


def _unphased(problem: ConvProblem, target: Target, algorithm: str) -> Unphased:
    candidates = [schedule_winograd_gradient(problem, target, n) for n in WINOGRAD_TILES[algorithm]]
    accepted = [candidate for candidate in candidates if isinstance(candidate, WinogradGradient)]
    best = min(accepted, key=lambda candidate: candidate.cycles, default=None)
    direct = DirectGradient(problem, target)
    return best if best and _wins(best.cycles, direct, algorithm) else direct


def _wins(cycles: float, direct: DirectGradient, algorithm: str) -> bool:
    is_worthwhile = max(cycles, LEAST_WINOGRAD_CYCLES) < WORTHWHILE * direct.cycles
    return is_worthwhile or algorithm != "auto"


class _Empty(NamedTuple):
    target: Target
    name: str = "zeros"

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        return zero_steps(dst, self.target)
