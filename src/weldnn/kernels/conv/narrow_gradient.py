"""The weight gradient of groups that fit a vector, including depthwise.

A vector holds whole groups, as in the forward pass. A microtile is one vector for each of some
taps and inputs.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import at_least, at_most, typical
from weldnn.core.target import CACHE_LINE, Target
from weldnn.core.window import Window
from weldnn.jit import Index, Kernel, Value, View, fma, minimum
from weldnn.kernels.common.prefetch import Prefetcher
from weldnn.kernels.common.schedule import Algorithm, BandedGradient, Declined, GradientBand
from weldnn.kernels.common.windows import Sliding, padding_run, window_cells
from weldnn.kernels.conv.narrow import Groups
from weldnn.kernels.gemm.split_k import (
    MOST_CHUNKS,
    add_shares,
    by_tap,
    equal_shares,
    in_shares,
    next_band,
    summed_shares,
)
from weldnn.kernels.movement.adjacent import as_rows, with_adjacent_channels
from weldnn.runtime import Region, Step, kernel, scratch
from weldnn.runtime.regions import viewed


@kernel
def sum_narrow_gradient(
    k: Kernel,
    dy: View,
    x: View,
    dst: View,
    adds: Value,
    sliding: Sliding,
    positions: tuple[Value, ...],
    table: View,
    upcoming: tuple[tuple[View, Value], ...],
    *,
    kernel_size: tuple[int, ...],
    prefetches: tuple[int, ...],
    tile_taps: int,
    groups: Groups,
) -> None:
    """An item is one share of the pixels, which it takes a short run at a time.

    Unless it `adds`, it overwrites `dst`.

    dy:    [share, pixel in share, output]
    x:     [image, *spatial, channel]
    dst:   [share, tap, input in group, output]
    table: [pixel in run, tap], addresses
    upcoming: [share, element] to prefetch, with a step in bytes. `prefetches` is per iteration.
    """
    taps, run = math.prod(kernel_size), table.shape[0]
    table, (shares, share_pixels, outputs) = table.with_rows_of(taps), dy.shape
    pixels = math.prod(positions[1:], start=positions[0])
    for (share,) in k.work(shares):
        start = share * share_pixels
        stop = minimum(start + share_pixels, pixels)
        streams = [
            Prefetcher(k, memory[share], step, per_iteration=count)
            for (memory, step), count in zip(upcoming, prefetches, strict=True)
        ]
        for first in k.loop(start, stop, run, never_empty=True):
            row, gradients = k.var(0), dy[share, first - start :]
            for image, *position in k.grid(positions, first, minimum(first + run, stop)):
                origin = sliding.origin(position)
                for tap, cell, inside in window_cells(
                    k, x[image], origin, kernel_size, sliding.dilation
                ):
                    table[row.value, tap].store(sliding.address(cell, inside))
                row.value += 1
            covered = k.vectors(
                outputs // groups.outputs, groups.per_vector, rest=groups.in_last_vector
            )
            for group, count in covered:
                c, used = group * groups.outputs, count * groups.outputs
                for part in k.each(taps // tile_taps, unroll_up_to=1):
                    acc = k.accumulators(tile_taps, groups.inputs, dst.element)
                    for p in k.loop(row.value, never_empty=True):
                        gradient = gradients[p, c].load(used).widened()
                        for stream in streams:
                            stream.advance()
                        for t, member in acc:
                            cell = table[p, part * tile_taps + t].follow(x.element)
                            inputs = _group_input(
                                cell[group * groups.inputs :], count, groups, member
                            )
                            acc[t, member] = fma(inputs, gradient, acc[t, member])
                    sums = dst[share, part * tile_taps :, :, c:].rows(tile_taps)
                    with k.when((first > start) | (adds > 0)):
                        for t, member in acc:
                            acc[t, member] += sums[t][member].load(used)
                    for t, member in acc:
                        sums[t][member].store(acc[t, member], used)


def _group_input(first: View, count: Index, groups: Groups, member: int) -> Value:
    """In each output's lane, the input `member` of its group, for `count` groups."""
    if groups.per_vector == 1:
        return first[member].broadcast().widened()
    return groups.spread_input(first.load(count * groups.inputs).widened(), member)


