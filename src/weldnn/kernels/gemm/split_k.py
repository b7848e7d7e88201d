"""Split-K: cuts a sum of outer products into work items, and adds up their partial sums.

Shares of the terms fix the order of sums, so they depend on the problem alone. Blocks do not.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from weldnn.core.dtype import FLOAT32
from weldnn.core.integers import ceil_div, even_share, round_up
from weldnn.core.sizes.symbolic import at_least, at_most, is_positive, known, largest, typical
from weldnn.core.target import LINE_FLOATS, Target
from weldnn.kernels.common.prefetch import Lookahead
from weldnn.kernels.gemm.microkernel import choose_microtile
from weldnn.kernels.gemm.outer_products import SumBlocking, SumTiling, block_top
from weldnn.kernels.movement.reorder import reorder_steps
from weldnn.kernels.reduce.row_sums import row_sum_steps
from weldnn.runtime import Region, Step, scratch, temporary
from weldnn.runtime.regions import viewed
from weldnn.runtime.steps import only_if

MOST_CHUNKS = 128
"""The most chunks in a share. They are added in float32, where more could lose accuracy."""
_ENOUGH_ITEMS = 32
_MOST_DOUBLINGS = 10
_LEAST_ROWS = 32  # in a block cut for more threads, since each block copies its columns again


class Limits(NamedTuple):
    """The most rows and columns of a block, the most terms of a chunk, the fewest of a share."""

    rows: int
    columns: int
    chunk: int
    share: int | None
    """With None, all terms are one share."""
    unroll: int = 1
    strip: int = 1
    """The panels of a block are a multiple of this."""


class SplitK(NamedTuple):
    tiling: SumTiling
    shares: int
    share: int
    chunk: int
    blocks: tuple[int, int]
    block_rows: int
    """The rows of the largest block."""
    block_columns: int

    @property
    def blocking(self) -> SumBlocking:
        return SumBlocking(self.blocks, self.block_columns, self.share, self.chunk)

    @property
    def items(self) -> int:
        return self.shares * self.blocks[0] * self.blocks[1]


def split_sum(
    terms: int, rows: int, columns: int, groups: int, most: Limits, target: Target
) -> SplitK:
    """Cut `groups` sums of `terms` outer products, each `rows` by `columns`, into work items."""
    tile = choose_microtile(columns, target)
    panels = tile.panels(round_up(columns, target.lanes), target.lanes)
    block_panels = even_share(ceil_div(columns, panels.width), ceil_div(most.columns, panels.width))
    block_columns = round_up(block_panels, most.strip) * panels.width
    down, across = ceil_div(rows, most.rows), ceil_div(columns, block_columns)
    shares, share = 1, terms
    if most.share:
        wanted = at_most(ceil_div(_ENOUGH_ITEMS, groups * down * across), terms // most.share)
        needed = ceil_div(terms, MOST_CHUNKS * most.chunk)
        shares, share = equal_shares(terms, at_least(wanted, needed))
    chunk = at_most(even_share(share, most.chunk), most.chunk)

    # The shares are settled, so shorter blocks for threads that would idle change no bits.
    threads_each = target.threads // (groups * typical(shares) * down * across)
    down *= max(min(threads_each, rows // down // _LEAST_ROWS), 1)
    tops = [min(block_top(number, down, rows, target.lanes), rows) for number in range(down + 1)]
    sizes = {bottom - top for top, bottom in pairwise(tops)}
    height = next(
        height
        for height in range(min(tile.pixels, *sizes), 0, -1)
        if all(ceil_div(size, height) * (height - 1) < size for size in sizes)
    )
    tiling = SumTiling(height, any(size % height for size in sizes), panels, most.unroll)
    return SplitK(tiling, shares, share, chunk, (down, across), max(sizes), block_columns)


def equal_shares(terms: int, wanted: int) -> tuple[int, int]:
    """The number of shares, about a power of two to suit thread counts, and the terms in each."""
    power = 1
    for doublings in range(min((largest(wanted) - 1).bit_length(), _MOST_DOUBLINGS)):
        power += 2**doublings * is_positive(wanted - 2**doublings)
    most = at_least(power, wanted)
    share = ceil_div(terms, most)
    return at_most(ceil_div(terms, share), most), share


def in_shares(rows: Region, shares: int, share: int) -> Region:
    """View `rows` as (shares, share, ...). The kernel must not overrun a short last share."""
    return rows.split_axis(0, shares, share)


def by_tap(weight: Region) -> Region:
    """View a weight as (*kernel, in / groups, out)."""
    return weight.transpose(*range(2, weight.rank), 1, 0)


def lookahead_table(
    split: SplitK, pixels: int, *, runs: int = 0, taps: int = 1, upcoming: Sequence[Region] = ()
) -> Region:
    """Scratch for a `Lookahead` over a chunk's pixels, the result's block or `upcoming` rows."""
    down, across = (ceil_div(size, LINE_FLOATS) for size in (split.block_rows, split.block_columns))
    lines = at_least(pixels * (down + across + runs), split.block_rows * taps * across)
    lines = at_least(lines, sum(ceil_div(run.shape[1], LINE_FLOATS) for run in upcoming))
    return scratch((lines + Lookahead.SPARE,), np.int64)


def next_band(images: Region) -> Region:
    """The next band's memory as (image, element): each image's rows, moved by their own span."""
    span = at_least(images.shape[1] * images.strides[1], 1)
    return images.restrided((images.shape[0], span), (images.strides[0], 1), span)


def spread_scratch(*shape: int) -> Region:
    """Scratch whose strides are odd numbers of cache lines, so that it uses all cache sets."""
    strides, span = [1], largest(shape[-1])
    for size in shape[-2::-1]:
        lines = ceil_div(span, LINE_FLOATS)
        strides.insert(0, (lines | (lines > 4)) * LINE_FLOATS)
        span = largest(size) * strides[0]
    return scratch((span,), FLOAT32).restrided(shape, strides)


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
    view, several = dst.reshape(*shape), is_positive(shares - 1)
    can_write_directly = view and view.has_adjacent_last_axis and known(several) != 1
    direct = [make_step(view.new_axis(0))] if view and can_write_directly else []
    if direct and known(several) == 0:
        return direct
    sums = temporary((shares, *shape), dst.dtype)
    steps = [make_step(sums), *add_shares(sums, dst, target)]
    return [*only_if(1 - several, direct), *only_if(several, steps)] if direct else steps


def add_shares(sums: Region, dst: Region, target: Target) -> list[Step]:
    """Sum dense `sums` over its first axis. Each entry has the elements of `dst` in order."""
    rows, several = viewed(sums, sums.shape[0], dst.size), is_positive(sums.shape[0] - 1)
    if known(several) != 0 and (flat := dst.reshape(dst.size)):
        return row_sum_steps(rows, flat, target)
    steps = only_if(several, row_sum_steps(rows, rows[0], target)) if known(several) != 0 else []
    return steps + reorder_steps(viewed(rows[0], *dst.shape), dst, target)
