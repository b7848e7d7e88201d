"""The data gradient, which is also the transposed convolution, as forward convolutions.

There is one for each phase of the result, with stride 1 and some of the flipped, transposed taps.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from operator import methodcaller
from typing import NamedTuple

from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import DType
from weldnn.core.sizes.symbolic import Span, at_least
from weldnn.core.target import Target
from weldnn.core.transposed import Phase, phase_of, phases
from weldnn.core.window import Window
from weldnn.kernels.common.schedule import (
    Algorithm,
    ConvOperands,
    Declined,
    ImageSchedule,
    Pack,
    Packing,
    cycles_of_class,
)
from weldnn.kernels.conv.zero_fill import zero_fill_steps
from weldnn.kernels.movement.adjacent import dense_copy
from weldnn.kernels.movement.reorder import reorder_steps
from weldnn.runtime import Region, Step, temporary
from weldnn.runtime.regions import viewed


class PhasePacking(NamedTuple):
    """Packs one phase's taps of a weight that is (in, out / groups, *kernel)."""

    forward: Packing
    groups: int
    taps: tuple[Span, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.forward.shape

    def steps(
        self, weight: Region, gain: Region | None, packed: Region, *, target: Target
    ) -> list[Step]:
        taps = weight[:, :, *(span.as_slice for span in self.taps)]
        swapped = taps.split_axis(0, self.groups, taps.shape[0] // self.groups).move_axis(1, 2)
        shape = (self.groups * taps.shape[1], *swapped.shape[2:])
        if view := swapped.reshape(*shape):
            return self.forward.steps(view, gain, packed, target=target)
        copy = temporary(shape, weight.dtype)
        steps = reorder_steps(swapped, viewed(copy, *swapped.shape), target)
        return steps + self.forward.steps(copy, gain, packed, target=target)


Choose = Callable[[ConvProblem, Target, Algorithm], ImageSchedule | Declined]
"""Schedules a forward convolution."""


@dataclass(frozen=True)
class ByPhases(ImageSchedule):
    """One forward convolution for each phase. The epilogue of `problem` applies to the result."""

    pieces: Mapping[tuple[Phase, ...], ImageSchedule]
    """The forward schedules, keyed by their phase along each axis."""

    @property
    def name(self) -> str:
        names, count = dict.fromkeys(s.name for s in self.pieces.values()), len(self.pieces)
        return f"transposed {' and '.join(names)}" + f", {count} phases" * (count != 1)

    @property
    def is_winograd(self) -> bool:
        return any(schedule.is_winograd for schedule in self.pieces.values())

    @property
    def runs_on_bands(self) -> bool:
        """Not with a first-layer piece, which may need a copy of its input that a band lacks."""
        return all(s.runs_on_bands and not s.reads_planes for s in self.pieces.values())

    @property
    def input_dtype(self) -> DType | None:
        converts = all(schedule.input_dtype is None for schedule in self.pieces.values())
        return None if converts else self.problem.dtypes[0]

    @property
    def cycles(self) -> float:
        return sum(cycles_of_class(schedule) for schedule in self.pieces.values())

    @property
    def packed_dtype(self) -> DType:
        return self.problem.dtypes[1]

    @property
    def packings(self) -> list[Packing]:
        return [
            self._of_phase(packing, chosen)
            for chosen, schedule in self.pieces.items()
            for packing in schedule.packings
        ]

    def in_pairs(self) -> ImageSchedule | None:
        """Only with one phase, since each would stage the same inputs again."""
        if len(self.pieces) != 1:
            return None
        ((chosen, piece),) = self.pieces.items()
        paired = piece.in_pairs()
        return paired and replace(self, pieces={chosen: paired})

    def for_band(self, window: Window) -> ImageSchedule:
        """The band starts at a multiple of the stride, and has a row of each phase."""
        pieces = {}
        for (down, *others), schedule in self.pieces.items():
            own = phase_of(window, 0, down.taps)
            cells = down.cells._replace(length=at_least(own.cells.length, 1))
            chosen = own._replace(cells=cells), *others
            pieces[chosen] = schedule.for_band(_window_of(chosen))
        return replace(self, problem=self.problem._replace(window=window), pieces=pieces)

    def steps(self, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        remaining = iter(operands.packed)
        weights = {c: [next(remaining) for _ in s.packings] for c, s in self.pieces.items()}

        def run(chosen: tuple[Phase, ...], piece: ConvOperands) -> list[Step]:
            return self.pieces[chosen].steps(piece._replace(packed=weights[chosen]), rounds)

        return self._steps(operands, run)

    @property
    def packs_in_items(self) -> bool:
        return bool(self.pieces) and all(s.packs_in_items for s in self.pieces.values())

    def steps_that_pack(self, operands: ConvOperands, pack: Pack) -> list[Step]:
        def run(chosen: tuple[Phase, ...], piece: ConvOperands) -> list[Step]:
            return self.pieces[chosen].steps_that_pack(
                piece, lambda packing, packed: pack(self._of_phase(packing, chosen), packed)
            )

        return self._steps(operands, run)

    def _of_phase(self, packing: Packing, chosen: Sequence[Phase]) -> Packing:
        return PhasePacking(packing, self.problem.groups, tuple(phase.taps for phase in chosen))

    def _steps(
        self, operands: ConvOperands, run: Callable[[tuple[Phase, ...], ConvOperands], list[Step]]
    ) -> list[Step]:
        """`run` gives the steps of one piece, from its operands without weights."""
        (src, _, epilogue, dst), steps = operands, list[Step]()
        for chosen, schedule in self.pieces.items():
            cells = methodcaller("spanned", 1, *(phase.cells for phase in chosen))
            image = src.spanned(1, *(phase.sources for phase in chosen))
            image = image if schedule.reads(image) else dense_copy(image, steps, self.target)
            piece = ConvOperands(image, [], epilogue.with_add(cells), cells(dst))
            steps += run(chosen, piece) if piece.dst.size else []
        axes = range(self.problem.window.rank)
        reached = [[*dict.fromkeys(chosen[axis].cells for chosen in self.pieces)] for axis in axes]
        return steps + zero_fill_steps(epilogue, dst, reached)


def schedule_phases(
    problem: ConvProblem, target: Target, algorithm: Algorithm, *, choose: Choose
) -> ByPhases | Declined:
    """If some phase cannot use a forced algorithm, all phases choose as with "auto"."""
    swapped = problem._replace(in_channels=problem.out_channels, out_channels=problem.in_channels)
    pieces = {}
    for chosen in product(*(phases(problem.window, axis) for axis in range(problem.window.rank))):
        schedule = choose(swapped._replace(window=_window_of(chosen)), target, algorithm)
        if isinstance(schedule, Declined):
            if algorithm.is_forced:
                return schedule_phases(problem, target, Algorithm(), choose=choose)
            return schedule
        pieces[chosen] = schedule
    # A note that holds for only some phases would contradict the name.
    notes = [set(piece.notes) for piece in pieces.values()] or [set()]
    return ByPhases(problem, target, pieces, notes=tuple(sorted(set.intersection(*notes))))


def _window_of(chosen: Sequence[Phase]) -> Window:
    """The window of the forward convolution that computes these phases' cells."""
    return Window(
        size=tuple(phase.sources.length for phase in chosen),
        kernel=tuple(phase.taps.length for phase in chosen),
        stride=(1,) * len(chosen),
        dilation=tuple(phase.dilation for phase in chosen),
        before=tuple(phase.before for phase in chosen),
        after=tuple(phase.after for phase in chosen),
    )
