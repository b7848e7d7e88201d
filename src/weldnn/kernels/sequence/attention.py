"""Attention in blocks of queries and keys, whose scores never leave a thread's scratch.

Each row's softmax keeps a running maximum (peak) and sum (total), as in Milakov and Gimelshein,
"Online normalizer calculation for softmax" (2018), and Dao et al., "FlashAttention" (2022).
"""

import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.dtype import FLOAT32
from weldnn.core.expression import Expression
from weldnn.core.integers import ceil_div, even_share, round_up
from weldnn.core.target import CACHE_LINE, LINE_FLOATS, Target
from weldnn.jit import F32, Index, Kernel, Value, View, fma, maximum, minimum, reduce_lanes, select
from weldnn.jit.functions import exp_below_0
from weldnn.jit.vectors import fill_tail
from weldnn.kernels.common.formula import compute
from weldnn.kernels.common.prefetch import Prefetcher
from weldnn.kernels.gemm.matmul import ColumnPacking
from weldnn.kernels.gemm.microkernel import Microtile
from weldnn.kernels.pointwise.elementwise import Spacing, load_operands, spacing_of
from weldnn.kernels.sequence.product import UNROLL, full_microtile, multiply_panel
from weldnn.runtime import Region, Step, kernel, scratch

_Tensor = TypeVar("_Tensor", Region, View)
CHUNK = 256
"""The keys in one step of the softmax. It fixes the order of sums, so it ignores cache sizes."""
PITCH = CHUNK + LINE_FLOATS  # keeps the rows of scores in different sets of L1
_BLOCK_TILES = 8
_PREFETCHES = 2
_LOWEST = float(np.finfo(np.float32).min)  # a finite first peak gives a score of -inf weight 0


class Heads(NamedTuple, Generic[_Tensor]):
    """Attention's operands. Each has the same batch axes, followed by those given here."""

    queries: _Tensor
    """[query, depth], with an adjacent last axis, like `dst`."""
    keys: _Tensor
    """[panel, depth, width]"""
    values: _Tensor
    """[panel, key, width]"""
    masks: Sequence[_Tensor]
    """[query, key], of any type and strides."""
    dst: _Tensor
    totals: _Tensor | None = None
    """[query, 2], for the gradient: a row's peak, and the inverse of its weights' total."""


class _Scratch(NamedTuple, Generic[_Tensor]):
    """A work item's scratch. Each field has a row for each query of the block."""

    queries: _Tensor
    scores: _Tensor
    sums: _Tensor
    peaks: _Tensor
    totals: _Tensor
    """A vector, whose lanes are added at the end."""
    decays: _Tensor
    """The factor that rescales earlier sums to the latest peak."""


class _Scoring(NamedTuple):
    """How scores become weights."""

    formula: Expression
    """The formula of the scores and the masks, which comes before the softmax."""
    spacings: tuple[Spacing, ...]
    zeroes_nan: bool


