"""What every way of running a convolution offers, and the pieces that they share."""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div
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
