"""Chooses how to compute a weight gradient: a pure function of the problem and the target."""

import math
from typing import NamedTuple, Protocol

from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.kernels.weight_gradient import Windows, sum_weight_gradient
from weldnn.kernels.windows import Sliding
from weldnn.primitives.adjacent import as_rows, with_adjacent_channels
from weldnn.primitives.depthwise import Narrow, schedule_narrow
from weldnn.primitives.depthwise_gradient import NarrowGradient
from weldnn.primitives.first_layer_gradient import schedule_first_layer_gradient
from weldnn.primitives.outer_products import (
    Limits,
    cut_sum,
    lookahead_table,
    spread_scratch,
    summed_shares,
)
from weldnn.primitives.row_sums import zero_steps
from weldnn.primitives.schedule import Declined, padding_run
from weldnn.primitives.winograd_gradient import WinogradGradient, schedule_winograd_gradient
from weldnn.runtime import Region, Step

_LIMITS = Limits(rows=512, columns=256, chunk=64, share=1024)
WINOGRAD_TILES = {
    "auto": [(6, 6), (6, 4), (4, 4)],
    "direct": [],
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
                spread_scratch(cut.chunk, cut.block_columns + target.lanes),
                spread_scratch(cut.block_rows, cut.block_columns),
                lookahead_table(cut, cut.chunk, runs=ceil_div(cut.block_columns, inputs) + 2),
                window
                and Windows(Sliding.of(window, padding_run(inputs)), window.kernel, window.output),
                tiling=cut.tiling,
            )
            cycles = cut.share * cut.block_rows * cut.block_columns / target.lanes / 2
            return step.over(groups * cut.items, cycles=cycles)

        shape = (groups, outputs, columns)
        return steps + summed_shares(make_step, cut.shares, shape, dst.move_axis(1, -1), target)