@kernel
def attend(
    k: Kernel,
    heads: Heads[View],
    tmp: _Scratch[View],
    scale: Value,
    *,
    depth: int,
    columns: int,
    tiles: tuple[Microtile, Microtile],
    scoring: _Scoring,
) -> None:
    """An item is a block of one head's queries. `tiles` are those of the two products."""
    *batch, length, _ = heads.dst.shape
    block, key_count, (key_tile, value_tile) = tmp.peaks.shape[0], heads.values.shape[-2], tiles
    tmp = tmp._replace(
        queries=tmp.queries.with_rows_of(round_up(depth, k.lanes)),
        scores=tmp.scores.with_rows_of(PITCH),
        sums=tmp.sums.with_rows_of(round_up(columns, k.lanes)),
    )
    for *index, number in k.work(*batch, (length + block - 1) // block):
        top = number * block
        rows = minimum(length - top, block)
        for row in k.loop(block):
            query = heads.queries[*index, top + minimum(row, rows - 1)]
            for c, count in k.vectors(depth):
                tmp.queries[row, c].store(query[c].load(count) * scale)
            for c in k.loop(0, columns, k.lanes):
                tmp.sums[row, c].store(k.zeros(F32))
            tmp.peaks[row].store(_LOWEST)
            tmp.totals[row].store(k.zeros(F32))

        for first in k.loop(0, key_count, CHUNK):
            chunk = minimum(key_count - first, CHUNK)
            keys = heads.keys[*index, first // key_tile.width(k.lanes) :]
            for row, c, vector in multiply_panels(
                k, tmp.queries[:rows, :depth], keys, chunk, key_tile
            ):
                tmp.scores[row, c].store(vector)
            masks = [mask[*index, top:, first:] for mask in heads.masks]
            for row in k.loop(0, rows, key_tile.pixels):
                _update_softmax(
                    k, tmp, masks, [row + p for p in range(key_tile.pixels)], chunk, scoring
                )
            weights, values = tmp.scores[:rows, :chunk], heads.values[*index, :, first:]
            for row, c, vector in multiply_panels(k, weights, values, columns, value_tile):
                tmp.sums[row, c].store(
                    fma(tmp.sums[row, c].load(), tmp.decays[row].scalar(), vector)
                )

        for row in k.loop(rows):
            total = reduce_lanes(tmp.totals[row].load())
            factor = select(total > 0.0, 1.0 / total, 0.0 if scoring.zeroes_nan else math.nan)
            if heads.totals:
                factor = select(total.equals(0.0), 0.0, factor)
                heads.totals[*index, top + row, 0].store(tmp.peaks[row].scalar())
                heads.totals[*index, top + row, 1].store(factor)
            for c, count in k.vectors(columns):
                heads.dst[*index, top + row, c].store(tmp.sums[row, c].load() * factor, count)


def multiply_panels(
    k: Kernel, left: View, panels: View, columns: Index, tile: Microtile
) -> Iterator[tuple[Value, Value, Value]]:
    """Yield (row, column, vector) over `left @ panels`: whole panels, then single vectors."""
    width = tile.width(k.lanes)
    panels, whole = panels.with_rows_of(width), (columns + k.lanes - 1) // width
    pace = min(UNROLL * width * F32.nbytes // (_PREFETCHES * _BLOCK_TILES), CACHE_LINE)
    spans = [(0, whole * width, tile), (whole * width, columns, tile._replace(vectors=1))]
    for start, stop, used in spans:
        for first in k.loop(start, stop, used.width(k.lanes)):
            panel = panels[first // width, :, first % width :]
            ahead = Prefetcher(k, panel[left.shape[1]], pace, per_iteration=_PREFETCHES)
            for row, column, vector in multiply_panel(k, left, panel, used, ahead):
                yield row, first + column, vector


def _update_softmax(
    k: Kernel,
    tmp: _Scratch[View],
    masks: Sequence[View],
    rows: Sequence[Value],
    keys: Value,
    scoring: _Scoring,
) -> None:
    """Turn scores into softmax weights. The peak ignores a NaN, but the total keeps it."""

    def kept(weight: Value) -> Value:
        return select(weight > 0.0, weight, 0.0) if scoring.zeroes_nan else weight

    highest = [k.var(tmp.peaks[row].broadcast()) for row in rows]
    runs = [[mask[minimum(row, mask.shape[0] - 1)] for mask in masks] for row in rows]
    for c, count in k.vectors(keys):
        for row, run, peak in zip(rows, runs, highest, strict=True):
            operands = load_operands(k, run, scoring.spacings, c, count)
            scores = compute(k, scoring.formula, [tmp.scores[row, c].load(), *operands], F32)
            tmp.scores[row, c].store(scores := fill_tail(scores, count, -math.inf))
            peak.value = maximum(peak.value, scores)

    peaks, totals = [reduce_lanes(peak.value, maximum) for peak in highest], []
    for row, new in zip(rows, peaks, strict=True):
        decay = exp_below_0(tmp.peaks[row].scalar() - new)
        tmp.peaks[row].store(new)
        tmp.decays[row].store(kept(decay))
        totals.append(k.var(tmp.totals[row].load() * decay))
    for c in k.loop(0, keys, k.lanes, never_empty=True):
        for row, new, total in zip(rows, peaks, totals, strict=True):
            weights = exp_below_0(tmp.scores[row, c].load() - new)
            tmp.scores[row, c].store(kept(weights))
            total.value += weights
    for row, total in zip(rows, totals, strict=True):
        tmp.totals[row].store(total.value)


def attention_packings(keys: Shape, values: Shape, target: Target) -> list[ColumnPacking]:
    """For keys of [*batch, depth, key] and values of [*batch, key, column]."""
    most, lanes = full_microtile(target).vectors, target.lanes
    widths = most * lanes, even_share(ceil_div(values[-1], lanes), most) * lanes
    return [
        ColumnPacking((*batch, ceil_div(columns, width), depth, width))
        for (*batch, depth, columns), width in zip((keys, values), widths, strict=True)
    ]


def attention_step(
    heads: Heads[Region], scale: float, formula: Expression, zeroes_nan: bool, target: Target
) -> Step:
    *batch, length, columns = heads.dst.shape
    depth, keys, lanes = heads.queries.shape[-1], heads.values.shape[-2], target.lanes
    height = 1 if length == 1 else full_microtile(target).pixels
    tiles = tuple(Microtile(height, side.shape[-1] // lanes) for side in (heads.keys, heads.values))
    blocks = ceil_div(length, _BLOCK_TILES * height)
    blocks = round_up(blocks, ceil_div(target.threads, math.prod(batch)))
    block = round_up(ceil_div(length, blocks), height)
    rows = (round_up(depth, lanes),), (PITCH,), (round_up(columns, lanes),), (), (lanes,), ()
    tmp = _Scratch(*(scratch((block, *row), FLOAT32) for row in rows))
    scoring = _Scoring(formula, tuple(map(spacing_of, heads.masks)), zeroes_nan)
    step = attend(heads, tmp, scale, depth=depth, columns=columns, tiles=tiles, scoring=scoring)
    cycles = block * (keys * (depth + columns) // (2 * lanes) + 50)
    return step.over(math.prod(batch) * ceil_div(length, block), cycles=cycles)
