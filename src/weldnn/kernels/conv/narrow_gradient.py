"""The weight gradient of groups that fit a vector, including depthwise.

A vector holds whole groups, as in the forward pass. A microtile is one vector for each of some
taps and inputs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import at_least, at_most, typical
from weldnn.core.target import CACHE_LINE, Target
from weldnn.core.window import Window
from weldnn.jit import I64, Index, Kernel, Value, View, fma, minimum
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


class TapTile(NamedTuple):
    """A microtile's taps. With `kept`, they are whole rows of the filter."""

    rows: int
    columns: int = 1
    kept: int = 0
    """The inputs of each row that stay in registers, because the next pixel reads them too."""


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
    tile: TapTile,
    groups: Groups,
) -> None:
    """An item is one share of the pixels, which it takes a short run at a time.

    Unless it `adds`, it overwrites `dst`.

    dy:    [share, pixel in share, output]
    x:     [image, *spatial, channel]
    dst:   [share, tap, input in group, output]
    table: the addresses of a run's inputs
    upcoming: [share, element] to prefetch, with a step in bytes. `prefetches` is per iteration.
    """
    taps, kept = math.prod(kernel_size), tile.kept
    shares, share_pixels, outputs = dy.shape
    pixels, lengths = math.prod(positions[1:], start=positions[0]), k.local(_RUN, element=I64)
    tile_taps, filter_rows = tile.rows * tile.columns, taps // tile.columns
    for (share,) in k.work(shares):
        start = share * share_pixels
        stop = minimum(start + share_pixels, pixels)
        streams = [
            Prefetcher(k, memory[share], step, per_iteration=count)
            for (memory, step), count in zip(upcoming, prefetches, strict=True)
        ]
        for first in k.loop(start, stop, _RUN, never_empty=True):
            run = k.grid(positions, first, minimum(first + _RUN, stop))
            pieces = _look_up(k, x, run, sliding, kernel_size, kept, table, lengths)
            covered = k.vectors(
                outputs // groups.outputs, groups.per_vector, rest=groups.in_last_vector
            )
            for group, count in covered:
                c, used = group * groups.outputs, count * groups.outputs
                for part in k.each(taps // tile_taps, unroll_up_to=1):
                    acc = k.accumulators(tile_taps, groups.inputs, dst.element)
                    entry, pixel = k.var(0), k.var(first - start)

                    def next_cells(columns: int) -> list[list[View]]:
                        """The microtile's rows of the table's next columns."""
                        own = table[entry.value + part * tile.rows * columns :]  # noqa: B023
                        entry.value += filter_rows * columns  # noqa: B023
                        cells = [
                            own[i].follow(x.element)[group * groups.inputs :]  # noqa: B023
                            for i in range(tile.rows * columns)
                        ]
                        return [cells[i * columns : (i + 1) * columns] for i in range(tile.rows)]

                    for piece in k.loop(pieces, never_empty=True):
                        held = [
                            [k.var(_group_input(cell, count, groups, 0)) for cell in row]
                            for row in next_cells(kept)
                        ]
                        for _ in k.loop(lengths[piece].scalar(), never_empty=True):
                            gradient = dy[share, pixel.value, c].load(used).widened()
                            pixel.value += 1
                            for stream in streams:
                                stream.advance()
                            for i, row in enumerate(next_cells(tile.columns - kept)):
                                for member in range(groups.inputs):
                                    inputs = [variable.value for variable in held[i]]
                                    inputs += [
                                        _group_input(at, count, groups, member) for at in row
                                    ]
                                    for t, value in enumerate(inputs, i * tile.columns):
                                        acc[t, member] = fma(value, gradient, acc[t, member])
                                for variable, value in zip(
                                    held[i][::-1], inputs[::-1], strict=False
                                ):
                                    variable.value = value
                    sums = dst[share, part * tile_taps :, :, c:].rows(tile_taps)
                    with k.when((first > start) | (adds > 0)):
                        for t, member in acc:
                            acc[t, member] += sums[t][member].load(used)
                    for t, member in acc:
                        sums[t][member].store(acc[t, member], used)


def _look_up(
    k: Kernel,
    x: View,
    run: Iterator[tuple[Value, ...]],
    sliding: Sliding,
    kernel_size: tuple[int, ...],
    kept: int,
    table: View,
    lengths: View,
) -> Value:
    """Fill `table` with the addresses of a run's inputs, and return the number of its pieces.

    Within a piece, each pixel shares `kept` columns of its window with the one before. So the table
    has those of the first pixel, and then the other columns of each, as [filter row, column].
    """
    entry, pieces = k.var(0), k.var(0)

    def append(image: View, origin: list[Value], first: int, columns: int) -> None:
        corner = [*origin[:-1], origin[-1] + first * sliding.dilation[-1]]
        size = *kernel_size[:-1], columns
        for tap, cell, inside in window_cells(k, image, corner, size, sliding.dilation):
            table[entry.value + tap].store(sliding.address(cell, inside))
        entry.value += math.prod(size)

    for image, *position in run:
        origin, begins = sliding.origin(position), pieces.value.equals(0)
        with k.when(begins | position[-1].equals(0) if kept else begins):
            lengths[pieces.value].store(0)
            pieces.value += 1
            if kept:
                append(x[image], origin, 0, kept)
        append(x[image], origin, kept, kernel_size[-1] - kept)
        lengths[pieces.value - 1].store(lengths[pieces.value - 1].scalar() + 1)
    return pieces.value


def _group_input(first: View, count: Index, groups: Groups, member: int) -> Value:
    """In each output's lane, the input `member` of its group, for `count` groups."""
    if groups.per_vector == 1:
        return first[member].broadcast().widened()
    return groups.spread_input(first.load(count * groups.inputs).widened(), member)


_RUN = 32  # pixels whose windows are looked up at once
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

    @property
    def _tile(self) -> TapTile:
        window, registers, inputs = self.problem.window, self.target.registers, self.groups.inputs
        fitting = min(max(registers * 3 // 4 // inputs, 1), _MOST_TILE_TAPS)
        taps = next(n for n in range(fitting, 0, -1) if window.taps % n == 0)
        columns, (shift, misses) = window.kernel[-1], divmod(window.stride[-1], window.dilation[-1])
        tile = TapTile(taps // columns, columns, columns - shift)
        overlaps = inputs == 1 and not (misses or taps % columns) and tile.kept > 0
        return tile if overlaps and taps + tile.rows * tile.kept + 2 < registers else TapTile(taps)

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
        tile = self._tile
        tile_taps = tile.rows * tile.columns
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
            scratch((_RUN * window.taps,), np.int64),
            [
                (m, at_most(pace // n, CACHE_LINE))
                for m, pace, n in zip(upcoming, paces, counts, strict=True)
            ],
            kernel_size=window.kernel,
            prefetches=counts,
            tile=tile,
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
