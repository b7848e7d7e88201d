"""A normal form for formulas of one variable, so that equal functions compare equal.

It is a polynomial in a few atoms: clipped x, and sigmoid and erf of other such polynomials.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from typing import NamedTuple

from weldnn.core.activation import Activation
from weldnn.graph.passes.constants import MOST_CANCELLATION

_MOST_TERMS = 8
_LEAST_COEFFICIENT = 2.0**-32
_TOLERANCE = 3e-6  # exporters write a sixth as 0.166667


class NoNormalForm(Exception):
    """The formula cannot be written in the normal form."""


class Atom(NamedTuple):
    """`clip(x, *bounds)`, or the sigmoid or erf of `argument`."""

    function: str
    bounds: tuple[float, ...] = ()
    argument: Terms = ()


Terms = tuple[tuple[tuple[Atom, ...], float], ...]
"""Products of atoms, each with its coefficient, in sorted order."""


@dataclass(frozen=True)
class Polynomial:
    terms: Terms

    @staticmethod
    def of(terms: Iterable[tuple[tuple[Atom, ...], float]]) -> Polynomial:
        sums: dict[tuple[Atom, ...], float] = defaultdict(float)
        for atoms, coefficient in terms:
            sums[tuple(sorted(atoms))] += coefficient
        sizes = [len(sums), *map(len, sums)]
        if max(sizes) > _MOST_TERMS or not all(map(math.isfinite, sums.values())):
            raise NoNormalForm
        return Polynomial(tuple(sorted(term for term in sums.items() if term[1])))

    def __add__(self, other: Polynomial | float) -> Polynomial:
        return Polynomial.of(self.terms + as_form(other).terms)

    def __mul__(self, other: Polynomial | float) -> Polynomial:
        return Polynomial.of((a + b, c * d) for a, c in self.terms for b, d in as_form(other).terms)

    def __sub__(self, other: Polynomial | float) -> Polynomial:
        return self + as_form(other) * -1

    @property
    def number(self) -> float | None:
        """Its value, if that does not depend on x."""
        return None if any(atoms for atoms, _ in self.terms) else dict(self.terms).get((), 0.0)

    def coefficient(self, product: Polynomial) -> float:
        """The coefficient of `product`, which has a single term."""
        return dict(self.terms).get(product.terms[0][0], 0.0)

    @property
    def ramp(self) -> tuple[float, float, float, float] | None:
        """Slope, offset, low and high, if it is `slope * clip(x, low, high) + offset`."""
        rest = dict(self.terms)
        offset = rest.pop((), 0.0)
        match list(rest.items()):
            case [((Atom("clip", (low, high)),), slope)]:
                return slope, offset, low, high
        return None


def as_form(value: Polynomial | float) -> Polynomial:
    return value if isinstance(value, Polynomial) else Polynomial.of([((), value)])


def clipped_x(low: float, high: float) -> Polynomial:
    return Polynomial.of([((Atom("clip", (low, high)),), 1.0)])


X = clipped_x(-math.inf, math.inf)


def is_close(a: object, b: object) -> bool:
    """Whether two numbers, or two nested tuples of them, are equal within the tolerance."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(is_close, a, b))
    if isinstance(a, float | int) and isinstance(b, float | int):
        return math.isclose(a, b, rel_tol=_TOLERANCE)
    return a == b


def clip(form: Polynomial, low: float, high: float) -> Polynomial:
    if form.ramp is None:
        raise NoNormalForm
    slope, offset, old_low, old_high = form.ramp
    new_low, new_high = sorted((bound - offset) / slope for bound in (low, high))
    bounds = max(old_low, new_low), min(old_high, new_high)
    if low >= high or bounds[0] >= bounds[1]:
        raise NoNormalForm
    return clipped_x(*bounds) * slope + offset


def sigmoid(form: Polynomial) -> Polynomial:
    return Polynomial.of([((Atom("sigmoid", (), form.terms),), 1.0)])


def erf(form: Polynomial) -> Polynomial:
    return Polynomial.of([((Atom("erf", (), form.terms),), 1.0)])


def tanh(form: Polynomial) -> Polynomial:
    return sigmoid(form * 2) * 2 - 1


def _maximum(a: Polynomial, b: Polynomial) -> Polynomial:
    a, b = (b, a) if a.number is not None else (a, b)
    if b.number is not None:
        return clip(a, b.number, math.inf)
    return clip(a - b, 0, math.inf) + b


def _divide(a: Polynomial, b: Polynomial) -> Polynomial:
    if not b.number:
        raise NoNormalForm
    return a * (1 / b.number)


_FUNCTIONS: dict[str, Callable[..., Polynomial]] = {
    "add": Polynomial.__add__,
    "subtract": Polynomial.__sub__,
    "multiply": Polynomial.__mul__,
    "divide": _divide,
    "multiply_add": lambda a, b, c: a * b + c,
    "negative": lambda a: a * -1,
    "maximum": _maximum,
    "minimum": lambda a, b: _maximum(a * -1, b * -1) * -1,
    "prelu": lambda a, slope: clip(a, 0, math.inf) + clip(a, -math.inf, 0) * slope,
    "erf": erf,
    "relu": lambda a: clip(a, 0, math.inf),
    "relu6": lambda a: clip(a, 0, 6),
    "clip": clip,
    "hard_sigmoid": lambda a, slope, offset: clip(a * slope + offset, 0, 1),
    "sigmoid": sigmoid,
    "tanh": tanh,
}


def apply(function: str | Activation, *arguments: Polynomial) -> Polynomial:
    """The normal form of a function of these arguments. Raises NoNormalForm if it has none."""
    name, parameters = (function, ()) if isinstance(function, str) else astuple(function)
    if name not in _FUNCTIONS:
        raise NoNormalForm
    form = _FUNCTIONS[name](*arguments, *parameters)
    # The form's arithmetic is exact. With extreme numbers, float32's would round or overflow.
    if not all(_LEAST_COEFFICIENT <= abs(c) <= MOST_CANCELLATION for _, c in form.terms):
        raise NoNormalForm
    return form
