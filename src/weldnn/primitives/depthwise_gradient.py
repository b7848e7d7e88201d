"""Schedules the weight gradient of groups that are narrower than a vector."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div
from weldnn.core.target import CACHE_LINE, Target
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
    following,
    in_shares,
    summed_shares,
)
from weldnn.primitives.schedule import padding_run, viewed
from weldnn.runtime import Region, Step, scratch

_RUN = 16  # pixels whose windows are looked up at once
_LEAST_SHARE, _ENOUGH_SHARES = 128, 32
_MOST_TILE_TAPS = 9
_MOST_PREFETCHES = 4  # of one tensor in one turn
_LEAD = 2048  # elements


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
        shares = ceil_div(pixels, share)
        upcoming = [_ahead(dy, shares, share / pixels, _RUN * dy.strides[0])]
        upcoming.append(_ahead(x, shares, share / pixels, window.reach[0] * x.strides[1]))
        make_step = partial(self._step, window, in_shares(dy, share), x, upcoming, first=True)
        return steps + summed_shares(make_step, shares, self.sums_shape, by_tap(dst), target)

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
        rows = viewed(dy, dy.shape[0], math.prod(window.output), dy.shape[-1])
        return self._step(window, rows, x, [*map(following, banded)], sums, first=first)

    def finish_steps(self, sums: Region, dst: Region) -> list[Step]:
        return add_shares(sums, by_tap(dst), self.target)

    def _step(
        self,
        window: Window,
        dy: Region,
        x: Region,
        upcoming: list[Region],
        sums: Region,
        *,
        first: bool,
    ) -> Step:
        (shares, share, _), groups = dy.shape, self.groups
        tile_taps = next(n for n in range(_MOST_TILE_TAPS, 0, -1) if window.taps % n == 0)
        vectors = ceil_div(self.problem.groups, groups.per_vector)
        turns = share * vectors * groups.inputs * window.taps // tile_taps
        paces = [4 * memory.shape[1] // turns for memory in upcoming]
        counts = tuple(min(round(pace / CACHE_LINE) or 1, _MOST_PREFETCHES) for pace in paces)
        step = sum_narrow_gradient(
            dy,
            x,
            sums,
            int(not first),
            Sliding.of(window, padding_run(self.problem.in_channels)),
            (x.shape[0], *window.output),
            scratch((_RUN, window.taps), np.int64),
            [
                (m, min(pace // n, CACHE_LINE))
                for m, pace, n in zip(upcoming, paces, counts, strict=True)
            ],
            kernel_size=window.kernel,
            prefetches=counts,
            tile_taps=tile_taps,
            groups=groups,
        )
        return step.over(shares, cycles=turns * tile_taps)


def _ahead(tensor: Region, shares: int, fraction: float, lead: int) -> Region:
    """(share, element): about the memory that each share reads, but some elements further on."""
    span = max(round(tensor.shape[0] * tensor.strides[0] * fraction), 1)
    return tensor.restrided((shares, span), (span, 1), lead + _LEAD)
