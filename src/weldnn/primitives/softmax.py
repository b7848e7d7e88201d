"""Cuts softmax into work items."""

import math

from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.kernels.softmax import softmax_columns, softmax_rows
from weldnn.runtime import Region, Step
from weldnn.runtime.regions import merge_axes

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
