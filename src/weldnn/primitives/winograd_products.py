"""The two ways to multiply Winograd's transformed tiles with the filters."""

import math
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div, round_up
from weldnn.core.target import Target
from weldnn.core.winograd import Minimal
from weldnn.kernels.winograd import Axes
from weldnn.kernels.winograd_lean import TILES_AT_ONCE, multiply_lean
from weldnn.primitives.direct import product_step
from weldnn.primitives.pack import filter_step
from weldnn.primitives.schedule import ConvOperands, PanelPacking, panel_packing
from weldnn.primitives.tile_shape import TileShape, choose_tile
from weldnn.runtime import Region, Step

_LEAST_SLICE = 32  # output channels, which is two cache lines
_LEAN_AXES = (Minimal(4, 3), Minimal(4, 3))
_LEAN_OPERATIONS = 210  # for one filter and four tiles: 144 products, and the transform


class FilterPacking(NamedTuple):
    """[slice, row, column, panel in slice, input, width]: transformed, in the order of use."""

    axes: Axes
    shape: Shape

    def steps(self, weight: Region, gain: Region | None, packed: Region) -> list[Step]:
        planar = weight if weight.rank == 4 else weight.new_axis(2)
        return [filter_step(planar, gain, packed, self.axes)]


class StoredProduct(NamedTuple):
    """The filters are transformed beforehand, and each position is a matrix product."""

    packing: FilterPacking
    tile: TileShape
    target: Target

    @staticmethod
    def of(problem: ConvProblem, axes: Axes, target: Target) -> "StoredProduct":
        tile = choose_tile(problem.out_channels, target, even=True)
        width = tile.vectors * target.lanes
        panels = ceil_div(problem.out_channels, width)
        in_slice = next(n for n in range(_LEAST_SLICE // width or 1, 0, -1) if panels % n == 0)
        sizes = (axis.size for axis in axes)
        shape = (panels // in_slice, *sizes, in_slice, problem.in_channels, width)
        return StoredProduct(FilterPacking(axes, shape), tile, target)

    @property
    def slices(self) -> tuple[int, int]:
        """Their count, and the output channels in each."""
        count, _, _, panels, _, width = self.packing.shape
        return count, panels * width

    def operations(self, tiles: int) -> float:
        return tiles * math.prod(self.packing.shape) / self.target.lanes

    def block_tiles(self, count: int, parts: int) -> int:
        """As many as keep their transforms in L2, but enough to pay for streaming the weights.

        The blocks come to a multiple of `parts`.
        """
        _, tall, wide, panels, depth, width = self.packing.shape
        fitting = self.target.l2 * 3 // 4 // (tall * wide * (depth + panels * width) * 4)
        most = min(max(fitting, 5 * self.tile.pixels), 8 * self.tile.pixels)
        return ceil_div(count, round_up(ceil_div(count, most), parts))

    def step(self, inputs: Region, packed: Region, products: Region) -> Step:
        """The items go through the blocks, and through the slices of each, in order."""
        blocks, tall, wide, block_tiles, depth = inputs.shape
        slices, _, _, panels, _, width = packed.shape

        def by_position(region: Region) -> Region:
            """[block, slice, tile, position, channel], so that positions act as groups."""
            shape, strides = region.shape, region.strides
            return region.restrided(
                (*shape[:2], block_tiles, tall * wide, shape[-1]),
                (*strides[:2], strides[4], strides[3], 1),
            )

        weights = packed.restrided(
            (blocks, slices, tall * wide, panels, 1, depth, width),
            (0, packed.strides[0], *packed.strides[2:4], 0, width, 1),
        )
        operands = ConvOperands(
            by_position(inputs.new_axis(1, slices)), weights, None, None, by_position(products)
        )
        return product_step(operands, None, self.tile, None, self.target, one_block=True)


class LeanProduct(NamedTuple):
    """The filters stay as small as they came, and are transformed on every use."""

    packing: PanelPacking

    @staticmethod
    def of(problem: ConvProblem, axes: Axes, target: Target) -> "LeanProduct | None":
        # Its sums leave no register for a broadcast, so the FMA has to take that from memory.
        if target.isa != "avx512" or axes != _LEAN_AXES:
            return None
        lanes = target.lanes
        return LeanProduct(panel_packing(problem.weight_shape, 1, lanes, lanes, (1, 2, 3)))

    @property
    def slices(self) -> tuple[int, int]:
        return self.packing.shape[1], self.packing.width

    def operations(self, tiles: int) -> float:
        filters = self.packing.shape[1] * self.packing.reduction[0]
        return ceil_div(tiles, TILES_AT_ONCE) * filters * _LEAN_OPERATIONS

    def block_tiles(self, count: int, parts: int) -> int:
        return round_up(count, TILES_AT_ONCE)

    def step(self, inputs: Region, packed: Region, products: Region) -> Step:
        pitch = inputs.strides[-2]
        step = multiply_lean(inputs[0], packed[0], products[0, 0], axes=_LEAN_AXES, pitch=pitch)
        return step.over(self.slices[0])
