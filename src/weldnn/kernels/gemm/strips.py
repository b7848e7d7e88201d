"""Multiplies a block of pixels by a strip of panels, and skips zeros if the block has enough."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from weldnn.core.integers import ceil_div, round_up
from weldnn.core.target import LINE_FLOATS
from weldnn.jit import Accumulators, Index, Value, View, minimum, select
from weldnn.kernels.common.prefetch import Streams
from weldnn.kernels.common.windows import select_view
from weldnn.kernels.gemm.loops import Chunk, TilePosition
from weldnn.kernels.gemm.microkernel import Panels, new_accumulators
from weldnn.kernels.gemm.product import Product
from weldnn.kernels.gemm.skipping import (
    Strips,
    bit_range,
    count_skipped,
    nonzero_mask,
    skipping_microkernel,
)

_SAMPLES = 8  # runs of inputs, from which a block's density is estimated
_FEW_PIXELS = 64
_LOADING = 0.12  # the share of the dense form's time that so few wait for a run to reach L1
STREAMS = 2
"""The parts of a panel's next run that are prefetched side by side."""


class StripTiling(NamedTuple):
    """What is compiled in for the form that skips zeros."""

    strips: Strips
    widths: Panels
    """The channels in a strip, and in the last one if that may skip."""
    break_even: tuple[float, ...]
    """For each of those, the density below which it skips."""


class Skipping(NamedTuple):
    """The run-time arguments of the form that skips zeros: regions, or in a kernel views."""

    checks: Any
    """[*batch, group, panel]: zero if all of the panel's weights are finite, and otherwise NaN."""
    running: Any
    """[pixel in block, strip width]: the sums between a chunk's runs."""
    strips: Index
    """So many may skip. That can leave out the last."""
    prefetches: Index
    """For each group of pixels, panel and stream. As an argument, it lets layers share a kernel."""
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
        self._is_last, self._may_skip = self._end.equals(panels), number < skipping.strips

    def sampled_nonzeros(self) -> Value:
        """The bits that are set in the masks of a few runs, from all over the block."""
        k, block, total = self._k, self._block, self._k.var(0)
        for number in k.loop(_SAMPLES, never_empty=True):
            pixel = block.first + (block.end - block.first) * (2 * number + 1) // (2 * _SAMPLES)
            tap = self._product.taps * (3 * number % _SAMPLES) // _SAMPLES
            channel = (self._depth - self._run) * (5 * number % _SAMPLES) // (_SAMPLES - 1)
            total.value += nonzero_mask(self._inputs(pixel, tap, channel), self._run).apply("ctpop")
        return total.value

    def multiply(self, nonzeros: Value) -> None:
        """Compute and store the strip's channels, by the form that suits `sampled_nonzeros`."""
        k = self._k
        limit, last_limit = (int(share * _SAMPLES * self._run) for share in self._tiling.break_even)
        has_few_pixels = self._block.end - self._block.first < _FEW_PIXELS
        loading = select(has_few_pixels, int(_LOADING * _SAMPLES * self._run), 0)
        is_sparse = nonzeros + loading < select(self._is_last, last_limit, limit)
        for skips in k.branch(self._may_skip & is_sparse & self._has_finite_weights()):
            if skips:
                for channels in self._tiling.widths.widths(k, self._is_last):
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
                    for _ in k.loop(self._skipping.prefetches):
                        for ahead in following:
                            ahead.advance()
                    for x in inputs:  # the next run's, which another core may have written
                        for c in range(self._run, 2 * self._run, LINE_FLOATS):
                            x[c].prefetch(level=2)
                    acc = new_accumulators(k, len(inputs), channels)
                    sums = running[pixel - self._block.first :]
                    with k.when(~run.is_first):
                        for p, v in acc:
                            acc[p, v] = sums[p, v * k.lanes].load()
                    skipping_microkernel(k, inputs, mask, rows, width, acc, tiling.dot)
                    count = minimum(self._block.end - pixel, acc.pixels)
                    count_skipped(self._skipping.counter, run.bits ^ mask, channels * count)
                    for last in k.branch(run.is_last):
                        if last:
                            self._finish(acc, pixel, chunk, channels)
                        for p, v in () if last else acc:
                            sums[p, v * k.lanes].store(acc[p, v])

    def _finish(self, acc: Accumulators, pixel: Value, chunk: Chunk, channels: int) -> None:
        """Finish a chunk for those of a group's pixels that lie within the block."""
        k, column = self._k, self._first * self._block.tiling.panels.width
        for p in range(acc.pixels):
            with k.when(p == 0 or pixel + p < self._block.end):
                own = new_accumulators(k, 1, channels)
                for _, v in own:
                    own[0, v] = acc[p, v]
                self._product.finish_chunk(own, TilePosition(pixel + p, 1), chunk, column, channels)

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

    def _masked_pixels(self, run: _Run) -> Iterator[tuple[Value, list[View], Value]]:
        """Loop over the block's groups of pixels: the first, their inputs in this run, their mask.

        Each mask is made a group early, so that it is ready when a mispredicted loop ends.
        """
        k, block, size = self._k, self._block, self._tiling.strips.pixels
        first = self._inputs(block.first, run.tap, run.channel)
        addresses, mask = [k.var(x.address) for x in first], k.var(nonzero_mask(first, self._run))
        for pixel in k.loop(block.first, block.end, size, never_empty=True):
            inputs = [first[0].moved_to(address.value) for address in addresses]
            own_mask = mask.value & run.bits
            following = self._inputs(pixel + size, run.tap, run.channel)
            for address, x in zip(addresses, following, strict=True):
                address.value = x.address
            mask.value = k.opaque(nonzero_mask(following, self._run))  # or LLVM puts it off
            yield pixel, inputs, own_mask

    def _inputs(self, first: Value, tap: Index, channel: Index) -> list[View]:
        tiles = (TilePosition(pixel, 1) for pixel in self._group(first))
        return [self._product.inputs(tile, tap, channel)[0] for tile in tiles]

    def _group(self, first: Value) -> list[Value]:
        """The pixels that share a mask. The block's last stands in for those past it."""
        return [minimum(first + p, self._block.end - 1) for p in range(self._tiling.strips.pixels)]
