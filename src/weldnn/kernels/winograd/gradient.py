"""The weight gradient by Winograd's method: `Gᵀ Σ (A dy) ⊙ (Bᵀ x)` along each axis.

The sum runs over all tiles of all images, so the output transform is done only once. In a
volume the images are its planes, and the planes of the filter count as further inputs.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from operator import or_
from typing import Any, NamedTuple

from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div, round_up
from weldnn.core.sizes.symbolic import is_positive
from weldnn.core.target import LINE_FLOATS, Target
from weldnn.jit import F32, I64, Index, Kernel, Value, View, maximum, minimum
from weldnn.jit.kernel import unravel
from weldnn.jit.values import as_value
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
    filter_planes,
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

_Place = tuple[Index, Index, Value, Value]
"""A tile's volume and plane, and its first row and column, in dy."""


class Planes(NamedTuple):
    """How a filter's planes meet those of a volume."""

    dilation: Index
    before: Index


class _Run(NamedTuple):
    """Adjacent input channels under one plane of the filter, and their place in a block."""

    plane: Index
    channel: Index
    column: Index
    length: Index


def _runs(k: Kernel, block: SumBlock, channels: Index, planes: Planes | None) -> Iterator[_Run]:
    """The runs of a block's columns. In a volume, each plane's start at a whole vector."""
    if not planes:
        for first, length in channel_runs(k, block.columns):
            yield _Run(0, block.left + first, first, length)
        return
    pitch, right = (channels + k.lanes - 1) // k.lanes * k.lanes, block.left + block.columns
    for plane in k.loop(block.left // pitch, (right + pitch - 1) // pitch, never_empty=True):
        left = maximum(plane * pitch, block.left)
        for first, length in channel_runs(k, minimum(plane * pitch + channels, right) - left):
            yield _Run(plane, left + first - plane * pitch, left + first - block.left, length)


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
    planes: Planes | None,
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

    dy, x:            [volume, plane, y, x, channel]. Without `planes`, each volume has just one.
    dst:              [share, output, plane, y, x, input]
    factors, vectors: [row, column, tile in chunk, channel in block]: dy and x, transformed
    sums:             [row, column, output in block, input in block]
    """
    tall, wide = axes
    shares, outputs, depth, _, _, channels = dst.shape
    columns = _columns(depth, channels, k.lanes) if planes else channels
    positions, count = tall.size * wide.size, math.prod(tiles.grid)
    half = k.local(tall.size, max(wide.span, wide.size), CHANNELS_AT_ONCE, element=sums.element)
    filled = k.local(tall.size, wide.size, element=I64)
    failures = Failures(k, axes)
    dy_matrices = [_transposed(axis.output_matrix) for axis in axes]
    x_matrices = [axis.input_matrix for axis in axes]

    def places(start: Value, stop: Value) -> Iterator[_Place]:
        for _, image, down, across in tiles.between(k, start, stop, axes):
            volume, plane = unravel(image, dy.shape[:2]) if planes else (image, 0)
            yield volume, plane, down - margins[0], across - margins[1]

    def gradients(place: _Place, output: Index) -> Patch:
        volume, plane, top, left = place
        return Patch(dy[volume, plane, :, :, output:], (top, left), tiles.dilation, zeros)

    def cells(place: _Place, run: _Run) -> Patch:
        volume, plane, top, left = place
        plane = as_value(plane + run.plane * planes.dilation - planes.before) if planes else 0
        is_real = plane.within(x.shape[1]) if isinstance(plane, Value) else True
        image, corner = x[volume, plane, :, :, run.channel :], (top - before[0], left - before[1])
        return Patch(image, corner, tiles.dilation, zeros, is_real=is_real)

    for share, down, across in k.work(shares, *blocking.blocks):
        block = SumBlock(k, blocking, tiling, (down, across), (outputs, columns))
        target, runs = dst[share, block.top :], partial(_runs, k, block, channels, planes)
        for chunk in chunks(k, blocking, share, count):
            for at in k.grid(filled.shape):
                filled[at].store(0)
            for place in places(chunk.start, chunk.stop):
                for first, length in channel_runs(k, block.rows):
                    patch, own = gradients(place, block.top + first), factors[:, :, :, first:]
                    _transform_patch(k, dy_matrices, patch, half, own, filled, length)
                for run in runs():
                    patch, own = cells(place, run), vectors[:, :, :, run.column :]
                    _transform_patch(k, x_matrices, patch, half, own, filled, run.length)
                _count_terms(filled, gradients(place, 0), dy_matrices)
            ahead = Lookahead(k, lines)
            for place in places(chunk.stop, chunk.next_stop):
                whole = [range(a.outputs) for a in axes]
                _prefetch_patch(k, ahead, gradients(place, block.top), whole, block.rows)
                fresh = [range(a.taps - 1, a.span) for a in axes]  # earlier tiles read the rest
                for run in runs():
                    _prefetch_patch(k, ahead, cells(place, run), fresh, run.length)
            with k.when(chunk.is_last):
                for run in runs():
                    for row, *tap in k.grid((block.rows, tall.taps, wide.taps)):
                        ahead.add(target[row, run.plane, *tap, run.channel :], run.length)
            ahead.spread(positions * block.iterations(chunk.terms))
            for at in k.grid(sums.shape[:2], 0, positions):
                side = factor_rows(factors[at])
                terms = maximum(filled[at].scalar(), 1)  # an uncounted term is zero
                block.add_products(side, vectors[at], sums[at], terms, chunk.is_first, ahead)
        start, stop = share * blocking.share, (share + 1) * blocking.share
        for run in runs():
            for top in k.loop(0, block.rows, failures.outputs, never_empty=True):
                group = slice(top, minimum(top + failures.outputs, block.rows))
                filters = target[group, run.plane, :, :, run.channel : run.channel + run.length]
                _transform_back(k, axes, sums[:, :, group, run.column :], half, filters, failures)
                pairs = (
                    (gradients(place, block.top + top), cells(place, run))
                    for place in places(start, stop)
                )
                failures.repair(pairs, filters)


def _columns(planes: Index, channels: Index, lanes: int) -> Any:
    """The columns of the sums: each plane's input channels, all but the last in whole vectors."""
    return (planes - 1) * ((channels + lanes - 1) // lanes * lanes) + channels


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
    """A row of cells without gaps is added at once, even if that takes in some beside the image."""
    (top, left), (down, across) = patch.corner, cells
    for is_dense in k.branch(patch.image.strides[1] * patch.dilation[1] <= channels):
        for i in k.loop(down.start, down.stop):
            if is_dense:
                row = patch.image[top + i * patch.dilation[0]]
                ahead.add(row[left + across.start * patch.dilation[1]], len(across) * channels)
            for j in () if is_dense else k.loop(across.start, across.stop):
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
    for j in k.loop(len(across[0])):
        column = [patch.cell(i, j) for i in range(len(down[0]))]
        for c, count in k.vectors(channels):
            _store_all(transform(down, [pixel[c].load(count) for pixel in column]), half[:, j, c])
    for i in k.loop(len(down)):
        places = [target[i, j, filled[i, j].scalar()] for j in range(len(across))]
        for c in k.loop(0, channels, k.lanes, never_empty=True):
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
        images = math.prod((self.problem.batch, *self.problem.window.output[:-2]))
        return tile_grid(images, planar_window(self.problem.window), self.axes)

    @property
    def columns(self) -> int:
        planes = filter_planes(self.problem.window)
        return int(_columns(planes, self.problem.in_channels, self.target.lanes))

    @property
    def cycles(self) -> float:
        """The estimated time on one core. Each block transforms its own channels."""
        problem, target, (tall, wide) = self.problem, self.target, self.axes
        tiles, outputs, inputs = math.prod(self.grid), problem.out_channels, self.columns
        multiplying = tiles * outputs * ceil_div(inputs, target.lanes) / target.costs.fma_rate
        input_lines = 2 + ceil_div(inputs, LINE_FLOATS) * ceil_div(outputs, _LIMITS.rows)
        input_lines += ceil_div(outputs, LINE_FLOATS) * ceil_div(inputs, _LIMITS.columns)
        lines = tiles * input_lines + outputs * ceil_div(inputs, LINE_FLOATS)
        return tall.size * wide.size * (multiplying + lines * target.costs.gradient_transform)

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        axes, target, window = self.axes, self.target, planar_window(self.problem.window)
        (outputs, inputs), whole = self.problem.weight_shape[:2], self.problem.window
        split = split_sum(math.prod(self.grid), outputs, self.columns, 1, _LIMITS, target)
        steps: list[Step] = []
        images = [with_adjacent_channels(image, steps, target) for image in (dy, x)]
        positions = [axis.size for axis in axes]
        pixels = split.chunk * math.prod(axis.outputs for axis in axes)
        # If the tiles overhang an axis by two cells, one goes to each end, and saves a product.
        spare = zip(self.grid[1:], axes, window.output, window.dilation, strict=True)
        margins = [is_positive(n * f.outputs - size - 1) * (d == 1) for n, f, size, d in spare]

        def make_step(shares: Region) -> Step:
            step = sum_winograd_gradient(
                *(
                    image if image.rank == 5 else planar_image(image).new_axis(1)
                    for image in images
                ),
                shares,
                split.blocking,
                Tiles(self.grid, (window.dilation[0], window.dilation[1])),
                window.before,
                margins,
                Planes(whole.dilation[0], whole.before[0]) if whole.rank == 3 else None,
                spread_scratch(*positions, split.chunk, round_up(split.block_rows, target.lanes)),
                spread_scratch(*positions, split.chunk, split.block_columns),
                spread_scratch(*positions, split.block_rows, split.block_columns),
                lookahead_table(split, pixels, runs=filter_planes(whole) - 1, taps=whole.taps),
                padding_run(CHANNELS_AT_ONCE),
                axes=axes,
                tiling=split.tiling,
            )
            return step.over(split.items, cycles=self.cycles / split.items)

        shape = (outputs, filter_planes(whole), *window.kernel, inputs)
        return steps + summed_shares(make_step, split.shares, shape, dst.move_axis(1, -1), target)


def schedule_winograd_gradient(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> WinogradGradient | Declined:
    """The quickest of the tiles that the forward pass accepts, if it beats the direct gradient."""
    if max(problem.window.stride, default=1) > 1 or problem.groups > 1:
        return Declined("it takes stride 1 and one group")
    tilings = [with_tiles_of(outputs, problem, target) for outputs in algorithm.tiles]
    accepted = [
        WinogradGradient(problem, target, t.axes) for t in tilings if isinstance(t, Winograd)
    ]
    best = min(accepted, key=lambda schedule: schedule.cycles, default=None)
    wins = best and beats_direct(best.cycles, problem, target, algorithm)
    return best if best and wins else Declined("the direct kernel is about as quick")


def beats_direct(cycles: float, problem: ConvProblem, target: Target, algorithm: Algorithm) -> bool:
    dense, costs = DirectGradient(problem._replace(density=1.0), target).cycles, target.costs
    # Skipping's time is only a guess at the data, so it gets no margin over Winograd's.
    direct = min(dense, DirectGradient(problem, target).cycles / costs.winograd_margin)
    return 0 not in problem.input_shape and algorithm.prefers(
        max(cycles, costs.least_winograd), direct, costs
    )
