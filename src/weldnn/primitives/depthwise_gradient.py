"""Schedules the weight gradient of groups that are narrower than a vector."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.kernels.depthwise import Groups
from weldnn.kernels.depthwise_gradient import sum_narrow_gradient
from weldnn.kernels.windows import Sliding
from weldnn.primitives.adjacent import as_rows, with_adjacent_channels
from weldnn.primitives.outer_products import (
    MOST_CHUNKS,
    add_shares,
    by_tap,
    equal_share,
    in_shares,
    summed_shares,
)
from weldnn.primitives.schedule import padding_run, viewed
from weldnn.runtime import Region, Step, scratch

_RUN = 16  # pixels whose windows are looked up at once
_LEAST_SHARE, _ENOUGH_SHARES = 128, 32
_MOST_TILE_TAPS = 9


class NarrowGradient(NamedTuple):
    name: str
    problem: ConvProblem
    groups: Groups
    target: Target

    @property
    def sums_shape(self) -> Shape:
        return self.problem.window.taps, self.problem.group_inputs, self.problem.out_channels

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        _, problem, _, target = self
        window, pixels = problem.window, problem.pixels
        steps: list[Step] = []
        dy, x = as_rows(dy, steps, target), with_adjacent_channels(x, steps, target)
        wanted = min(pixels // _LEAST_SHARE, _ENOUGH_SHARES)
        share = equal_share(pixels, max(wanted, ceil_div(pixels, MOST_CHUNKS * _RUN)))
        make_step = partial(self._step, window, in_shares(dy, share), x, first=True)
        shares = ceil_div(pixels, share)
        return steps + summed_shares(make_step, shares, self.sums_shape, by_tap(dst), target)

    def band_step(
        self, window: Window, dy: Region, x: Region, sums: Region, *, first: bool
    ) -> Step:
        rows = viewed(dy, dy.shape[0], math.prod(window.output), dy.shape[-1])
        return self._step(window, rows, x, sums, first=first)

    def finish_steps(self, sums: Region, dst: Region) -> list[Step]:
        return add_shares(sums, by_tap(dst), self.target)

    def _step(self, window: Window, dy: Region, x: Region, sums: Region, *, first: bool) -> Step:
        shares, share, _ = dy.shape
        row = math.prod(window.output[1:])
        lead = ceil_div(_RUN, row)
        step = sum_narrow_gradient(
            dy,
            x,
            sums,
            int(not first),
            Sliding.of(window, padding_run(self.problem.in_channels)),
            (x.shape[0], *window.output),
            scratch((_RUN, window.taps), np.int64),
            (lead * row, lead * window.stride[0] * x.strides[1]),
            kernel_size=window.kernel,
            fresh_taps=_fresh_taps(window),
            tile_taps=next(n for n in range(_MOST_TILE_TAPS, 0, -1) if window.taps % n == 0),
            groups=self.groups,
        )
        return step.over(shares, cycles=share * sums[0].size / self.target.lanes)


def _fresh_taps(window: Window) -> tuple[int, ...]:
    """The last ones on each axis, as many as its stride. Earlier windows have read the others."""
    fresh = [
        number
        for number, tap in enumerate(np.ndindex(*window.kernel))
        if all(t + s >= taps for t, s, taps in zip(tap, window.stride, window.kernel, strict=True))
    ]
    return tuple(fresh[-_MOST_TILE_TAPS:])
