"""Chooses how to compute a weight gradient: a pure function of the problem and the target."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div
from weldnn.core.target import CACHE_LINE, Target
from weldnn.core.window import Window
from weldnn.kernels.depthwise import Groups
from weldnn.kernels.depthwise_gradient import sum_narrow_gradient
from weldnn.kernels.weight_gradient import sum_weight_gradient
from weldnn.kernels.windows import Sliding
from weldnn.primitives.adjacent import as_rows, with_adjacent_channels
from weldnn.primitives.depthwise import Narrow, schedule_narrow
from weldnn.primitives.outer_products import (
    Cut,
    Limits,
    cut_sum,
    equal_share,
    spread_scratch,
    summed_shares,
)
from weldnn.primitives.reorder import reorder_steps
from weldnn.primitives.row_sums import zero_steps
from weldnn.primitives.schedule import padding_run
from weldnn.runtime import Region, Step, scratch, temporary

_LIMITS = Limits(rows=256, columns=256, chunk=96, share=1024)
_RUN = 16  # pixels whose windows a narrow kernel looks up at once
_MOST_TILE_TAPS = 9


class GradientSchedule(Protocol):
    @property
    def name(self) -> str: ...

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        """Images are (batch, *spatial, channels), and `dst` is shaped like the weight.

        All may have any strides.
        """


def choose_weight_gradient(
    problem: ConvProblem, target: Target, algorithm: str = "auto"
) -> GradientSchedule:
    if not math.prod(problem.input_shape):
        return _Empty(target)
    if isinstance(narrow := schedule_narrow(problem, target), Narrow):
        return _Narrow(f"{narrow.name} weight gradient", problem, narrow.groups, target)
    window = problem.window
    is_thin = problem.groups == 1 and problem.in_channels < target.lanes
    if is_thin and window.rank and window.kernel[-1] > 1 and window.dilation[-1] == 1:
        return _FirstLayer(problem, target)
    return _General(problem, target)


class _Empty(NamedTuple):
    target: Target
    name: str = "zeros"

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        return zero_steps(dst, self.target)


class _General(NamedTuple):
    problem: ConvProblem
    target: Target

    @property
    def name(self) -> str:
        window = self.problem.window
        kind = "dense" if not window.rank else "1×1" if window.taps == 1 else "direct"
        return f"{kind} weight gradient"

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        problem, target = self
        groups, outputs, inputs = problem.groups, problem.group_outputs, problem.group_inputs
        columns = problem.window.taps * inputs
        cut = cut_sum(problem.pixels, outputs, columns, groups, _LIMITS, target)
        steps: list[Step] = []
        dy, x = as_rows(dy, steps, target), with_adjacent_channels(x, steps, target)
        window: Window | None = problem.window.with_leading_axis(problem.batch)
        is_pointwise = columns == inputs and problem.window.output == problem.window.size
        if is_pointwise and not problem.window.is_padded:
            x, window = as_rows(x, steps, target), None

        def make_step(shares: Region) -> Step:
            step = sum_weight_gradient(
                dy.split_axis(-1, groups, outputs),
                x.split_axis(-1, groups, inputs),
                shares,
                cut.blocking,
                cut.blocks,
                spread_scratch(cut.chunk, cut.block_columns + target.lanes),
                spread_scratch(cut.block_rows, cut.block_columns),
                (_pace(cut, dy, cut.block_rows), _pace(cut, x, cut.block_columns)),
                window and Sliding.of(window, padding_run(inputs)),
                window.kernel if window else (),
                window.output if window else (),
                tiling=cut.tiling,
            )
            cycles = cut.share * cut.block_rows * cut.block_columns / target.lanes / 2
            return step.over(cut.shares * groups * math.prod(cut.blocks), cycles=cycles)

        shape = (groups, outputs, columns)
        return steps + summed_shares(make_step, cut.shares, shape, dst.move_axis(1, -1), target)


def _pace(cut: Cut, rows: Region, width: int) -> tuple[int, int]:
    """How the tiles of a chunk share out the prefetching of `width` columns of the next."""
    pitch, line = rows.strides[-2], CACHE_LINE // 4
    if width < pitch:
        return pitch, min(ceil_div(width, cut.chunk), line)
    tiles = cut.block_tiles * cut.block_columns // cut.tiling.panels.width
    per_term = min(ceil_div(pitch, tiles), line)
    return ceil_div(pitch * cut.chunk, tiles), per_term


class _FirstLayer(NamedTuple):
    """In a padded channels-last copy, a row of the filter lies over one run of elements."""

    problem: ConvProblem
    target: Target
    name: str = "first layer weight gradient"

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        window, channels = self.problem.window, self.problem.in_channels
        start, size = window.before[-1], window.size[-1]
        padded = temporary((*x.shape[:-2], start + size + max(window.after[-1], 0), channels))
        steps = [
            *zero_steps(padded.narrow(-2, 0, start), self.target),
            *reorder_steps(x, padded.narrow(-2, start, start + size), self.target),
            *zero_steps(padded.narrow(-2, start + size, padded.shape[-2]), self.target),
        ]
        count, run = window.output[-1], window.kernel[-1] * channels
        runs = padded.restrided(
            (*x.shape[:-2], count, run), (*padded.strides[:-2], window.stride[-1] * channels, 1)
        )
        last_axis = (count, 1, 1, 1, 0, 0)
        by_runs = Window(*((*old[:-1], new) for old, new in zip(window, last_axis, strict=True)))
        ordered = temporary(dst.move_axis(1, -1).shape)
        as_runs = ordered.restrided(
            (*ordered.shape[:-2], 1, run), (*ordered.strides[:-2], run, 1)
        ).move_axis(-1, 1)
        general = _General(self.problem._replace(in_channels=run, window=by_runs), self.target)
        steps += general.steps(dy, runs, as_runs)
        return steps + reorder_steps(ordered.move_axis(-1, 1), dst, self.target)


class _Narrow(NamedTuple):
    name: str
    problem: ConvProblem
    groups: Groups
    target: Target

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        _, problem, groups, target = self
        window, pixels = problem.window, problem.pixels
        steps: list[Step] = []
        dy, x = as_rows(dy, steps, target), with_adjacent_channels(x, steps, target)
        share = equal_share(pixels, max(min(pixels // 128, 32), ceil_div(pixels, 128 * _RUN)))
        shares = ceil_div(pixels, share)

        def make_step(sums: Region) -> Step:
            step = sum_narrow_gradient(
                dy,
                x,
                sums,
                share,
                Sliding.of(window, padding_run(problem.in_channels)),
                (problem.batch, *window.output),
                scratch((_RUN, window.taps), np.int64),
                kernel_size=window.kernel,
                tile_taps=next(n for n in range(_MOST_TILE_TAPS, 0, -1) if window.taps % n == 0),
                groups=groups,
            )
            return step.over(shares, cycles=share * dst.size / target.lanes)

        shape = (window.taps, problem.group_inputs, problem.out_channels)
        by_tap = dst.transpose(*range(2, dst.rank), 1, 0)
        return steps + summed_shares(make_step, shares, shape, by_tap, target)
