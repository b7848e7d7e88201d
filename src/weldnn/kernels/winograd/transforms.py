"""Winograd's transforms of inputs and outputs. The product between them is a `convolve`.

Each is two passes of a one-axis transform, with a stack array between them. The innermost loop
runs over channels, so every cache line is touched once and only a few addresses are live.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add

from weldnn.core.epilogue import Epilogue
from weldnn.jit import F32, Index, Kernel, Value, View, maximum, minimum, reduce_lanes, select
from weldnn.jit.functions import larger
from weldnn.jit.kernel import unravel
from weldnn.kernels.common.epilogue import Destination
from weldnn.kernels.common.windows import select_view
from weldnn.kernels.winograd import checks
from weldnn.kernels.winograd.linear import divide_exactly, transform
from weldnn.kernels.winograd.matrices import Axes
from weldnn.kernels.winograd.recompute import DirectRow
from weldnn.kernels.winograd.tiles import CHANNELS_AT_ONCE, Patch, TiledInput, Tiles, channel_runs
from weldnn.runtime import kernel


@kernel
def transform_inputs(
    k: Kernel,
    src: TiledInput,
    dst: View,
    tiles: Tiles,
    output_size: tuple[Value, Value],
    extremes: checks.Extremes | None,
    *,
    axes: Axes,
    last_lanes: int,
) -> None:
    """An item is a tile.

    dst: [block, row, column, tile in block, channel]
    """
    i: Index
    j: Index
    tall, wide = axes
    block_tiles, element = dst.shape[3], dst.element.computed
    lanes = k.lanes * 32 // element.bits
    fits_registers = not extremes and 2 * tall.size * wide.size <= k.target.registers
    half = k.local(tall.size, wide.span, CHANNELS_AT_ONCE, element=element)
    for number, image, top, left in tiles.between(k, k.begin, k.end, axes):
        block, member = unravel(number, (0, block_tiles))
        patch, sizes = src.patch(image, top, left, axes), k.var(k.zeros(F32))
        for first, run in channel_runs(k, src.images.shape[-1]):
            if fits_registers:
                target = dst[block, :, :, member, first : first + run]
                _transform_in_registers(k, patch, first, target, axes, last_lanes)
                continue
            for j in k.loop(wide.span):
                column = [patch.cell(i, j, first) for i in range(tall.span)]
                for c, count in k.vectors(run, lanes, rest=last_lanes):
                    values = [pixel[c].load(count, lanes=lanes).to(element) for pixel in column]
                    if extremes:
                        sizes.value = maximum(sizes.value, checks.largest_magnitude(values))
                    for i, value in enumerate(transform(tall.input_matrix, values)):
                        half[i, j, c].store(value)
            for i in k.loop(tall.size):
                for c, count in k.vectors(run, lanes, rest=last_lanes):
                    values = [half[i, j, c].load(lanes=lanes) for j in range(wide.span)]
                    for j, value in enumerate(transform(wide.input_matrix, values)):
                        dst[block, i, j, member, first + c].store(value.to(dst.element), count)
        if extremes:
            largest = reduce_lanes(sizes.value, maximum)
            room = output_size[0] - top, output_size[1] - left
            extremes.largest[block, member].store(largest)
            weakest = checks.weakest_window(k, patch, axes, room, largest, last_lanes)
            extremes.weakest[block, member].store(weakest)


def _transform_in_registers(
    k: Kernel, patch: Patch, first: Value, dst: View, axes: Axes, last_lanes: int
) -> None:
    """Both passes at once, for a small tile's channels from `first` on.

    dst: [row, column, channel]
    """
    (tall, wide), element = axes, dst.element.computed
    lanes = k.lanes * 32 // element.bits
    cells = [[patch.cell(i, j, first) for i in range(tall.span)] for j in range(wide.span)]
    for c, count in k.vectors(dst.shape[-1], lanes, rest=last_lanes):
        tile = [[pixel[c].load(count, lanes=lanes).to(element) for pixel in each] for each in cells]
        columns = (transform(tall.input_matrix, column) for column in tile)
        for i, row in enumerate(zip(*columns, strict=True)):
            for j, value in enumerate(transform(wide.input_matrix, row)):
                dst[i, j, c].store(value.to(dst.element), count)


@kernel
def transform_outputs(
    k: Kernel,
    products: View,
    epilogue: Epilogue[View],
    dst: View,
    pooled: View | None,
    tiles: Tiles,
    extremes: Sequence[checks.Extremes],
    direct: DirectRow | None,
    *,
    axes: Axes,
    last_lanes: int,
) -> None:
    """An item is one slice of the channels, for one block of tiles.

    A row of results that fails its check is recomputed by `direct`. If the tiles mix windows,
    `extremes` has an entry for each part of the input.
    products: [block, slice, row, column, tile in block, channel in slice]
    add, dst: [image, y, x, channel]
    pooled:   [image, y / 2, x / 2, channel]
    """
    i: Index
    c: Index
    tall, wide = axes
    _, height, width, channels = dst.shape
    blocks, slices, _, _, block_tiles, slice_width = products.shape
    half = k.local(tall.outputs, wide.size, CHANNELS_AT_ONCE, element=products.element)
    matrices = [axis.output_matrix for axis in axes]
    spare, norms = (k.local(CHANNELS_AT_ONCE, element=F32) for _ in range(2))
    for block, part in k.work(blocks, slices):
        start, first = block * block_tiles, part * slice_width
        run = minimum(channels - first, slice_width)
        for number, image, top, left in tiles.between(k, start, start + block_tiles, axes):
            sums = products[block, part, :, :, number - start]
            if extremes:
                initial = checks.initial_norm(extremes, block, number - start).splat(k.lanes)
                for c in k.loop(0, run, k.lanes, never_empty=True):
                    norms[c].store(initial)
            for j in k.loop(wide.size):
                for c in k.loop(0, run, k.lanes):
                    values = [sums[i, j, c].load() for i in range(tall.size)]
                    if extremes:
                        norms[c].store(norms[c].load() + checks.sum_of_magnitudes(values))
                    for i, value in enumerate(transform(tall.output_matrix, values)):
                        half[i, j, c].store(value)
            xs = [left + j * tiles.dilation[1] for j in range(wide.outputs)]
            # A pixel past the image's edge must not count as the smallest result.
            edge_penalties = [select(x < width, 0.0, math.inf) for x in xs[1:]]
            for i in k.loop(tall.outputs):
                y = top + i * tiles.dilation[0]
                with k.when(y < height):
                    pixels = [
                        [select_view(x < width, tensor[image, y, x, first:], spare) for x in xs]
                        for tensor in epilogue.images(dst)
                    ]
                    for c, count in k.vectors(run, rest=last_lanes):
                        values = [half[i, j, c].load() for j in range(wide.size)]
                        results = [
                            divide_exactly(value, tall.divisor * wide.divisor)
                            for value in transform(wide.output_matrix, values)
                        ]
                        if direct:
                            if extremes:
                                first_size, *sizes = map(abs, results)
                                least = reduce(minimum, map(add, sizes, edge_penalties), first_size)
                                fails = checks.fails_output_check(
                                    least, norms[c].load(), count, matrices
                                )
                            else:
                                fails = checks.is_not_finite(results, count)
                            results = direct.where(k, fails, results, image, y, left, part, c)
                        Destination(epilogue, pixels, first).store(results, c, count)
            if pooled:
                tile = dst[image, top:, left:, first : first + run]
                _pool(k, tile, pooled[image, top >> 1 :, left >> 1 :, first:], axes, last_lanes)


def _pool(k: Kernel, tile: View, pooled: View, axes: Axes, last_lanes: int) -> None:
    """The maxima of the 2×2 squares of a tile that was just written, and so is still in L1."""
    tall, wide = axes
    for y in k.loop(minimum(pooled.shape[0], tall.outputs // 2)):
        for x in k.loop(minimum(pooled.shape[1], wide.outputs // 2)):
            square = [tile[2 * y + i, 2 * x + j] for i in range(2) for j in range(2)]
            for c, count in k.vectors(tile.shape[-1], rest=last_lanes):
                largest = reduce(larger, [pixel[c].load(count).widened() for pixel in square])
                pooled[y, x, c].store(largest.to(pooled.element), count)
