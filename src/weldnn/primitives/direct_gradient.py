"""Schedules the general kernel for weight gradients: any convolution, and dense layers."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.kernels.weight_gradient import Windows, sum_weight_gradient
from weldnn.kernels.windows import Sliding
from weldnn.primitives.adjacent import as_rows, with_adjacent_channels
from weldnn.primitives.outer_products import (
    Cut,
    Limits,
    add_shares,
    cut_sum,
    following,
    in_shares,
    lookahead_table,
    spread_scratch,
    summed_shares,
)
from weldnn.primitives.schedule import padding_run, viewed
from weldnn.runtime import Region, Step

_LIMITS = Limits(rows=512, columns=128, chunk=64, share=1024)
_CROWDED = 128  # rows a multiple of this apart would compete for a few sets of L1
_COPY_CYCLES = 8  # for each vector of inputs


class DirectGradient(NamedTuple):
    problem: ConvProblem
    target: Target

    @property
    def name(self) -> str:
        window = self.problem.window
        kind = "dense" if not window.rank else "1×1" if window.taps == 1 else "direct"
        return f"{kind} weight gradient"

    @property
    def cycles(self) -> float:
        """An estimate for one core."""
        groups, outputs, columns = self.sums_shape
        vectors = self.problem.pixels * groups * ceil_div(columns, self.target.lanes)
        return vectors * (outputs / self.target.fma_rate + _COPY_CYCLES)

    @property
    def sums_shape(self) -> Shape:
        problem = self.problem
        return problem.groups, problem.group_outputs, problem.window.taps * problem.group_inputs

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        window, target = self.problem.window, self.target
        cut = self._cut(self.problem.pixels)
        steps: list[Step] = []
        slides = True
        dy = in_shares(as_rows(dy, steps, target), cut.share)
        x = with_adjacent_channels(x, steps, target)
        if window.is_pointwise and (rows := x.reshape(self.problem.pixels, x.shape[-1])):
            x, slides = in_shares(rows, cut.share), False
        make_step = partial(self._step, cut, window, dy, x, slides=slides, first=True)
        ordered = dst.move_axis(1, -1)
        return steps + summed_shares(make_step, cut.shares, self.sums_shape, ordered, target)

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
        images, pixels = dy.shape[0], dy[0].size // dy.shape[-1]
        cut = self._cut(pixels)._replace(shares=images, share=pixels)
        slides = not window.is_pointwise
        x = x if slides else viewed(x, images, pixels, x.shape[-1])
        dy = viewed(dy, images, pixels, dy.shape[-1])
        return self._step(
            cut, window, dy, x, sums, slides=slides, first=first, upcoming=[*map(following, banded)]
        )

    def finish_steps(self, sums: Region, dst: Region) -> list[Step]:
        return add_shares(sums, dst.move_axis(1, -1), self.target)

    def _cut(self, pixels: int) -> Cut:
        groups, outputs, columns = self.sums_shape
        return cut_sum(pixels, outputs, columns, groups, _LIMITS, self.target)

    def _step(
        self,
        cut: Cut,
        window: Window,
        dy: Region,
        x: Region,
        sums: Region,
        *,
        slides: bool,
        first: bool,
        upcoming: Sequence[Region] = (),
    ) -> Step:
        groups, outputs, _ = self.sums_shape
        inputs, lanes = self.problem.group_inputs, self.target.lanes
        whole = window.with_leading_axis(self.problem.batch)
        windows = Windows(Sliding.of(whole, padding_run(inputs)), whole.kernel, whole.output)
        patches = spread_scratch(cut.chunk, cut.block_columns + lanes)
        runs = ceil_div(cut.block_columns, inputs) + 2
        step = sum_weight_gradient(
            dy.split_axis(-1, groups, outputs),
            x.split_axis(-1, groups, inputs),
            sums,
            int(not first),
            cut.blocking,
            self.problem._replace(window=window).pixels,
            patches if slides or inputs % lanes or x.strides[-2] % _CROWDED == 0 else None,
            None
            if sums.shape[-1] % lanes == 0
            else spread_scratch(cut.block_rows, cut.block_columns),
            lookahead_table(cut, cut.chunk, runs=runs, upcoming=upcoming),
            upcoming,
            windows if slides else None,
            tiling=cut.tiling,
        )
        cycles = cut.share * cut.block_rows * cut.block_columns / lanes / 2
        return step.over(groups * cut.items, cycles=cycles)
