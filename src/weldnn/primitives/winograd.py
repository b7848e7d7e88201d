"""Schedules Winograd convolution: transform, multiply and transform back, a block at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div, even_share, round_up
from weldnn.core.target import CACHE_LINE, Target
from weldnn.core.window import Window
from weldnn.core.winograd import Minimal
from weldnn.kernels.winograd import (
    CHANNELS_AT_ONCE,
    Axes,
    Tiles,
    transform_filters,
    transform_inputs,
    transform_outputs,
)
from weldnn.primitives.direct import product_step
from weldnn.primitives.schedule import (
    COLD_BYTES_PER_CYCLE,
    ConvOperands,
    Declined,
    TileShape,
    choose_tile,
    padding_run,
)
from weldnn.runtime import Region, Step, fuse, scratch, temporary

TUNE: dict[str, int] = {}
_LINE = CACHE_LINE // 4
_TRANSFORM_CYCLES = 3  # for each vector that enters or leaves the product


class Source(NamedTuple):
    """Some of the input's channels, to be read as if upsampled by 2 ** `zoom`."""

    image: Region
    zoom: int = 0


class FilterPacking(NamedTuple):
    """[slice, row, column, panel in slice, input, width]: transformed, in the order of use."""

    axes: Axes
    shape: Shape

    def steps(self, weight: Region, gain: Region | None, packed: Region) -> list[Step]:
        planar = weight if weight.rank == 4 else weight.new_axis(2)
        step = transform_filters(planar, gain, packed, axes=self.axes)
        items = self.shape[0] * self.shape[3]
        return [step.over(items, cycles=packed.size / items)]


