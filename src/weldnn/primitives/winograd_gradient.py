"""Schedules the weight gradient by Winograd's method."""

import math
from typing import NamedTuple

from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div, round_up
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.core.winograd import Matrix, Minimal
from weldnn.kernels.winograd_gradient import CHANNELS_AT_ONCE, Transforms, sum_winograd_gradient
from weldnn.primitives.adjacent import with_adjacent_channels
from weldnn.primitives.outer_products import (
    Limits,
    cut_sum,
    lookahead_table,
    spread_scratch,
    summed_shares,
)
from weldnn.primitives.schedule import Declined, padding_run
from weldnn.runtime import Region, Step

_LIMITS = Limits(rows=128, columns=64, chunk=64, share=192)
_TRANSFORM_CYCLES = 3  # for each vector that enters or leaves the product


class WinogradGradient(NamedTuple):
    name: str
    problem: ConvProblem
    axes: tuple[Transforms, Transforms]
    target: Target

    @property
    def grid(self) -> tuple[int, ...]:
        sizes = zip(_planar(self.problem.window).output, self.axes, strict=True)
        return tuple(ceil_div(size, axis.outputs) for size, axis in sizes)

    @property
    def cycles(self) -> float:
        """An estimate for one core."""
        _, problem, (tall, wide), target = self
        tiles, outputs = problem.batch * math.prod(self.grid), problem.out_channels
        vectors = ceil_div(problem.in_channels, target.lanes)
        entering = vectors * ceil_div(outputs, _LIMITS.rows) + 2
        entering += ceil_div(outputs, target.lanes) * ceil_div(problem.in_channels, _LIMITS.columns)
        transformed = tiles * entering + outputs * vectors
        each = tiles * outputs * vectors / 2 + transformed * _TRANSFORM_CYCLES
        return tall.products * wide.products * each

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        _, problem, axes, target = self
        window, outputs, inputs = _planar(problem.window), problem.out_channels, problem.in_channels
        cut = cut_sum(problem.batch * math.prod(self.grid), outputs, inputs, 1, _LIMITS, target)
        steps: list[Step] = []
        images = [with_adjacent_channels(image, steps, target) for image in (dy, x)]
        positions = [axis.products for axis in axes]

        def make_step(shares: Region) -> Step:
            step = sum_winograd_gradient(
                *(image if image.rank == 4 else image.new_axis(1) for image in images),
                shares,
                cut.blocking,
                self.grid,
                window.before,
                spread_scratch(*positions, cut.chunk, round_up(cut.block_rows, target.lanes)),
                spread_scratch(*positions, cut.chunk, cut.block_columns),
                spread_scratch(*positions, cut.block_rows, cut.block_columns),
                lookahead_table(cut, cut.chunk * axes[0].step * axes[1].step, taps=window.taps),
                padding_run(CHANNELS_AT_ONCE),
                axes=axes,
                tiling=cut.tiling,
            )
            return step.over(cut.items, cycles=self.cycles / cut.items)

        shape = (outputs, *window.kernel, inputs)
        return steps + summed_shares(make_step, cut.shares, shape, dst.move_axis(1, -1), target)


def schedule_winograd_gradient(
    problem: ConvProblem, target: Target, sizes: tuple[int, int]
) -> WinogradGradient | Declined:
    """`sizes` are those of the input tile, 4 or 6 on each axis."""
    if problem.window.rank not in {1, 2} or problem.groups > 1:
        return Declined("it takes one or two spatial axes and one group")
    window = _planar(problem.window)
    if {*window.stride, *window.dilation} != {1}:
        return Declined("it takes stride 1 and dilation 1")
    shapes = list(zip(window.kernel, sizes, strict=True))
    if window.taps == 1 or not all(taps % 2 and taps < size for taps, size in shapes):
        return Declined(f"a filter of {problem.window.kernel} does not suit its tiles")
    axes = [Minimal(1 if taps == 1 else size - taps + 1, taps) for taps, size in shapes]
    tall, wide = (
        Transforms(axis.input_matrix, _turned(axis.output_matrix), _turned(axis.filter_matrix), 1)
        for axis in axes
    )
    kinds = "×".join(dict.fromkeys(str(axis) for axis in axes if axis.taps > 1))
    return WinogradGradient(f"Winograd {kinds} weight gradient", problem, (tall, wide), target)


def _turned(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _planar(window: Window) -> Window:
    return window if window.rank == 2 else window.with_leading_axis(1)
