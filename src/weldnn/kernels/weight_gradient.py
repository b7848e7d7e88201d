"""The weight gradient of any convolution, as a sum of outer products over its output pixels.

A row of the result is an output channel, and a column is one input channel under one tap. The
inputs of a chunk of pixels are copied side by side first, so the product meets no window.
"""

from collections.abc import Sequence
from functools import reduce
from operator import and_

from weldnn.jit import Index, Kernel, Value, View, maximum, minimum
from weldnn.jit.kernel import unravel
from weldnn.kernels.outer_products import Block, Lookahead, SumBlocking, SumTiling
from weldnn.kernels.windows import Sliding
from weldnn.runtime import kernel


@kernel
def sum_weight_gradient(
    k: Kernel,
    dy: View,
    x: View,
    dst: View,
    blocking: SumBlocking,
    blocks: tuple[Value, Value],
    patches: View,
    sums: View,
    paces: tuple[tuple[Value, Value], tuple[Value, Value]],
    sliding: Sliding | None,
    kernel_size: tuple[Value, ...],
    positions: tuple[Value, ...],
    *,
    tiling: SumTiling,
) -> None:
    """An item is (share, group, *block).

    dy:      [pixel, group, output]
    x:       [image, *spatial, group, channel], or [pixel, group, channel] if no window slides
    dst:     [share, group, output, column]
    patches: [pixel in chunk, column in block]
    sums:    [output in block, column in block]
    """
    shares, groups, _, columns = dst.shape
    for share, group, *place in k.work(shares, groups, *blocks):
        block = Block(blocking, tiling, place[0], place[1], columns)
        start = share * blocking.share
        stop = minimum(start + blocking.share, dy.shape[0])
        for first in k.loop(start, stop, blocking.chunk, never_empty=True):
            end = minimum(first + blocking.chunk, stop)
            ahead = [Lookahead(dy[end, group, block.top :], *paces[0])]
            if sliding:
                image = x[*(slice(None),) * len(positions), group]
                _gather(k, image, patches, block, (first, end), sliding, kernel_size, positions)
            else:
                ahead.append(Lookahead(x[end, group, block.left :], *paces[1]))
                for pixel in k.loop(first, end, never_empty=True):
                    _copy(k, x[pixel, group, block.left :], patches[pixel - first], block.columns)
            factors = dy[first:, group, block.top :]
            block.add_products(k, factors, patches, sums, end - first, first.equals(start), ahead)
        for row in k.loop(block.rows):
            target = dst[share, group, block.top + row, block.left :]
            for c, count in k.vectors(block.columns):
                target[c].store(sums[row, c].load(), count)


def _gather(
    k: Kernel,
    image: View,
    patches: View,
    block: Block,
    pixels: tuple[Value, Value],
    sliding: Sliding,
    kernel_size: Sequence[Index],
    positions: Sequence[Index],
) -> None:
    """Copy the block's columns of the windows at a range of pixels."""
    channels, right = image.shape[-1], block.left + block.columns
    for number in k.loop(block.left // channels, (right + channels - 1) // channels):
        left = maximum(number * channels, block.left)
        count = minimum((number + 1) * channels, right) - left
        taps = zip(unravel(number, kernel_size), sliding.dilation, sliding.before, strict=True)
        shifted = sliding._replace(before=tuple(before - tap * d for tap, d, before in taps))
        row = k.var(0)
        for position in k.grid(positions, *pixels):
            at = shifted.origin(position)
            inside = reduce(and_, map(Value.within, at, image.shape))
            source = View.at(sliding.address(image[*at, left - number * channels], inside))
            _copy(k, source, patches[row.value, left - block.left :], count)
            row.value += 1


def _copy(k: Kernel, source: View, target: View, length: Index) -> None:
    """Zeros follow, up to the end of a vector."""
    for c, count in k.vectors(length):
        target[c].store(source[c].load(count))
