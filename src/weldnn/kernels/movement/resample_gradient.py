"""The gradient of resampling, axis by axis: each input cell sums over the outputs that read it."""

import math
from collections.abc import Sequence

import numpy as np

from weldnn.core.integers import ceil_div
from weldnn.core.sampling import Taps
from weldnn.jit import F32, Kernel, Value, View, fma, minimum
from weldnn.runtime import Region, Step, constant, kernel, temporary
from weldnn.runtime.regions import viewed


@kernel
def collect_cells(
    k: Kernel, dy: View, dx: View, bounds: View, sources: View, weights: View, run: Value
) -> None:
    """An item is a run of one cell's elements.

    dy, dx:           [outer, cell, element]
    sources, weights: [term]. Cell i has the terms from `bounds[i]` up to `bounds[i + 1]`.
    """
    *cells, width = dx.shape
    for outer, cell, number in k.work(*cells, (width + run - 1) // run):
        first, end, left = bounds[cell].scalar(), bounds[cell + 1].scalar(), number * run
        for i, count in k.vectors(minimum(width - left, run)):
            total = k.var(k.zeros(F32))
            for term in k.loop(first, end):
                gradient = dy[outer, sources[term].scalar(), left + i].load(count)
                total.value = fma(gradient, weights[term].broadcast(), total.value)
            dx[outer, cell, left + i].store(total.value, count)


_RUN = 1024  # elements in an item


def resample_gradient_steps(dy: Region, dx: Region, axes: Sequence[Taps | None]) -> list[Step]:
    """Both are dense, and `axes` are the forward pass's, of which at least one has taps."""
    steps, moving = [], [(axis, taps) for axis, taps in enumerate(axes) if taps]
    for axis, taps in moving:
        shape = (*dy.shape[:axis], dx.shape[axis], *dy.shape[axis + 1 :])
        result = dx if axis == moving[-1][0] else temporary(shape, dx.dtype)
        outer, cells, width = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        src, dst = (viewed(region, outer, region.shape[axis], width) for region in (dy, result))
        step = collect_cells(src, dst, *_by_input(taps, cells), _RUN)
        cycles = taps.indices.size / cells * (2 + min(width, _RUN) / 4)
        steps.append(step.over(outer * cells * ceil_div(width, _RUN), cycles=cycles))
        dy = result
    return steps


def _by_input(taps: Taps, cells: int) -> list[Region]:
    """The taps sorted by input cell: the bounds, sources and weights of `collect_cells`."""
    order = np.argsort(taps.indices, axis=None, kind="stable")
    bounds = np.searchsorted(taps.indices.ravel()[order], np.arange(cells + 1))
    weights = np.ones(len(order)) if taps.weights is None else taps.weights.ravel()[order]
    sources = order // taps.indices.shape[1]
    return [*map(constant, (bounds, sources, weights.astype(np.float32)))]
