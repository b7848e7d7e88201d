"""Copies from one layout to another."""

import math

from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.kernels.reorder import copy_elements, copy_runs, copy_transposed
from weldnn.runtime import Region, Step
from weldnn.runtime.regions import merge_axes

_RUN = 4096
_SQUARE = 64  # both sides of so large a square stay in L1


def reorder_steps(src: Region, dst: Region, target: Target) -> list[Step]:
    """Copy `src`, broadcast to the shape of `dst`. Both may have any strides."""
    if not dst.size:
        return []
    order = sorted(range(dst.rank), key=lambda axis: -abs(dst.strides[axis]))
    src, dst = merge_axes(src.broadcast_to(dst.shape).transpose(*order), dst.transpose(*order))
    if dst.strides[-1] != 1:
        return [copy_elements(src, dst).over(dst.size, cycles=3)]
    step = src.strides[-1]
    if step not in {0, 1} and 1 in src.strides:
        axis = src.strides.index(1)
        return [_transposing(src.move_axis(axis, -2), dst.move_axis(axis, -2), target)]
    length = dst.shape[-1]
    copy = copy_runs(src, dst, _RUN, gathers=step not in {0, 1}, repeats=step == 0)
    items = dst.size // length * ceil_div(length, _RUN)
    return [copy.over(items, cycles=10 + min(length, _RUN) / 2)]


def _transposing(src: Region, dst: Region, target: Target) -> Step:
    *outer, height, width = dst.shape
    rows, columns = min(height, target.lanes), min(width, target.lanes)
    squares = ((height + _SQUARE - rows) // _SQUARE) * ((width + _SQUARE - columns) // _SQUARE)
    step = copy_transposed(src, dst, _SQUARE, rows=rows, columns=columns)
    return step.over(math.prod(outer) * squares, cycles=height * width / squares)
