"""What every way of running a convolution offers, and the pieces that they share."""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.kernels.tile import Panels
from weldnn.primitives.pack import panel_step
from weldnn.runtime import Region, Step, constant

COLD_BYTES_PER_CYCLE = 4
"""How fast one core streams weights from memory, where a whole network finds them."""


class ConvOperands(NamedTuple):
    """Images are (batch, *spatial, channels), with adjacent channels and any other strides."""

    src: Region
    packed: Region
    bias: Region | None
    add: Region | None
    """With the shape of `dst`, and perhaps `dst` itself."""
    dst: Region


class Packing(Hashable, Protocol):
    """A layout of weights. Equal packings of one weight give equal arrays."""

    @property
    def shape(self) -> Shape: ...

    def steps(self, weight: Region, gain: Region | None, packed: Region) -> list[Step]:
        """`weight` is (out, in / groups, *kernel) with any strides. `gain` scales each output."""


class Schedule(Protocol):
    """One way to run a problem. Making one compiles nothing."""

    @property
    def name(self) -> str: ...

    @property
    def packing(self) -> Packing: ...

    def steps(self, problem: ConvProblem, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        """`problem` may be a band of the one planned for. With `rounds`, which is then the batch
        size, each step's items go through the images in order."""


class Declined(NamedTuple):
    reason: str


class TileShape(NamedTuple):
    pixels: int
    vectors: int

    def panels(self, channels: int, lanes: int) -> Panels:
        width = self.vectors * lanes
        return Panels(width, (channels - 1) % width + 1)


_MOST_PIXELS = 8  # each takes an address register, of which x86 has 15
_RESERVED_REGISTERS = {"avx512": 1, "avx2": 1, "generic": 2, "neon": 6}
"""Beside the sums and a row of weights: for a broadcast, a product, or several pixels at once."""


def choose_tile(channels: int, target: Target) -> TileShape:
    """The tile that takes the fewest cycles for so many output channels."""
    needed = ceil_div(channels, target.lanes)

    def shape(vectors: int) -> TileShape:
        free = target.registers - vectors - _RESERVED_REGISTERS[target.isa]
        return TileShape(min(free // vectors, _MOST_PIXELS), vectors)

    def cost(tile: TileShape) -> tuple[float, int]:
        full, rest = divmod(needed, tile.vectors)
        cycles = full * _row_cycles(tile) + bool(rest) * _row_cycles(TileShape(tile.pixels, rest))
        preferred = target.registers // 8
        return cycles / tile.pixels, abs(tile.vectors - preferred)

    return min(map(shape, range(1, min(needed, target.registers // 8 + 1, 4) + 1)), key=cost)


def _row_cycles(tile: TileShape) -> float:
    """Two FMAs and two loads a cycle, and each sum waits four cycles for the one before."""
    return max(tile.pixels * tile.vectors / 2, (tile.pixels + tile.vectors) / 2 + 0.5, 4)


class PanelPacking(NamedTuple):
    """[group, panel, *reduction, width]: the rows that a tile reads, one after the other."""

    groups: int
    outputs: int
    """In each group."""
    step: int
    """Output channels in a panel."""
    width: int
    axes: Shape
    """The weight's axes in the order of the reduction."""
    reduction: Shape

    @property
    def shape(self) -> Shape:
        return (self.groups, ceil_div(self.outputs, self.step), *self.reduction, self.width)

    def steps(self, weight: Region, gain: Region | None, packed: Region) -> list[Step]:
        grouped = weight.split_axis(0, self.groups, self.outputs)
        gain = gain and gain.split_axis(0, self.groups, self.outputs)
        reduction = (2 + self.axes.index(axis) for axis in range(1, weight.rank))
        return [panel_step(grouped, gain, packed.transpose(0, 1, *reduction, -1), self.step)]


def panel_packing(weight: Shape, groups: int, step: int, width: int, axes: Shape) -> PanelPacking:
    reduction = tuple(weight[axis] for axis in axes)
    return PanelPacking(groups, weight[0] // groups, step, width, axes, reduction)


def padding_run(length: int, value: float = 0.0) -> Region:
    """At least `length` copies of a value, for a kernel to read in place of padding."""
    return _run(1 << max(length, 1024).bit_length(), value)


@lru_cache(maxsize=8)
def _run(length: int, value: float) -> Region:
    return constant(np.full(length, value, np.float32))


def viewed(region: Region, *shape: int) -> Region:
    """A reshape that is known to need no copy."""
    view = region.reshape(*shape)
    assert view
    return view
