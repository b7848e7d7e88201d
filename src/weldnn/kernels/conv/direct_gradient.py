"""The weight gradient of any convolution, as a sum of outer products over its output pixels.

A row of the result is an output channel, and a column is one input channel under one tap. The
inputs of a chunk of pixels are copied side by side first, so the product needs no window.

Zeros can only be skipped among the factors of the rows. Where the input is expected to have some,
the result is therefore transposed.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from operator import and_
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div, round_up
from weldnn.core.sizes.symbolic import typical
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.jit import Index, Kernel, Value, View, maximum, minimum
from weldnn.jit.kernel import unravel
from weldnn.kernels.common.prefetch import Lookahead
from weldnn.kernels.common.schedule import Algorithm, BandedGradient, GradientBand
from weldnn.kernels.common.windows import Sliding, padding_run
from weldnn.kernels.conv.direct import product_kind
from weldnn.kernels.gemm.microkernel import Panels, choose_microtile
from weldnn.kernels.gemm.outer_products import (
    Chunk,
    SumBlock,
    SumBlocking,
    SumTiling,
    chunks,
    copy_padded,
    factor_rows,
)
from weldnn.kernels.gemm.skip_counter import skip_counter
from weldnn.kernels.gemm.skipping import SKIPS_ZEROS, FiniteCheck, Walk, choose_strips
from weldnn.kernels.gemm.sparse_sums import MOST_TERMS, SparseSums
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

_PREFETCHES = 8  # for each row of a strip: enough for a chunk's operands, and half a band's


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
    counter: View | None,
    *,
    tiling: SumTiling,
    is_transposed: bool,
    strips: Panels | None,
    break_even: float,
) -> None:
    """An item is (share, group, *block). Unless it `adds`, it overwrites `dst`.

    dy:      [share, pixel in share, group, output]
    x:       [image, *spatial, group, channel], or like dy if no window slides
    dst:     [share, group, output, tap × channel], with the last two swapped if it `is_transposed`
    patches: [pixel in chunk, input in block]. Without it, x is read in place.
    copies:  [pixel in chunk, output in block]. Likewise for dy.
    sums:    [row in block, column in block]. Columns in whole vectors can go straight to dst.
    lines:   the table of a `Lookahead`
    upcoming: [share, element]. If given, these are prefetched in place of the operands.
    counter: that of `skip_counter`

    With `strips`, which need `copies`, a chunk skips if x is less dense than `break_even`.
    """
    shares, groups, rows, columns = dst.shape
    blocks, chunk_count = blocking.blocks, (blocking.share + blocking.chunk - 1) // blocking.chunk
    parts = groups * blocks[0] * blocks[1] * chunk_count
    for share, group, down, across in k.work(shares, groups, *blocks):
        block = SumBlock(k, blocking, tiling, (down, across), (rows, columns))
        sides = [(block.top, block.rows), (block.left, block.columns)]
        (first_output, outputs), own_inputs = sides[::-1] if is_transposed else sides
        first = share * blocking.share  # from here on, pixels are numbered through all shares
        gradients = dy[share, -first:, group, first_output : first_output + outputs]
        spatial = [slice(None)] * (len(x.shape) - 2)
        image = x[*spatial, group] if windows else x[share, -first:, group]
        inputs = _Inputs(k, image, *own_inputs, windows)
        target = dst[share, group, block.top :, block.left :]
        part = k.var(((group * blocks[0] + down) * blocks[1] + across) * chunk_count)
        for chunk in chunks(k, blocking, share, pixels):
            if patches:
                for source, count, pixel, column in inputs.runs(chunk.start, chunk.stop):
                    copy_padded(k, source, patches[pixel, column:], count)
            ahead = Lookahead(k, lines)
            for run in upcoming:
                length = (run.shape[1] + parts - 1) // parts
                ahead.add(run[share, part.value * length :], length)
            part.value += 1
            if not upcoming:
                _prefetch_operands(ahead, chunk, block, inputs, gradients, sums and target)
            check = strips and FiniteCheck(k)
            if copies:
                for pixel in k.loop(chunk.terms):
                    copy_padded(k, gradients[chunk.start + pixel], copies[pixel], outputs, check)
            sources = copies or gradients[chunk.start :], patches or inputs.in_place(chunk.start)
            factors, vectors = sources[::-1] if is_transposed else sources
            overwrites = chunk.is_first if sums else chunk.is_first & adds.equals(0)
            sparse = strips and SparseSums(k, block, strips, factors, vectors, chunk.terms)
            for skips in k.branch(sparse.pays(check, break_even) if sparse and check else False):
                if skips and sparse:
                    prefetches = _PREFETCHES * (2 if upcoming else 1)
                    sparse.add(sums or target, overwrites, ahead, prefetches, counter)
                    continue
                ahead.spread(block.iterations(chunk.terms))
                operands = factor_rows(factors), vectors, sums or target, chunk.terms
                block.add_products(*operands, overwrites, ahead, drops_sign=is_transposed)
        if sums:
            block.store(sums, target, adds > 0)


def _prefetch_operands(
    ahead: Lookahead,
    chunk: Chunk,
    block: SumBlock,
    inputs: "_Inputs",
    gradients: View,
    target: View | None,
) -> None:
    """List the next chunk's operands for prefetching, or after the last chunk the `target`."""
    k = inputs.k
    for is_last in k.branch(chunk.is_last):
        if not is_last:
            for source, count, _, _ in inputs.runs(chunk.stop, chunk.next_stop):
                ahead.add(source, count)
            for pixel in k.loop(chunk.stop, chunk.next_stop):
                ahead.add(gradients[pixel], gradients.shape[-1])
        elif target:
            for row in k.loop(block.rows):
                ahead.add(target[row], block.columns)


