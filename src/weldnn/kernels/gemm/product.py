"""Multiplies a block of pixels by a panel of weights, a microtile at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from weldnn.core.epilogue import Epilogue
from weldnn.jit import Accumulators, Index, Kernel, Value, View
from weldnn.kernels.common.epilogue import Destination
from weldnn.kernels.common.prefetch import Prefetcher
from weldnn.kernels.gemm.loops import DST, FIRST_TAP, Block, Chunk, TilePosition, chunks
from weldnn.kernels.gemm.microkernel import Panels, microkernel, new_accumulators, sum_lanes
from weldnn.kernels.gemm.skipping import drop_sign_of_zero


class TapTerms(NamedTuple):
    """A microtile's terms under one tap of a chunk, and their rows of weights."""

    tile: TilePosition
    tap: Index
    chunk: Chunk
    weights: View


@dataclass
class Product:
    """A block of pixels times the weights of one group, which are [panel, tap, channel, width]."""

    k: Kernel
    block: Block
    group: Value
    taps: int
    weights: View
    epilogue: Epilogue[View]
    partial: View | None

    def multiply_panel(self, panel: Value) -> None:
        """Compute and store one panel's channels, a microtile at a time."""
        k, block, tiling = self.k, self.block, self.block.tiling
        filters, column = self.weights[panel], panel * tiling.panels.width
        is_last = panel.equals(self.weights.shape[0] - 1)
        left, dot, split = block.outputs[DST].shape[-1] - column, tiling.dot, tiling.split
        for channels, stored in _widths(k, tiling.panels, is_last, left):
            for chunk in self.chunks():
                following = filters[chunk.end_tap - 1, chunk.channel + chunk.depth]
                ahead = Prefetcher(
                    k, following, block.blocking.prefetch_step, per_iteration=tiling.prefetches
                )
                for tile in block.tiles():
                    acc = new_accumulators(k, tile.height, channels * split, dot)
                    for tap in chunk.taps(k):
                        rows = filters[tap, chunk.channel :]
                        with k.when(not tiling.skips_padding or block.meets_image(tile, tap)):
                            self.multiply_tap(acc, TapTerms(tile, tap, chunk, rows), ahead)
                    acc = sum_lanes(k, acc, split)
                    self.finish_chunk(acc, tile, chunk, column, stored)

    def multiply_tap(self, acc: Accumulators, terms: TapTerms, ahead: Prefetcher) -> None:
        """Add the products of one tap of a chunk."""
        tile, tap, chunk, weights = terms
        inputs, tiling = self.inputs(tile, tap, chunk.channel), self.block.tiling
        form = tiling.unroll, tiling.dot, tiling.split
        microkernel(self.k, inputs, weights, chunk.depth, acc, ahead, *form)

    def complete(self, acc: Accumulators, tile: TilePosition, column: Value) -> None:
        """Make the sums of all chunks ready for the epilogue."""
        if self.block.tiling.drops_sign_of_zero:
            drop_sign_of_zero(acc)

    def chunks(self) -> Iterator[Chunk]:
        depth, several = self.weights.shape[2], self.partial is not None
        return chunks(self.k, self.taps, depth, self.block.blocking, several=several)

    def inputs(self, tile: TilePosition, tap: Index, channel: Index) -> list[View]:
        return self.block.rows(self.block.src, FIRST_TAP + tap, tile, self.group, channel)

    def finish_chunk(
        self, acc: Accumulators, tile: TilePosition, chunk: Chunk, column: Value, channels: Index
    ) -> None:
        """Put a chunk's sums aside, or after the last chunk store them through the epilogue."""
        k, block = self.k, self.block
        rows = self.partial and self.partial.with_rows_of(acc.vectors * k.lanes)
        for _ in _when_complete(k, acc, rows and rows[tile.pixel - block.first :], chunk):
            self.complete(acc, tile, column)
            pixels = [block.rows(t, e, tile, self.group, column) for e, t in block.outputs.items()]
            Destination(self.epilogue, pixels, column).store_microtile(k, acc, channels)


def _widths(k: Kernel, panels: Panels, is_last: Value, left: Index) -> Iterator[tuple[int, Index]]:
    """The channels to compute and to store. With an open count, whole panels are computed."""
    if panels.last_width:
        yield from ((width, width) for width in panels.widths(k, is_last))
    else:
        yield from ((panels.width, left if last else panels.width) for last in k.branch(is_last))


def _when_complete(
    k: Kernel, acc: Accumulators, partial: View | None, chunk: Chunk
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
