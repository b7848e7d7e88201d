"""Sums, products and extremes of a formula. Sums and products are kept in 64 bits.

Only shapes and layouts decide the order of the terms.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import MAX_ELEMENTS
from weldnn.core.dtype import DType
from weldnn.core.expression import Expression, Operand
from weldnn.core.integers import ceil_div, even_share
from weldnn.core.sizes.symbolic import at_most, is_open, known, typical
from weldnn.jit import Index, Kernel, Type, Value, View, constant, minimum, reduce_lanes
from weldnn.jit.functions import larger, smaller
from weldnn.jit.kernel import Variable
from weldnn.jit.vectors import fill_tail
from weldnn.kernels.common.formula import compute, divide
from weldnn.kernels.pointwise.elementwise import (
    Spacing,
    elementwise_steps,
    load_operands,
    spacing_of,
)
from weldnn.runtime import Region, Step, kernel, temporary
from weldnn.runtime.regions import merge_axes

STRIP = 256
_GROUP = 4
"""The terms that are first added pairwise in float32, which is exact if they are equal."""


class Reducer(NamedTuple):
    combine: Callable[[Value, Value], Value]
    identity: float
    dtype: DType
    """The type of the running total."""

    def start(self, k: Kernel) -> Variable:
        return k.var(constant(self.identity, Type.of(self.dtype).times(k.lanes)))

    def include(self, total: Variable, terms: Sequence[Value]) -> None:
        element = Type.of(self.dtype)
        if self.combine is operator.mul or not element.is_float:  # a few terms could overflow
            terms = [term.to(element) for term in terms]
        while len(terms) > 1:
            terms = [*map(self.combine, terms[::2], terms[1::2])]
        total.value = self.combine(total.value, terms[0].to(element))


def reducer_for(function: str, dtype: DType) -> Reducer:
    if function not in {"max", "min"}:
        wide = np.dtype(f"{dtype.kind}8")
        return Reducer(*((operator.mul, 1) if function == "prod" else (operator.add, 0)), wide)
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (0, 1)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return Reducer(larger, low, dtype) if function == "max" else Reducer(smaller, high, dtype)


class Reduction(NamedTuple):
    function: str
    dtype: DType
    expression: Expression
    spacings: tuple[Spacing, ...]

    @property
    def reducer(self) -> Reducer:
        return reducer_for(self.function, self.dtype)

    def terms(self, k: Kernel, runs: Sequence[View], start: Index, count: Index) -> Value:
        operands = load_operands(k, runs, self.spacings, start, count)
        return compute(k, self.expression, operands, Type.of(self.dtype)).widened()


class Parts(NamedTuple):
    """The last reduced axis is cut into pieces of `length`, and a part is `share` pieces."""

    length: Index
    share: Index

    def pieces(
        self, k: Kernel, reduced: Sequence[Index], part: Value
    ) -> Iterable[tuple[list[Value], Value, Value]]:
        """Yield each piece's index on the other reduced axes, and its bounds on the last."""
        *others, size = reduced
        grid = (*others, (size + self.length - 1) // self.length)
        end = minimum((part + 1) * self.share, reduce(operator.mul, grid))
        for *cell, piece in k.grid(grid, part * self.share, end):
            yield cell, piece * self.length, minimum((piece + 1) * self.length, size)


@kernel
def reduce_columns(
    k: Kernel,
    operands: tuple[View, ...],
    dst: View,
    parts: Parts,
    divisor: Value | None,
    *,
    reduction: Reduction,
) -> None:
    """An item is `STRIP` columns of a part.

    operands: [*kept, *reduced, column]
    dst:      [*kept, part, column]
    """
    *outer, width = dst.shape
    reduced, reducer = operands[0].shape[len(outer) - 1 : -1], reduction.reducer
    for *index, part, strip in k.work(*outer, (width + STRIP - 1) // STRIP):
        for vectors in _vector_groups(k, strip * STRIP, minimum((strip + 1) * STRIP, width), 2):
            totals = [reducer.start(k) for _ in vectors]
            for cell, start, stop in parts.pieces(k, reduced, part):
                for rows in _row_groups(k, start, stop):
                    runs = [[view[*index, *cell, row] for view in operands] for row in rows]
                    for total, vector in zip(totals, vectors, strict=True):
                        reducer.include(total, [reduction.terms(k, run, *vector) for run in runs])
            for total, (column, count) in zip(totals, vectors, strict=True):
                dst[*index, part, column].store(_finish(total.value, divisor, dst), count)


@kernel
def reduce_rows(
    k: Kernel,
    operands: tuple[View, ...],
    dst: View,
    parts: Parts,
    divisor: Value | None,
    *,
    reduction: Reduction,
) -> None:
    """An item is a part.

    operands: [*kept, *reduced], with rows along the last axis
    dst:      [*kept, part]
    """
    reduced, reducer = operands[0].shape[len(dst.shape) - 1 :], reduction.reducer
    for *index, part in k.work(*dst.shape):
        total = reducer.start(k)
        for cell, start, stop in parts.pieces(k, reduced, part):
            runs = [view[*index, *cell] for view in operands]
            for vectors in _vector_groups(k, start, stop, _GROUP):
                terms = [
                    fill_tail(reduction.terms(k, runs, first, count), count, reducer.identity)
                    for first, count in vectors
                ]
                reducer.include(total, terms)
        dst[*index, part].store(_finish(reduce_lanes(total.value, reducer.combine), divisor, dst))


def _vector_groups(
    k: Kernel, start: Value, stop: Value, size: int
) -> Iterable[list[tuple[Index, Index]]]:
    """Cover a range with (offset, lanes in use): `size` vectors at a time, and then singly."""
    border = stop - (stop - start) % (size * k.lanes)
    for first in k.loop(start, border, size * k.lanes):
        yield [(first + v * k.lanes, k.lanes) for v in range(size)]
    for offset, count in k.vectors(stop - border):
        yield [(border + offset, count)]


def _row_groups(k: Kernel, start: Value, stop: Value) -> Iterable[list[Value]]:
    border = stop - (stop - start) % _GROUP
    for first in k.loop(start, border, _GROUP):
        yield [first + row for row in range(_GROUP)]
    for row in k.loop(border, stop):
        yield [row]


def _finish(total: Value, divisor: Value | None, dst: View) -> Value:
    if divisor is not None:
        total = divide(total, divisor.to(total.type).splat(total.type.lanes))
    return total.to(dst.element)


_PART = 16384  # elements in an item, which stay in cache while it goes over them in strips
_SHORT_ROW = 64


def reduce_steps(
    function: str, expression: Expression, operands: Sequence[Region], dst: Region
) -> list[Step]:
    """Reduces the axes on which `dst` has size 1 and the operands, all of one shape, do not.

    Axes come slowest first. If the last one is kept, it is adjacent in `dst`.
    """
    count, is_mean = operands[0].size // dst.size, function == "mean"
    if count == 0:
        identity = reducer_for(function, dst.dtype).identity
        return elementwise_steps(
            math.nan if is_mean and dst.dtype.kind == "f" else identity, [], dst
        )
    if known(count) == 1:
        return elementwise_steps(expression, operands, dst)
    return _steps(
        "sum" if is_mean else function, expression, operands, dst, count if is_mean else None
    )


def _steps(
    reducer: str,
    expression: Expression,
    operands: Sequence[Region],
    dst: Region,
    divisor: int | None,
    most: int = _PART,
) -> list[Step]:
    """An item takes `most` elements. A further step reduces the items' results."""
    total = reducer_for(reducer, dst.dtype).dtype
    *operands, spread = merge_axes(*operands, dst.broadcast_to(operands[0].shape))
    shape, strides, last = spread.shape, [*map(known, spread.strides)], spread.rank - 1
    reduced = [axis for axis in range(last) if strides[axis] == 0]
    kept = [axis for axis in range(last) if strides[axis] != 0]
    dst = spread[tuple(slice(1 if stride == 0 else None) for stride in strides)]
    by_rows, width = strides[-1] == 0, shape[-1]

    if by_rows and reduced and typical(width) < _SHORT_ROW:
        # Short rows would leave lanes idle, so they are first summed side by side.
        sums = temporary((*dst.shape[:-1], width), total)
        first = _steps(reducer, expression, operands, sums, None)
        return first + _steps(reducer, Operand(0), [sums], dst, divisor)

    sources = [region.transpose(*kept, *reduced, last) for region in operands]
    outer, columns = [shape[axis] for axis in kept], 1 if by_rows else at_most(width, STRIP)
    *others, size = (shape[axis] for axis in ([*reduced, last] if by_rows else reduced))
    length = at_most(size, most // columns)
    pieces = math.prod(others) * ceil_div(size, length)
    share = even_share(pieces, most // (length * columns))
    parts = ceil_div(pieces, share) if most == _PART else 1
    dst = dst.restrided((*outer, 1, dst.shape[-1]), [*(dst.strides[a] for a in kept), 0, 1])
    sums = dst if known(parts) == 1 else temporary((*outer, parts, dst.shape[-1]), total)
    step = (reduce_rows if by_rows else reduce_columns)(
        sources,
        sums.move_axis(-1, 0)[0] if by_rows else sums,
        Parts(length, share),
        divisor if known(parts) == 1 else None,
        reduction=Reduction(reducer, total, expression, tuple(map(spacing_of, sources))),
    )
    items = math.prod(outer) * parts * ceil_div(dst.shape[-1], STRIP)
    step = step.over(items, cycles=20 + share * (10 + length * columns / 8))
    if known(parts) == 1:
        return [step]
    most = MAX_ELEMENTS if is_open(parts) else _PART  # an open count might never come to 1
    return [step, *_steps(reducer, Operand(0), [sums], dst, divisor, most)]
