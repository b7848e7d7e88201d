"""The weight gradient of any convolution, as a sum of outer products over its output pixels.

A row of the result is an output channel, and a column is one input channel under one tap. The
inputs of a chunk of pixels are copied side by side first, so the product needs no window.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from operator import and_
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import typical
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.jit import Index, Kernel, Value, View, maximum, minimum
from weldnn.jit.kernel import unravel
from weldnn.kernels.common.prefetch import Lookahead
from weldnn.kernels.common.schedule import Algorithm, BandedGradient, GradientBand
from weldnn.kernels.common.windows import Sliding, padding_run
from weldnn.kernels.conv.direct import product_kind
from weldnn.kernels.gemm.outer_products import (
    Chunk,
    SumBlock,
    SumBlocking,
    SumTiling,
    chunks,
    copy_padded,
    factor_rows,
)
from weldnn.kernels.gemm.split_k import (
    Limits,
    SplitK,
    add_shares,
    in_shares,
    lookahead_table,
    next_band,
    split_sum,
    spread_scratch,
    summed_shares,
)
from weldnn.kernels.movement.adjacent import as_rows, with_adjacent_channels
from weldnn.runtime import Region, Step, kernel
from weldnn.runtime.regions import viewed


class Windows(NamedTuple):
    """The windows over `x`, with the batch as their first spatial axis."""

    sliding: Sliding
    kernel_size: tuple[Index, ...]
    positions: tuple[Index, ...]


@kernel
def sum_weight_gradient(
    k: Kernel,
    dy: View,
    x: View,
    dst: View,
    adds: Value,
    blocking: SumBlocking,
    pixels: Value,
    patches: View | None,
    copies: View | None,
    sums: View | None,
    lines: View,
    upcoming: tuple[View, ...],
    windows: Windows | None,
    *,
    tiling: SumTiling,
) -> None:
    """An item is (share, group, *block). Unless it `adds`, it overwrites `dst`.

    dy:      [share, pixel in share, group, output]
    x:       [image, *spatial, group, channel], or like dy if no window slides
    dst:     [share, group, output, column]
    patches: [pixel in chunk, column in block]. Without it, x is read in place.
    copies:  [pixel in chunk, output in block]. Likewise for dy.
    sums:    [output in block, column in block]. Columns in whole vectors can go straight to dst.
    lines:   the table of a `Lookahead`
    upcoming: [share, element]. If given, these are prefetched in place of the operands.
    """
    shares, groups, outputs, columns = dst.shape
    blocks, chunk_count = blocking.blocks, (blocking.share + blocking.chunk - 1) // blocking.chunk
    parts = groups * blocks[0] * blocks[1] * chunk_count
    for share, group, down, across in k.work(shares, groups, *blocks):
        block = SumBlock(k, blocking, tiling, (down, across), (outputs, columns))
        first = share * blocking.share  # from here on, pixels are numbered through all shares
        factors = dy[share, -first:, group, block.top :]
        spatial = [slice(None)] * (len(x.shape) - 2)
        image = x[*spatial, group] if windows else x[share, -first:, group]
        inputs = _Inputs(k, image, block, windows)
        target = dst[share, group, block.top :, block.left :]
        part = k.var(((group * blocks[0] + down) * blocks[1] + across) * chunk_count)
        for chunk in chunks(k, blocking, share, pixels):
            if patches:
                for source, count, pixel, column in inputs.runs(chunk.start, chunk.stop):
                    copy_padded(k, source, patches[pixel, column:], count)
            vectors = patches or image[chunk.start :, block.left :]
            ahead = Lookahead(k, lines)
            for run in upcoming:
                length = (run.shape[1] + parts - 1) // parts
                ahead.add(run[share, part.value * length :], length)
            part.value += 1
            if not upcoming:
                _prefetch_operands(k, ahead, chunk, inputs, factors, sums and target)
            ahead.spread(block.iterations(chunk.terms))
            overwrites = chunk.is_first if sums else chunk.is_first & adds.equals(0)
            if copies:
                for pixel in k.loop(chunk.terms):
                    copy_padded(k, factors[chunk.start + pixel], copies[pixel], block.rows)
            rows = factor_rows(copies or factors[chunk.start :])
            block.add_products(rows, vectors, sums or target, chunk.terms, overwrites, ahead)
        if sums:
            block.store(sums, target, adds > 0)


def _prefetch_operands(
    k: Kernel, ahead: Lookahead, chunk: Chunk, inputs: "_Inputs", factors: View, target: View | None
) -> None:
    """List the next chunk's operands for prefetching, or after the last chunk the `target`."""
    block = inputs.block
    for is_last in k.branch(chunk.is_last):
        if not is_last:
            for source, count, _, _ in inputs.runs(chunk.stop, chunk.next_stop):
                ahead.add(source, count)
            for pixel in k.loop(chunk.stop, chunk.next_stop):
                ahead.add(factors[pixel], block.rows)
        elif target:
            for row in k.loop(block.rows):
                ahead.add(target[row], block.columns)


