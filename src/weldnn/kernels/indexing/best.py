"""The indices of the largest or smallest elements: TopK, ArgMax, ArgMin, and max pooling's."""

import math
from functools import partial

from weldnn.core.dtype import lowest
from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.jit import (
    I64,
    Index,
    Kernel,
    Value,
    View,
    constant,
    maximum,
    minimum,
    reduce_lanes,
    select,
)
from weldnn.kernels.common.pooling import (
    PoolAxis,
    cells_inside,
    each_cell,
    pool_axes,
    typical_cells,
)
from weldnn.kernels.indexing.lanes import among_first, lane_numbers
from weldnn.kernels.indexing.ordering import SortBuffers, best_first, sort_key, worst_key
from weldnn.runtime import Region, Step, kernel


@kernel
def top_of_rows(k: Kernel, src: View, dst: View, buffers: SortBuffers, *, largest: bool) -> None:
    """An item is a row. NaN counts as the largest number."""
    key, wanted = partial(sort_key, largest=largest, nan_first=largest), dst.shape[1]
    assert isinstance(wanted, Value)
    for (row,) in k.work(src.shape[0]):
        indices = best_first(k, src[row], key, wanted, worst_key(src.element), buffers)
        for i, count in k.vectors(wanted):
            dst[row, i].store(indices[i].load(), count)


def top_step(src: Region, dst: Region, target: Target, *, largest: bool) -> Step:
    """TopK's indices. Both regions are matrices with an adjacent last axis."""
    rows, size = src.shape
    step = top_of_rows(src, dst, SortBuffers.of(size, src.dtype, target), largest=largest)
    return step.over(rows, cycles=100 + size + 50 * dst.shape[1])


class _RunningBest:
    """Each lane's best key so far, and its index. NaN beats every number."""

    def __init__(self, k: Kernel, src: View, *, largest: bool, last: bool) -> None:
        self.keys, self.indices = k.var(worst_key(src.element).splat(k.lanes)), k.var(k.zeros(I64))
        self._largest, self._last = largest, last

    def update(self, x: Value, indices: Value, count: Index) -> None:
        keys, best = sort_key(x, largest=self._largest, nan_first=True), self.keys.value
        wins = among_first(keys <= best if self._last else keys < best, count)
        self.keys.value = select(wins, keys, best)
        self.indices.value = select(wins, indices, self.indices.value)


@kernel
def best_of_rows(k: Kernel, src: View, dst: View, *, largest: bool, last: bool) -> None:
    """An item is a row."""
    for (row,) in k.work(src.shape[0]):
        running = _RunningBest(k, src, largest=largest, last=last)
        for i, count in k.vectors(src.shape[1]):
            running.update(src[row, i].load(count), lane_numbers(k) + i, count)
        is_best = running.keys.value.equals(reduce_lanes(running.keys.value, minimum))
        indices = select(is_best, running.indices.value, 0 if last else src.shape[1])
        dst[row].store(reduce_lanes(indices, maximum if last else minimum))


@kernel
def best_of_columns(k: Kernel, src: View, dst: View, *, largest: bool, last: bool) -> None:
    """An item is a vector of columns."""
    planes, height, width = src.shape
    for plane, block in k.work(planes, (width + k.lanes - 1) // k.lanes):
        first = block * k.lanes
        for _, count in k.vectors(minimum(width - first, k.lanes)):
            running = _RunningBest(k, src, largest=largest, last=last)
            for row in k.loop(height):
                running.update(src[plane, row, first].load(count), row, k.lanes)
            dst[plane, first].store(running.indices.value, count)


def best_step(src: Region, dst: Region, target: Target, *, largest: bool, last: bool) -> Step:
    """ArgMax or ArgMin along the middle one of three axes, which has size 1 in `dst`."""
    planes, size, width = src.shape
    if width == 1:
        step = best_of_rows(src[:, :, 0], dst[:, 0, 0], largest=largest, last=last)
        return step.over(planes, cycles=30 + 5 * size / target.lanes)
    step = best_of_columns(src, dst[:, 0], largest=largest, last=last)
    return step.over(planes * ceil_div(width, target.lanes), cycles=10 + 5 * size)


@kernel
def best_of_windows(
    k: Kernel,
    src: View,
    peaks: View,
    indices: View,
    axes: tuple[PoolAxis, ...],
    pitches: tuple[Value, ...],
    plane: Value,
    *,
    dilation: tuple[int, ...],
    lowest: float,
) -> None:
    """An item is one output pixel."""
    channels = src.shape[-1]
    for image, *position in k.work(*peaks.shape[:-1]):
        cells = cells_inside(position, axes, dilation)
        for c, count in k.vectors(channels):
            peak = k.var(constant(lowest, src.element).splat(k.lanes))
            index = k.var(constant(-1).splat(k.lanes))
            for at in each_cell(k, cells):
                x = src[image, *at, c].load(count)
                beats = (x > peak.value) | x.is_nan() & ~peak.value.is_nan()
                wins, cell = beats | (index.value < 0), sum(map(Value.__mul__, at, pitches))
                peak.value = select(wins, x, peak.value)
                index.value = select(wins, cell, index.value)
            planes = lane_numbers(k) + (image * channels + c)
            peaks[image, *position, c].store(peak.value, count)
            indices[image, *position, c].store(planes * plane + index.value, count)


def window_step(
    src: Region, peaks: Region, indices: Region, window: Window, pitches: tuple[int, ...]
) -> Step:
    """A channels-last max pool with indices. `pitches` are the indices' strides in a channel."""
    step = best_of_windows(
        src,
        peaks,
        indices,
        pool_axes(window),
        pitches,
        math.prod(window.size),
        dilation=window.dilation,
        lowest=lowest(src.dtype),
    )
    channels = src.shape[-1]
    return step.over(peaks.size // channels, cycles=typical_cells(window) * (10 + channels))
