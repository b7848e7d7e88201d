"""Multiplies staged blocks by packed weights, and stores the sums through the epilogue."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from weldnn.core.epilogue import Epilogue
from weldnn.core.integers import ceil_div
from weldnn.jit import I64, Index, Kernel, Type, Value, View, constant, maximum, minimum, select
from weldnn.jit.amx import ROWS, matrix_registers
from weldnn.kernels.amx.blocks import SIDE, Axis
from weldnn.kernels.amx.microkernel import MatrixTile
from weldnn.kernels.amx.staging import Block, position_of
from weldnn.kernels.common.epilogue import Destination
from weldnn.kernels.common.prefetch import Streams
from weldnn.kernels.gemm.dot import Dot
from weldnn.kernels.gemm.microkernel import Panels
from weldnn.runtime import kernel

ADDRESSES = 8  # 64-bit addresses in a vector


class Pacing(NamedTuple):
    """The vector work that overlaps with each AMX step of a microtile."""

    pixels: Index
    """How many pixels of the previous microtile go through the epilogue."""
    prefetches: Index
    """How often the `Streams` over the next panel advance."""
    prefetch_step: Index


class Tables(NamedTuple):
    offsets: Any
    """[step]: the offset from a position to its inputs for that chunk and tap."""
    addresses: Any
    """[tensor, position]: each position's pixel, in each of `epilogue.images`."""
    spare: Any
    """A dummy pixel for the positions that have no output."""


@kernel
def multiply_blocks(
    k: Kernel,
    inputs: View,
    weights: View,
    epilogue: Epilogue[View],
    dst: View,
    axes: tuple[Axis, ...],
    shares: Value,
    pacing: Pacing,
    tables: Tables,
    *,
    dot: Dot,
    panels: Panels,
    is_staged: bool,
) -> None:
    """An item is (*block, group, share). Unstaged inputs are never read past their last position.

    inputs:   [*block, group, chunk, plane, position, element]
    weights:  [group, panel, chunk, tap, row, element]
    add, dst: [*spatial, group, channel]
    """
    _, count, chunks, taps, _, _ = weights.shape
    weights, pitch = weights.with_rows_of(ROWS, SIDE * dot.terms), inputs.strides[-2]
    sums = k.local(SIDE, SIDE, element=Type.of(dot.sums))
    store_tap_offsets(k, tables.offsets, axes, *inputs.strides[-3:-1])
    for step in k.loop(taps, chunks * taps):
        tables.offsets[step].store(tables.offsets[step - taps].scalar() + inputs.strides[-4])
    with matrix_registers(k, dot.feature) as registers:
        for *index, group, share in k.work(*inputs.shape[:-4], shares):
            block, source = Block.at(index, axes, dst.shape[:-2]), inputs[*index, group]
            images = [t[*(slice(None) for _ in axes), group] for t in epilogue.images(dst)]
            group_epilogue = epilogue.with_vectors(itemgetter(group))
            length = block.positions(axes)
            for side, image in enumerate(images):
                store_pixel_addresses(
                    k, tables.addresses[side], image, axes, block, tables.spare, length
                )
            first, end = (part * count // shares for part in (share, share + 1))
            border = end if panels.last_width == SIDE else minimum(end, count - 1)
            runs = {panels.last_width: (maximum(first, border), end), SIDE: (first, border)}
            for channels, bounds in sorted(runs.items(), reverse=True):
                pending = _Pending(k, sums, group_epilogue, images, tables.addresses, channels)
                for panel in k.loop(*bounds):
                    following = weights[group, select(panel + 1 < count, panel + 1, 0)]
                    ahead = Streams(k, following, weights.strides[1], pacing.prefetch_step)
                    for position in k.loop(0, length, SIDE, never_empty=True):
                        is_tall = length - position > ROWS
                        last = length - select(is_tall, SIDE, ROWS)
                        start = position if is_staged else minimum(position, last)
                        tile = MatrixTile(k, registers, dot, ceil_div(channels, ROWS), is_tall)
                        tile.zero()
                        rows, filters = source[0, 0, start], weights[group, panel, 0]
                        for step in k.loop(chunks * taps, never_empty=True):
                            offset = tables.offsets[step].scalar()
                            tile.multiply(
                                rows.shifted(offset), pitch, filters[step], SIDE * dot.terms
                            )
                            for _ in k.loop(pacing.prefetches):
                                ahead.advance()
                            pending.finish(pacing.pixels)
                        tile.store(sums)
                        pending.begin(
                            panel * SIDE, start, position, minimum(position + SIDE, length)
                        )
                pending.finish(SIDE)


def store_tap_offsets(
    k: Kernel, offsets: View, axes: Sequence[Axis], plane_pitch: Index, cell_pitch: Index
) -> None:
    number = k.var(0)
    for tap in k.grid([axis.taps for axis in axes]):
        plane: Index = 0
        for t, axis in zip(tap, axes, strict=True):
            plane = plane * axis.phases + t % axis.phases
        shifts = [t // axis.phases * axis.jump for t, axis in zip(tap, axes, strict=True)]
        offsets[number.value].store(plane * plane_pitch + position_of(shifts, axes) * cell_pitch)
        number.value += 1


def store_pixel_addresses(
    k: Kernel,
    addresses: View,
    image: View,
    axes: Sequence[Axis],
    block: Block,
    other: View,
    length: Value,
) -> None:
    """Store the output pixel's address for `length` positions, or `other`'s if there is none."""
    *heights, width = block.sizes
    with k.when(length > math.prod(block.sizes)):
        for position in k.loop(0, length, ADDRESSES):
            addresses[position].store(other.address.splat(ADDRESSES))
    step = image.strides[-2] * image.element.nbytes
    steps = constant(range(ADDRESSES), I64) * step
    for cell in k.grid(heights):
        row = image[*map(Value.__add__, block.starts, cell), block.starts[-1]].address
        for x, count in k.vectors(width, ADDRESSES):
            addresses[position_of(cell, axes) + x].store(steps + (row + x * step), count)


class _Pending:
    """A microtile's sums, which pass through the epilogue while the next one is multiplied."""

    def __init__(
        self,
        k: Kernel,
        sums: View,
        epilogue: Epilogue[View],
        images: Sequence[View],
        addresses: View,
        channels: int,
    ) -> None:
        self._k, self._sums, self._epilogue, self._images = k, sums, epilogue, images
        self._addresses, self._channels = addresses, channels
        self._column, self._start, self._next, self._stop = (k.var(0) for _ in range(4))

    def begin(self, column: Value, start: Value, first: Value, stop: Value) -> None:
        """Take over sums that begin at position `start`, of which `first` to `stop` are needed."""
        self._column.value, self._start.value = column, start
        self._next.value, self._stop.value = first, stop

    def finish(self, pixels: Index) -> None:
        k, column = self._k, self._column.value
        stop = minimum(self._next.value + pixels, self._stop.value)
        for position in k.loop(self._next.value, stop):
            acc = k.accumulators(1, ceil_div(self._channels, ROWS), self._sums.element)
            for _, v in acc:
                acc[0, v] = self._sums[position - self._start.value, v * ROWS].load()
            places = [
                [self._addresses[side, position].follow(image.element)[column:]]
                for side, image in enumerate(self._images)
            ]
            for (place,) in places:  # hardware prefetch misses one line of each pixel
                place[SIDE].prefetch(level=2)
            Destination(self._epilogue, places, column).store_microtile(k, acc, self._channels)
        self._next.value = stop
