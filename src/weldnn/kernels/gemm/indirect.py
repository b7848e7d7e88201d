"""Direct convolution as a batched matrix product, whose rows may be gathered from a window.

The rows are found through an indirection buffer, as in Dukhan, "The Indirect Convolution
Algorithm" (2019). It also serves 1×1 convolutions, dense layers and Winograd's product, which have
no window.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from weldnn.core.epilogue import Epilogue
from weldnn.core.integers import round_up
from weldnn.jit import I64, Accumulators, Index, Kernel, Value, View, constant, maximum, minimum
from weldnn.kernels.common.epilogue import Destination
from weldnn.kernels.common.prefetch import Prefetcher
from weldnn.kernels.common.windows import Sliding, select_view, window_cells
from weldnn.kernels.gemm.dot import Dot
from weldnn.kernels.gemm.microkernel import Panels, microkernel, new_accumulators, sum_lanes
from weldnn.runtime import kernel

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


class Blocking(NamedTuple):
    """A schedule's run-time part. A block of microtiles meets a panel one chunk at a time."""

    tiles: Index
    tall_tiles: Index
    blocks: Index
    block_tiles: Index
    chunk_taps: Index
    chunk_depth: Index
    prefetch_step: Index


@kernel
def convolve(
    k: Kernel,
    src: View,
    weights: View,
    epilogue: Epilogue[View],
    dst: View,
    blocking: Blocking,
    partial: View | None,
    sliding: Sliding | None,
    table: View | None,
    *,
    kernel_size: tuple[int, ...],
    tiling: Tiling,
) -> None:
    """An item is (*batch, block, group, panel).

    src, add, dst: [*batch, *spatial, group, channel], with one spatial axis if no window slides
    weights:       [*batch, group, panel, tap, channel, width]
    bias:          [*batch, group, channel]
    partial:       [pixel in block, width]: the sums between chunks, if there are several
    table:         [pixel in block, 2 + tap]: the indirection buffer, if a window slides
    """
    *batches, groups, panels, _, depth, _ = weights.shape
    taps, width = math.prod(kernel_size), tiling.panels.width
    weights, dot, split = weights.with_rows_of(width), tiling.dot, tiling.split
    partial = partial and partial.with_rows_of(round_up(width, k.lanes))
    table, has_table = table and table.with_rows_of(FIRST_TAP + taps), k.var(0)
    for *batch, number, group, panel in k.work(*batches, blocking.blocks, groups, panels):
        source, images = src[*batch], [(ADD, epilogue.add), (DST, dst)]
        outputs = {column: image[*batch] for column, image in images if image}
        block = _Block(k, source, outputs, table, blocking, tiling)
        block.select(number)
        if sliding:
            with k.when(has_table.value.equals(0) | (group | panel).equals(0)):
                block.fill_table(sliding, kernel_size)
                has_table.value = 1
        filters, column = weights[*batch, group, panel], panel * width
        panel_epilogue = epilogue.with_vectors(itemgetter((*batch, group, slice(column, None))))
        is_last, left = panel.equals(panels - 1), dst.shape[-1] - column
        for channels, stored in _widths(k, tiling.panels, is_last, left):
            for chunk in _chunks(k, taps, depth, blocking, several=partial is not None):
                following = filters[chunk.end_tap - 1, chunk.channel + chunk.depth]
                ahead = Prefetcher(
                    k, following, blocking.prefetch_step, per_iteration=tiling.prefetches
                )
                for tile in block.tiles():
                    acc = new_accumulators(k, tile.height, channels * split, dot)
                    for tap in chunk.taps(k):
                        inputs = block.rows(block.src, FIRST_TAP + tap, tile, group, chunk.channel)
                        rows = filters[tap, chunk.channel :]
                        microkernel(
                            k, inputs, rows, chunk.depth, acc, ahead, tiling.unroll, dot, split
                        )
                    acc = sum_lanes(k, acc, split)
                    sums = partial and partial[tile.pixel - block.first :]
                    for _ in _when_complete(k, acc, sums, chunk):
                        pixels = [block.rows(t, e, tile, group, column) for e, t in outputs.items()]
                        Destination(panel_epilogue, pixels).store_microtile(k, acc, stored)


