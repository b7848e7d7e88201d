"""Cuts the gradient of resampling into passes, one for each axis that changes."""

import math
from collections.abc import Sequence

import numpy as np

from weldnn.core.integers import ceil_div
from weldnn.core.sampling import Taps
from weldnn.kernels.resample_gradient import collect_cells
from weldnn.primitives.schedule import viewed
from weldnn.runtime import Region, Step, constant, temporary

_RUN = 1024  # elements in an item


def resample_gradient_steps(dy: Region, dx: Region, axes: Sequence[Taps | None]) -> list[Step]:
    """Both are dense, and `axes` are the forward pass's, of which at least one has taps."""
    steps, moving = [], [(axis, taps) for axis, taps in enumerate(axes) if taps]
    for axis, taps in moving:
        shape = (*dy.shape[:axis], dx.shape[axis], *dy.shape[axis + 1 :])
        result = dx if axis == moving[-1][0] else temporary(shape)
        outer, cells, width = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        src, dst = (viewed(region, outer, region.shape[axis], width) for region in (dy, result))
        step = collect_cells(src, dst, *_by_input(taps, cells), _RUN)
        cycles = taps.indices.size / cells * (2 + min(width, _RUN) / 4)
        steps.append(step.over(outer * cells * ceil_div(width, _RUN), cycles=cycles))
        dy = result
    return steps


def _by_input(taps: Taps, cells: int) -> list[Region]:
    """The table turned around, as `collect_cells` reads it."""
    order = np.argsort(taps.indices, axis=None, kind="stable")
    bounds = np.searchsorted(taps.indices.ravel()[order], np.arange(cells + 1))
    weights = np.ones(len(order)) if taps.weights is None else taps.weights.ravel()[order]
    sources = order // taps.indices.shape[1]
    return [*map(constant, (bounds, sources, weights.astype(np.float32)))]
