"""Winograd's product from filters that were transformed beforehand."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.epilogue import Epilogue
from weldnn.core.integers import ceil_div, round_up
from weldnn.core.sizes.symbolic import at_least, is_open
from weldnn.core.target import Target
from weldnn.kernels.common.schedule import ConvOperands, Packing
from weldnn.kernels.gemm.blocking import product_step
from weldnn.kernels.gemm.dot import FMA, Dot
from weldnn.kernels.gemm.microkernel import Microtile, choose_microtile
from weldnn.kernels.gemm.packing import interleaved
from weldnn.kernels.winograd.filters import FilterPacking
from weldnn.kernels.winograd.matrices import Axes
from weldnn.kernels.winograd.recompute import StoredFilters
from weldnn.kernels.winograd.tiles import CHANNELS_AT_ONCE
from weldnn.runtime import Region, Step

_LEAST_SLICE = 32  # output channels, which is two cache lines


class PrepackedProduct(NamedTuple):
    """One matrix product for each position in a tile, with filters transformed beforehand."""

    filters: FilterPacking
    slices: tuple[int, int]
    """The number of slices of the output channels, and the channels in each."""
    microtile: Microtile
    target: Target

    @staticmethod
    @lru_cache(maxsize=256)
    def of(
        weight: Shape, groups: int, axes: Axes, target: Target, dot: Dot = FMA
    ) -> "PrepackedProduct | None":
        outputs, inputs, *kernel = weight[0] // groups, *weight[1:]
        tile = choose_microtile(outputs, target, dot, even=True)
        width = tile.width(target.lanes)
        panels = ceil_div(outputs, width)
        in_slice = next(n for n in range(_LEAST_SLICE // width or 1, 0, -1) if panels % n == 0)
        channels = in_slice * width
        if groups > 1 and outputs % channels:
            in_slice, channels = panels, outputs
        if in_slice * width > CHANNELS_AT_ONCE:
            return None
        count, depth = groups * panels // in_slice, inputs * math.prod(kernel[:-2])
        shape = (count, *(axis.size for axis in axes), in_slice, depth, width)
        return PrepackedProduct(FilterPacking(axes, shape, groups), (count, channels), tile, target)

    @property
    def dot(self) -> Dot:
        return self.microtile.dot

    @property
    def packing(self) -> Packing:
        return interleaved(self.filters, self.dot.terms, self.filters.shape[-1])

    def stored_filters(self, packed: Region) -> StoredFilters:
        tall, wide = self.filters.axes
        return StoredFilters(packed, (tall.recovery_matrix, wide.recovery_matrix), self.dot.terms)

    def operations(self, tiles: int) -> float:
        pairs = self.target.lanes * self.dot.terms * self.dot.rate
        return tiles * math.prod(self.packing.shape) / pairs

    def block_tiles(self, count: int, parts: int | None) -> int:
        """A block's tiles: as many as fit L2, but enough to pay for streaming the weights.

        The block count is a multiple of `parts`.
        """
        _, tall, wide, panels, depth, width = self.packing.shape
        inputs = depth * self.filters.groups * self.dot.inputs.itemsize
        sums = panels * width * self.dot.sums.itemsize
        fitting = self.target.l2 * 3 // 4 // (tall * wide * (inputs + sums))
        most = min(max(fitting, 5 * self.microtile.pixels), 8 * self.microtile.pixels)
        blocks = round_up(ceil_div(count, most), parts or 1)
        return self.with_spare_tiles(ceil_div(count, blocks))

    def with_spare_tiles(self, tiles: int) -> int:
        """At open sizes, a few more tiles in a block let one height of microtile serve them all."""
        height = self.microtile.pixels
        if is_open(tiles):
            return at_least(tiles, ceil_div(tiles, height) * (height - 1) + 1)
        return tiles

    def steps(
        self, inputs: Region, packed: Region, products: Region, terms: Sequence[range] = ()
    ) -> list[Step]:
        """Their items go through the blocks, and through the slices of each, in order.

        `terms` may give, for each position, the channels outside of which its inputs are zero.
        """
        blocks, tall, wide, block_tiles, _ = inputs.shape
        (slices, _, _, panels, depth, width), groups = packed.shape, self.filters.groups
        batch = (blocks, groups, slices // groups)

        def by_position(region: Region, channels: int, group: int, part: int) -> Region:
            """View as [block, group, slice, tile, position, channel], with positions as groups."""
            block, *_, position, tile, _ = region.strides
            shape = (*batch, block_tiles, tall * wide, channels)
            return region.restrided(shape, (block, group, part, tile, position, 1))

        weights = packed.restrided(
            (*batch, tall * wide, panels, 1, depth, width),
            (0, batch[2] * packed.strides[0], packed.strides[0], *packed.strides[2:4], 0, width, 1),
        )
        src, slice_stride = by_position(inputs, depth, depth, 0), products.strides[1]
        dst = by_position(products, self.slices[1], batch[2] * slice_stride, slice_stride)
        steps, first = [], 0
        for used, alike in groupby(terms or [range(depth)] * (tall * wide)):
            last = first + len([*alike])
            x, y = src.narrow(-2, first, last), dst.narrow(-2, first, last)
            w = weights.narrow(-5, first, last).narrow(-2, used.start, used.stop)
            operands = ConvOperands(x.narrow(-1, used.start, used.stop), [w], Epilogue(), y)
            steps.append(product_step(operands, None, self.microtile, self.target, one_block=True))
            first = last
        return steps
