"""Cuts a matrix product into blocks that fit the caches.

After Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication" (2008).
"""

import math
from typing import NamedTuple

import numpy as np

from weldnn.core.dtype import INT32
from weldnn.core.integers import ceil_div, even_share, round_up
from weldnn.core.sizes.symbolic import at_least, at_most, is_open, is_positive, known, typical
from weldnn.core.target import CACHE_LINE, LINE_FLOATS, Target
from weldnn.core.window import Window
from weldnn.kernels.common.schedule import ConvOperands
from weldnn.kernels.common.windows import Sliding, padding_run
from weldnn.kernels.gemm.indirect import convolve
from weldnn.kernels.gemm.loops import FIRST_TAP, Blocking, Tiling
from weldnn.kernels.gemm.microkernel import Microtile, Panels
from weldnn.kernels.gemm.paired_packing import PairedWeights
from weldnn.kernels.gemm.pairing import PIXEL_FACTS, Pairing
from weldnn.kernels.gemm.skip_counter import skip_counter
from weldnn.kernels.gemm.skipping import Strips, Walk, waits_for_sums
from weldnn.kernels.gemm.strips import STREAMS, Skipping, StripTiling
from weldnn.runtime import Region, Step, scratch
from weldnn.runtime.steps import RESUMES

_CHUNK_DEPTH = 256
"""The terms summed in registers at once. It fixes the order of sums, so it ignores cache sizes."""
_UNROLLINGS = 4, 3, 5, 2, 1
_MOST_BLOCK_TILES = 32
_MOST_ROWS_FOR_EACH_PADDED = 8
_ENOUGH_ITEMS = 8  # for each thread, so that a remainder matters little
_LEAST_SKIPPING_PIXELS = 192  # in a block, since each brings all the weights into L1 anew
_MOST_PREFETCHES = 4  # for each pixel, panel and stream
_LEAST_PREFETCHING_PIXELS = 8  # fewer leave many rows of weights unread


class Zeros(NamedTuple):
    """What a product needs in order to skip zeros."""

    strips: Strips
    checks: Region
    """[*batch, group, panel]: whether the weights are finite, as `CheckedPacking` notes it."""


