"""The two ways to multiply Winograd's transformed tiles with the filters."""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.integers import ceil_div, round_up
from weldnn.core.target import Target
from weldnn.core.winograd import Minimal
from weldnn.kernels.winograd import CHANNELS_AT_ONCE, Axes
from weldnn.kernels.winograd_lean import TILES_AT_ONCE, multiply_lean
from weldnn.primitives.direct import product_step
from weldnn.primitives.pack import filter_step
from weldnn.primitives.schedule import ConvOperands, PanelPacking, panel_packing
from weldnn.primitives.tile_shape import TileShape, choose_tile
from weldnn.runtime import Region, Step, fuse

_LEAST_SLICE = 32  # output channels, which is two cache lines
_LEAN_AXES = (Minimal(4, 3), Minimal(4, 3))
_LEAN_OPERATIONS = 210  # for one filter and four tiles: 144 products, and the transform


class FilterPacking(NamedTuple):
    """[slice, row, column, panel in slice, input, width]: transformed, in the order of use.

    No slice spans two groups. The planes of a 3-D filter count as further inputs.
    """

    axes: Axes
    shape: Shape
    groups: int

    def steps(self, weight: Region, gain: Region | None, packed: Region) -> list[Step]:
        while weight.rank < 5:
            weight = weight.new_axis(2)
        weight, packed = (
            r.split_axis(0, self.groups, r.shape[0] // self.groups) for r in (weight, packed)
        )
        gain = gain and gain.split_axis(0, *weight.shape[:2])
        packed = packed.split_axis(-2, weight.shape[3], weight.shape[2]).move_axis(-3, 1)
        steps = [
            filter_step(weight[group, :, :, z], gain and gain[group], packed[group, z], self.axes)
            for group, z in product(*map(range, packed.shape[:2]))
        ]
        return steps if self.groups == 1 else [fuse([[step] for step in steps])]


class StoredProduct(NamedTuple):
    """The filters are transformed beforehand, and each position is a matrix product."""

    packing: FilterPacking
    slices: tuple[int, int]
    """Their count, and the output channels in each."""
    tile: TileShape
    target: Target

    @staticmethod
    @lru_cache(maxsize=256)
    def of(weight: Shape, groups: int, axes: Axes, target: Target) -> "StoredProduct | None":
        outputs, inputs, *kernel = weight[0] // groups, *weight[1:]
        tile = choose_tile(outputs, target, even=True)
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
        return StoredProduct(FilterPacking(axes, shape, groups), (count, channels), tile, target)

    def operations(self, tiles: int) -> float:
        return tiles * math.prod(self.packing.shape) / self.target.lanes

    def block_tiles(self, count: int, parts: int) -> int:
        """As many as keep their transforms in L2, but enough to pay for streaming the weights.

        The blocks come to a multiple of `parts`.
        """
        _, tall, wide, panels, depth, width = self.packing.shape
        inputs = depth * self.packing.groups
        fitting = self.target.l2 * 3 // 4 // (tall * wide * (inputs + panels * width) * 4)
        most = min(max(fitting, 5 * self.tile.pixels), 8 * self.tile.pixels)
        return ceil_div(count, round_up(ceil_div(count, most), parts))

    def step(self, inputs: Region, packed: Region, products: Region) -> Step:
        """The items go through the blocks, and through the slices of each, in order."""
        blocks, tall, wide, block_tiles, _ = inputs.shape
        (slices, _, _, panels, depth, width), groups = packed.shape, self.packing.groups
        batch = (blocks, groups, slices // groups)

        def by_position(region: Region, channels: int, group_stride: int) -> Region:
            """[block, group, slice, tile, position, channel]: positions act as groups would."""
            block, *_, position, tile, _ = region.strides
            shape = (*batch, block_tiles, tall * wide, channels)
            return region.restrided(shape, (block, group_stride, 0, tile, position, 1))

        weights = packed.restrided(
            (*batch, tall * wide, panels, 1, depth, width),
            (0, batch[2] * packed.strides[0], packed.strides[0], *packed.strides[2:4], 0, width, 1),
        )
        src, dst = by_position(inputs, depth, depth), by_position(products, self.slices[1], 0)
        operands = ConvOperands(src, weights, None, None, dst)
        return product_step(operands, None, self.tile, None, self.target, one_block=True)


class LeanProduct(NamedTuple):
    """The filters stay as small as they came, and are transformed on every use."""

    packing: PanelPacking

    @staticmethod
    def of(weight: Shape, groups: int, axes: Axes, target: Target) -> "LeanProduct | None":
        # Its sums leave no register for a broadcast, so the FMA has to take that from memory.
        if target.isa != "avx512" or axes != _LEAN_AXES or groups > 1 or len(weight) != 4:
            return None
        lanes = target.lanes
        return LeanProduct(panel_packing(weight, 1, lanes, lanes, (1, 2, 3)))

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
