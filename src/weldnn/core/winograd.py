"""Winograd's minimal filtering along one axis, with its matrices derived from its points.

With the input tile d and the filter g, the outputs are `Aᵀ ((G g) ⊙ (Bᵀ d))`.
"""

from fractions import Fraction
from functools import cache
from math import prod
from typing import NamedTuple

Matrix = tuple[tuple[float, ...], ...]

_POINTS = {
    1: (),
    4: ("0", "1", "-1"),
    6: ("0", "5/8", "-5/8", "3/2", "-3/2"),  # about half the rounding error of 0, ±1, ±2
}
"""By tile size. The last point is always infinity."""


class Minimal(NamedTuple):
    """F(outputs, taps)."""

    outputs: int
    taps: int

    @property
    def size(self) -> int:
        """The inputs in a tile, which is also its number of multiplications."""
        return self.outputs + self.taps - 1

    @property
    def input_matrix(self) -> Matrix:
        """Bᵀ."""
        return _matrices(self)[0]

    @property
    def filter_matrix(self) -> Matrix:
        """G."""
        return _matrices(self)[1]

    @property
    def output_matrix(self) -> Matrix:
        """Aᵀ."""
        return _matrices(self)[2]

    def __str__(self) -> str:
        return f"F({self.outputs},{self.taps})"


@cache
def _matrices(minimal: Minimal) -> list[Matrix]:
    """Toom-Cook multiplication, transposed: A and G evaluate at the points, B interpolates."""
    points = [Fraction(point) for point in _POINTS[minimal.size]]
    others = [[other for other in points if other != point] for point in points]
    interpolation = [[*_with_roots(roots), Fraction(0)] for roots in others] + [_with_roots(points)]
    scales = [prod(p - q for q in rest) for p, rest in zip(points, others, strict=True)] + [1]
    rows = zip(_evaluation(points, minimal.taps), scales, strict=True)
    filter_rows = [[entry / scale for entry in row] for row, scale in rows]
    output_rows = zip(*_evaluation(points, minimal.outputs), strict=True)
    return [
        tuple(tuple(map(float, row)) for row in matrix)
        for matrix in (interpolation, filter_rows, output_rows)
    ]


def _evaluation(points: list[Fraction], terms: int) -> list[list[Fraction]]:
    at_infinity = [Fraction(power == terms - 1) for power in range(terms)]
    return [[point**power for power in range(terms)] for point in points] + [at_infinity]


def _with_roots(roots: list[Fraction]) -> list[Fraction]:
    """The coefficients of the monic polynomial with these roots, lowest power first."""
    terms = [Fraction(1)]
    for root in roots:
        raised, kept = [Fraction(0), *terms], [*terms, Fraction(0)]
        terms = [a - root * b for a, b in zip(raised, kept, strict=True)]
    return terms
