"""Cumulative sums, and NonZero, which uses them to find where each block's results start."""

import numpy as np

from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.jit import F64, Kernel, Type, Value, View, constant, minimum, shuffle
from weldnn.jit.kernel import unravel
from weldnn.jit.vectors import count_lanes
from weldnn.kernels.indexing.lanes import true_lanes
from weldnn.runtime import Region, Step, kernel, temporary

_BLOCK = 4096  # elements in an item


def _summed_as(element: Type) -> Type:
    return F64 if element.is_float else element


def _shifted_up(vector: Value, distance: int) -> Value:
    lanes = vector.type.lanes
    return shuffle(vector, [i - distance if i >= distance else lanes for i in range(lanes)])


@kernel
def sum_along_rows(k: Kernel, src: View, dst: View, *, exclusive: bool) -> None:
    """An item is a row. A vector is summed in steps of doubling distance."""
    wide = _summed_as(src.element)
    for (row,) in k.work(src.shape[0]):
        carried = k.var(constant(0, wide))
        for i, count in k.vectors(src.shape[1]):
            sums = src[row, i].load(count).to(wide)
            for level in range(k.lanes.bit_length() - 1):
                sums += _shifted_up(sums, 1 << level)
            result = (_shifted_up(sums, 1) if exclusive else sums) + carried.value
            dst[row, i].store(result.to(dst.element), count)
            carried.value += sums.lane(k.lanes - 1)


@kernel
def sum_down_columns(k: Kernel, src: View, dst: View, *, exclusive: bool) -> None:
    """An item is a vector of columns."""
    (planes, height, width), wide = src.shape, _summed_as(src.element)
    for plane, block in k.work(planes, (width + k.lanes - 1) // k.lanes):
        first = block * k.lanes
        for _, count in k.vectors(minimum(width - first, k.lanes)):
            total = k.var(k.zeros(wide))
            for row in k.loop(height):
                before = total.value
                total.value += src[plane, row, first].load(count).to(wide)
                result = before if exclusive else total.value
                dst[plane, row, first].store(result.to(dst.element), count)


def running_sum_step(src: Region, dst: Region, target: Target, *, exclusive: bool) -> Step:
    """The cumulative sum along the middle one of three axes."""
    planes, size, width = src.shape
    if width == 1:
        step = sum_along_rows(src[:, :, 0], dst[:, :, 0], exclusive=exclusive)
        return step.over(planes, cycles=20 + size)
    step = sum_down_columns(src, dst, exclusive=exclusive)
    return step.over(planes * ceil_div(width, target.lanes), cycles=10 + 6 * size)


@kernel
def count_true(k: Kernel, mask: View, counts: View) -> None:
    """An item is a block."""
    for (block,) in k.work(counts.shape[0]):
        part, total = mask[block * _BLOCK :], k.var(0)
        for i, count in k.vectors(minimum(part.shape[0], _BLOCK)):
            total.value += count_lanes(part[i].load(count).differs(0))
        counts[block].store(total.value)


@kernel
def list_true(
    k: Kernel, mask: View, starts: View, dst: View, length: View, shape: tuple[Value, ...]
) -> None:
    """An item is a block. Coordinates need divisions, so they are found only once for each row."""
    for (block,) in k.work(starts.shape[0]):
        part, column = mask[block * _BLOCK :], k.var(starts[block].scalar())
        row, row_start = [k.var(0) for _ in shape[:-1]], k.var(0)
        for i, count in k.vectors(minimum(part.shape[0], _BLOCK)):
            for lane in true_lanes(k, part[i].load(count).differs(0)):
                cell = block * _BLOCK + i + lane
                with k.when(cell - row_start.value >= shape[-1]):
                    *outer, last = unravel(cell, shape)
                    row_start.value = cell - last
                    for coordinate, number in zip(row, outer, strict=True):
                        coordinate.value = number
                for axis, number in enumerate([*(c.value for c in row), cell - row_start.value]):
                    dst[axis, column.value].store(number)
                column.value += 1
        with k.when((block + 1).equals(starts.shape[0])):
            length.store(column.value)


def nonzero_steps(mask: Region, shape: tuple[int, ...], dst: Region, length: Region) -> list[Step]:
    """`mask` is flat, adjacent and not empty."""
    blocks = ceil_div(mask.size, _BLOCK)
    counts, starts = temporary((1, blocks), np.int64), temporary((1, blocks), np.int64)
    return [
        count_true(mask, counts[0]).over(blocks, cycles=_BLOCK / 8),
        sum_along_rows(counts, starts, exclusive=True),
        list_true(mask, starts[0], dst, length, shape).over(blocks, cycles=_BLOCK),
    ]
