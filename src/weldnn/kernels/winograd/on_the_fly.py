"""Winograd's product that transforms the filters on the fly, for maps of very few tiles.

There the transformed filters, four times as large, would take longer to stream from memory than
to use. So each is transformed in registers, one row at a time, just before it meets the tiles.
"""

from collections.abc import Sequence
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.integers import ceil_div, even_share, round_up
from weldnn.core.target import CACHE_LINE, Target
from weldnn.jit import F32, Accumulators, Kernel, View, fma, minimum
from weldnn.kernels.common.prefetch import Prefetcher
from weldnn.kernels.gemm.dot import FMA, Dot
from weldnn.kernels.gemm.packing import PanelPacking, panel_packing
from weldnn.kernels.winograd.linear import transform
from weldnn.kernels.winograd.matrices import Axes, F, Matrix
from weldnn.kernels.winograd.recompute import StoredFilters
from weldnn.runtime import Region, Step, kernel

TILES_AT_ONCE = 4
_MOST_BLOCK_TILES = 8  # their transforms stay in L2 while all the filters pass
_CHUNK_DEPTH = 32  # these filters stay in L1 while every row of the transform reads them


@kernel
def multiply_on_the_fly(
    k: Kernel, inputs: View, weights: View, products: View, *, axes: Axes, pitch: int
) -> None:
    """An item is a block's vector of output channels. The count of tiles is a multiple of four.

    inputs:   [block, row, column, tile, channel], with `pitch` from tile to tile
    weights:  [vector, channel, y, x, lane]
    products: [row, column, tile, lane]
    """
    tall, wide = axes
    (rows, row_scales), (columns, column_scales) = (_monic(axis.filter_matrix) for axis in axes)
    vectors, depth, *_ = weights.shape
    inputs, products = inputs.with_rows_of(pitch), products.with_rows_of(k.lanes)
    weights = weights.with_rows_of(tall.taps, wide.taps, k.lanes)
    # The pass for each row prefetches its share of the next chunk.
    share = 4 * k.lanes * tall.taps * wide.taps // tall.size
    fetches = ceil_div(share, CACHE_LINE)
    for block, vector in k.work(inputs.shape[0], vectors):
        for cell in k.grid(products.shape[:3], 0, tall.size * wide.size * products.shape[2]):
            products[cell].store(k.zeros(F32))
        for first in k.loop(0, depth, _CHUNK_DEPTH, never_empty=True):
            end = minimum(first + _CHUNK_DEPTH, depth)
            for tile in k.loop(0, inputs.shape[3], TILES_AT_ONCE, never_empty=True):
                following = weights[vector, first + _CHUNK_DEPTH]
                ahead = Prefetcher(k, following, share // fetches, per_iteration=fetches)
                for i, (row, scale) in enumerate(zip(rows, row_scales, strict=True)):
                    acc = k.accumulators(TILES_AT_ONCE, wide.size, F32)
                    for c in k.loop(first, end, never_empty=True):
                        ahead.advance()
                        x = inputs[block, i, :, tile:, c]
                        _multiply_row(k, x, weights[vector, c], (row,), columns, acc)
                    for t, j in acc:
                        total = products[i, j, tile:][t]
                        total.store(fma(acc[t, j], scale * column_scales[j], total.load()))


def _multiply_row(
    k: Kernel, inputs: View, taps: View, row: Matrix, columns: Matrix, acc: Accumulators
) -> None:
    down = [
        transform(row, [taps[y, x].load() for y in range(len(row[0]))])[0]
        for x in range(len(columns[0]))
    ]
    for j, w in enumerate(transform(columns, down)):
        for tile in range(acc.pixels):
            acc[tile, j] = fma(inputs[j, tile].broadcast(), w, acc[tile, j])


def _monic(matrix: Matrix) -> tuple[Matrix, list[float]]:
    """The matrix with each row scaled to start with 1, which saves a multiply, and the scales."""
    scales = [next(filter(None, row)) for row in matrix]
    rows = zip(matrix, scales, strict=True)
    return tuple(tuple(entry / scale for entry in row) for row, scale in rows), scales


_AXES = (F(4, 3), F(4, 3))


_OPERATIONS = 210  # for one filter and four tiles: 144 products, and the transform


class OnTheFlyProduct(NamedTuple):
    """The product for filters that are packed untransformed, and transformed on every use."""

    packing: PanelPacking
    dot: Dot = FMA

    @staticmethod
    def of(weight: Shape, groups: int, axes: Axes, target: Target) -> "OnTheFlyProduct | None":
        # The sums leave no register for a broadcast, so it needs AVX-512's broadcast from memory.
        if target.isa != "avx512" or axes != _AXES or groups > 1 or len(weight) != 4:
            return None
        lanes = target.lanes
        return OnTheFlyProduct(panel_packing(weight, 1, lanes, lanes, (1, 2, 3)))

    @property
    def slices(self) -> tuple[int, int]:
        return self.packing.shape[1], self.packing.width

    def stored_filters(self, packed: Region) -> StoredFilters:
        identity = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))
        return StoredFilters(packed.transpose(1, 3, 4, 0, 2, 5), (identity, identity))

    def operations(self, tiles: int) -> float:
        filters = self.packing.shape[1] * self.packing.reduction[0]
        return ceil_div(tiles, TILES_AT_ONCE) * filters * _OPERATIONS

    def block_tiles(self, count: int, parts: int | None) -> int:
        return round_up(even_share(count, _MOST_BLOCK_TILES), TILES_AT_ONCE)

    def steps(
        self, inputs: Region, packed: Region, products: Region, terms: Sequence[range] = ()
    ) -> list[Step]:
        pitch = inputs.strides[-2]
        step = multiply_on_the_fly(inputs, packed[0], products[0, 0], axes=_AXES, pitch=pitch)
        return [step.over(inputs.shape[0] * self.slices[0])]
