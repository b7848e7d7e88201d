"""Chooses how to run a transposed convolution, which is also the data gradient."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from weldnn.core.conv import ConvProblem
from weldnn.core.errors import ArgumentError
from weldnn.core.integers import round_up
from weldnn.core.target import Target
from weldnn.kernels.depthwise_transposed import gather_depthwise
from weldnn.kernels.pool import VECTORS
from weldnn.kernels.pool_gradient import Axis
from weldnn.primitives.adjacent import with_adjacent_channels
from weldnn.primitives.data_gradient import DataGradient
from weldnn.primitives.reorder import reorder_steps
from weldnn.primitives.schedule import PanelPacking, panel_packing, viewed
from weldnn.runtime import Region, Step, scratch, temporary


class StridedDepthwise(NamedTuple):
    """It offers what `DataGradient` does."""

    problem: ConvProblem
    target: Target
    name: str = "transposed depthwise, one pass"
    runs_by_rows: bool = True

    @property
    def packings(self) -> list[PanelPacking]:
        width = round_up(self.problem.groups, self.target.lanes)
        axes = (*range(2, 2 + self.problem.window.rank), 1)
        return [panel_packing(self.problem.weight_shape, 1, width, width, axes)]

    def steps(
        self,
        src: Region,
        packed: Sequence[Region],
        bias: Region | None,
        add: Region | None,
        dst: Region,
        rounds: int = 1,
    ) -> list[Step]:
        if not dst.size:
            return []
        window, channels, target = self.problem.window, self.problem.groups, self.target
        steps: list[Step] = []
        result = dst if dst.has_adjacent_last_axis else temporary(dst.shape)
        step = gather_depthwise(
            with_adjacent_channels(src, steps, target),
            viewed(packed[0], window.taps, packed[0].shape[-1]),
            *(r and with_adjacent_channels(r, steps, target) for r in (bias, add)),
            result,
            window.before,
            scratch((window.taps, 2), np.int64),
            axes=tuple(map(Axis, window.kernel, window.stride, window.dilation)),
            last_channels=channels % (VECTORS * target.lanes),
            activation=self.problem.activation,
        )
        cycles = (1 + window.taps / math.prod(window.stride)) * (8 + 2 * channels / target.lanes)
        steps.append(step.over(dst.size // channels, cycles=cycles))
        return steps if result is dst else steps + reorder_steps(result, dst, target)


def choose_data_gradient(
    problem: ConvProblem, target: Target, algorithm: str = "auto"
) -> DataGradient | StridedDepthwise:
    """`problem` is the forward convolution. An algorithm that cannot run it counts as "auto"."""
    is_depthwise = 1 < problem.groups == problem.in_channels == problem.out_channels
    if is_depthwise and math.prod(problem.window.stride) > 1:
        return StridedDepthwise(problem, target)
    with suppress(ArgumentError):
        return DataGradient(problem, target, algorithm)
    return DataGradient(problem, target)
