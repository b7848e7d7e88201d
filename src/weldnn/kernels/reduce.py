"""Sums, products and extremes of a formula. Sums and products are kept in float64."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from weldnn.core.expression import Expression
from weldnn.jit import F32, F64, Index, Kernel, Value, View, constant, minimum, reduce_lanes, select
from weldnn.jit.functions import larger, smaller
from weldnn.jit.kernel import Variable
from weldnn.jit.values import Type
from weldnn.jit.vectors import first_lanes
from weldnn.kernels.elementwise import compute, load_operands
from weldnn.runtime import kernel

VECTORS = 4  # independent chains, to hide the latency of each


class Fold(NamedTuple):
    combine: Callable[[Value, Value], Value]
    identity: float
    element: Type


FOLDS = {
    "sum": Fold(operator.add, 0.0, F64),
    "prod": Fold(operator.mul, 1.0, F64),
    "max": Fold(larger, -math.inf, F32),
    "min": Fold(smaller, math.inf, F32),
}


class Reduction(NamedTuple):
    function: str
    expression: Expression
    repeats: tuple[bool, ...]
    """Marks the operands that are constant along the last axis."""

    def start(self, k: Kernel) -> Variable:
        fold = FOLDS[self.function]
        return k.var(constant(fold.identity, fold.element.times(k.lanes)))

    def terms(self, k: Kernel, runs: Sequence[View], start: Index, count: Index) -> Value:
        vectors = load_operands(k, runs, self.repeats, start, count)
        return compute(k, self.expression, vectors).to(FOLDS[self.function].element)


@kernel
def reduce_columns(
    k: Kernel,
    operands: tuple[View, ...],
    dst: View,
    share: Value,
    run: Value,
    divisor: Value | None,
    *,
    reduction: Reduction,
) -> None:
    """An item is `run` columns of a part, which is `share` of the reduced cells.

    operands: [*kept, *reduced, column]
    dst:      [*kept, part, column]
    """
    *kept, parts, width = dst.shape
    reduced, fold = operands[0].shape[len(kept) : -1], FOLDS[reduction.function]
    for *index, part, block in k.work(*kept, parts, (width + run - 1) // run):
        sources = [view[*index] for view in operands]
        for group in _vector_groups(k, block * run, minimum((block + 1) * run, width)):
            totals = [reduction.start(k) for _ in group]
            for cell in _cells_of_part(k, reduced, part, share):
                runs = [source[cell] for source in sources]
                for total, vector in zip(totals, group, strict=True):
                    total.value = fold.combine(total.value, reduction.terms(k, runs, *vector))
            for total, (column, count) in zip(totals, group, strict=True):
                dst[*index, part, column].store(_finish(total.value, divisor, dst), count)


@kernel
def reduce_rows(
    k: Kernel,
    operands: tuple[View, ...],
    dst: View,
    share: Value,
    run: Value,
    divisor: Value | None,
    *,
    reduction: Reduction,
) -> None:
    """An item is a part: `share` pieces of rows, each of up to `run` elements.

    operands: [*kept, *reduced], with rows along the last axis
    dst:      [*kept, part]
    """
    *reduced, width = operands[0].shape[len(dst.shape) - 1 :]
    fold, pieces = FOLDS[reduction.function], (width + run - 1) // run
    for *index, part in k.work(*dst.shape):
        totals = [reduction.start(k) for _ in range(VECTORS)]
        for *cell, piece in _cells_of_part(k, (*reduced, pieces), part, share):
            runs = [view[*index, *cell] for view in operands]
            for group in _vector_groups(k, piece * run, minimum((piece + 1) * run, width)):
                for total, (start, count) in zip(totals, group, strict=False):
                    terms = reduction.terms(k, runs, start, count)
                    total.value = fold.combine(total.value, padded(terms, count, fold.identity))
        vector = reduce(fold.combine, [total.value for total in totals])
        dst[*index, part].store(_finish(reduce_lanes(vector, fold.combine), divisor, dst))


def padded(vector: Value, count: Index, filler: float) -> Value:
    """With `filler` in the lanes from `count` on."""
    if isinstance(count, int) and count >= vector.type.lanes:
        return vector
    return select(first_lanes(count, vector.type.lanes), vector, filler)


def _vector_groups(k: Kernel, start: Value, stop: Value) -> Iterable[list[tuple[Index, Index]]]:
    """Cover a range with (offset, lanes in use): several vectors at a time, and then singly."""
    border = stop - (stop - start) % (VECTORS * k.lanes)
    for first in k.loop(start, border, VECTORS * k.lanes):
        yield [(first + v * k.lanes, k.lanes) for v in range(VECTORS)]
    for offset, count in k.vectors(stop - border):
        yield [(border + offset, count)]


def _cells_of_part(
    k: Kernel, extents: Sequence[Index], part: Value, share: Value
) -> Iterable[tuple[Value, ...]]:
    return k.grid(extents, part * share, minimum((part + 1) * share, reduce(operator.mul, extents)))


def _finish(total: Value, divisor: Value | None, dst: View) -> Value:
    return (total if divisor is None else total / divisor.to(F64)).to(dst.element)
