"""Tensors of one shape in different layouts, and the steps that convert between them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.dtype import FLOAT32
from weldnn.core.layout import Layout, storage_shape
from weldnn.core.target import Target
from weldnn.kernels.movement.reorder import reorder_steps
from weldnn.runtime import Region, Step, constant, external, temporary

Placement = Layout | Shape
"""A dense layout, or else the strides of (batch, channels, *spatial) in elements."""


class LaidOut(NamedTuple):
    """A tensor's shape, and its region: in memory order if it is dense, else in that shape."""

    shape: Shape
    placement: Placement
    region: Region

    @staticmethod
    def external(shape: Shape, placement: Placement) -> "LaidOut":
        if isinstance(placement, Layout):
            return LaidOut(shape, placement, external(storage_shape(shape, placement), FLOAT32))
        return LaidOut(shape, placement, external(shape, FLOAT32).restrided(shape, placement))

    @staticmethod
    def temporary(shape: Shape, layout: Layout) -> "LaidOut":
        return LaidOut(shape, layout, temporary(storage_shape(shape, layout), FLOAT32))

    @property
    def block(self) -> int | None:
        return self.placement.block if isinstance(self.placement, Layout) else None

    @property
    def channels_first(self) -> Region:
        """The tensor in its own shape. It must not be blocked."""
        last = self.placement is Layout.CHANNELS_LAST
        return self.region.move_axis(-1, 1) if last else self.region


class Staging:
    """Supplies copies of tensors in the `layout` that some kernels need, and the copying steps."""

    def __init__(self, layout: Layout, target: Target) -> None:
        self._layout, self._target = layout, target
        self.before: list[Step] = []
        self.after: list[Step] = []

    def read(self, tensor: LaidOut) -> Region:
        if tensor.placement is self._layout:
            return tensor.region
        copy = LaidOut.temporary(tensor.shape, self._layout)
        self.before += convert_steps(tensor, copy, self._target)
        return copy.region

    def write(self, tensor: LaidOut) -> Region:
        if tensor.placement is self._layout:
            return tensor.region
        copy = LaidOut.temporary(tensor.shape, self._layout)
        self.after += convert_steps(copy, tensor, self._target)
        return copy.region


def convert_steps(src: LaidOut, dst: LaidOut, target: Target) -> list[Step]:
    """Copy `src` to `dst`, and zero the padding of its last block."""
    if 0 in dst.shape:
        return []
    if not (src.block or dst.block):
        return reorder_steps(src.channels_first, dst.channels_first, target)
    pairs = list(zip(_pieces(src), _pieces(dst), strict=True))
    if dst.block and (used := dst.shape[1] % dst.block):
        zero = constant(np.zeros(1, np.float32))
        pairs.append((zero, dst.region[:, -1].narrow(-1, used, dst.block)))
    return [step for pair in pairs for step in reorder_steps(*pair, target)]


def _pieces(tensor: LaidOut) -> Iterator[Region]:
    """Three regions that cover the channels, and have the same shapes in any layout.

    Their channel axis is split into sixteens, eights and ones, which every layout can stride over.
    """
    batch, channels, *spatial = tensor.shape
    if tensor.block:
        region = tensor.region
        image, block, *pixel, _ = region.strides
        steps = (2 * block, block, 1) if tensor.block == 8 else (block, 8, 1)
    else:
        region = tensor.channels_first
        image, channel, *pixel = region.strides
        steps = (16 * channel, 8 * channel, channel)
    sixteens, eights = channels // 16, channels // 8 % 2
    for sizes, start in (
        ((sixteens, 2, 8), 0),
        ((1, eights, 8), sixteens * steps[0]),
        ((1, 1, channels % 8), sixteens * steps[0] + eights * steps[1]),
    ):
        yield region.restrided((batch, *sizes, *spatial), (image, *steps, *pixel), start)
