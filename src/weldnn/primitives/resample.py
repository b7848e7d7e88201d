"""Cuts resampling into passes and work items."""

import math
from collections.abc import Sequence

import numpy as np

from weldnn.core.integers import ceil_div
from weldnn.core.sampling import Taps
from weldnn.kernels.resample import resample_rows
from weldnn.runtime import Region, Step, constant, temporary

_BLOCK = 4096  # elements in an item
_MOST_TERMS = 16  # each takes a register for its weight


def resample_steps(src: Region, dst: Region, axes: Sequence[Taps | None]) -> list[Step]:
    """The last axis is adjacent on both sides."""
    axes = list(axes)
    if src.rank == 1:
        src, dst, axes = src.new_axis(0), dst.new_axis(0), [None, *axes]
    steps = []
    while len(first := _first_pass(src, dst, axes)) < sum(map(bool, axes)):
        between = temporary([(dst if a in first else src).shape[a] for a in range(src.rank)])
        steps.append(_step(src, between, [t if a in first else None for a, t in enumerate(axes)]))
        src, axes = between, [None if a in first else t for a, t in enumerate(axes)]
    return [*steps, _step(src, dst, axes)]


def _first_pass(src: Region, dst: Region, axes: Sequence[Taps | None]) -> list[int]:
    """Gathering along the last axis is slow, so it is done where there are fewer rows."""
    moving = [axis for axis, taps in enumerate(axes) if taps]
    if axes[-1] and len(moving) > 1:
        rows, new_rows = (math.prod(region.shape[:-1]) for region in (src, dst))
        if 1.5 * rows <= new_rows:
            return moving[-1:]
        if any(_count(taps) > 1 for taps in axes):
            moving.pop()
    while math.prod(_count(axes[axis]) for axis in moving) > _MOST_TERMS:
        moving.pop()
    return moving


def _step(src: Region, dst: Region, axes: Sequence[Taps | None]) -> Step:
    *outer, height, width = dst.shape
    rows, counts = min(height, ceil_div(_BLOCK, width)), tuple(map(_count, axes))
    tables = [taps and _table(taps, step) for taps, step in zip(axes, src.strides, strict=True)]
    step = resample_rows(src, dst, tables, rows, taps=counts)
    cycles = rows * width * math.prod(counts) * (2 if axes[-1] else 0.25)
    return step.over(math.prod(outer) * ceil_div(height, rows), cycles=cycles)


def _table(taps: Taps, stride: int) -> tuple[Region, Region | None]:
    offsets = constant(np.array(taps.indices.T * stride, np.int64, order="C"))
    if taps.weights is None:
        return offsets, None
    return offsets, constant(np.array(taps.weights.T, np.float32, order="C"))


def _count(taps: Taps | None) -> int:
    return taps.indices.shape[1] if taps else 1
