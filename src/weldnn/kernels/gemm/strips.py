"""Multiplies a block of pixels by a strip of panels, and skips zeros if the block has enough."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from weldnn.core.integers import ceil_div, round_up
from weldnn.jit import Index, Value, View, minimum, select
from weldnn.kernels.common.prefetch import Streams
from weldnn.kernels.common.windows import select_view
from weldnn.kernels.gemm.loops import Chunk, TilePosition
from weldnn.kernels.gemm.microkernel import Panels, new_accumulators
from weldnn.kernels.gemm.product import Product
from weldnn.kernels.gemm.skipping import (
    Strips,
    bit_range,
    break_even,
    count_skipped,
    nonzero_mask,
    skipping_microkernel,
)

_SAMPLES = 8  # runs of inputs, from which a block's density is estimated
STREAMS = 4
"""The parts of a panel's next run that are prefetched side by side."""


class StripTiling(NamedTuple):
    """What is compiled in for the form that skips zeros."""

    strips: Strips
    widths: Panels
    """The channels in a strip, and in the last one."""
    prefetches: int
    """For each pixel, panel and stream."""


class Skipping(NamedTuple):
    """The run-time arguments of the form that skips zeros: regions, or in a kernel views."""

    checks: Any
    """[*batch, group, panel]: zero if all of the panel's weights are finite, and otherwise NaN."""
    running: Any
    """[pixel in block, strip width]: the sums between a chunk's runs."""
    prefetch_step: Index
    counter: Any
    """That of `skip_counter`."""


class _Run(NamedTuple):
    """Some inputs of one tap: those with `bits` in the mask of the inputs from `channel` on."""

    tap: Index
    channel: Value
    bits: Value
    end: Value
    is_first: Value
    is_last: Value
    """Both say where it is in its chunk."""


class Strip:
    """The neighbouring panels of a product that one work item takes."""

    def __init__(
        self, product: Product, skipping: Skipping, tiling: StripTiling, number: Value
    ) -> None:
        self._k, self._block, self._product = product.k, product.block, product
        self._skipping, self._tiling, self._run = skipping, tiling, tiling.strips.run
        panels, _, self._depth, _ = product.weights.shape
        self._first = number * tiling.strips.panels
        self._end = minimum(self._first + tiling.strips.panels, panels)
        self._is_last = self._end.equals(panels)

    def sampled_nonzeros(self) -> Value:
        """How many inputs are not zero in a few runs, spread over pixels, taps and channels."""
        k, block, total = self._k, self._block, self._k.var(0)
        for number in k.loop(_SAMPLES, never_empty=True):
            pixel = block.first + (block.end - block.first) * (2 * number + 1) // (2 * _SAMPLES)
            tap = self._product.taps * (3 * number % _SAMPLES) // _SAMPLES
            channel = (self._depth - self._run) * (5 * number % _SAMPLES) // (_SAMPLES - 1)
            total.value += nonzero_mask(self._inputs(pixel, tap, channel), self._run).apply("ctpop")
        return total.value

    def multiply(self, nonzeros: Value) -> None:
        """Compute and store the strip's channels, by the form that suits `sampled_nonzeros`."""
        k, (width, last_width) = self._k, self._tiling.widths
        limit, last_limit = (
            int(break_even(ceil_div(channels, k.lanes)) * _SAMPLES * self._run)
            for channels in (width, last_width)
        )
        is_sparse = nonzeros < select(self._is_last, last_limit, limit)
        for skips in k.branch(is_sparse & self._has_finite_weights()):
            if skips:
                widths = Panels(width, last_width if last_limit else width)
                for channels in widths.widths(k, self._is_last):
                    self._multiply_nonzeros(channels)
            else:
                for panel in k.loop(self._first, self._end, never_empty=True):
                    self._product.multiply_panel(panel)

    def _has_finite_weights(self) -> Value:
        total = self._k.var(0.0)
        for panel in self._k.loop(self._first, self._end, never_empty=True):
            total.value += self._skipping.checks[panel].scalar().widened()
        return total.value.equals(0.0)

    def _multiply_nonzeros(self, channels: int) -> None:
        k, product, tiling = self._k, self._product, self._block.tiling
        width = tiling.panels.width
        panels = product.weights[self._first :].rows(ceil_div(channels, width))
        running = self._skipping.running.with_rows_of(round_up(channels, k.lanes))
        for chunk in product.chunks():
            for run in self._runs(chunk):
                rows = [panel[run.tap, run.channel :] for panel in panels]
                following = [self._following(panel, chunk, run) for panel in panels]
                for pixel, inputs, mask in self._masked_pixels(run):
                    for ahead in following * self._tiling.prefetches:
                        ahead.advance()
                    acc, sums = new_accumulators(k, 1, channels), running[pixel - self._block.first]
                    with k.when(~run.is_first):
                        for p, v in acc:
                            acc[p, v] = sums[v * k.lanes].load()
                    skipping_microkernel(k, inputs, mask, rows, width, acc, tiling.dot)
                    count_skipped(self._skipping.counter, run.bits ^ mask, channels)
                    for last in k.branch(run.is_last):
                        if last:
                            tile = TilePosition(pixel, 1)
                            product.finish_chunk(acc, tile, chunk, self._first * width, channels)
                        for p, v in () if last else acc:
                            sums[v * k.lanes].store(acc[p, v])

    def _runs(self, chunk: Chunk) -> Iterator[_Run]:
        """Loop over a chunk's runs. The mask of a short one starts early, not to pass the end."""
        stop = chunk.channel + chunk.depth
        for tap in chunk.taps(self._k):
            for start in self._k.loop(chunk.channel, stop, self._run, never_empty=True):
                channel = minimum(start, self._depth - self._run)
                end = minimum(start + self._run, stop)
                is_first = (start - chunk.channel | tap - chunk.tap).equals(0)
                is_last = end.equals(stop) & (tap + 1 >= chunk.end_tap)
                bits = bit_range(start - channel, end - start)
                yield _Run(tap, channel, bits, end, is_first, is_last)

    def _following(self, panel: View, chunk: Chunk, run: _Run) -> Streams:
        """Prefetches the panel's next run or, after its last, the first run in the next strip."""
        next_strip = panel.shifted(self._tiling.strips.panels * self._product.weights.strides[0])
        start = select_view(run.is_last & chunk.is_last, next_strip, panel[run.tap, run.end])
        length = self._run * self._block.tiling.panels.width
        return Streams(self._k, start, length, self._skipping.prefetch_step, STREAMS)

    def _masked_pixels(self, run: _Run) -> Iterator[tuple[Value, View, Value]]:
        """Loop over the block's pixels, with their inputs in this run and the mask of these.

        Each mask is made a pixel early, so that it is ready when a mispredicted loop ends.
        """
        k, block = self._k, self._block
        first = self._inputs(block.first, run.tap, run.channel)
        address, mask = k.var(first.address), k.var(nonzero_mask(first, self._run))
        for pixel in k.loop(block.first, block.end, never_empty=True):
            inputs, own_mask = first.moved_to(address.value), mask.value & run.bits
            following = self._inputs(minimum(pixel + 1, block.end - 1), run.tap, run.channel)
            address.value = following.address
            mask.value = k.opaque(nonzero_mask(following, self._run))  # or LLVM puts it off
            yield pixel, inputs, own_mask

    def _inputs(self, pixel: Value, tap: Index, channel: Index) -> View:
        return self._product.inputs(TilePosition(pixel, 1), tap, channel)[0]