def product_step(
    operands: ConvOperands,
    window: Window | None,
    tile: Microtile,
    target: Target,
    *,
    fill: float = 0,
    one_block: bool = False,
    unrollings: tuple[int, ...] = _UNROLLINGS,
    zeros: Zeros | None = None,
    drops_sign_of_zero: bool = False,
    pairs: PairedWeights | None = None,
) -> Step:
    """A step of `convolve`, whose docstring gives the operands' shapes.

    If `unrollings` is given, the order of sums is the same whichever of them divides the depth.
    """
    src, (weights,), epilogue, dst = operands
    *batch, groups, panels, taps, depth, width = weights.shape
    pixels = math.prod(dst.shape[len(batch) : -2])
    tiles = ceil_div(pixels, tile.pixels)
    is_tall = is_open(pixels) or pixels > tiles * (tile.pixels - 1)
    height = tile.pixels if is_tall else ceil_div(pixels, tiles)
    rows = 1 if is_open(depth) else next(n for n in unrollings if depth // tile.terms % n == 0)
    unroll = tile.terms * rows
    grain = unroll if unrollings is _UNROLLINGS else tile.terms * math.lcm(*unrollings)
    chunk_depth = round_up(even_share(depth, _CHUNK_DEPTH * tile.terms), grain)
    chunk_taps = even_share(taps, _CHUNK_DEPTH * tile.terms // depth) if taps > 1 else 1
    has_chunks = is_open(depth) or chunk_taps * chunk_depth < taps * depth
    in_item = zeros.strips.panels if zeros else 1
    block_tiles = tiles if one_block else _block_tiles(operands, tiles, height, zeros, target)

    iteration_bytes = unroll * width * weights.dtype.itemsize
    sharing_tiles = 4 if pairs and not is_open(pixels) else 2  # pairs leave few slots for loads
    prefetches = ceil_div(iteration_bytes, CACHE_LINE * min(typical(block_tiles), sharing_tiles))
    prefetch_step = at_most(ceil_div(iteration_bytes, prefetches * block_tiles), CACHE_LINE)
    tall_tiles = at_least(pixels - tiles * (height - 1), 0)
    blocks = ceil_div(tiles, block_tiles)
    # Short microtiles are compiled in even if unused, so that other sizes can share the kernel.
    has_short_tiles = height > 1 and (height == tile.pixels or tall_tiles < tiles)
    heights = height, has_short_tiles, is_open(pixels) and not one_block
    block_pixels, cut = block_tiles * height, tile.panels(dst.shape[-1], target.lanes)
    sums = block_pixels, in_item * round_up(width, target.lanes)
    skipping, strip_tiling = _skipping(zeros, operands, sums, target) if zeros else (None, None)
    # In floats, padding times an infinite weight is NaN.
    omissions = drops_sign_of_zero, tile.dot.sums == INT32 and not fill and _is_mostly_edge(window)
    step = convolve(
        src,
        weights,
        epilogue,
        dst,
        Blocking(tiles, tall_tiles, blocks, block_tiles, chunk_taps, chunk_depth, prefetch_step),
        scratch(sums, tile.dot.sums) if has_chunks else None,
        window
        and Sliding.of(
            window, padding_run(groups * at_least(src.strides[-2], depth), fill, src.dtype)
        ),
        window and scratch((block_pixels, FIRST_TAP + taps), np.int64),
        skipping,
        pairs and _pairing(pairs, block_pixels),
        kernel_size=window.kernel if window else (),
        tiling=Tiling(*heights, cut, tile.dot, tile.split, unroll, prefetches, *omissions),
        strip_tiling=strip_tiling,
    )
    cycles = block_pixels * in_item * tile.vectors * (taps * depth / tile.terms + 4) / 2
    return step.over(math.prod(batch) * blocks * groups * ceil_div(panels, in_item), cycles=cycles)


def _is_mostly_edge(window: Window | None) -> bool:
    """Whether so many rows of windows overhang the image that it pays to look for them."""
    if not window or window.rank < 2 or is_open(window):
        return False
    return window.output[-2] <= _MOST_ROWS_FOR_EACH_PADDED * (window.before[-2] + window.after[-2])


def _skipping(
    zeros: Zeros, operands: ConvOperands, sums: tuple[int, int], target: Target
) -> tuple[Skipping, StripTiling]:
    """The arguments of the form that skips zeros, for a block whose `sums` have this shape."""
    (pixels, width), (weights,) = sums, operands.packed
    turns = ceil_div(typical(pixels), zeros.strips.pixels)
    stream_bytes = zeros.strips.run * weights.shape[-1] * weights.dtype.itemsize // STREAMS
    most = _MOST_PREFETCHES * zeros.strips.pixels
    prefetches = min(ceil_div(stream_bytes, CACHE_LINE * turns), most)
    step = min(ceil_div(stream_bytes, prefetches * turns), CACHE_LINE)
    prefetches *= typical(pixels) >= _LEAST_PREFETCHING_PIXELS
    strips, widths = _skipping_strips(operands.dst.shape[-1], width, target)
    running = scratch((pixels + zeros.strips.pixels - 1, width), np.float32)
    skipping = Skipping(zeros.checks, running, strips, prefetches, step, skip_counter())
    walks = (Walk(zeros.strips.run, ceil_div(n, target.lanes), zeros.strips.pixels) for n in widths)
    break_even = tuple(walk.break_even(target) for walk in walks)
    return skipping, StripTiling(zeros.strips, widths, break_even)


def _skipping_strips(channels: int, width: int, target: Target) -> tuple[int, Panels]:
    """How many strips skip, and their widths. A narrow last one is not worth its own code."""
    full, rest = divmod(channels, width)
    if not full:
        return 1, Panels(rest, rest)
    if waits_for_sums(ceil_div(rest, target.lanes)):
        return full, Panels(width, width)
    return full + 1, Panels(width, rest)


def _pairing(pairs: PairedWeights, pixels: int) -> Pairing:
    terms = pairs.term_units.size
    pitch = (ceil_div(terms, LINE_FLOATS) | 1) * LINE_FLOATS  # rows then share no set of L1
    rows = scratch((pixels, pitch), np.float32).narrow(1, 0, terms)
    return Pairing(pairs, rows, scratch((pixels, len(PIXEL_FACTS)), np.float32), RESUMES)


def _block_tiles(
    operands: ConvOperands, tiles: int, height: int, zeros: Zeros | None, target: Target
) -> int:
    """The microtiles in a block, whose inputs stay in cache while all the weights pass.

    Weights that fit L2 are cheap to read again, so blocks are small and outputs are written
    almost in order. Otherwise blocks are as large as L2 allows.
    """
    groups, panels, taps, depth, width = map(typical, operands.packed[0].shape[-5:])
    weight_bytes = groups * panels * taps * depth * width * operands.packed[0].dtype.itemsize
    tile_bytes = height * groups * depth * min(taps, 4) * operands.src.dtype.itemsize
    budget = target.l1 // 2 if weight_bytes <= target.l2 // 4 else target.l2 // 2
    least = ceil_div(_LEAST_SKIPPING_PIXELS, height) if zeros else 4
    most = min(max(budget // tile_bytes, least), _MOST_BLOCK_TILES)
    panels = ceil_div(panels, zeros.strips.panels) if zeros else panels  # as work items see them
    blocks, count = ceil_div(tiles, most), typical(tiles)
    product = _Product(count, typical(blocks), groups * panels, count * tile_bytes, weight_bytes)
    threads = target.threads // math.gcd(
        target.threads, math.prod(filter(None, map(known, operands.packed[0].shape[:-5])))
    )  # for each product
    parts = product.pixel_parts(threads)
    if is_open(tiles) and threads > 1:  # few pixels are not worth fetching the weights again
        few = _Product(min(count, threads), 1, product.panels, 0, weight_bytes).pixel_parts(threads)
        is_many = is_positive(at_least(2 * tiles * tile_bytes - weight_bytes, blocks - threads))
        parts = at_least(is_many * parts, min(few, parts))
    return at_most(ceil_div(tiles, round_up(blocks, parts)), most)


class _Product(NamedTuple):
    tiles: int
    least_blocks: int
    panels: int
    input_bytes: int
    weight_bytes: int

    def pixel_parts(self, threads: int) -> int:
        """Into how many parts to cut the pixels. The threads of a part share out its panels.

        Of the cuts that keep most threads busy, it picks the one where each loads the least.
        Inputs count twice, since a core with its own pixels has them cached from the last step.
        """
        if self.least_blocks > threads:
            return threads
        balanced = [parts for parts in range(1, threads) if self._is_balanced(parts, threads)]
        return min(
            [*balanced, threads],
            key=lambda parts: self.weight_bytes * parts / threads + 2 * self.input_bytes / parts,
        )

    def _is_balanced(self, parts: int, threads: int) -> bool:
        block_tiles = ceil_div(self.tiles, round_up(self.least_blocks, parts))
        items = ceil_div(self.tiles, block_tiles) * self.panels
        idle_at_the_end = -items % threads
        return idle_at_the_end <= threads // 4 or items >= _ENOUGH_ITEMS * threads
