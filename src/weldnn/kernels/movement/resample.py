"""Computes each output cell from the few input cells that a table lists for each axis."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from weldnn.core.integers import ceil_div
from weldnn.core.sampling import TapRule, Taps
from weldnn.core.sizes.symbolic import at_most, typical
from weldnn.core.stored.derivations import from_sizes
from weldnn.jit import Index, Kernel, Value, View, fma, minimum
from weldnn.jit.values import sum_of_products
from weldnn.kernels.movement.taps import tap_tables
from weldnn.runtime import Region, Step, constant, kernel, temporary


class Table(NamedTuple):
    """The taps along one axis, as [tap, output cell]. Offsets count elements of the source."""

    offsets: View
    weights: View | None


class _Term(NamedTuple):
    cells: View
    weight: Value | None

    def moved(self, offset: Index, weight: Value | None = None) -> "_Term":
        if self.weight is not None:
            weight = self.weight if weight is None else self.weight * weight
        return _Term(self.cells.shifted(offset), weight)


@kernel
def resample_rows(
    k: Kernel,
    src: View,
    dst: View,
    tables: tuple[Table | None, ...],
    rows: Value,
    *,
    taps: tuple[int, ...],
) -> None:
    """An item is some rows along the last axis but one. An axis without a table is kept as is."""

    def spread(terms: list[_Term], axis: int, cell: Value) -> list[_Term]:
        if (table := tables[axis]) is None:
            return [term.moved(cell * src.strides[axis]) for term in terms]
        offsets, weights = table
        return [
            term.moved(offsets[tap, cell].scalar(), weights and weights[tap, cell].scalar())
            for term in terms
            for tap in range(taps[axis])
        ]

    *outer, height, width = dst.shape
    for *index, block in k.work(*outer, (height + rows - 1) // rows):
        planes = [_Term(src[(0,) * (len(outer) + 1)], None)]
        for axis, cell in enumerate(index):
            planes = spread(planes, axis, cell)
        for row in k.loop(block * rows, minimum((block + 1) * rows, height)):
            terms, target = spread(planes, -2, row), dst[*index, row]
            for i, count in k.vectors(width):
                cells = [
                    (_read(term.cells, tables[-1], taps[-1], i, count), term.weight)
                    for term in terms
                ]
                target[i].store(_blend(cells).to(dst.element), count)


@kernel
def resample_long(k: Kernel, src: View, dst: View, table: Table, *, is_last: bool) -> None:
    """Resample the last or the second last axis, with a loop over many taps. An item is a row."""
    offsets, weights = table
    assert weights
    for *index, row in k.work(*dst.shape[:-1]):
        source = src[*index, row if is_last else 0]
        for i, count in k.vectors(dst.shape[-1]):
            total = k.var(k.zeros(dst.element.computed))
            for tap in k.loop(offsets.shape[0]):
                if is_last:
                    cells = source.gather(offsets[tap, i].load(count), count)
                    weight = weights[tap, i].load(count)
                else:
                    cells = source.shifted(offsets[tap, row].scalar())[i].load(count)
                    weight = weights[tap, row].broadcast()
                total.value = fma(cells.widened(), weight, total.value)
            dst[*index, row, i].store(total.value.to(dst.element), count)


def _read(run: View, table: Table | None, taps: int, i: Index, count: Index) -> Value:
    if table is None:
        return run[i].load(count).widened()
    offsets, weights = table
    return _blend(
        [
            (
                run.gather(offsets[tap, i].load(count), count).widened(),
                weights and weights[tap, i].load(count),
            )
            for tap in range(taps)
        ]
    )


def _blend(cells: list[tuple[Value, Any]]) -> Value:
    """The weighted sum of (vector, weight) pairs. A lone vector may have None for its weight."""
    vector, weight = cells[0]
    return vector if weight is None else sum_of_products(cells)


_BLOCK = 4096  # elements in an item
_MOST_TERMS = 16  # each takes a register for its weight


def resample_steps(src: Region, dst: Region, axes: Sequence[Taps | TapRule | None]) -> list[Step]:
    """Resample along each axis that has taps. Both regions have an adjacent last axis."""
    axes = list(axes)
    if src.rank == 1:
        src, dst, axes = src.new_axis(0), dst.new_axis(0), [None, *axes]
    steps = []
    while len(first := _first_pass(src, dst, axes)) < sum(map(bool, axes)):
        between = temporary(
            [(dst if a in first else src).shape[a] for a in range(src.rank)], dst.dtype
        )
        steps += _steps(src, between, [t if a in first else None for a, t in enumerate(axes)])
        src, axes = between, [None if a in first else t for a, t in enumerate(axes)]
    return steps + _steps(src, dst, axes)


def _first_pass(src: Region, dst: Region, axes: Sequence[Taps | TapRule | None]) -> list[int]:
    """The axes to resample first. The last needs slow gathers, so it goes when rows are fewest."""
    moving = [axis for axis, taps in enumerate(axes) if taps]
    if axes[-1] and len(moving) > 1:
        rows, new_rows = (typical(math.prod(region.shape[:-1])) for region in (src, dst))
        if 1.5 * rows <= new_rows:
            return moving[-1:]
        if any(_count(taps) > 1 for taps in axes):
            moving.pop()
    while moving[1:] and math.prod(_count(axes[axis]) for axis in moving) > _MOST_TERMS:
        moving.pop()
    return moving


def _steps(src: Region, dst: Region, axes: Sequence[Taps | TapRule | None]) -> list[Step]:
    *outer, height, width = dst.shape
    rows, counts = at_most(height, ceil_div(_BLOCK, width)), tuple(map(_count, axes))
    steps, tables = list[Step](), list[Any]()
    for taps, size, stride, new_size in zip(axes, src.shape, src.strides, dst.shape, strict=True):
        if isinstance(taps, TapRule):
            tables.append(tap_tables(taps, size, new_size, stride, steps))
        else:
            tables.append(taps and _table(taps, int(stride)))
    if max(counts) > _MOST_TERMS:
        axis = counts.index(max(counts))
        if not (is_last := axis == src.rank - 1):
            src, dst = src.move_axis(axis, -2), dst.move_axis(axis, -2)
        step = resample_long(src, dst, tables[axis], is_last=is_last)
        return [step.over(math.prod(dst.shape[:-1]), cycles=width * max(counts) / 4)]
    step = resample_rows(src, dst, tables, rows, taps=counts)
    cycles = rows * width * math.prod(counts) * (2 if axes[-1] else 0.25)
    return [*steps, step.over(math.prod(outer) * ceil_div(height, rows), cycles=cycles)]


def _table(taps: Taps, stride: int) -> tuple[Region, Region | None]:
    offsets = constant(from_sizes(np.array(taps.indices.T * stride, np.int64, order="C")))
    if taps.weights is None:
        return offsets, None
    return offsets, constant(from_sizes(np.array(taps.weights.T, np.float32, order="C")))


def _count(taps: Taps | TapRule | None) -> int:
    if isinstance(taps, TapRule):
        return taps.taps
    return taps.indices.shape[1] if taps else 1
