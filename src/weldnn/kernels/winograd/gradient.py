"""The weight gradient by Winograd's method: `Gᵀ Σ (A dy) ⊙ (Bᵀ x)` along each axis.

The sum runs over all tiles of all images, so the output transform is done only once.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import or_

from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div, round_up
from weldnn.core.target import LINE_FLOATS, Target
from weldnn.jit import F32, I64, Index, Kernel, Value, View, maximum, minimum
from weldnn.kernels.common.prefetch import Lookahead
from weldnn.kernels.common.schedule import Algorithm, Declined, GradientSchedule
from weldnn.kernels.common.windows import padding_run
from weldnn.kernels.conv.direct_gradient import DirectGradient
from weldnn.kernels.gemm.outer_products import (
    SumBlock,
    SumBlocking,
    SumTiling,
    chunks,
    factor_rows,
)
from weldnn.kernels.gemm.split_k import (
    Limits,
    lookahead_table,
    split_sum,
    spread_scratch,
    summed_shares,
)
from weldnn.kernels.movement.adjacent import with_adjacent_channels
from weldnn.kernels.winograd import checks
from weldnn.kernels.winograd.forward import (
    Winograd,
    planar_image,
    planar_window,
    tile_grid,
    winograd_name,
    with_tiles_of,
)
from weldnn.kernels.winograd.linear import transform
from weldnn.kernels.winograd.matrices import Axes, Matrix
from weldnn.kernels.winograd.recompute_gradient import Failures
from weldnn.kernels.winograd.tiles import CHANNELS_AT_ONCE, Patch, Tiles, channel_runs
from weldnn.runtime import Region, Step, kernel


@kernel
def sum_winograd_gradient(
    k: Kernel,
    dy: View,
    x: View,
    dst: View,
    blocking: SumBlocking,
    tiles: Tiles,
    before: tuple[Value, Value],
    margins: tuple[Value, Value],
    factors: View,
    vectors: View,
    sums: View,
    lines: View,
    zeros: View,
    *,
    axes: Axes,
    tiling: SumTiling,
) -> None:
    """An item is (share, *block). The tiles start `margins` before the first pixel of dy.

    dy, x:            [image, y, x, channel]
    dst:              [share, output, y, x, input]
    factors, vectors: [row, column, tile in chunk, channel in block]: dy and x, transformed
    sums:             [row, column, output in block, input in block]
    """
    tall, wide = axes
    shares, outputs, _, _, channels = dst.shape
    positions, (images, rows, columns) = tall.size * wide.size, tiles.grid
    half = k.local(tall.size, max(wide.span, wide.size), CHANNELS_AT_ONCE, element=sums.element)
    filled = k.local(tall.size, wide.size, element=I64)
    failures = Failures(k, axes)
    dy_matrices = [_transposed(axis.output_matrix) for axis in axes]

    def patches(
        row: Value, column: Value, start: Value, stop: Value
    ) -> Iterator[tuple[Patch, Patch]]:
        """Yield the patches of dy and x for a range of tiles, from the channels given."""
        for _, image, down, across in tiles.between(k, start, stop, axes):
            top, left = down - margins[0], across - margins[1]
            gradients = Patch(dy[image, :, :, row:], (top, left), tiles.dilation, zeros)
            origin = top - before[0], left - before[1]
            inputs = Patch(x[image, :, :, column:], origin, tiles.dilation, zeros)
            yield gradients, inputs

    for share, down, across in k.work(shares, *blocking.blocks):
        block = SumBlock(k, blocking, tiling, (down, across), (outputs, channels))
        target = dst[share, block.top :, :, :, block.left :]
        for chunk in chunks(k, blocking, share, images * rows * columns):
            for at in k.grid(filled.shape):
                filled[at].store(0)
            for gradients, cells in patches(block.top, block.left, chunk.start, chunk.stop):
                _transform_patch(k, dy_matrices, gradients, half, factors, filled, block.rows)
                matrices = [axis.input_matrix for axis in axes]
                _transform_patch(k, matrices, cells, half, vectors, filled, block.columns)
                _count_terms(filled, gradients, dy_matrices)
            ahead = Lookahead(k, lines)
            for gradients, cells in patches(block.top, block.left, chunk.stop, chunk.next_stop):
                _prefetch_patch(k, ahead, gradients, [range(a.outputs) for a in axes], block.rows)
                fresh = [range(a.taps - 1, a.span) for a in axes]  # earlier tiles read the rest
                _prefetch_patch(k, ahead, cells, fresh, block.columns)
            with k.when(chunk.is_last):
                for row in k.loop(block.rows):
                    for tap in k.grid(dst.shape[2:4], 0, tall.taps * wide.taps):
                        ahead.add(target[row, *tap], block.columns)
            ahead.spread(positions * block.iterations(chunk.terms))
            for at in k.grid(sums.shape[:2], 0, positions):
                side = factor_rows(factors[at])
                terms = maximum(filled[at].scalar(), 1)  # an uncounted term is zero
                block.add_products(side, vectors[at], sums[at], terms, chunk.is_first, ahead)
        start, stop = share * blocking.share, (share + 1) * blocking.share
        for first, run in channel_runs(k, block.columns):
            for top in k.loop(0, block.rows, failures.outputs, never_empty=True):
                group = slice(top, minimum(top + failures.outputs, block.rows))
                filters = target[group, :, :, first : first + run]
                _transform_back(k, axes, sums[:, :, group, first:], half, filters, failures)
                for c in k.loop(0, run, k.lanes, never_empty=True):
                    own = patches(block.top + top, block.left + first, start, stop)
                    failures.repair(c, own, filters)


def _count_terms(filled: View, gradients: Patch, matrices: Sequence[Matrix]) -> None:
    """Count a tile's terms, except those that are all padding, which the next tile overwrites.

    The first and last points each depend on one gradient only. So a tile that overhangs the image
    takes fewer products, as a smaller tile would.
    """
    down, across = (
        [
            reduce(or_, [(first + cell * step).within(size) for cell, a in enumerate(row) if a])
            for row in matrix
        ]
        for matrix, first, step, size in zip(
            matrices, gradients.corner, gradients.dilation, gradients.image.shape, strict=False
        )
    )
    for (i, in_row), (j, in_column) in product(enumerate(down), enumerate(across)):
        filled[i, j].store(filled[i, j].scalar() + (in_row & in_column).to(I64))


def _prefetch_patch(
    k: Kernel, ahead: Lookahead, patch: Patch, cells: list[range], channels: Index
) -> None:
    for i in k.loop(cells[0].start, cells[0].stop):
        for j in k.loop(cells[1].start, cells[1].stop):
            ahead.add(patch.cell(i, j), channels)


def _transform_patch(
    k: Kernel,
    matrices: Sequence[Matrix],
    patch: Patch,
    half: View,
    target: View,
    filled: View,
    channels: Index,
) -> None:
    """`target[:, :, filled] = down @ patch @ acrossᵀ`, with zeros up to the end of a vector."""
    down, across = matrices
    for first, run in channel_runs(k, channels):
        for j in k.loop(len(across[0])):
            column = [patch.cell(i, j, first) for i in range(len(down[0]))]
            for c, count in k.vectors(run):
                _store_all(
                    transform(down, [pixel[c].load(count) for pixel in column]), half[:, j, c]
                )
        for i in k.loop(len(down)):
            places = [target[i, j, filled[i, j].scalar(), first:] for j in range(len(across))]
            for c in k.loop(0, run, k.lanes, never_empty=True):
                row = [half[i, j, c].load() for j in range(len(across[0]))]
                for place, value in zip(places, transform(across, row), strict=True):
                    place[c].store(value)


def _transform_back(
    k: Kernel, axes: Axes, sums: View, half: View, target: View, failures: Failures
) -> None:
    """Transform the sums back and check them, for a group of outputs and a run of inputs."""
    c: Index
    (tall, wide), run = axes, target.shape[-1]
    down, across = matrices = [_transposed(axis.filter_matrix) for axis in axes]
    norms = k.local(CHANNELS_AT_ONCE, element=F32)
    for c in k.loop(0, run, k.lanes, never_empty=True):
        failures.clear(c)
    for output in k.loop(target.shape[0], never_empty=True):
        for c in k.loop(0, run, k.lanes, never_empty=True):
            norms[c].store(k.zeros(F32))
        for j in k.loop(wide.size):
            for c in k.loop(0, run, k.lanes, never_empty=True):
                column = [cell.load() for cell in sums[:, j, output, c].rows(tall.size)]
                norms[c].store(norms[c].load() + checks.sum_of_magnitudes(column))
                _store_all(transform(down, column), half[:, j, c])
        for i in k.loop(tall.taps):
            for c, count in k.vectors(run):
                taps = transform(across, [half[i, j, c].load() for j in range(wide.size)])
                norm = norms[c].load(count)
                taps, fails = checks.checked_taps(taps, norm, count, matrices)
                _store_all(taps, target[output, i, :, c], count)
                failures.record(output, c, fails, checks.is_not_finite([norm], count))


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _store_all(vectors: Sequence[Value], target: View, count: Index | None = None) -> None:
    for place, value in zip(target.rows(len(vectors)), vectors, strict=True):
        place.store(value, count)


_LIMITS = Limits(rows=128, columns=64, chunk=64, share=192)


@dataclass(frozen=True)
class WinogradGradient(GradientSchedule):
    axes: Axes
    is_winograd = True

    @property
    def name(self) -> str:
        return f"{winograd_name(self.axes)} weight gradient"

    @property
    def grid(self) -> tuple[int, int, int]:
        return tile_grid(self.problem.batch, planar_window(self.problem.window), self.axes)

    @property
    def cycles(self) -> float:
        """The estimated time on one core. Each block transforms its own channels."""
        problem, target, (tall, wide) = self.problem, self.target, self.axes
        tiles, outputs, inputs = math.prod(self.grid), problem.out_channels, problem.in_channels
        multiplying = tiles * outputs * ceil_div(inputs, target.lanes) / target.costs.fma_rate
        input_lines = 2 + ceil_div(inputs, LINE_FLOATS) * ceil_div(outputs, _LIMITS.rows)
        input_lines += ceil_div(outputs, LINE_FLOATS) * ceil_div(inputs, _LIMITS.columns)
        lines = tiles * input_lines + outputs * ceil_div(inputs, LINE_FLOATS)
        return tall.size * wide.size * (multiplying + lines * target.costs.gradient_transform)

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        axes, target, window = self.axes, self.target, planar_window(self.problem.window)
        outputs, inputs = self.problem.weight_shape[:2]
        split = split_sum(math.prod(self.grid), outputs, inputs, 1, _LIMITS, target)
        steps: list[Step] = []
        images = [with_adjacent_channels(image, steps, target) for image in (dy, x)]
        positions = [axis.size for axis in axes]
        pixels = split.chunk * math.prod(axis.outputs for axis in axes)
        # If the tiles overhang an axis by two cells, one goes to each end, and saves a product.
        spare = zip(self.grid[1:], axes, window.output, window.dilation, strict=True)
        margins = [int(d == 1 and n * axis.outputs - size > 1) for n, axis, size, d in spare]

        def make_step(shares: Region) -> Step:
            step = sum_winograd_gradient(
                *map(planar_image, images),
                shares,
                split.blocking,
                Tiles(self.grid, (window.dilation[0], window.dilation[1])),
                window.before,
                margins,
                spread_scratch(*positions, split.chunk, round_up(split.block_rows, target.lanes)),
                spread_scratch(*positions, split.chunk, split.block_columns),
                spread_scratch(*positions, split.block_rows, split.block_columns),
                lookahead_table(split, pixels, taps=window.taps),
                padding_run(CHANNELS_AT_ONCE),
                axes=axes,
                tiling=split.tiling,
            )
            return step.over(split.items, cycles=self.cycles / split.items)

        shape = (outputs, *window.kernel, inputs)
        return steps + summed_shares(make_step, split.shares, shape, dst.move_axis(1, -1), target)


def schedule_winograd_gradient(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> WinogradGradient | Declined:
    """The quickest of the tiles that the forward pass accepts, if it beats the direct gradient."""
    if max(problem.window.stride, default=1) > 1 or problem.groups > 1 or problem.window.rank > 2:
        return Declined("it takes stride 1, one group and up to two spatial axes")
    tilings = [with_tiles_of(outputs, problem, target) for outputs in algorithm.tiles]
    accepted = [
        WinogradGradient(problem, target, t.axes) for t in tilings if isinstance(t, Winograd)
    ]
    best = min(accepted, key=lambda schedule: schedule.cycles, default=None)
    wins = best and beats_direct(best.cycles, problem, target, algorithm)
    return best if best and wins else Declined("the direct kernel is about as quick")


def beats_direct(cycles: float, problem: ConvProblem, target: Target, algorithm: Algorithm) -> bool:
    direct, costs = DirectGradient(problem, target).cycles, target.costs
    return 0 not in problem.input_shape and algorithm.prefers(
        max(cycles, costs.least_winograd), direct, costs
    )
