"""Schedules the weight gradient by Winograd's method."""

import math
from typing import NamedTuple

from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div, round_up
from weldnn.core.target import LINE_FLOATS, Target
from weldnn.kernels.winograd import CHANNELS_AT_ONCE, Axes, Tiles
from weldnn.kernels.winograd_gradient import sum_winograd_gradient
from weldnn.primitives.adjacent import with_adjacent_channels
from weldnn.primitives.outer_products import (
    Limits,
    cut_sum,
    lookahead_table,
    spread_scratch,
    summed_shares,
)
from weldnn.primitives.schedule import Declined, padding_run
from weldnn.primitives.winograd import (
    planar_image,
    planar_window,
    schedule_winograd,
    tile_grid,
    winograd_name,
)
from weldnn.runtime import Region, Step

_LIMITS = Limits(rows=128, columns=64, chunk=64, share=192)
_TRANSFORM_CYCLES = 9  # for each cache line that enters or leaves the product


class WinogradGradient(NamedTuple):
    problem: ConvProblem
    axes: Axes
    target: Target

    @property
    def name(self) -> str:
        return f"{winograd_name(self.axes)} weight gradient"

    @property
    def grid(self) -> tuple[int, int, int]:
        return tile_grid(self.problem.batch, planar_window(self.problem.window), self.axes)

    @property
    def cycles(self) -> float:
        """An estimate for one core. Each block transforms its own channels."""
        problem, (tall, wide), target = self
        tiles, outputs, inputs = math.prod(self.grid), problem.out_channels, problem.in_channels
        multiplying = tiles * outputs * ceil_div(inputs, target.lanes) / target.fma_rate
        entering = 2 + ceil_div(inputs, LINE_FLOATS) * ceil_div(outputs, _LIMITS.rows)
        entering += ceil_div(outputs, LINE_FLOATS) * ceil_div(inputs, _LIMITS.columns)
        lines = tiles * entering + outputs * ceil_div(inputs, LINE_FLOATS)
        return tall.size * wide.size * (multiplying + lines * _TRANSFORM_CYCLES)

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        problem, axes, target = self
        window, outputs, inputs = (
            planar_window(problem.window),
            problem.out_channels,
            problem.in_channels,
        )
        cut = cut_sum(math.prod(self.grid), outputs, inputs, 1, _LIMITS, target)
        steps: list[Step] = []
        images = [with_adjacent_channels(image, steps, target) for image in (dy, x)]
        positions = [axis.size for axis in axes]
        pixels = cut.chunk * math.prod(axis.outputs for axis in axes)
        # Two spare cells go one to each end of an axis, where each saves a product.
        spare = zip(self.grid[1:], axes, window.output, window.dilation, strict=True)
        margins = [int(d == 1 and n * axis.outputs - size > 1) for n, axis, size, d in spare]

        def make_step(shares: Region) -> Step:
            step = sum_winograd_gradient(
                *map(planar_image, images),
                shares,
                cut.blocking,
                Tiles(self.grid, (window.dilation[0], window.dilation[1])),
                window.before,
                margins,
                spread_scratch(*positions, cut.chunk, round_up(cut.block_rows, target.lanes)),
                spread_scratch(*positions, cut.chunk, cut.block_columns),
                spread_scratch(*positions, cut.block_rows, cut.block_columns),
                lookahead_table(cut, pixels, taps=window.taps),
                padding_run(CHANNELS_AT_ONCE),
                axes=axes,
                tiling=cut.tiling,
            )
            return step.over(cut.items, cycles=self.cycles / cut.items)

        shape = (outputs, *window.kernel, inputs)
        return steps + summed_shares(make_step, cut.shares, shape, dst.move_axis(1, -1), target)


def schedule_winograd_gradient(
    problem: ConvProblem, target: Target, outputs: int
) -> WinogradGradient | Declined:
    """It has the tiles of the forward pass."""
    if max(problem.window.stride, default=1) > 1 or problem.groups > 1 or problem.window.rank > 2:
        return Declined("it takes stride 1, one group and up to two spatial axes")
    forward = schedule_winograd(problem, target, outputs)
    return (
        forward
        if isinstance(forward, Declined)
        else WinogradGradient(problem, forward.axes, target)
    )
