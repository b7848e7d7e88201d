"""The gradient of resampling, axis by axis: each input cell sums over the outputs that read it."""

import math
from collections.abc import Sequence

import numpy as np

from weldnn.core.integers import ceil_div
from weldnn.core.sampling import TapRule, Taps
from weldnn.core.sizes.symbolic import at_most
from weldnn.jit import F32, Kernel, Value, View, fma, minimum
from weldnn.kernels.movement.taps import tap_tables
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


@kernel
def sort_taps(
    k: Kernel, indices: View, given: View | None, bounds: View, sources: View, weights: View
) -> None:
    """Sort [tap, output cell] tables by input cell, in one item. See `collect_cells`."""
    taps, outputs = indices.shape
    for cell in k.loop(bounds.shape[0]):
        bounds[cell].store(0)
    for tap, output in k.grid(indices.shape):
        count = bounds[indices[tap, output].scalar()]
        count.store(count.scalar() + 1)
    for cell in k.loop(1, bounds.shape[0]):
        bounds[cell].store(bounds[cell].scalar() + bounds[cell - 1].scalar())
    # Each cell's terms are filled in from their end, which leaves its bound at their start.
    for back, taps_back in k.grid((outputs, taps)):
        tap, output = taps - 1 - taps_back, outputs - 1 - back
        bound = bounds[indices[tap, output].scalar()]
        bound.store(term := bound.scalar() - 1)
        sources[term].store(output)
        weights[term].store(given[tap, output].scalar() if given else 1.0)


_RUN = 1024  # elements in an item


def resample_gradient_steps(
    dy: Region, dx: Region, axes: Sequence[Taps | TapRule | None]
) -> list[Step]:
    """Both are dense, and `axes` are the forward pass's, of which at least one has taps."""
    steps, moving = list[Step](), [(axis, taps) for axis, taps in enumerate(axes) if taps]
    for axis, taps in moving:
        shape = (*dy.shape[:axis], dx.shape[axis], *dy.shape[axis + 1 :])
        result = dx if axis == moving[-1][0] else temporary(shape, dx.dtype)
        outer, cells, width = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        src, dst = (viewed(region, outer, region.shape[axis], width) for region in (dy, result))
        bounds, sources, weights = _by_input(taps, cells, dy.shape[axis], steps)
        step = collect_cells(src, dst, bounds, sources, weights, _RUN)
        cycles = sources.size / cells * (2 + at_most(width, _RUN) / 4)
        steps.append(step.over(outer * cells * ceil_div(width, _RUN), cycles=cycles))
        dy = result
    return steps


def _by_input(taps: Taps | TapRule, cells: int, outputs: int, steps: list[Step]) -> list[Region]:
    """The bounds, sources and weights of `collect_cells`. Steps that fill them are appended."""
    if isinstance(taps, TapRule):
        terms = taps.taps * outputs
        tables = [
            temporary([cells + 1], np.int64),
            temporary([terms], np.int64),
            temporary([terms], np.float32),
        ]
        steps.append(sort_taps(*tap_tables(taps, cells, outputs, 1, steps), *tables))
        return tables
    order = np.argsort(taps.indices, axis=None, kind="stable")
    bounds = np.searchsorted(taps.indices.ravel()[order], np.arange(cells + 1))
    weights = np.ones(len(order)) if taps.weights is None else taps.weights.ravel()[order]
    sources = order // taps.indices.shape[1]
    return [*map(constant, (bounds, sources, weights.astype(np.float32)))]