class _Inputs(NamedTuple):
    """The inputs under a block's columns."""

    k: Kernel
    x: View
    block: SumBlock
    windows: Windows | None

    def runs(self, start: Value, stop: Index) -> Iterator[tuple[View, Index, Value, Index]]:
        """For some pixels, yield each run of adjacent inputs, with its length, pixel and column."""
        k, x, block, windows = self
        if not windows:
            for pixel in k.loop(start, stop, never_empty=True):
                yield x[pixel, block.left :], block.columns, pixel - start, 0
            return
        sliding, kernel_size, positions = windows
        channels, right = x.shape[-1], block.left + block.columns
        for number in k.loop(block.left // channels, (right + channels - 1) // channels):
            left = maximum(number * channels, block.left)
            count = minimum((number + 1) * channels, right) - left
            taps = zip(unravel(number, kernel_size), sliding.dilation, sliding.before, strict=True)
            shifted = sliding._replace(before=tuple(before - tap * d for tap, d, before in taps))
            row = k.var(0)
            for position in k.grid(positions, start, stop):
                at = shifted.origin(position)
                inside = reduce(and_, map(Value.within, at, x.shape))
                address = sliding.address(x[*at, left - number * channels], inside)
                source = View.at(address, x.element)
                yield source, count, row.value, left - block.left
                row.value += 1


_LIMITS = Limits(rows=512, columns=128, chunk=64, share=1024)
_WORTH_COPIES = 64  # the fewest rows and columns for which operands are copied
_ALIASING_PITCH = 128  # rows a multiple of this apart would compete for a few sets of L1


class OuterProductGradient(BandedGradient):
    """A gradient whose sums are [group, output, tap × input]."""

    @property
    def sums_shape(self) -> Shape:
        problem = self.problem
        return problem.groups, problem.group_outputs, problem.window.taps * problem.group_inputs

    def finish_steps(self, sums: Region, dst: Region) -> list[Step]:
        return add_shares(sums, dst.move_axis(1, -1), self.target)


class DirectGradient(OuterProductGradient):
    @property
    def name(self) -> str:
        return f"{product_kind(self.problem.window)} weight gradient"

    @property
    def cycles(self) -> float:
        groups, outputs, columns = self.sums_shape
        vectors = self.problem.pixels * groups * ceil_div(columns, self.target.lanes)
        return vectors * (outputs / self.target.costs.fma_rate + self.target.costs.copy)

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        window, target = self.problem.window, self.target
        split = self._split(self.problem.pixels, _LIMITS, target)
        steps: list[Step] = []
        slides = True
        dy = in_shares(as_rows(dy, steps, target), split.shares, split.share)
        x = with_adjacent_channels(x, steps, target)
        if window.is_pointwise and (rows := x.reshape(self.problem.pixels, x.shape[-1])):
            x, slides = in_shares(rows, split.shares, split.share), False
        make_step = partial(self._step, split, window, dy, x, [], slides=slides, adds=0)
        ordered = dst.move_axis(1, -1)
        return steps + summed_shares(make_step, split.shares, self.sums_shape, ordered, target)

    def band_step(self, band: GradientBand, sums: Region) -> Step:
        window, dy, x, adds, from_memory = band
        images, pixels = dy.shape[0], math.prod(dy.shape[1:-1])
        alone = self.target._replace(threads=1)  # a band is part of one work item
        split = self._split(pixels, _LIMITS._replace(share=None), alone)._replace(shares=images)
        slides = not window.is_pointwise
        x = x if slides else viewed(x, images, pixels, x.shape[-1])
        dy = viewed(dy, images, pixels, dy.shape[-1])
        upcoming = [*map(next_band, from_memory)]
        return self._step(split, window, dy, x, upcoming, sums, slides=slides, adds=adds)

    def _split(self, pixels: int, limits: Limits, target: Target) -> SplitK:
        groups, outputs, columns = self.sums_shape
        # A small microtile is bound by its loop's overhead, and by operands that lie far apart.
        is_small = target.has_few_registers and min(outputs, columns) >= _WORTH_COPIES
        limits = limits._replace(rows=256, chunk=128, unroll=4) if is_small else limits
        return split_sum(pixels, outputs, columns, groups, limits, target)

    def _step(
        self,
        split: SplitK,
        window: Window,
        dy: Region,
        x: Region,
        upcoming: Sequence[Region],
        sums: Region,
        *,
        slides: bool,
        adds: int,
    ) -> Step:
        groups, outputs, _ = self.sums_shape
        inputs, lanes = self.problem.group_inputs, self.target.lanes
        whole = window.with_leading_axis(self.problem.batch)
        windows = Windows(Sliding.of(whole, padding_run(inputs)), whole.kernel, whole.output)
        patches = spread_scratch(split.chunk, split.block_columns + lanes)
        copies = split.tiling.unroll > 1
        runs = ceil_div(split.block_columns, inputs) + 2
        needs_patches = (
            copies or slides or inputs % lanes or typical(x.strides[-2]) % _ALIASING_PITCH == 0
        )
        needs_sums = sums.shape[-1] % lanes != 0
        step = sum_weight_gradient(
            dy.split_axis(-1, groups, outputs),
            x.split_axis(-1, groups, inputs),
            sums,
            adds,
            split.blocking,
            self.problem._replace(window=window).pixels,
            patches if needs_patches else None,
            spread_scratch(split.chunk, split.block_rows + lanes) if copies else None,
            spread_scratch(split.block_rows, split.block_columns) if needs_sums else None,
            lookahead_table(split, split.chunk, runs=runs, upcoming=upcoming),
            upcoming,
            windows if slides else None,
            tiling=split.tiling,
        )
        cycles = split.share * split.block_rows * split.block_columns / lanes / 2
        return step.over(groups * split.items, cycles=cycles)


def schedule_direct_gradient(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> DirectGradient:
    return DirectGradient(problem, target)
