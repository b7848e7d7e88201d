"""The gradient of attention, which makes each block of weights again from the rows' totals.

After Dao, "FlashAttention-2" (2023).
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from weldnn.core.dtype import FLOAT32
from weldnn.core.expression import Expression
from weldnn.core.integers import ceil_div, round_up
from weldnn.core.target import Target
from weldnn.jit import F32, Index, Kernel, Value, View, fma, minimum, reduce_lanes
from weldnn.jit.functions import exp_below_0
from weldnn.jit.vectors import fill_tail
from weldnn.kernels.common.formula import compute
from weldnn.kernels.gemm.microkernel import Microtile, multiply_row
from weldnn.kernels.pointwise.elementwise import Spacing, load_operands, spacing_of
from weldnn.kernels.sequence.attention import CHUNK, PITCH, multiply_panels
from weldnn.kernels.sequence.product import full_microtile
from weldnn.runtime import Region, Step, kernel, scratch

_BLOCK_TILES = 12


class Operands(NamedTuple):
    """Regions, and in the kernel views. All have the same batch axes before those given here."""

    dy: Any
    y: Any
    totals: Any
    queries: Any
    keys: Any
    """[panel, depth, width]"""
    values: Any
    """[panel, column, width], packed as the keys are"""
    turned_keys: Any
    """[panel, key, width]"""
    masks: Sequence[Any]


class _Scratch(NamedTuple):
    queries: Any
    dy: Any
    dqueries: Any
    means: Any
    """Of each row's gradients, by its weights."""
    weights: Any
    dscores: Any
    dkeys: Any
    """This and `dvalues` are for the whole head, and the others for a block of queries."""
    dvalues: Any


@kernel
def differentiate_attention(
    k: Kernel,
    given: Operands,
    results: tuple[View, View, View],
    own: _Scratch,
    scale: Value,
    *,
    depth: int,
    columns: int,
    tiles: tuple[Microtile, Microtile],
    formula: Expression,
    spacings: tuple[Spacing, ...],
) -> None:
    """An item is a head. The results are [query, depth], [key, depth] and [key, column]."""
    (dqueries, dkeys, dvalues), (wide, narrow), block = results, tiles, own.means.shape[0]
    (*batch, length, _), keys = dqueries.shape, dkeys.shape[-2]
    deep, broad = round_up(depth, k.lanes), round_up(columns, k.lanes)
    pitches = deep, broad, deep, 1, PITCH, PITCH, deep, broad
    own = _Scratch(*(view.with_rows_of(n) for view, n in zip(own, pitches, strict=True)))
    for matrix in own.weights, own.dscores:  # the tile at a chunk's end reads past it
        _clear(k, matrix)
    for index in k.work(*batch):
        _clear(k, own.dkeys)
        _clear(k, own.dvalues)
        for top in k.loop(0, length, block):
            rows = minimum(length - top, block)
            _clear(k, own.dqueries)
            for row in k.loop(block):
                at = *index, top + minimum(row, rows - 1)
                for c, count in k.vectors(depth):
                    own.queries[row, c].store(given.queries[*at, c].load(count) * scale)
                total = k.var(k.zeros(F32))
                for c, count in k.vectors(columns):
                    own.dy[row, c].store(dy := given.dy[*at, c].load(count))
                    total.value = fma(dy, given.y[*at, c].load(count), total.value)
                own.means[row, 0].store(reduce_lanes(total.value))

            for first in k.loop(0, keys, CHUNK):
                chunk, panel = minimum(keys - first, CHUNK), first // wide.width(k.lanes)
                for left, right, dst in (
                    (own.queries[:rows, :depth], given.keys, own.weights),
                    (own.dy[:rows, :columns], given.values, own.dscores),
                ):
                    for row, c, vector in multiply_panels(
                        k, left, right[*index, panel:], chunk, wide
                    ):
                        dst[row, c].store(vector)
                for row in k.loop(rows):
                    peak, factor = (given.totals[*index, top + row, i].scalar() for i in range(2))
                    runs = [mask[*index, top + row, first:] for mask in given.masks]
                    for c, count in k.vectors(chunk):
                        masks = load_operands(k, runs, spacings, c, count)
                        scores = compute(k, formula, [own.weights[row, c].load(), *masks], F32)
                        weights = exp_below_0(fill_tail(scores, count, -math.inf) - peak) * factor
                        excess = own.dscores[row, c].load() - own.means[row, 0].scalar()
                        own.weights[row, c].store(weights)
                        own.dscores[row, c].store(weights * excess)
                turned = given.turned_keys[*index, :, first:]
                for row, c, vector in multiply_panels(
                    k, own.dscores[:rows, :chunk], turned, depth, narrow
                ):
                    own.dqueries[row, c].store(own.dqueries[row, c].load() + vector)
                _add_turned(k, own.weights[:rows, :chunk], own.dy, own.dvalues[first:], broad, wide)
                _add_turned(
                    k, own.dscores[:rows, :chunk], own.queries, own.dkeys[first:], deep, wide
                )
            _copy(k, own.dqueries[:rows], dqueries[*index, top:], depth, scale)
        _copy(k, own.dkeys[:keys], dkeys[index], depth)
        _copy(k, own.dvalues[:keys], dvalues[index], columns)


