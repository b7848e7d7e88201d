"""The weight gradient for an image of very few channels.

They would not fill a vector, so the roles are swapped: the gradient's channels are the vectors,
and each row of the result broadcasts one channel under one tap, straight from a padded image.
"""

from collections.abc import Sequence
from functools import partial

from weldnn.jit import Index, Kernel, Value, View, minimum
from weldnn.kernels.lookahead import Lookahead
from weldnn.kernels.outer_products import Block, SumBlocking, SumTiling, copy_padded
from weldnn.runtime import kernel


@kernel
def sum_first_layer_gradient(
    k: Kernel,
    dy: View,
    windows: View,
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
    """An item is (share, *block). Shares count pieces of output rows: so many, and so many a row.

    dy:      [image, *spatial, output]
    windows: [image, *spatial], the first element of each window
    offsets: [row], from there to the element that this row stands for
    dst:     [share, row, output]
    vectors: [pixel in piece, output in block]
    """
    shares, rows, outputs = dst.shape
    (pieces, per_row), piece_pixels = piece_counts, vectors.shape[0]
    *outer, width, _ = dy.shape
    for share, down, across in k.work(shares, *blocking.blocks):
        block = Block(k, blocking, tiling, (down, across), (rows, outputs))
        first, is_first = share * blocking.share, k.var(1)
        for *line, piece in k.grid(
            (*outer, per_row), first, minimum(first + blocking.share, pieces)
        ):
            start = piece * piece_pixels
            stop = minimum(start + piece_pixels, width)
            gradients, ahead = dy[*line, start:, block.left :], Lookahead(k, lines)
            for pixel in k.loop(stop - start, never_empty=True):
                copy_padded(k, gradients[pixel], vectors[pixel], block.columns)
                ahead.note(gradients[stop - start + pixel], block.columns)
            ahead.spread(block.tiles * (stop - start))
            factors = partial(_under_taps, windows[*line, start:], offsets[block.top :])
            block.add_products(factors, vectors, sums, stop - start, is_first.value > 0, ahead)
            is_first.value = 0
        block.store(sums, dst[share, block.top :, block.left :])


def _under_taps(windows: View, offsets: View, row: Index, count: int) -> Sequence[View]:
    return [windows.shifted(offset.scalar()) for offset in offsets[row:].rows(count)]
