"""The weight gradient for an image of very few channels.

These would not fill a vector, so the roles are swapped: the channels of dy are the vectors,
and each row of the result broadcasts one channel under one tap, straight from a padded image.
"""

import math
from collections.abc import Sequence
from functools import partial
from operator import mul

import numpy as np

from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div, even_share
from weldnn.core.sizes.symbolic import at_most
from weldnn.core.target import Target
from weldnn.jit import Index, Kernel, Value, View, minimum
from weldnn.kernels.common.prefetch import Lookahead
from weldnn.kernels.common.schedule import Algorithm, Declined, GradientSchedule
from weldnn.kernels.gemm.outer_products import SumBlock, SumBlocking, SumTiling, copy_padded
from weldnn.kernels.gemm.split_k import (
    Limits,
    by_tap,
    lookahead_table,
    split_sum,
    spread_scratch,
    summed_shares,
)
from weldnn.kernels.movement.adjacent import with_adjacent_channels, zero_padded
from weldnn.runtime import Region, Step, kernel, scratch


@kernel
def sum_first_layer_gradient(
    k: Kernel,
    dy: View,
    windows: View,
    cells: View,
    offsets: View,
    dst: View,
    blocking: SumBlocking,
    piece_counts: tuple[Value, Value],
    vectors: View,
    sums: View,
    lines: View,
    *,
    tiling: SumTiling,
) -> None:
    """An item is (share, *block). A term is a piece of an output row.

    piece_counts: the pieces in all, and in each row
    dy:      [image, *spatial, output]
    windows: [image, *spatial], the first element of each window
    cells:   [*tap, channel], the first window, which has an element for each row
    offsets: [row], scratch for the distance of each from the first
    dst:     [share, row, output]
    vectors: [pixel in piece, output in block]
    """
    shares, rows, outputs = dst.shape
    (pieces, per_row), piece_pixels = piece_counts, vectors.shape[0]
    *outer, width, _ = dy.shape
    row = k.var(0)
    for cell in k.grid(cells.shape):
        offsets[row.value].store((cells[cell].address - cells.address) // cells.element.nbytes)
        row.value += 1
    for share, down, across in k.work(shares, *blocking.blocks):
        block = SumBlock(k, blocking, tiling, (down, across), (rows, outputs))
        first, is_first = share * blocking.share, k.var(1)
        for *line, piece in k.grid(
            (*outer, per_row), first, minimum(first + blocking.share, pieces)
        ):
            start = piece * piece_pixels
            stop = minimum(start + piece_pixels, width)
            gradients, ahead = dy[*line, start:, block.left :], Lookahead(k, lines)
            for pixel in k.loop(stop - start, never_empty=True):
                copy_padded(k, gradients[pixel], vectors[pixel], block.columns)
                ahead.add(gradients[stop - start + pixel], block.columns)
            ahead.spread(block.iterations(stop - start))
            factors = partial(_under_taps, windows[*line, start:], offsets[block.top :])
            block.add_products(factors, vectors, sums, stop - start, is_first.value > 0, ahead)
            is_first.value = 0
        block.store(sums, dst[share, block.top :, block.left :])


def _under_taps(windows: View, offsets: View, row: Index, count: int) -> Sequence[View]:
    return [windows.shifted(offset.scalar()) for offset in offsets[row:].rows(count)]


_PIECE = 64  # pixels
_LIMITS = Limits(rows=512, columns=256, chunk=1, share=8)  # terms are pieces


class FirstLayerGradient(GradientSchedule):
    name = "first layer weight gradient"

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        window, outputs = self.problem.window, self.problem.out_channels
        steps: list[Step] = []
        dy = with_adjacent_channels(dy, steps, self.target)
        if window.is_padded:  # in the image's own layout, which makes it a plain copy
            sides = dict(enumerate(zip(window.before, window.after, strict=True), 1))
            x = zero_padded(x, sides, x.axis_order, steps, self.target)
        image, *spatial, channel = x.strides
        windows = x.restrided(dy.shape[:-1], (image, *map(mul, spatial, window.stride)))
        tap_strides = map(mul, spatial, window.dilation)
        cells = x.restrided((*window.kernel, x.shape[-1]), (*tap_strides, channel))
        piece = at_most(even_share(window.output[-1], _PIECE), _PIECE)
        per_row = ceil_div(window.output[-1], piece)
        pieces = math.prod(dy.shape[:-2]) * per_row
        split = split_sum(pieces, cells.size, outputs, 1, _LIMITS, self.target)

        def make_step(shares: Region) -> Step:
            step = sum_first_layer_gradient(
                dy,
                windows,
                cells,
                scratch((cells.size,), np.int64),
                shares,
                split.blocking,
                (pieces, per_row),
                spread_scratch(piece, split.block_columns),
                spread_scratch(split.block_rows, split.block_columns),
                lookahead_table(split, piece),
                tiling=split.tiling,
            )
            cycles = self.problem.flops / split.items / self.target.lanes
            return step.over(split.items, cycles=cycles)

        shape = (cells.size, outputs)
        return steps + summed_shares(make_step, split.shares, shape, by_tap(dst), self.target)


def schedule_first_layer_gradient(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> FirstLayerGradient | Declined:
    window = problem.window
    if problem.in_channels >= target.lanes or problem.groups > 1 or not window.rank:
        return Declined("it takes images whose channels do not fill a vector, in one group")
    axes = zip(window.before, window.size, window.after, strict=True)
    if any(before + after > size for before, size, after in axes):
        return Declined("the padding is larger than the image")
    return FirstLayerGradient(problem, target)