def _add_turned(
    k: Kernel, left: View, right: View, sums: View, width: int, tile: Microtile
) -> None:
    """`sums += left.T @ right`, in whole tiles of rows."""
    terms, rows = left.shape
    for top in k.loop(0, rows, tile.pixels):
        for first, count in k.vectors(width, tile.width(k.lanes)):
            assert isinstance(count, int)
            acc = k.accumulators(tile.pixels, count // k.lanes, F32)
            for start, group in k.vectors(terms, 4):
                for term in k.each(group):
                    inputs = [left[start:, top:][term, p] for p in range(tile.pixels)]
                    multiply_row(k, inputs, right[start:, first:][term], acc)
            for p, v in acc:
                place = sums[top:, first:][p, v * k.lanes]
                place.store(place.load() + acc[p, v])


def _clear(k: Kernel, matrix: View) -> None:
    for i in k.loop(0, matrix.shape[0] * matrix.shape[1], k.lanes):
        matrix.shifted(i).store(k.zeros(F32))


def _copy(k: Kernel, src: View, dst: View, width: Index, factor: Value | None = None) -> None:
    for row in k.loop(src.shape[0]):
        for c, count in k.vectors(width):
            vector = src[row, c].load()
            dst[row, c].store(vector if factor is None else vector * factor, count)


def attention_gradient_step(
    given: Operands, results: Sequence[Region], scale: float, formula: Expression, target: Target
) -> Step:
    (*batch, length, depth), (keys, columns) = results[0].shape, results[2].shape[-2:]
    height, lanes = full_microtile(target).pixels, target.lanes
    tiles = tuple(
        Microtile(height, side.shape[-1] // lanes) for side in (given.keys, given.turned_keys)
    )
    block = round_up(ceil_div(length, ceil_div(length, _BLOCK_TILES * height)), height)
    deep, broad = round_up(depth, lanes), round_up(columns, lanes)
    shapes = [(block, width) for width in (deep, broad, deep, 1, PITCH, PITCH)]
    shapes += [(keys + height, width) for width in (deep, broad)]
    step = differentiate_attention(
        given,
        results,
        _Scratch(*(scratch(shape, FLOAT32) for shape in shapes)),
        scale,
        depth=depth,
        columns=columns,
        tiles=tiles,
        formula=formula,
        spacings=tuple(map(spacing_of, given.masks)),
    )
    return step.over(math.prod(batch), cycles=length * keys * (3 * deep + 2 * broad) / (2 * lanes))