class _Inputs(NamedTuple):
    """A block's inputs: `length` of them from `first` on, numbered through taps and channels."""

    k: Kernel
    x: View
    first: Index
    length: Index
    windows: Windows | None

    def in_place(self, start: Value) -> View:
        """[pixel from `start` on, input], if no window slides."""
        return self.x[start:, self.first :]

    def runs(self, start: Value, stop: Index) -> Iterator[tuple[View, Index, Value, Index]]:
        """For some pixels, yield each run of adjacent inputs, with its length, pixel and place."""
        k, x, first, length, windows = self
        if not windows:
            for pixel in k.loop(start, stop, never_empty=True):
                yield x[pixel, first:], length, pixel - start, 0
            return
        sliding, kernel_size, positions = windows
        channels, right = x.shape[-1], first + length
        for number in k.loop(first // channels, (right + channels - 1) // channels):
            left = maximum(number * channels, first)
            count = minimum((number + 1) * channels, right) - left
            taps = zip(unravel(number, kernel_size), sliding.dilation, sliding.before, strict=True)
            shifted = sliding._replace(before=tuple(before - tap * d for tap, d, before in taps))
            row = k.var(0)
            for position in k.grid(positions, start, stop):
                at = shifted.origin(position)
                inside = reduce(and_, map(Value.within, at, x.shape))
                address = sliding.address(x[*at, left - number * channels], inside)
                source = View.at(address, x.element)
                yield source, count, row.value, left - first
                row.value += 1


_LIMITS = Limits(rows=512, columns=128, chunk=64, share=1024)
_TRANSPOSED_SIDE = 256  # the most rows and columns of a block
_WORTH_COPIES = 64  # the fewest rows and columns for which operands are copied
_ALIASING_PITCH = 128  # rows a multiple of this apart would compete for a few sets of L1


class OuterProductGradient(BandedGradient):
    """A gradient whose sums are [group, output, tap × input]."""

    @property
    def sums_shape(self) -> Shape:
        problem = self.problem
        return problem.groups, problem.group_outputs, problem.window.taps * problem.group_inputs

    def finish_steps(self, sums: Region, dst: Region) -> list[Step]:
        return add_shares(sums, self._like_sums(dst), self.target)

    def _like_sums(self, weight: Region) -> Region:
        """A view of the weight that has its elements in the order of the sums."""
        return weight.move_axis(1, -1)


class DirectGradient(OuterProductGradient):
    @property
    def name(self) -> str:
        skips = SKIPS_ZEROS * bool(self._skipping_strips)
        return f"{product_kind(self.problem.window)} weight gradient{skips}"

    @property
    def sums_shape(self) -> Shape:
        groups, outputs, inputs = super().sums_shape
        return (groups, inputs, outputs) if self._strip else (groups, outputs, inputs)

    @property
    def cycles(self) -> float:
        groups, rows, columns = self.sums_shape
        lanes, costs, walk = self.target.lanes, self.target.costs, self._walk
        copied = ceil_div(columns, lanes)
        multiplying = copied * rows / costs.fma_rate
        if walk:
            multiplying *= walk.relative_time(self.problem.density, self.target)
        if self._strip:  # each block of columns gathers the inputs, and then stages them
            copied += (1 + bool(walk)) * ceil_div(rows, lanes) * ceil_div(columns, _TRANSPOSED_SIDE)
        return self.problem.pixels * groups * (multiplying + copied * costs.copy)

    @property
    def _strip(self) -> int:
        """The panels in a strip if the sums are transposed so that zeros can be skipped, or 0."""
        outputs, inputs = self.problem.group_outputs, self.problem.group_inputs
        strips = choose_strips(choose_microtile(outputs, self.target), outputs, inputs, self.target)
        return strips.panels if strips and self.problem.density < 1 else 0

    @property
    def _skipping_strips(self) -> Panels | None:
        """The switch leaves the sums transposed, and so changes no bits."""
        if not (self._strip and self.target.skips_zeros):
            return None
        outputs, lanes = self.problem.group_outputs, self.target.lanes
        width = self._strip * choose_microtile(outputs, self.target).width(lanes)
        return Panels(width, (round_up(outputs, lanes) - 1) % width + 1)

    @property
    def _walk(self) -> Walk | None:
        strips = self._skipping_strips
        return strips and Walk(MOST_TERMS, strips.width // self.target.lanes)

    def _like_sums(self, weight: Region) -> Region:
        ordered = super()._like_sums(weight)
        by_group = ordered.split_axis(0, self.problem.groups, self.problem.group_outputs)
        return by_group.move_axis(1, -1) if self._strip else ordered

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
        ordered = self._like_sums(dst)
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
        groups, rows, columns = self.sums_shape
        # A small microtile is bound by its loop's overhead, and by operands that lie far apart.
        is_small = target.has_few_registers and min(rows, columns) >= _WORTH_COPIES
        limits = limits._replace(rows=256, chunk=128, unroll=4) if is_small else limits
        if self._strip:
            sides = {"rows": _TRANSPOSED_SIDE, "columns": _TRANSPOSED_SIDE}
            limits = limits._replace(**sides, chunk=MOST_TERMS, strip=self._strip)
        return split_sum(pixels, rows, columns, groups, limits, target)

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
        groups, outputs = self.problem.groups, self.problem.group_outputs
        inputs, lanes = self.problem.group_inputs, self.target.lanes
        whole = window.with_leading_axis(self.problem.batch)
        windows = Windows(Sliding.of(whole, padding_run(inputs)), whole.kernel, whole.output)
        sides, is_transposed = (split.block_rows, split.block_columns), bool(self._strip)
        block_outputs, block_inputs = sides[::-1] if is_transposed else sides
        runs = ceil_div(block_inputs, inputs) + 2
        copies_both = split.tiling.unroll > 1
        suits_vectors = inputs % lanes == 0 and typical(x.strides[-2]) % _ALIASING_PITCH != 0
        needs_patches = copies_both or slides or not (is_transposed or suits_vectors)
        needs_copies, needs_sums = copies_both or is_transposed, sums.shape[-1] % lanes != 0
        step = sum_weight_gradient(
            dy.split_axis(-1, groups, outputs),
            x.split_axis(-1, groups, inputs),
            sums,
            adds,
            split.blocking,
            self.problem._replace(window=window).pixels,
            spread_scratch(split.chunk, block_inputs + lanes) if needs_patches else None,
            spread_scratch(split.chunk, block_outputs + lanes) if needs_copies else None,
            spread_scratch(split.block_rows, split.block_columns) if needs_sums else None,
            lookahead_table(split, split.chunk, runs=runs, upcoming=upcoming),
            upcoming,
            windows if slides else None,
            self._skipping_strips and skip_counter(),
            tiling=split.tiling,
            is_transposed=is_transposed,
            strips=self._skipping_strips,
            break_even=self._walk.break_even(self.target) if self._walk else 0.0,
        )
        cycles = split.share * split.block_rows * split.block_columns / lanes / 2
        return step.over(groups * split.items, cycles=cycles)


def schedule_direct_gradient(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> DirectGradient:
    return DirectGradient(problem, target)
