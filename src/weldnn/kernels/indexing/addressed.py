"""Gathering and scattering, with every index checked.

All operands are viewed with one shape. The indexed tensor has stride 0 along the axes that only the
indices have, and each index then adds its value times the stride of the axis that it selects on.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from weldnn.core.expression import Expression, Operand
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import at_most, known
from weldnn.jit import I64, Index, Kernel, Value, View, maximum, minimum, reduce_lanes, select
from weldnn.jit.vectors import any_lane
from weldnn.kernels.common.formula import compute
from weldnn.kernels.indexing.lanes import lane_numbers
from weldnn.kernels.pointwise.elementwise import Spacing, load_operands, spacing_of
from weldnn.runtime import Region, Step, kernel
from weldnn.runtime.regions import merge_axes

_BLOCK = 2048  # elements in an item


class IndexedAxis(NamedTuple):
    """An axis that an index selects on."""

    size: Index
    stride: Index
    wrap: Index
    """What is added to a negative index."""


class Lookup(NamedTuple):
    """The indices, their axes and the fault words: regions in a step, and views in a kernel."""

    indices: tuple[Any, ...]
    axes: tuple[IndexedAxis, ...]
    fault: Any

    def offset(self, k: Kernel, indices: Sequence[Value]) -> Index:
        """The offset that scalar or vector indices select. A bad one is reported and taken as 0."""
        total: Index = 0
        for index, axis in zip((index.to(I64) for index in indices), self.axes, strict=True):
            cell = select(index < 0, index + axis.wrap, index)
            fits = cell.within(axis.size)
            with k.when(any_lane(~fits)):
                self.fault[0].store(1)
                self.fault[1].store(reduce_lanes(select(fits, -(2**63), index), maximum))
            total += select(fits, cell, 0) * axis.stride
        return total

    def offsets(
        self, k: Kernel, at: Sequence[Any], spacings: Sequence[Spacing], start: Index, count: Index
    ) -> Index:
        """The offsets for `count` indices of the row `at`, from `start` on."""
        runs = [indices[*at] for indices in self.indices]
        return self.offset(k, load_operands(k, runs, spacings, start, count))


@kernel
def gather(
    k: Kernel,
    src: View,
    lookup: Lookup,
    dst: View,
    block: tuple[Value, Value],
    *,
    spacings: tuple[Spacing, ...] | None,
) -> None:
    """An item is a block of the last two axes. Without `spacings`, each row is copied whole."""
    *outer, height, width = dst.shape
    rows, run = block
    for *index, down, across in k.work(
        *outer, (height + rows - 1) // rows, (width + run - 1) // run
    ):
        for row in k.loop(down * rows, minimum((down + 1) * rows, height)):
            at: Any = (*index, row, slice(across * run, None))
            source, target = src[at], dst[at]
            if spacings is None:
                source = source.shifted(lookup.offset(k, [i[at].scalar() for i in lookup.indices]))
            for i, count in k.vectors(minimum(target.shape[0], run)):
                if spacings is None:
                    target[i].store(source[i].load(count), count)
                else:
                    steps = lane_numbers(k) * source.strides[0]
                    offsets = steps + lookup.offsets(k, at, spacings, i, count)
                    target[i].store(source[i].gather(offsets, count), count)


@kernel
def scatter(
    k: Kernel,
    updates: View,
    lookup: Lookup,
    dst: View,
    run: Value,
    *,
    independent: int,
    combine: Expression,
    spacings: tuple[Spacing, ...] | None,
) -> None:
    """An item is a cell of the first `independent` axes, and a run of the last. It loops over the
    other axes in order, since their updates may collide. Without `spacings`, rows are stored whole.
    """
    *outer, width = dst.shape
    places = k.local(k.lanes, element=I64)
    for *index, across in k.work(*outer[:independent], (width + run - 1) // run):
        for inner in k.grid(outer[independent:]):
            at: Any = (*index, *inner, slice(across * run, None))
            source, target = updates[at], dst[at]
            if spacings is None:
                target = target.shifted(lookup.offset(k, [i[at].scalar() for i in lookup.indices]))
            for i, count in k.vectors(minimum(source.shape[0], run)):
                if spacings is None:
                    pair = [target[i].load(count), source[i].load(count)]
                    target[i].store(compute(k, combine, pair, dst.element), count)
                else:
                    steps = lane_numbers(k) * target.strides[0]
                    places.store(steps + lookup.offsets(k, at, spacings, i, count))
                    for lane in k.loop(count):
                        cell = target[i].shifted(places[lane].scalar())
                        pair = [cell.scalar(), source[i + lane].scalar()]
                        cell.store(compute(k, combine, pair, dst.element))


def gather_step(src: Region, lookup: Lookup, dst: Region) -> Step:
    """The last axis of `dst` is adjacent."""
    regions = merge_axes(_as_bits(src), _as_bits(dst), *lookup.indices)
    for _ in range(regions[0].rank, 3):  # so that lower ranks share kernels
        regions = [region.new_axis(0) for region in regions]
    src, dst, *indices = regions
    *outer, height, width = dst.shape
    run = at_most(width, _BLOCK)
    rows, spacings = _BLOCK // run, _spacings(indices, src)
    step = gather(src, lookup._replace(indices=tuple(indices)), dst, (rows, run), spacings=spacings)
    items = math.prod(outer) * ceil_div(height, rows) * ceil_div(width, run)
    return step.over(items, cycles=at_most(rows, height) * (10 + run * (2 if spacings else 0.25)))


def scatter_step(
    updates: Region, lookup: Lookup, dst: Region, colliding: Sequence[int], combine: Expression
) -> Step:
    """Updates along the `colliding` axes may hit one cell. `combine` takes old and new values."""
    if isinstance(combine, Operand):
        updates, dst = _as_bits(updates), _as_bits(dst)
    regions = [updates, dst, *lookup.indices]
    axes = [axis for axis, size in enumerate(dst.shape) if known(size) != 1]
    independent = _merged(regions, [axis for axis in axes if axis not in colliding])
    ordered = _merged(regions, [axis for axis in axes if axis in colliding])
    regions = [
        a.restrided((1, *a.shape, 1, *b.shape), (0, *a.strides, 0, *b.strides))
        for a, b in zip(independent, ordered, strict=True)
    ]
    count, run = independent[0].rank + 1, regions[0].shape[-1]
    if axes and axes[-1] not in colliding:
        count -= 1
        regions = [region.move_axis(count, -1) for region in regions]
        run = at_most(regions[0].shape[-1], _BLOCK // 8)
    updates, dst, *indices = regions
    lookup, spacings = lookup._replace(indices=tuple(indices)), _spacings(indices, updates, dst)
    step = scatter(updates, lookup, dst, run, independent=count, combine=combine, spacings=spacings)
    items = math.prod(dst.shape[:count]) * ceil_div(dst.shape[-1], run)
    return step.over(items, cycles=20 + dst.size // items * (3 if spacings else 0.25))


def _spacings(indices: Sequence[Region], *rows: Region) -> tuple[Spacing, ...] | None:
    if all(r.strides[-1] == 1 for r in rows) and all(i.strides[-1] == 0 for i in indices):
        return None
    return tuple(map(spacing_of, indices))


def _merged(regions: Sequence[Region], axes: Sequence[int]) -> list[Region]:
    return merge_axes(*(region.transpose(*axes) for region in regions))


def _as_bits(region: Region) -> Region:
    """View as unsigned integers, so that all types of one size share a copying kernel."""
    return replace(region, dtype=np.dtype(f"u{region.dtype.itemsize}"))
