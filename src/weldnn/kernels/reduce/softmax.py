"""Softmax and its logarithm. Each item stays in cache for its three passes."""

import math
from collections.abc import Iterable

from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.jit import F32, F64, Index, Kernel, View, constant, maximum, minimum, reduce_lanes
from weldnn.jit.functions import exp_below_88
from weldnn.jit.special import exp, log
from weldnn.jit.vectors import fill_tail
from weldnn.runtime import Region, Step, kernel
from weldnn.runtime.regions import merge_axes


@kernel
def softmax_rows(k: Kernel, src: View, dst: View, *, logarithm: bool) -> None:
    """An item is a row, along the last axis."""
    for index in k.work(*dst.shape[:-1]):
        _softmax(k, src[index], dst[index], None, logarithm)


@kernel
def softmax_columns(k: Kernel, src: View, dst: View, *, logarithm: bool) -> None:
    """An item is a vector of columns, along the last axis but one."""
    *outer, _, width = dst.shape
    for *index, block in k.work(*outer, (width + k.lanes - 1) // k.lanes):
        first = block * k.lanes
        for _, count in k.vectors(minimum(width - first, k.lanes)):
            _softmax(k, src[*index, :, first:], dst[*index, :, first:], count, logarithm)


def _softmax(k: Kernel, src: View, dst: View, columns: Index | None, logarithm: bool) -> None:
    """Along the first axis: of one row, or of a vector of `columns` side by side.

    The maximum ignores a NaN, but the total carries it to every result.
    """
    across_lanes = columns is None

    def vectors() -> Iterable[tuple[View, View, Index]]:
        if columns is None:
            return ((src[i], dst[i], count) for i, count in k.vectors(dst.shape[0]))
        return ((src[i], dst[i], columns) for i in k.loop(dst.shape[0]))

    highest, total = k.var(constant(-math.inf, F32.times(k.lanes))), k.var(k.zeros(F64))
    for source, _, count in vectors():
        highest.value = maximum(highest.value, fill_tail(source.load(count), count, -math.inf))
    peak = reduce_lanes(highest.value, maximum) if across_lanes else highest.value
    for source, target, count in vectors():
        weights = (exp_below_88 if logarithm else exp)(source.load(count) - peak)
        total.value += fill_tail(weights, count, 0.0).to(F64)
        if not logarithm:
            target.store(weights, count)
    exact = reduce_lanes(total.value) if across_lanes else total.value
    whole = exact.to(F32)
    # For a sum near 1, the best score's result is as small as the sum's rounding, so add that back.
    factor = log(whole) + (exact - whole.to(F64)).to(F32) / whole if logarithm else 1.0 / whole
    for source, target, count in vectors():
        if logarithm:
            target.store(source.load(count) - peak - factor, count)
        else:
            target.store(target.load(count) * factor, count)


_VECTOR_CYCLES = 12


def softmax_step(src: Region, dst: Region, axis: int, target: Target, *, logarithm: bool) -> Step:
    """The last axis is adjacent on both sides."""
    size, wholes = dst.shape[axis], [region.move_axis(axis, 0) for region in (src, dst)]
    others = merge_axes(*(region[0] for region in wholes))
    src, dst = (
        rest.restrided((*rest.shape, size), (*rest.strides, whole.strides[0]))
        for rest, whole in zip(others, wholes, strict=True)
    )
    *outer, width = others[1].shape
    if src.has_adjacent_last_axis and dst.has_adjacent_last_axis:
        step = softmax_rows(src, dst, logarithm=logarithm)
        return step.over(dst.size // size, cycles=50 + _VECTOR_CYCLES * size / target.lanes)
    step = softmax_columns(src.move_axis(-1, -2), dst.move_axis(-1, -2), logarithm=logarithm)
    items = math.prod(outer) * ceil_div(width, target.lanes)
    return step.over(items, cycles=20 + _VECTOR_CYCLES * size)