def _widths(k: Kernel, panels: Panels, is_last: Value, left: Index) -> Iterator[tuple[int, Index]]:
    """The channels to compute and to store. With an open count, whole panels are computed."""
    if panels.last_width:
        yield from ((width, width) for width in panels.widths(k, is_last))
    else:
        yield from ((panels.width, left if last else panels.width) for last in k.branch(is_last))


class _TilePosition(NamedTuple):
    pixel: Value
    height: int


class _Chunk(NamedTuple):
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


def _chunks(
    k: Kernel, taps: int, depth: Index, blocking: Blocking, *, several: bool
) -> Iterator[_Chunk]:
    """Loop over the reduction's chunks: some channels of one tap, or all channels of some taps."""
    if not several:
        yield _Chunk(0, taps, 0, depth, is_first=True, is_last=True)
        return
    firsts: Iterable[Index] = k.loop(0, taps, blocking.chunk_taps) if taps > 1 else [0]
    for tap in firsts:
        end_tap = minimum(tap + blocking.chunk_taps, taps) if taps > 1 else 1
        for channel in k.loop(0, depth, blocking.chunk_depth, never_empty=True):
            end = minimum(channel + blocking.chunk_depth, depth)
            is_first, is_last = (channel | tap).equals(0), end.equals(depth) & (end_tap >= taps)
            yield _Chunk(tap, end_tap, channel, end - channel, is_first, is_last)


def _when_complete(
    k: Kernel, acc: Accumulators, partial: View | None, chunk: _Chunk
) -> Iterator[None]:
    """Carry sums between chunks, and yield after the last. Restarting at zero limits rounding."""
    if partial is None:
        yield
        return
    for first in k.branch(chunk.is_first):
        for p, v in () if first else acc:
            acc[p, v] += partial[p, v * k.lanes].load()
    for last in k.branch(chunk.is_last):
        if last:
            yield
        for p, v in () if last else acc:
            partial[p, v * k.lanes].store(acc[p, v])


@dataclass
class _Block:
    """A run of output pixels, and where their inputs and outputs lie."""

    k: Kernel
    src: View
    outputs: dict[int, View]
    """The epilogue's images, by their columns in the indirection buffer."""
    table: View | None
    blocking: Blocking
    tiling: Tiling

    def select(self, number: Value) -> None:
        first_tile = number * self.blocking.block_tiles
        end_tile = minimum(first_tile + self.blocking.block_tiles, self.blocking.tiles)
        self.first, self.end = (
            tile * (self.tiling.height - 1) + minimum(tile, self.blocking.tall_tiles)
            for tile in (first_tile, end_tile)
        )
        if self.tiling.may_overhang:
            self.end = minimum(self.end, math.prod(self.outputs[DST].shape[:-2]))

    def tiles(self) -> Iterator[_TilePosition]:
        tall = self.tiling.height
        border = minimum(self.end, self.blocking.tall_tiles * tall)
        runs = [(self.first, border, tall), (maximum(self.first, border), self.end, tall - 1)]
        for start, stop, height in runs[: 1 + self.tiling.has_short_tiles]:
            for pixel in self.k.loop(start, stop, height):
                yield _TilePosition(pixel, height)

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
        self, tensor: View, entry: Index, tile: _TilePosition, group: Value, channel: Index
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

    def _within_block(self, tile: _TilePosition, rows: list[View], other: View) -> list[View]:
        """With `other` for the pixels past the end. They read the first, and write to a spare."""
        return [select_view(tile.pixel + p < self.end, row, other) for p, row in enumerate(rows)]
