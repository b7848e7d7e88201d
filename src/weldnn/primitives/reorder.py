"""Copies from one layout to another."""

import math

from weldnn.core.expression import Operand
from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.kernels.elementwise import WIDEST_SPACING
from weldnn.kernels.reorder import copy_elements, copy_transposed, deinterleave, interleave
from weldnn.primitives.elementwise import elementwise_steps, in_memory_order
from weldnn.runtime import Region, Step

_SQUARE = 64  # both sides of so large a square stay in L1
_RUN = 1024


def reorder_steps(src: Region, dst: Region, target: Target) -> list[Step]:
    """Copy `src`, broadcast to the shape of `dst`. Both may have any strides."""
    if not dst.size:
        return []
    dst, src = in_memory_order(dst, src)
    if dst.strides[-1] != 1:
        return [copy_elements(src, dst).over(dst.size, cycles=3)]
    if src.strides[-1] not in {0, 1} and 1 in src.strides:
        axis = src.strides.index(1)
        return [_transposing(src.move_axis(axis, -2), dst.move_axis(axis, -2), target)]
    return elementwise_steps(Operand(0), [src], dst)


def _transposing(src: Region, dst: Region, target: Target) -> Step:
    *outer, height, width = dst.shape
    if width <= WIDEST_SPACING < height and dst.strides[-2] == width:
        step = interleave(src.move_axis(-1, -2), dst.move_axis(-1, -2), _RUN, ways=width)
        return _over_runs(step, math.prod(outer), width, height)
    if height <= (spacing := src.strides[-1]) <= WIDEST_SPACING < width:
        step = deinterleave(src, dst, _RUN, ways=height, spacing=spacing)
        return _over_runs(step, math.prod(outer), height, width)
    rows, columns = min(height, target.lanes), min(width, target.lanes)
    squares = ((height + _SQUARE - rows) // _SQUARE) * ((width + _SQUARE - columns) // _SQUARE)
    step = copy_transposed(src, dst, _SQUARE, rows=rows, columns=columns)
    return step.over(math.prod(outer) * squares, cycles=height * width / squares)


def _over_runs(step: Step, planes: int, ways: int, cells: int) -> Step:
    return step.over(planes * ceil_div(cells, _RUN), cycles=10 + ways * min(cells, _RUN) / 4)
