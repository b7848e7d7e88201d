"""Schedules the general kernel: any convolution, and any batch of matrix products."""

import math
from typing import NamedTuple

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div, even_share, round_up
from weldnn.core.target import CACHE_LINE, Target
from weldnn.core.window import Window
from weldnn.kernels.direct import FIRST_TAP, Blocking, Tiling, convolve
from weldnn.kernels.windows import Sliding
from weldnn.primitives.reorder import reorder_steps
from weldnn.primitives.schedule import (
    ConvOperands,
    PanelPacking,
    padding_run,
    panel_packing,
    viewed,
)
from weldnn.primitives.tile_shape import TileShape, choose_folded_tile
from weldnn.runtime import Region, Step, scratch, temporary

_CHUNK_DEPTH = 256
"""Terms summed before a tile is put aside. It fixes the order of sums, so no cache size sets it."""
_MOST_BLOCK_TILES = 32


class FoldedPacking(NamedTuple):
    """Panels in which each output channel has the weights of `fold` inputs side by side."""

    plain: PanelPacking
    fold: int
    target: Target

    @property
    def shape(self) -> Shape:
        return (*self.plain.shape[:-1], self.plain.step)

    def steps(self, weight: Region, gain: Region | None, packed: Region) -> list[Step]:
        plain, width = temporary(self.plain.shape), self.plain.step
        rows = packed.size // (width * self.fold)
        src = viewed(plain, rows, self.fold, self.plain.width)[:, :, :width]
        dst = viewed(packed, rows, width, self.fold).transpose(0, 2, 1)
        return self.plain.steps(weight, gain, plain) + reorder_steps(src, dst, self.target)


class Direct(NamedTuple):
    name: str
    packing: PanelPacking | FoldedPacking
    tile: TileShape
    target: Target

    def steps(self, problem: ConvProblem, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        src, packed, bias, add, dst = operands
        groups, panels, *_, depth, width = packed.shape
        weights = viewed(packed, groups, panels, problem.window.taps, depth, width)
        images = [r and r.split_axis(-1, groups, r.shape[-1] // groups) for r in (src, add, dst)]
        bias = bias and bias.split_axis(0, groups, problem.group_outputs)
        window: Window | None = problem.window
        lead = (rounds,) if rounds > 1 else ()
        rows = [r and r.reshape(*lead, problem.pixels // rounds, *r.shape[-2:]) for r in images[1:]]
        if problem.window.is_pointwise:
            source = images[0] and images[0].reshape(*lead, problem.pixels // rounds, groups, depth)
            if source and rows[1] and (rows[0] or not add):
                images, window = [source, *rows], None
        if lead:
            weights, bias = weights.new_axis(0, rounds), bias and bias.new_axis(0, rounds)
        elif window and (problem.batch > 1 or not window.rank):
            window = window.with_leading_axis(problem.batch)
        elif window:
            images = [image and image[0] for image in images]
        source, add, target = images
        assert source
        assert target
        operands = ConvOperands(source, weights, bias, add, target)
        return [product_step(operands, window, self.tile, problem.activation, self.target)]


def schedule_direct(problem: ConvProblem, target: Target, tile: TileShape | None = None) -> Direct:
    rank, taps = problem.window.rank, problem.window.taps
    tile = tile or choose_folded_tile(problem.group_outputs, problem.group_inputs, taps, target)
    width, axes = tile.width(target.lanes), (*range(2, 2 + rank), 1)
    stored = round_up(width, target.lanes)
    plain = panel_packing(problem.weight_shape, problem.groups, width, stored, axes)
    kind = "dense" if not rank else "1×1" if taps == 1 else "direct"
    name = f"{kind}, tile {tile.pixels}×{tile.vectors}"
    if tile.fold == 1:
        return Direct(name, plain, tile, target)
    packing = FoldedPacking(plain, tile.fold, target)
    return Direct(f"{name} folded by {tile.fold}", packing, tile, target)


def product_step(
    operands: ConvOperands,
    window: Window | None,
    tile: TileShape,
    activation: Activation | None,
    target: Target,
    *,
    one_block: bool = False,
) -> Step:
    """A step of `convolve`, whose docstring gives the operands' shapes."""
    src, weights, _, _, dst = operands
    *batch, groups, panels, taps, depth, width = weights.shape
    pixels = math.prod(dst.shape[len(batch) : -2])
    tiles = ceil_div(pixels, tile.pixels)
    height = ceil_div(pixels, tiles)
    unroll = tile.fold * next(rows for rows in (4, 3, 5, 2, 1) if depth // tile.fold % rows == 0)
    chunk_depth = round_up(even_share(depth, _CHUNK_DEPTH * tile.fold), unroll)
    chunk_taps = even_share(taps, _CHUNK_DEPTH * tile.fold // depth)
    has_chunks = chunk_taps * chunk_depth < taps * depth
    block_tiles = tiles if one_block else _block_tiles(operands, tiles, height, target)

    turn_bytes = unroll * width * 4
    prefetches = ceil_div(turn_bytes, CACHE_LINE * min(block_tiles, 2))
    prefetch_step = min(ceil_div(turn_bytes, prefetches * block_tiles), CACHE_LINE)
    tall_tiles = pixels - tiles * (height - 1)
    blocks = ceil_div(tiles, block_tiles)
    # Short tiles are compiled in even if this size needs none, so that the next size can share.
    has_short_tiles = tall_tiles < tiles or (height == tile.pixels > 1)
    block_pixels, cut = block_tiles * height, tile.panels(dst.shape[-1], target.lanes)
    step = convolve(
        *operands,
        Blocking(tiles, tall_tiles, blocks, block_tiles, chunk_taps, chunk_depth, prefetch_step),
        scratch((block_pixels, round_up(width, target.lanes))) if has_chunks else None,
        window and Sliding.of(window, padding_run(groups * max(src.strides[-2], depth))),
        window and scratch((block_pixels, FIRST_TAP + taps), np.int64),
        kernel_size=window.kernel if window else (),
        tiling=Tiling(height, has_short_tiles, cut, tile.fold, unroll, prefetches),
        activation=activation,
    )
    cycles = block_pixels * tile.vectors * (taps * depth / tile.fold + 4) / 2
    return step.over(math.prod(batch) * blocks * groups * panels, cycles=cycles)


def _block_tiles(operands: ConvOperands, tiles: int, height: int, target: Target) -> int:
    """A block's inputs stay in cache while all the weights go by.

    Weights that fit L2 are cheap to read again, so blocks are small and outputs are written
    almost in order. Otherwise blocks are as large as L2 allows. Each core keeps to pixels of its
    own, which it wrote in the step before, unless the weights far outweigh them.
    """
    *_, groups, panels, taps, depth, width = operands.packed.shape
    weight_bytes = groups * panels * taps * depth * width * 4
    tile_bytes = height * groups * depth * min(taps, 4) * 4
    budget = target.l1 // 2 if weight_bytes <= target.l2 // 4 else target.l2 // 2
    most = min(max(budget // tile_bytes, 4), _MOST_BLOCK_TILES)
    blocks = ceil_div(tiles, most)
    uneven = groups * panels % target.cores and groups * panels < 8 * target.cores
    by_pixels = blocks > target.cores or uneven or weight_bytes < 2 * tiles * tile_bytes
    return ceil_div(tiles, round_up(blocks, target.cores) if by_pixels else blocks)
