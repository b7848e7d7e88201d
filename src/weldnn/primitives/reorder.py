"""Copies from one layout to another."""

import math

from weldnn.core.expression import Operand
from weldnn.core.target import Target
from weldnn.kernels.reorder import copy_elements, copy_transposed
from weldnn.primitives.elementwise import elementwise_steps, in_memory_order
from weldnn.runtime import Region, Step

_SQUARE = 64  # both sides of so large a square stay in L1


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
    rows, columns = min(height, target.lanes), min(width, target.lanes)
    squares = ((height + _SQUARE - rows) // _SQUARE) * ((width + _SQUARE - columns) // _SQUARE)
    step = copy_transposed(src, dst, _SQUARE, rows=rows, columns=columns)
    return step.over(math.prod(outer) * squares, cycles=height * width / squares)
