"""The places of the best elements along an axis: TopK, ArgMax and ArgMin, and a max pool's."""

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
from weldnn.kernels.indexing.ordering import Lists, best_first, sort_key, worst_key
from weldnn.runtime import Region, Step, kernel


@kernel
def top_of_rows(k: Kernel, src: View, dst: View, lists: Lists, *, largest: bool) -> None:
    """An item is a row. NaN counts as the largest number."""
    key, wanted = partial(sort_key, largest=largest, nan_first=largest), dst.shape[1]
    assert isinstance(wanted, Value)
    for (row,) in k.work(src.shape[0]):
        places = best_first(k, src[row], key, wanted, worst_key(src.element), lists)
        for i, count in k.vectors(wanted):
            dst[row, i].store(places[i].load(), count)


def top_step(src: Region, dst: Region, target: Target, *, largest: bool) -> Step:
    """Both are matrices with adjacent rows."""
    rows, size = src.shape
    step = top_of_rows(src, dst, Lists.of(size, src.dtype, target), largest=largest)
    return step.over(rows, cycles=100 + size + 50 * dst.shape[1])


class _Leaders:
    """Each lane's best key so far, and its place. NaN beats every number."""

    def __init__(self, k: Kernel, src: View, *, largest: bool, last: bool) -> None:
        self.keys, self.places = k.var(worst_key(src.element).splat(k.lanes)), k.var(k.zeros(I64))
        self._largest, self._last = largest, last

    def meet(self, x: Value, places: Value, count: Index) -> None:
        keys, best = sort_key(x, largest=self._largest, nan_first=True), self.keys.value
        wins = among_first(keys <= best if self._last else keys < best, count)
        self.keys.value = select(wins, keys, best)
        self.places.value = select(wins, places, self.places.value)


@kernel
def best_of_rows(k: Kernel, src: View, dst: View, *, largest: bool, last: bool) -> None:
    """An item is a row."""
    for (row,) in k.work(src.shape[0]):
        leaders = _Leaders(k, src, largest=largest, last=last)
        for i, count in k.vectors(src.shape[1]):
            leaders.meet(src[row, i].load(count), lane_numbers(k) + i, count)
        leads = leaders.keys.value.equals(reduce_lanes(leaders.keys.value, minimum))
        places = select(leads, leaders.places.value, 0 if last else src.shape[1])
        dst[row].store(reduce_lanes(places, maximum if last else minimum))


@kernel
def best_of_columns(k: Kernel, src: View, dst: View, *, largest: bool, last: bool) -> None:
    """An item is a vector of columns."""
    planes, height, width = src.shape
    for plane, block in k.work(planes, (width + k.lanes - 1) // k.lanes):
        first = block * k.lanes
        for _, count in k.vectors(minimum(width - first, k.lanes)):
            leaders = _Leaders(k, src, largest=largest, last=last)
            for row in k.loop(height):
                leaders.meet(src[plane, row, first].load(count), row, k.lanes)
            dst[plane, first].store(leaders.places.value, count)


def best_step(src: Region, dst: Region, target: Target, *, largest: bool, last: bool) -> Step:
    """Along the middle one of three axes, which has size 1 in `dst`."""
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
    places: View,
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
            place = k.var(constant(-1).splat(k.lanes))
            for at in each_cell(k, cells):
                x = src[image, *at, c].load(count)
                beats = (x > peak.value) | x.is_nan() & ~peak.value.is_nan()
                wins, cell = beats | (place.value < 0), sum(map(Value.__mul__, at, pitches))
                peak.value = select(wins, x, peak.value)
                place.value = select(wins, cell, place.value)
            planes = lane_numbers(k) + (image * channels + c)
            peaks[image, *position, c].store(peak.value, count)
            places[image, *position, c].store(planes * plane + place.value, count)


def window_step(
    src: Region, peaks: Region, places: Region, window: Window, pitches: tuple[int, ...]
) -> Step:
    """Images are channels-last. `pitches` number the cells of one channel."""
    step = best_of_windows(
        src,
        peaks,
        places,
        pool_axes(window),
        pitches,
        math.prod(window.size),
        dilation=window.dilation,
        lowest=lowest(src.dtype),
    )
    channels = src.shape[-1]
    return step.over(peaks.size // channels, cycles=typical_cells(window) * (10 + channels))
