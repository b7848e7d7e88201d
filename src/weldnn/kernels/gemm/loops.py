"""The loops of a product: over a block's pixels, and over the chunks of their terms.

A window's rows are found through an indirection buffer, as in Dukhan, "The Indirect Convolution
Algorithm" (2019).
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

from weldnn.core.integers import round_up
from weldnn.jit import I64, Index, Kernel, Value, View, constant, maximum, minimum
from weldnn.kernels.common.windows import Sliding, select_view, window_cells
from weldnn.kernels.gemm.dot import Dot
from weldnn.kernels.gemm.microkernel import Panels

DST, ADD, FIRST_TAP = range(3)  # the columns of the indirection buffer


class Tiling(NamedTuple):
    """The part of a schedule that is compiled into the kernel."""

    height: int
    """The pixels in a tall microtile. Short ones have one fewer, so that they add up exactly."""
    has_short_tiles: bool
    may_overhang: bool
    """Whether the last short one may pass the end, since the count may be too small for that."""
    panels: Panels
    dot: Dot
    split: int
    unroll: int
    """The input channels in each iteration of the innermost loop."""
    prefetches: int
    """The prefetches in each such iteration."""
    drops_sign_of_zero: bool
    """Whether sums of -0 become +0, as they must to equal those of the form that skips zeros."""
    skips_padding: bool = False
    """Whether to leave out a tap that meets only padding. It must add nothing to the sums."""


class Blocking(NamedTuple):
    """A schedule's run-time part. A block of microtiles meets a panel one chunk at a time."""

    tiles: Index
    tall_tiles: Index
    blocks: Index
    block_tiles: Index
    chunk_taps: Index
    chunk_depth: Index
    prefetch_step: Index


class TilePosition(NamedTuple):
    pixel: Value
    height: int


class Chunk(NamedTuple):
    """Some channels of one tap, or all channels of some taps."""

    tap: Index
    end_tap: Index
    channel: Index
    depth: Index
    is_first: Value | bool
    is_last: Value | bool

    def taps(self, k: Kernel) -> Iterable[Index]:
        if isinstance(self.end_tap, int) and self.end_tap == 1:
            return [0]
        return k.loop(self.tap, self.end_tap, never_empty=True)


def chunks(
    k: Kernel, taps: int, depth: Index, blocking: Blocking, *, several: bool
) -> Iterator[Chunk]:
    """Loop over the reduction's chunks."""
    if not several:
        yield Chunk(0, taps, 0, depth, is_first=True, is_last=True)
        return
    firsts: Iterable[Index] = k.loop(0, taps, blocking.chunk_taps) if taps > 1 else [0]
    for tap in firsts:
        end_tap = minimum(tap + blocking.chunk_taps, taps) if taps > 1 else 1
        for channel in k.loop(0, depth, blocking.chunk_depth, never_empty=True):
            end = minimum(channel + blocking.chunk_depth, depth)
            is_first, is_last = (channel | tap).equals(0), end.equals(depth) & (end_tap >= taps)
            yield Chunk(tap, end_tap, channel, end - channel, is_first, is_last)


@dataclass
class Block:
    """A run of output pixels, and where their inputs and outputs lie."""

    k: Kernel
    src: View
    outputs: dict[int, View]
    """The epilogue's images, by their columns in the indirection buffer."""
    table: View | None
    blocking: Blocking
    tiling: Tiling
    sliding: Sliding | None

    def select(self, number: Value) -> None:
        first_tile = number * self.blocking.block_tiles
        end_tile = minimum(first_tile + self.blocking.block_tiles, self.blocking.tiles)
        self.first, self.end = (
            tile * (self.tiling.height - 1) + minimum(tile, self.blocking.tall_tiles)
            for tile in (first_tile, end_tile)
        )
        if self.tiling.may_overhang:
            self.end = minimum(self.end, math.prod(self.outputs[DST].shape[:-2]))

    def tiles(self) -> Iterator[TilePosition]:
        tall = self.tiling.height
        border = minimum(self.end, self.blocking.tall_tiles * tall)
        runs = [(self.first, border, tall), (maximum(self.first, border), self.end, tall - 1)]
        for start, stop, height in runs[: 1 + self.tiling.has_short_tiles]:
            for pixel in self.k.loop(start, stop, height):
                yield TilePosition(pixel, height)

    def meets_image(self, tile: TilePosition, tap: Index) -> Value:
        """Whether this tap reads anything but padding for some pixel of a microtile."""
        assert self.table
        assert self.sliding
        entries = self.table[tile.pixel - self.first :, FIRST_TAP + tap].rows(tile.height)
        return reduce(or_, [at.scalar().differs(self.sliding.padding.address) for at in entries])

    def fill_table(self, sliding: Sliding, kernel_size: tuple[int, ...]) -> None:
        assert self.table
        k, taps, (*sizes, _, _) = self.k, math.prod(kernel_size), self.src.shape
        row, offsets = k.var(0), k.local(taps, element=I64)
        corner = [constant(0)] * len(sizes)
        for tap, cell, _ in window_cells(k, self.src, corner, kernel_size, sliding.dilation):
            offsets[tap].store(cell.address - self.src.address)
        for position in k.grid(self.outputs[DST].shape[:-2], self.first, self.end):
            entries, origin = self.table[row.value], sliding.origin(position)
            for column, image in sorted(self.outputs.items()):
                entries[column].store(image[position].address)
            for is_inside in k.branch(sliding.lies_within(origin, kernel_size, sizes)):
                if is_inside:
                    lanes, first = k.lanes // 2, self.src[*origin].address
                    for tap, count in k.vectors(taps, lanes):
                        addresses = offsets[tap].load(count, lanes=lanes) + first
                        entries[FIRST_TAP + tap].store(addresses, count)
                    continue
                for tap, cell, inside in window_cells(
                    k, self.src, origin, kernel_size, sliding.dilation
                ):
                    entries[FIRST_TAP + tap].store(sliding.address(cell, inside))
            row.value += 1

    def rows(
        self, tensor: View, entry: Index, tile: TilePosition, group: Value, channel: Index
    ) -> list[View]:
        """For each pixel of a microtile, a view of `tensor` that starts at `channel`."""
        if self.table:
            rows = self.table[tile.pixel - self.first :, entry].rows(tile.height)
        else:
            rows = tensor[:, group, channel:][tile.pixel :].rows(tile.height)
        overhangs = self.tiling.may_overhang and tile.height < self.tiling.height
        rows = self._within_block(tile, rows, rows[0]) if overhangs else rows
        if self.table:
            offset = group * tensor.strides[-2] + channel
            rows = [address.follow(tensor.element)[offset:] for address in rows]
        if overhangs and entry is DST:
            spare = self.k.local(
                round_up(self.tiling.panels.width, self.k.lanes), element=tensor.element
            )
            return self._within_block(tile, rows, spare)
        return rows

    def _within_block(self, tile: TilePosition, rows: list[View], other: View) -> list[View]:
        """With `other` for the pixels past the end. They read the first, and write to a spare."""
        return [select_view(tile.pixel + p < self.end, row, other) for p, row in enumerate(rows)]
