"""Schedules the kernel for images of very few channels."""

import math
from typing import NamedTuple

from weldnn.core.conv import ConvProblem
from weldnn.core.target import Target
from weldnn.kernels.first_layer import RowFilter, convolve_image
from weldnn.kernels.windows import Sliding
from weldnn.primitives.schedule import (
    ConvOperands,
    Declined,
    PanelPacking,
    padding_run,
    panel_packing,
    viewed,
)
from weldnn.primitives.tile_shape import TileShape, choose_tile
from weldnn.runtime import Region, Step

_MOST_CHANNELS = 4
_MOST_UNROLLED_TAPS = 16
_MOST_PATCH = 8192  # floats on the stack


class FirstLayer(NamedTuple):
    name: str
    packing: PanelPacking
    tile: TileShape
    target: Target

    @staticmethod
    def reads(src: Region) -> bool:
        """Whether it takes this image as it lies: planar, channels-last or in between."""
        return not src.size or src.shape[-2] == 1 or 0 < src.strides[-2] <= _MOST_CHANNELS

    def steps(self, problem: ConvProblem, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        src, packed, bias, add, dst = operands
        window, panels, width = problem.window, packed.shape[1], packed.shape[-1]
        pitch, taps = src.strides[-2] if src.shape[-2] > 1 and src.size else 1, window.kernel[-1]
        step = convolve_image(
            src,
            viewed(packed, panels, packed.size // (panels * taps * width), taps, width),
            bias,
            add,
            dst,
            Sliding.of(window, padding_run(window.size[-1] * pitch)),
            kernel_size=window.kernel,
            in_channels=problem.in_channels,
            row_filter=RowFilter(self.tile.pixels, window.stride[-1], window.dilation[-1], pitch),
            panels=self.tile.panels(problem.out_channels, self.target.lanes),
            activation=problem.activation,
        )
        cycles = dst.shape[-2] * packed.size / self.target.lanes / 2
        return [step.over(math.prod(dst.shape[:-2]), cycles=cycles)]


def schedule_first_layer(problem: ConvProblem, target: Target) -> FirstLayer | Declined:
    window, tile = problem.window, choose_tile(problem.out_channels, target)
    if problem.in_channels > _MOST_CHANNELS or problem.groups > 1 or not window.rank:
        return Declined(f"it takes images of at most {_MOST_CHANNELS} channels, in one group")
    taps = window.kernel[-1]
    span = RowFilter(tile.pixels, window.stride[-1], window.dilation[-1], 1).span(taps)
    patch = window.taps // taps * problem.in_channels * span * _MOST_CHANNELS
    if taps > _MOST_UNROLLED_TAPS or patch > _MOST_PATCH:
        return Declined("the filter is too large")
    width, axes = tile.vectors * target.lanes, (*range(2, 1 + window.rank), 1, 1 + window.rank)
    packing = panel_packing(problem.weight_shape, 1, width, width, axes)
    return FirstLayer(f"first layer, tile {tile.pixels}×{tile.vectors}", packing, tile, target)
