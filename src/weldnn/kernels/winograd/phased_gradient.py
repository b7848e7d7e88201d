"""A strided weight gradient as several of stride 1, each for the taps that lie a stride apart.

Winograd's stacked matrices would do it in one, but with three times as many sums to keep in cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import Span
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


class _Phase(NamedTuple):
    cells: Sequence[Span]
    taps: Sequence[Span]
    problem: ConvProblem


@dataclass(frozen=True)
class PhasedGradient(GradientSchedule):
    pieces: Sequence[DirectGradient | WinogradGradient]
    """One for each of `_phases`, as chosen for the size class."""
    is_winograd = True

    @property
    def name(self) -> str:
        kinds = (piece.name.replace(" weight gradient", "") for piece in self.pieces)
        return f"{' and '.join(dict.fromkeys(kinds))} weight gradient, by phases"

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        steps: list[Step] = []
        dy, x = (with_adjacent_channels(image, steps, self.target) for image in (dy, x))
        ordered = dst.move_axis(1, -1)
        result = ordered if ordered.has_adjacent_last_axis else temporary(ordered.shape, dst.dtype)
        for piece, (cells, taps, problem) in zip(self.pieces, _phases(self.problem), strict=True):
            inputs, filters = x.spanned(1, *cells), result.spanned(1, *taps).move_axis(-1, 1)
            steps += replace(piece, problem=problem).steps(dy, inputs, filters)
        return steps if result is ordered else steps + reorder_steps(result, ordered, self.target)


def schedule_phased_gradient(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> PhasedGradient | Declined:
    whole, pieces = problem.window, []
    if max(whole.dilation, default=0) != 1 or min(whole.size) < 2 or max(whole.stride) != 2:
        return Declined("it takes stride 1, or stride 2 without dilation")
    for *_, phase in _phases(problem):
        winograd = schedule_winograd_gradient(phase, target, algorithm)
        pieces.append(DirectGradient(phase, target) if isinstance(winograd, Declined) else winograd)
    has_winograd = any(piece.is_winograd for piece in pieces)
    cycles = sum(piece.cycles for piece in pieces)
    if has_winograd and beats_direct(cycles, problem, target, algorithm):
        return PhasedGradient(problem, target, pieces)
    return Declined("the direct kernel is about as quick")


def _phases(problem: ConvProblem) -> Iterator[_Phase]:
    window = problem.window
    for chosen in product(*(_phases_along(window, axis) for axis in range(window.rank))):
        cells, taps, fields = zip(*chosen, strict=True)
        yield _Phase(cells, taps, problem._replace(window=Window(*zip(*fields, strict=True))))


def _phases_along(window: Window, axis: int) -> Iterator[tuple[Span, Span, tuple[int, ...]]]:
    """Yield each phase's input cells, its taps, and the fields of its window along `axis`."""
    size, kernel, stride, _, before, _ = (field[axis] for field in window)
    for first_tap in range(min(stride, kernel)):
        shift, first_cell = divmod(first_tap - before, stride)
        cells, taps = ceil_div(size - first_cell, stride), ceil_div(kernel - first_tap, stride)
        after = window.output[axis] + taps - 1 - cells + shift
        fields = cells, taps, 1, 1, -shift, after
        yield Span(first_cell, cells, stride), Span(first_tap, taps, stride), fields