_RUN = 16  # pixels whose windows are looked up at once
_LEAST_SHARE, _ENOUGH_SHARES = 128, 32
_MOST_TILE_TAPS = 9
_MOST_PREFETCHES = 4  # of one tensor in one iteration
_PREFETCH_DISTANCE = 2048  # elements


@dataclass(frozen=True)
class NarrowGradient(BandedGradient):
    groups: Groups
    input_dtype = None

    @property
    def name(self) -> str:
        return f"{self.groups.name} weight gradient"

    @property
    def sums_shape(self) -> Shape:
        return self.problem.window.taps, self.problem.group_inputs, self.problem.out_channels

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        problem, target = self.problem, self.target
        window, pixels = problem.window, problem.pixels
        steps: list[Step] = []
        dy, x = as_rows(dy, steps, target), with_adjacent_channels(x, steps, target)
        wanted = at_most(pixels // _LEAST_SHARE, _ENOUGH_SHARES)
        shares, share = equal_shares(pixels, at_least(wanted, ceil_div(pixels, MOST_CHUNKS * _RUN)))
        upcoming = [_ahead(dy, shares, _RUN * dy.strides[0])]
        upcoming.append(_ahead(x, shares, window.reach[0] * x.strides[1]))
        make_step = partial(self._step, window, in_shares(dy, shares, share), x, upcoming, adds=0)
        return steps + summed_shares(make_step, shares, self.sums_shape, by_tap(dst), target)

    def band_step(self, band: GradientBand, sums: Region) -> Step:
        window, dy, x, adds, from_memory = band
        rows = viewed(dy, dy.shape[0], math.prod(dy.shape[1:-1]), dy.shape[-1])
        return self._step(window, rows, x, [*map(next_band, from_memory)], sums, adds=adds)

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
        adds: int,
    ) -> Step:
        (shares, share, _), groups = dy.shape, self.groups
        fitting = max(self.target.registers * 3 // 4 // groups.inputs, 1)
        tile_taps = next(
            n for n in range(min(fitting, _MOST_TILE_TAPS), 0, -1) if window.taps % n == 0
        )
        vectors = ceil_div(self.problem.groups, groups.per_vector)
        iterations = share * vectors * (window.taps // tile_taps)
        paces = [memory.dtype.itemsize * memory.shape[1] // iterations for memory in upcoming]
        counts = tuple(min(round(typical(p) / CACHE_LINE) or 1, _MOST_PREFETCHES) for p in paces)
        step = sum_narrow_gradient(
            dy,
            x,
            sums,
            adds,
            Sliding.of(window, padding_run(self.problem.in_channels)),
            (x.shape[0], *window.output),
            scratch((_RUN, window.taps), np.int64),
            [
                (m, at_most(pace // n, CACHE_LINE))
                for m, pace, n in zip(upcoming, paces, counts, strict=True)
            ],
            kernel_size=window.kernel,
            prefetches=counts,
            tile_taps=tile_taps,
            groups=groups,
        )
        return step.over(shares, cycles=iterations * tile_taps * groups.inputs)


def schedule_narrow_gradient(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> NarrowGradient | Declined:
    groups = Groups.of(problem, target)
    if not groups:
        return Declined("it takes images in groups that fit a vector")
    return NarrowGradient(problem, target, groups)


def _ahead(tensor: Region, shares: int, lead: int) -> Region:
    """What to prefetch, as (share, element): roughly each share's memory, `lead` elements on."""
    span = at_least(tensor.shape[0] * tensor.strides[0] // shares, 1)
    return tensor.restrided((shares, span), (span, 1), lead + _PREFETCH_DISTANCE)
