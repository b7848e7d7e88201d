"""Cuts a sum of outer products into work items, and adds up what they leave.

Shares of the terms fix the order of the sums, so only the problem decides them. Blocks do not.
"""

from collections.abc import Callable
from typing import NamedTuple

from weldnn.core.integers import ceil_div, even_share, round_up
from weldnn.core.target import CACHE_LINE, Target
from weldnn.kernels.outer_products import SumBlocking, SumTiling
from weldnn.primitives.reorder import reorder_steps
from weldnn.primitives.row_sums import row_sum_steps
from weldnn.primitives.schedule import choose_tile, viewed
from weldnn.runtime import Region, Step, scratch, temporary

_LINE = CACHE_LINE // 4
_MOST_CHUNKS = 128
"""In a share. Their sums are added in float32, where a longer chain could drift too far."""
_ENOUGH_ITEMS = 32


class Limits(NamedTuple):
    """The largest block, the most terms in a chunk, and the fewest that pay for a share."""

    rows: int
    columns: int
    chunk: int
    share: int


class Cut(NamedTuple):
    tiling: SumTiling
    shares: int
    share: int
    chunk: int
    tiles: int
    tall_tiles: int
    block_tiles: int
    block_columns: int
    blocks: tuple[int, int]

    @property
    def blocking(self) -> SumBlocking:
        return SumBlocking(*(getattr(self, field) for field in SumBlocking._fields))

    @property
    def block_rows(self) -> int:
        return self.block_tiles * self.tiling.height

    @property
    def tile_name(self) -> str:
        return f"{self.tiling.height}×{self.tiling.panels.width}"


def cut_sum(terms: int, rows: int, columns: int, groups: int, most: Limits, target: Target) -> Cut:
    """For `groups` sums of `terms` outer products, each `rows` by `columns`."""
    tile = choose_tile(columns, target)
    panels = tile.panels(round_up(columns, target.lanes), target.lanes)
    tiles = ceil_div(rows, tile.pixels)
    height = ceil_div(rows, tiles)
    tall_tiles = rows - tiles * (height - 1)
    block_tiles = even_share(tiles, ceil_div(most.rows, height))
    block_panels = even_share(ceil_div(columns, panels.width), ceil_div(most.columns, panels.width))
    block_columns = block_panels * panels.width
    blocks = ceil_div(tiles, block_tiles), ceil_div(columns, block_columns)

    wanted = min(ceil_div(_ENOUGH_ITEMS, groups * blocks[0] * blocks[1]), terms // most.share)
    share = equal_share(terms, max(wanted, ceil_div(terms, _MOST_CHUNKS * most.chunk)))
    tiling = SumTiling(height, tall_tiles < tiles, panels)
    shares, chunk = ceil_div(terms, share), even_share(share, most.chunk)
    return Cut(tiling, shares, share, chunk, tiles, tall_tiles, block_tiles, block_columns, blocks)


def equal_share(terms: int, shares: int) -> int:
    """The terms in each of at least so many shares. A power of two suits most thread counts."""
    return ceil_div(terms, 1 << (max(shares, 1) - 1).bit_length())


def spread_scratch(*shape: int) -> Region:
    """Scratch whose strides are odd numbers of cache lines, so that they meet all cache sets."""
    strides, span = [1], shape[-1]
    for size in shape[-2::-1]:
        strides.insert(0, (ceil_div(span, _LINE) | 1) * _LINE)
        span = size * strides[0]
    return scratch((span,)).restrided(shape, strides)


def summed_shares(
    make_step: Callable[[Region], Step],
    shares: int,
    shape: tuple[int, ...],
    dst: Region,
    target: Target,
) -> list[Step]:
    """Steps that fill `dst` from a step that writes (shares, *shape), with an adjacent last axis.

    `shape` has the elements of `dst` in the same order.
    """
    view = dst.reshape(*shape)
    if shares == 1 and view and view.has_adjacent_last_axis:
        return [make_step(view.new_axis(0))]
    parts = temporary((shares, dst.size))
    steps, total = [make_step(viewed(parts, shares, *shape))], parts[0]
    if shares > 1:
        if flat := dst.reshape(dst.size):
            return steps + row_sum_steps(parts, flat, target)
        total = temporary((dst.size,))
        steps += row_sum_steps(parts, total, target)
    return steps + reorder_steps(viewed(total, *dst.shape), dst, target)
