"""Winograd's minimal filtering along one axis, with its matrices derived from its points.

With the input tile d and the filter g, the outputs are `Aᵀ ((G g) ⊙ (Bᵀ d))`. A strided filter is
the sum of its phases, and a long one the sum of its pieces, so their matrices are stacked.

For integers, the fractions of G move into Aᵀ, which is then multiplied by their common denominator.
The outputs then come out too large by exactly that factor.
"""

# ruff: noqa: B019  (there are few values of `F`, and its caches may keep them all)

from fractions import Fraction
from functools import cache
from math import lcm, prod
from typing import NamedTuple

import numpy as np

from weldnn.core.integers import even_share

Matrix = tuple[tuple[float, ...], ...]
_Exact = list[list[Fraction]]

_POINTS = {
    3: ("0", "1"),
    4: ("0", "1", "-1"),
    5: ("3/8", "-3/8", "1", "-1"),  # rounds less than 0, ±1, 1/2, in as many operations
    6: ("0", "5/8", "-5/8", "3/2", "-3/2"),  # about half the rounding error of 0, ±1, ±2
}
"""The points besides infinity, by the number of products. More would lose too many digits."""
_WHOLE_POINTS = (0, 1, -1, 2, -2)


class F(NamedTuple):
    """F(m, r), which makes m `outputs` of a filter with r `taps`."""

    outputs: int
    taps: int
    stride: int = 1
    is_integer: bool = False

    @property
    def span(self) -> int:
        """The inputs under a tile."""
        return (self.outputs - 1) * self.stride + self.taps

    @property
    @cache
    def size(self) -> int:
        """The multiplications for a tile."""
        return sum(self.outputs + len(piece) - 1 for piece in _pieces(self))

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

    @property
    @cache
    def recovery_matrix(self) -> Matrix:
        """A left inverse of G that reads only as many transformed taps as the filter has taps."""
        transforms, chosen = np.array(self.filter_matrix), list[int]()
        for row in np.argsort(np.count_nonzero(transforms, axis=1), kind="stable"):
            if np.linalg.matrix_rank(transforms[[*chosen, row]]) > len(chosen):
                chosen.append(row)
        inverse = np.zeros((self.taps, self.size))
        inverse[:, chosen] = np.linalg.inv(transforms[chosen]).round(12)
        return tuple(map(tuple, (inverse + 0.0).tolist()))

    @property
    @cache
    def mixes_windows(self) -> bool:
        """Whether inputs outside an output's window reach it, and cancel only up to rounding."""
        reached = np.abs(self.output_matrix) @ np.abs(self.input_matrix)
        return bool((np.count_nonzero(reached, axis=1) > self.taps).any())

    @property
    @cache
    def divisor(self) -> int:
        """How many times too large the outputs are."""
        scales = (scale for taps in _pieces(self) for scale in _toom_cook(self, len(taps))[3])
        return lcm(*map(int, scales)) if self.is_integer else 1

    @cache
    def vanishing_rows(self, zoom: int, before: int) -> tuple[int, ...]:
        """The rows of Bᵀ that give zero in every tile, if each input comes `2 ** zoom` times.

        `before` is the padding. Such a row subtracts one copy of an input from another.
        """
        starts = {tile * self.outputs * self.stride % 2**zoom for tile in range(2**zoom)}
        sources = np.add.outer([*starts], np.arange(self.span) - before) >> zoom
        are_copies = sources[:, :, None] == sources[:, None, :]
        is_zero = ~(np.array(self.input_matrix) @ are_copies).any(axis=(0, 2))
        return tuple(np.flatnonzero(is_zero).tolist())

    def __str__(self) -> str:
        return f"F({self.outputs},{self.taps})" + f"/{self.stride}" * (self.stride > 1)


def _pieces(f: F) -> list[range]:
    """Split a filter into a sum of short ones of stride 1, and return the taps of each."""
    pieces = []
    for phase in range(min(f.stride, f.taps)):
        taps = range(phase, f.taps, f.stride)
        longest = max(_POINTS) + 1 - f.outputs if f.outputs > 1 else 1
        length = even_share(len(taps), longest)
        pieces += [taps[first : first + length] for first in range(0, len(taps), length)]
    return pieces


@cache
def _matrices(f: F) -> list[Matrix]:
    inputs, filters, outputs = [], [], []
    for taps in _pieces(f):
        interpolation, filter_rows, output_columns, scales = _toom_cook(f, len(taps))
        if f.is_integer:
            output_columns = _scaled(output_columns, [f.divisor / scale for scale in scales])
        else:
            filter_rows = _scaled(filter_rows, [1 / scale for scale in scales])
        cells = range(taps.start, f.span, f.stride)
        inputs += [_spread(row, cells, f.span) for row in interpolation]
        filters += [_spread(row, taps, f.taps) for row in filter_rows]
        outputs += [tuple(map(float, column)) for column in output_columns]
    return [tuple(inputs), tuple(filters), tuple(zip(*outputs, strict=True))]


def _scaled(rows: _Exact, factors: list[Fraction]) -> _Exact:
    return [[entry * factor for entry in row] for row, factor in zip(rows, factors, strict=True)]


def _spread(entries: list[Fraction], places: range, length: int) -> tuple[float, ...]:
    placed = dict(zip(places, entries, strict=False))
    return tuple(float(placed.get(place, 0)) for place in range(length))


def _toom_cook(f: F, taps: int) -> tuple[_Exact, _Exact, _Exact, list[Fraction]]:
    """Bᵀ, G, A, and what each product is to be divided by.

    This is a polynomial product, transposed: A and G evaluate, and B interpolates.
    """
    one, size = Fraction(1), f.outputs + taps - 1
    if taps == 1:
        identity = [[Fraction(i == j) for j in range(size)] for i in range(size)]
        return identity, [[one]] * size, identity, [one] * size
    points = [*map(Fraction, _WHOLE_POINTS[: size - 1] if f.is_integer else _POINTS[size])]
    others = [[other for other in points if other != point] for point in points]
    interpolation = [[*_with_roots(roots), Fraction(0)] for roots in others] + [_with_roots(points)]
    scales = [
        prod((p - q for q in rest), start=one) for p, rest in zip(points, others, strict=True)
    ]
    return interpolation, _evaluation(points, taps), _evaluation(points, f.outputs), [*scales, one]


def _evaluation(points: list[Fraction], terms: int) -> _Exact:
    at_infinity = [Fraction(power == terms - 1) for power in range(terms)]
    return [[point**power for power in range(terms)] for point in points] + [at_infinity]


def _with_roots(roots: list[Fraction]) -> list[Fraction]:
    """The coefficients of the monic polynomial with these roots, lowest power first."""
    terms = [Fraction(1)]
    for root in roots:
        raised, kept = [Fraction(0), *terms], [*terms, Fraction(0)]
        terms = [a - root * b for a, b in zip(raised, kept, strict=True)]
    return terms


Axes = tuple[F, F]


def mix_windows(axes: Axes) -> bool:
    """Whether rounding lets a result depend on inputs outside its window. Integers do not round."""
    return any(f.mixes_windows and not f.is_integer for f in axes)
