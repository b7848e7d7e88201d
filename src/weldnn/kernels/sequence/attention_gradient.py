"""The gradient of attention, which recomputes each block of weights from the rows' totals.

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
    """Regions, or in the kernel views. Each has the same batch axes, then those given here."""

    dy: Any
    y: Any
    totals: Any
    queries: Any
    keys: Any
    """[panel, depth, width]"""
    values: Any
    """[panel, column, width], packed as the keys are"""
    transposed_keys: Any
    """The keys, transposed, as [panel, key, width]."""
    masks: Sequence[Any]


class _Scratch(NamedTuple):
    queries: Any
    dy: Any
    dqueries: Any
    means: Any
    """For each row, the mean of the weights' gradients, weighted by the weights."""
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
    tmp: _Scratch,
    scale: Value,
    *,
    depth: int,
    columns: int,
    tiles: tuple[Microtile, Microtile],
    formula: Expression,
    spacings: tuple[Spacing, ...],
) -> None:
    """An item is a head. The results are [query, depth], [key, depth] and [key, column]."""
    (dqueries, dkeys, dvalues), (wide, narrow), block = results, tiles, tmp.means.shape[0]
    (*batch, length, _), keys = dqueries.shape, dkeys.shape[-2]
    key_pitch, value_pitch = round_up(depth, k.lanes), round_up(columns, k.lanes)
    pitches = key_pitch, value_pitch, key_pitch, 1, PITCH, PITCH, key_pitch, value_pitch
    tmp = _Scratch(*(view.with_rows_of(n) for view, n in zip(tmp, pitches, strict=True)))
    for matrix in tmp.weights, tmp.dscores:  # the last microtile reads past a chunk's end
        _clear(k, matrix)
    for index in k.work(*batch):
        _clear(k, tmp.dkeys)
        _clear(k, tmp.dvalues)
        for top in k.loop(0, length, block):
            rows = minimum(length - top, block)
            _clear(k, tmp.dqueries)
            for row in k.loop(block):
                at = *index, top + minimum(row, rows - 1)
                for c, count in k.vectors(depth):
                    tmp.queries[row, c].store(given.queries[*at, c].load(count) * scale)
                total = k.var(k.zeros(F32))
                for c, count in k.vectors(columns):
                    tmp.dy[row, c].store(dy := given.dy[*at, c].load(count))
                    total.value = fma(dy, given.y[*at, c].load(count), total.value)
                tmp.means[row, 0].store(reduce_lanes(total.value))

            for first in k.loop(0, keys, CHUNK):
                chunk, panel = minimum(keys - first, CHUNK), first // wide.width(k.lanes)
                for left, right, dst in (
                    (tmp.queries[:rows, :depth], given.keys, tmp.weights),
                    (tmp.dy[:rows, :columns], given.values, tmp.dscores),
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
                        scores = compute(k, formula, [tmp.weights[row, c].load(), *masks], F32)
                        weights = exp_below_0(fill_tail(scores, count, -math.inf) - peak) * factor
                        excess = tmp.dscores[row, c].load() - tmp.means[row, 0].scalar()
                        tmp.weights[row, c].store(weights)
                        tmp.dscores[row, c].store(weights * excess)
                transposed = given.transposed_keys[*index, :, first:]
                for row, c, vector in multiply_panels(
                    k, tmp.dscores[:rows, :chunk], transposed, depth, narrow
                ):
                    tmp.dqueries[row, c].store(tmp.dqueries[row, c].load() + vector)
                _add_transposed(k, tmp.weights[:rows, :chunk], tmp.dy, tmp.dvalues[first:], wide)
                _add_transposed(k, tmp.dscores[:rows, :chunk], tmp.queries, tmp.dkeys[first:], wide)
            _copy(k, tmp.dqueries[:rows], dqueries[*index, top:], depth, scale)
        _copy(k, tmp.dkeys[:keys], dkeys[index], depth)
        _copy(k, tmp.dvalues[:keys], dvalues[index], columns)


def _add_transposed(k: Kernel, left: View, right: View, sums: View, tile: Microtile) -> None:
    """`sums += left.T @ right`, in whole microtiles of rows. The rows of `sums` are dense."""
    terms, rows = left.shape
    for top in k.loop(0, rows, tile.pixels):
        for first, count in k.vectors(sums.strides[0], tile.width(k.lanes)):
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
        Microtile(height, side.shape[-1] // lanes) for side in (given.keys, given.transposed_keys)
    )
    block = round_up(ceil_div(length, ceil_div(length, _BLOCK_TILES * height)), height)
    key_pitch, value_pitch = round_up(depth, lanes), round_up(columns, lanes)
    shapes = [(block, width) for width in (key_pitch, value_pitch, key_pitch, 1, PITCH, PITCH)]
    shapes += [(keys + height, width) for width in (key_pitch, value_pitch)]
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
    cycles = length * keys * (3 * key_pitch + 2 * value_pitch) / (2 * lanes)
    return step.over(math.prod(batch), cycles=cycles)
