"""Packs weights for the paired form of the microkernel, which `pairing.py` describes."""

import math
from typing import Any, NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.target import Target
from weldnn.jit import F32, I32, Index, Kernel, Value, View, fma, maximum, reduce_lanes, select
from weldnn.jit.functions import larger
from weldnn.jit.integers import bounded
from weldnn.jit.values import as_value
from weldnn.kernels.common.schedule import Packing
from weldnn.runtime import Region, Step, kernel
from weldnn.runtime.regions import viewed

QUAD = 4
"""Of every so many terms, the first two are paired."""
CORRECTIONS, UNITS, LEAST_SUM = FILTER_FACTS = range(3)
_LEAST_SHARE = 1 / 12  # of the sum that a panel's largest filter gives by chance
_WIDEST_UNIT = 2.0**40
_ONE, _EXPONENT_BITS = 0x3F800000, 0x7F800000  # of a float32


class PairedWeights(NamedTuple):
    """What the paired form needs beside the panels: regions, or in a kernel views."""

    filters: Any
    """[panel, fact, width]: each filter's correction and unit, and the least sum to trust."""
    term_units: Any
    """[term]: what the inputs are multiplied by, since the weights were divided by it."""


def unit_of(squares: Value, count: Index, least: float = 1 / _WIDEST_UNIT) -> Value:
    """The power of two nearest to the root mean square of `count` numbers, within limits."""
    limits = (as_value(unit**2) for unit in (least, _WIDEST_UNIT))
    bits = bounded(squares * (2.0 / as_value(count).to(F32)), *limits).bits_as(I32)
    return ((bits >> 1) + _ONE // 2 & _EXPONENT_BITS).bits_as(F32)  # half the exponent


def inverse_of(unit: Value) -> Value:
    """`1 / unit` for a positive power of two, without a division's latency."""
    return (2 * _ONE - unit.bits_as(I32)).bits_as(F32)


def if_in_range(squares: Value, value: Value) -> Value:
    """`value`, or NaN if numbers with this sum of squares are too large for any unit."""
    return select(squares < _WIDEST_UNIT**2, value, math.nan)


class PairSums:
    """The sums of the products within pairs, and of their squares."""

    def __init__(self, k: Kernel) -> None:
        self.products, self.squares = k.var(k.zeros(F32)), k.var(k.zeros(F32))

    def add(self, first: Value, second: Value) -> None:
        product = first * second
        self.products.value += product
        self.squares.value = fma(product, product, self.squares.value)


def noise_of(squares: Value, correction: Value, pair_squares: Value, count: Index) -> Value:
    """How large the running sums get by one side's `count` numbers, against numbers of size 1.

    Rounding errors are in proportion. Two outliers in one pair make it large.
    """
    total = squares + fma(correction, correction, 2.0 * pair_squares)
    return maximum(total * (1.0 / as_value(count).to(F32)), 0.5).sqrt()


@kernel
def level_terms(k: Kernel, weights: View, units: View) -> None:
    """An item is a term, whose weights get a size of about 1.

    Thus large inputs with small weights do not swamp the others. Half of the pairs change sign, so
    that the corrections do not grow with the inputs' mean.
    weights: [panel, term, width]
    """
    panels, terms, width = weights.shape
    for (term,) in k.work(terms):
        squares = k.var(k.zeros(F32))
        for panel, c in k.grid((panels, width // k.lanes)):
            w = weights[panel, term, c * k.lanes].load()
            squares.value = fma(w, w, squares.value)
        flips = (term % QUAD).equals(0) & (term.apply("ctpop") & 1).equals(1)
        unit = unit_of(reduce_lanes(squares.value), panels * width) * select(flips, -1.0, 1.0)
        units[term].store(unit)
        for panel, c in k.grid((panels, width // k.lanes)):
            row = weights[panel, term, c * k.lanes]
            row.store(row.load() * (1.0 / unit))


@kernel
def level_filters(k: Kernel, weights: View, facts: View) -> None:
    """An item is a panel, whose filters get a size of about 1. A filter of zeros has the unit 0."""
    panels, terms, width = weights.shape
    for (panel,) in k.work(panels):
        largest = k.var(k.zeros(F32))
        for c in k.loop(0, width, k.lanes):
            column = weights[panel, :, c:]
            squares, peak, pairs = k.var(k.zeros(F32)), k.var(k.zeros(F32)), PairSums(k)
            for term in k.loop(terms):
                w = column[term].load()
                squares.value, peak.value = fma(w, w, squares.value), larger(peak.value, abs(w))
            unit = unit_of(squares.value, terms)
            inverse = inverse_of(unit)
            for term in k.loop(0, terms, QUAD):
                quad = [row.load() * inverse for row in column[term:].rows(QUAD)]
                pairs.add(quad[0], quad[1])
                for row, w in zip(column[term:].rows(QUAD), quad, strict=True):
                    row.store(w)
            correction, scaled = pairs.products.value, squares.value * inverse * inverse
            noise = noise_of(scaled, correction, pairs.squares.value, terms)
            unit = select(peak.value.equals(0.0), 0.0, unit)
            facts[panel, CORRECTIONS, c].store(correction)
            facts[panel, UNITS, c].store(unit)
            largest.value = larger(largest.value, if_in_range(squares.value, unit * noise))
        by_chance = reduce_lanes(largest.value, larger) * as_value(terms).to(F32).sqrt()
        facts[panel, LEAST_SUM, 0].store(by_chance * _LEAST_SHARE)


class PairedPacking(NamedTuple):
    """One group's panels, scaled by powers of two, and then their `PairedWeights`."""

    plain: Packing

    @property
    def shape(self) -> Shape:
        _, panels, *reduction, width = self.plain.shape
        terms = math.prod(reduction)
        return (panels * (terms + len(FILTER_FACTS)) * width + terms,)

    def parts(self, packed: Region) -> tuple[Region, PairedWeights]:
        _, panels, *_, width = shape = self.plain.shape
        first = math.prod(shape)
        second = first + panels * len(FILTER_FACTS) * width
        filters = viewed(packed[first:second], panels, len(FILTER_FACTS), width)
        return viewed(packed[:first], *shape), PairedWeights(filters, packed[second:])

    def steps(
        self, weight: Region, gain: Region | None, packed: Region, *, target: Target
    ) -> list[Step]:
        weights, (filters, units) = self.parts(packed)
        (panels, _, width), terms = filters.shape, units.size
        rows = viewed(weights, panels, terms, width)
        return [
            *self.plain.steps(weight, gain, weights, target=target),
            level_terms(rows, units).over(terms, cycles=panels * width / 4),
            level_filters(rows, filters).over(panels, cycles=terms * width / 4),
        ]
