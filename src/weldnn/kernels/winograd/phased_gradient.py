"""A strided weight gradient as several of stride 1, each for the taps that lie a stride apart.

Winograd's stacked matrices would do it in one, but with three times as many sums to keep in cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from weldnn.core.conv import ConvProblem
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.kernels.common.schedule import Algorithm, Declined, GradientSchedule
from weldnn.kernels.conv.direct_gradient import DirectGradient
from weldnn.kernels.movement.adjacent import with_adjacent_channels
from weldnn.kernels.movement.reorder import reorder_steps
from weldnn.kernels.winograd.gradient import (
    WinogradGradient,
    beats_direct,
    schedule_winograd_gradient,
)
from weldnn.runtime import Region, Step, temporary


class _Piece(NamedTuple):
    cells: tuple[slice, ...]
    taps: tuple[slice, ...]
    schedule: DirectGradient | WinogradGradient


@dataclass(frozen=True)
class PhasedGradient(GradientSchedule):
    pieces: Sequence[_Piece]
    is_winograd = True

    @property
    def name(self) -> str:
        kinds = (piece.schedule.name.removesuffix(" weight gradient") for piece in self.pieces)
        return f"{' and '.join(dict.fromkeys(kinds))} weight gradient, by phases"

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        steps: list[Step] = []
        dy, x = (with_adjacent_channels(image, steps, self.target) for image in (dy, x))
        ordered = dst.move_axis(1, -1)
        result = ordered if ordered.has_adjacent_last_axis else temporary(ordered.shape, dst.dtype)
        for cells, taps, schedule in self.pieces:
            steps += schedule.steps(dy, x[:, *cells], result[:, *taps].move_axis(-1, 1))
        return steps if result is ordered else steps + reorder_steps(result, ordered, self.target)


def schedule_phased_gradient(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> PhasedGradient | Declined:
    whole, pieces = problem.window, []
    if max(whole.dilation, default=0) != 1 or min(whole.size) < 2 or max(whole.stride) != 2:
        return Declined("it takes stride 1, or stride 2 without dilation")
    for chosen in product(*(_phases(whole, axis) for axis in range(whole.rank))):
        cells, taps, fields = zip(*chosen, strict=True)
        phase = problem._replace(window=Window(*zip(*fields, strict=True)))
        winograd = schedule_winograd_gradient(phase, target, algorithm)
        schedule = DirectGradient(phase, target) if isinstance(winograd, Declined) else winograd
        pieces.append(_Piece(cells, taps, schedule))
    has_winograd = any(piece.schedule.is_winograd for piece in pieces)
    cycles = sum(piece.schedule.cycles for piece in pieces)
    if has_winograd and beats_direct(cycles, problem, target, algorithm):
        return PhasedGradient(problem, target, pieces)
    return Declined("the direct kernel is about as quick")


def _phases(window: Window, axis: int) -> Iterator[tuple[slice, slice, tuple[int, ...]]]:
    """Yield each phase's input cells, its taps, and the fields of its window along `axis`."""
    size, kernel, stride, _, before, _ = (field[axis] for field in window)
    for first_tap in range(min(stride, kernel)):
        shift, first_cell = divmod(first_tap - before, stride)
        cells, taps = len(range(first_cell, size, stride)), len(range(first_tap, kernel, stride))
        after = window.output[axis] + taps - 1 - cells + shift
        fields = cells, taps, 1, 1, -shift, after
        yield slice(first_cell, None, stride), slice(first_tap, None, stride), fields
