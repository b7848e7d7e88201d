"""Multiplies vectors by a small constant matrix, in few operations.

Matrices built from points ±p have neighbouring rows, or columns, that differ only in signs. Each
such pair shares its sum and its difference.
"""

import math
from collections.abc import Sequence

from weldnn.core.integers import trailing_zeros
from weldnn.jit import Value, fma
from weldnn.kernels.winograd.matrices import Matrix


def transform(matrix: Matrix, vectors: Sequence[Value]) -> list[Value]:
    """`matrix @ vectors`."""
    columns, inputs = [list(column) for column in zip(*matrix, strict=True)], list(vectors)
    for j in _mirrored_pairs(columns):
        columns[j : j + 2] = _even_and_odd(*columns[j : j + 2])
        inputs[j : j + 2] = inputs[j] + inputs[j + 1], inputs[j] - inputs[j + 1]
    rows = [list(row) for row in zip(*columns, strict=True)]
    results: dict[int, Value] = {}
    for i in _mirrored_pairs(rows):
        even, odd = _even_and_odd(*rows[i : i + 2])
        factor = next(entry for entry in reversed(odd) if entry)
        factor = factor if vectors[0].type.is_float else math.gcd(*map(int, odd))
        shared, signed = _dot(even, inputs), _dot([entry / factor for entry in odd], inputs)
        results[i], results[i + 1] = _add(shared, factor, signed), _add(shared, -factor, signed)
    return [results[i] if i in results else _dot(row, inputs) for i, row in enumerate(rows)]


def _mirrored_pairs(lines: list[list[float]]) -> list[int]:
    return [
        i
        for i in range(len(lines) - 1)
        if [*map(abs, lines[i])] == [*map(abs, lines[i + 1])]
        and all(map(any, _even_and_odd(*lines[i : i + 2])))
    ]


def _even_and_odd(first: list[float], second: list[float]) -> list[list[float]]:
    return [[(a + sign * b) / 2 for a, b in zip(first, second, strict=True)] for sign in (1, -1)]


def _dot(row: list[float], vectors: list[Value]) -> Value:
    terms = [(factor, vector) for factor, vector in zip(row, vectors, strict=True) if factor]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, vector in rest:
        total = _add(total, factor, vector)
    return total


def _add(total: Value, factor: float, vector: Value) -> Value:
    if abs(factor) == 1:
        return total + vector if factor > 0 else total - vector
    return fma(vector, factor, total) if total.type.is_float else total + vector * factor


def divide_exactly(multiple: Value, divisor: int) -> Value:
    """Divide an exact multiple, even one that has wrapped, if it fits without the odd factor.

    After Granlund and Montgomery, "Division by Invariant Integers using Multiplication" (1994).
    """
    if divisor == 1:
        return multiple
    shift = trailing_zeros(divisor)
    inverse: int = pow(divisor >> shift, -1, 1 << multiple.type.bits)
    return multiple * inverse >> shift
