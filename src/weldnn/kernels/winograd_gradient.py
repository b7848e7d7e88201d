"""The weight gradient by Winograd's method: `Gᵀ Σ (A dy) ⊙ (Bᵀ x)` along each axis.

The sum runs over all tiles of all images, so the way back is taken only once.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from weldnn.core.winograd import Matrix
from weldnn.jit import Index, Kernel, Value, View, minimum
from weldnn.kernels.linear import transform
from weldnn.kernels.lookahead import Lookahead
from weldnn.kernels.outer_products import Block, SumBlocking, SumTiling, chunks, side_by_side
from weldnn.kernels.windows import either
from weldnn.runtime import kernel

CHANNELS_AT_ONCE = 64


class Transforms(NamedTuple):
    """Along one axis: from a tile's inputs and gradients to its products, and on to the taps."""

    inputs: Matrix
    gradients: Matrix
    taps: Matrix
    stride: int

    @property
    def products(self) -> int:
        return len(self.inputs)

    @property
    def outputs(self) -> int:
        return len(self.gradients[0])

    @property
    def step(self) -> int:
        """The inputs from one tile to the next."""
        return self.outputs * self.stride


@kernel
def sum_winograd_gradient(
    k: Kernel,
    dy: View,
    x: View,
    dst: View,
    blocking: SumBlocking,
    grid: tuple[Value, Value],
    before: tuple[Value, Value],
    factors: View,
    vectors: View,
    sums: View,
    lines: View,
    zeros: View,
    *,
    axes: tuple[Transforms, Transforms],
    tiling: SumTiling,
) -> None:
    """An item is (share, *block).

    dy, x:            [image, y, x, channel]
    dst:              [share, output, y, x, input]
    factors, vectors: [row, column, tile in chunk, channel in block]: dy and x, transformed
    sums:             [row, column, output in block, input in block]
    """
    tall, wide = axes
    shares, outputs, _, _, inputs = dst.shape
    positions = tall.products * wide.products
    half = k.local(tall.products, len(wide.inputs[0]), CHANNELS_AT_ONCE)

    def tiles(start: Value, stop: Value) -> Iterator[tuple[Value, list[Value], list[Value]]]:
        """Each one's image, first output pixel and first input pixel."""
        for image, i, j in k.grid((0, *grid), start, stop):
            origin = [i * tall.step - before[0], j * wide.step - before[1]]
            yield image, [i * tall.outputs, j * wide.outputs], origin

    for share, down, across in k.work(shares, *blocking.blocks):
        block = Block(k, blocking, tiling, (down, across), (outputs, inputs))
        gradients, images = dy[:, :, :, block.top :], x[:, :, :, block.left :]
        target = dst[share, block.top :, :, :, block.left :]
        for chunk in chunks(k, blocking, share, dy.shape[0] * grid[0] * grid[1]):
            member = k.var(0)
            for image, corner, origin in tiles(chunk.start, chunk.stop):
                cell, matrices = (
                    _cells(gradients[image], corner, zeros),
                    [a.gradients for a in axes],
                )
                _enter(k, matrices, cell, half, factors[:, :, member.value], block.rows)
                cell, matrices = _cells(images[image], origin, zeros), [a.inputs for a in axes]
                _enter(k, matrices, cell, half, vectors[:, :, member.value], block.columns)
                member.value += 1
            ahead = Lookahead(k, lines)
            for image, corner, origin in tiles(chunk.stop, chunk.next_stop):
                _note(k, ahead, gradients[image], corner, [a.outputs for a in axes], block.rows)
                fresh = [at + len(a.inputs[0]) - a.step for at, a in zip(origin, axes, strict=True)]
                _note(k, ahead, images[image], fresh, [a.step for a in axes], block.columns)
            with k.when(chunk.is_last):
                for row in k.loop(block.rows):
                    _note(k, ahead, target[row], (0, 0), [len(a.taps) for a in axes], block.columns)
            ahead.spread(positions * block.tiles * chunk.terms)
            for at in k.grid(sums.shape[:2], 0, positions):
                rows = side_by_side(factors[at])
                block.add_products(rows, vectors[at], sums[at], chunk.terms, chunk.is_first, ahead)
        for row in k.loop(block.rows):
            _leave(k, axes, sums[:, :, row], half, target[row], block.columns)


def _note(
    k: Kernel,
    ahead: Lookahead,
    image: View,
    corner: Sequence[Index],
    size: Sequence[int],
    channels: Index,
) -> None:
    for row in k.loop(corner[0], minimum(corner[0] + size[0], image.shape[0])):
        for column in k.loop(corner[1], minimum(corner[1] + size[1], image.shape[1])):
            ahead.note(image[row, column], channels)


def _cells(image: View, corner: Sequence[Value], zeros: View) -> Callable[..., View]:
    def cell(i: Index, j: Index, channel: Index) -> View:
        y, x = corner[0] + i, corner[1] + j
        inside = y.within(image.shape[0]) & x.within(image.shape[1])
        return either(inside, image[y, x, channel:], zeros)

    return cell


def _enter(
    k: Kernel,
    matrices: Sequence[Matrix],
    cell: Callable[..., View],
    half: View,
    target: View,
    channels: Index,
) -> None:
    """`target = down @ cells @ acrossᵀ`, with zeros up to the end of a vector."""
    down, across = matrices
    for first, run in _runs(k, channels):
        for j in k.loop(len(across[0])):
            column = [cell(i, j, first) for i in range(len(down[0]))]
            for c, count in k.vectors(run):
                _store_product(down, [pixel[c].load(count) for pixel in column], half[:, j, c])
        for i in k.loop(len(down)):
            for c in k.loop(0, run, k.lanes, never_empty=True):
                row = [half[i, j, c].load() for j in range(len(across[0]))]
                _store_product(across, row, target[i, :, first + c])


def _leave(
    k: Kernel, axes: Sequence[Transforms], sums: View, half: View, target: View, channels: Index
) -> None:
    c: Index
    tall, wide = axes
    for first, run in _runs(k, channels):
        for j in k.loop(wide.products):
            for c in k.loop(0, run, k.lanes, never_empty=True):
                column = [cell.load() for cell in sums[:, j, first + c].rows(tall.products)]
                _store_product(tall.taps, column, half[:, j, c])
        for i in k.loop(len(tall.taps)):
            for c, count in k.vectors(run):
                row = [half[i, j, c].load() for j in range(wide.products)]
                _store_product(wide.taps, row, target[i, :, first + c], count)


def _runs(k: Kernel, channels: Index) -> Iterator[tuple[Value, Index]]:
    for first in k.loop(0, channels, CHANNELS_AT_ONCE, never_empty=True):
        yield first, minimum(channels - first, CHANNELS_AT_ONCE)


def _store_product(
    matrix: Matrix, vectors: Sequence[Value], target: View, count: Index | None = None
) -> None:
    for place, value in zip(target.rows(len(matrix)), transform(matrix, vectors), strict=True):
        place.store(value, count)