class Winograd(NamedTuple):
    name: str
    packing: FilterPacking
    tile: TileShape
    target: Target
    cycles: float
    """An estimate for one core, with cold weights."""

    def steps(self, problem: ConvProblem, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        assert rounds == 1, "blocks of tiles run on from one image to the next"
        return self.steps_from([Source(operands.src)], problem, operands)

    def steps_from(
        self, sources: Sequence[Source], problem: ConvProblem, operands: ConvOperands
    ) -> list[Step]:
        """As `steps`, for an input that is the concatenation of `sources`."""
        window, axes = _planar(problem.window), self.packing.axes
        grid = _tile_grid(problem.batch, window, axes)
        tiles, count = Tiles(grid, (window.dilation[0], window.dilation[1])), math.prod(grid)
        block_tiles = self._block_tiles(count, problem.in_channels)
        blocks = ceil_div(count, block_tiles)
        # With blocks enough for every core, each is one item and never leaves that core's cache.
        # Otherwise all inputs are transformed first, and the cores share out the output channels.
        by_block = bool(TUNE.get("by_block", blocks >= 4 * self.target.cores))
        inputs = _positions(blocks, axes, block_tiles, problem.in_channels, private=by_block)
        entering, first = [], 0
        for image, zoom in sources:
            channels = image.shape[-1]
            step = transform_inputs(
                _as_planar(image),
                inputs.narrow(-1, first, first + channels),
                tiles,
                window.before,
                zoom,
                padding_run(CHANNELS_AT_ONCE),
                axes=axes,
                last_lanes=channels % self.target.lanes,
            )
            entering.append(step.over(blocks * block_tiles, cycles=channels * 12))
            first += channels
        leaving = self._multiply_and_finish(inputs, tiles, problem, operands)
        return [fuse([[*entering, leaving]], blocks)] if by_block else [*entering, leaving]

    def _multiply_and_finish(
        self, inputs: Region, tiles: Tiles, problem: ConvProblem, operands: ConvOperands
    ) -> Step:
        """An item is one slice of the output channels for one block."""
        _, packed, bias, add, dst = operands
        blocks, tall, wide, block_tiles, depth = inputs.shape
        slices, _, _, panels, _, width = packed.shape
        products = _positions(blocks, self.packing.axes, block_tiles, panels * width, private=True)
        products = products.new_axis(1, slices)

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
        product = ConvOperands(
            by_position(inputs.new_axis(1, slices)), weights, None, None, by_position(products)
        )
        multiply = product_step(product, None, self.tile, None, self.target, one_block=True)
        finish = transform_outputs(
            products,
            bias,
            add and _as_planar(add),
            _as_planar(dst),
            tiles,
            axes=self.packing.axes,
            last_lanes=problem.out_channels % self.target.lanes,
            activation=problem.activation,
        )
        return fuse([[multiply, finish.over(blocks * slices)]], blocks * slices)

    def _block_tiles(self, count: int, channels: int) -> int:
        """As many as keep their transforms in L2, but enough to pay for streaming the weights."""
        _, tall, wide, panels, _, width = self.packing.shape
        fitting = self.target.l2 * 3 // 4 // (tall * wide * (channels + panels * width) * 4)
        most = TUNE.get("tiles") or min(max(fitting, 5 * self.tile.pixels), 8 * self.tile.pixels)
        return even_share(count, most)


def schedule_winograd(
    problem: ConvProblem, target: Target, sizes: tuple[int, int]
) -> Winograd | Declined:
    """`sizes` are those of the input tile, 4 or 6 on each axis."""
    if problem.window.rank not in {1, 2} or problem.groups > 1 or set(problem.window.stride) != {1}:
        return Declined("it takes one or two spatial axes, one group and stride 1")
    window = _planar(problem.window)
    fits = [
        taps == 1 or (taps % 2 and taps < n) for taps, n in zip(window.kernel, sizes, strict=True)
    ]
    if window.taps == 1 or not all(fits):
        return Declined(f"a filter of {problem.window.kernel} does not suit its tiles")
    tall, wide = (
        Minimal(1 if taps == 1 else size - taps + 1, taps)
        for taps, size in zip(window.kernel, sizes, strict=True)
    )
    tile = choose_tile(problem.out_channels, target)
    width = tile.vectors * target.lanes
    panels = ceil_div(problem.out_channels, width)
    in_slice = next(n for n in range(TUNE.get("slice", 32) // width or 1, 0, -1) if panels % n == 0)
    shape = (panels // in_slice, tall.size, wide.size, in_slice, problem.in_channels, width)

    positions = math.prod(_tile_grid(problem.batch, window, (tall, wide))) * tall.size * wide.size
    multiplying = positions * problem.in_channels * panels * tile.vectors / 2
    vectors = ceil_div(problem.in_channels, target.lanes) + panels * tile.vectors + 4
    streaming = math.prod(shape) * 4 / COLD_BYTES_PER_CYCLE
    cycles = max(multiplying, streaming) + positions * vectors * _TRANSFORM_CYCLES
    name = "Winograd " + "×".join(
        dict.fromkeys(str(axis) for axis in (tall, wide) if axis.taps > 1)
    )
    return Winograd(name, FilterPacking((tall, wide), shape), tile, target, cycles)


def _positions(blocks: int, axes: Axes, tiles: int, channels: int, *, private: bool) -> Region:
    """[block, row, column, tile, channel]. Private blocks share one thread's scratch in turn."""
    tall, wide = (axis.size for axis in axes)
    pitch = round_up(channels, _LINE // 2)
    pitch += _LINE * (pitch % 512 == 0)
    # An odd number of lines from one position to the next spreads them over all cache sets.
    plane = (ceil_div(tiles * pitch, _LINE) | 1) * _LINE
    block = tall * wide * plane
    buffer = scratch((block,)) if private else temporary((blocks * block,))
    strides = (0 if private else block, wide * plane, plane, pitch, 1)
    return buffer.restrided((blocks, tall, wide, tiles, channels), strides)


def _tile_grid(batch: int, window: Window, axes: Axes) -> tuple[int, int, int]:
    down, across = (
        min(step, size) if size <= step else step * ceil_div(ceil_div(size, step), axis.outputs)
        for size, step, axis in zip(window.output, window.dilation, axes, strict=True)
    )
    return batch, down, across


def _planar(window: Window) -> Window:
    return window if window.rank == 2 else window.with_leading_axis(1)


def _as_planar(image: Region) -> Region:
    return image if image.rank == 4 else image.new_axis(1)
