"""Schedules the kernel for groups narrower than a vector."""

import math
from typing import NamedTuple

import numpy as np

from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.kernels.depthwise import Groups, Strip, convolve_narrow
from weldnn.kernels.windows import Sliding
from weldnn.primitives.schedule import (
    ConvOperands,
    Declined,
    PanelPacking,
    padding_run,
    panel_packing,
    viewed,
)
from weldnn.runtime import Step, scratch

_MOST_UNROLLED_TAPS = 7


class Narrow(NamedTuple):
    name: str
    packing: PanelPacking
    groups: Groups
    target: Target

    def steps(self, problem: ConvProblem, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        src, packed, bias, add, dst = operands
        window, width = problem.window, dst.shape[-2]
        taps = next(n for n in range(_MOST_UNROLLED_TAPS, 0, -1) if window.kernel[-1] % n == 0)
        # Eight sums hide the latency of FMA. Seven nearly do, and fit many more widths.
        pixels = min((8, 7), key=lambda count: ceil_div(width, count) * (count + 1))
        strip = Strip(pixels, taps, window.stride[-1], window.dilation[-1])
        lines = window.taps // taps
        step = convolve_narrow(
            src,
            viewed(packed, packed.shape[1], lines, taps, *packed.shape[-2:]),
            bias,
            add,
            dst,
            Sliding.of(window, padding_run(problem.in_channels)),
            scratch((lines, len(strip.columns)), np.int64),
            scratch((problem.out_channels,)),
            kernel_size=window.kernel,
            strip=strip,
            groups=self.groups,
            activation=problem.activation,
        )
        items = math.prod(dst.shape[:-2]) * ceil_div(width, pixels)
        return [step.over(items, cycles=pixels * packed.size / self.target.lanes)]


def schedule_narrow(problem: ConvProblem, target: Target) -> Narrow | Declined:
    inputs, outputs = problem.group_inputs, problem.group_outputs
    per_vector = target.lanes // max(inputs, outputs)
    if problem.groups == 1 or per_vector < 2 or not problem.window.rank:
        return Declined("it takes images in groups of which two fit a vector")
    axes = (*range(2, 2 + problem.window.rank), 1)
    packing = panel_packing(problem.weight_shape, 1, per_vector * outputs, target.lanes, axes)
    groups = Groups(inputs, outputs, per_vector, problem.groups % per_vector)
    return Narrow("depthwise" if inputs == 1 else "narrow groups", packing, groups, target)
