"""The microkernel's third form, which gets two products from one multiplication.

After Winograd, "A New Algorithm for Inner Product" (1968):

    x0·w0 + x1·w1 = (x0 + w1)·(x1 + w0) − x0·x1 − w0·w1

The last two terms are corrections, summed once for each pixel and once for each filter. The
additions run on units that an FMA leaves idle, so pairing two terms in four saves a quarter.

Inputs and weights are added to each other, so both are first brought to a size of about 1. That
takes powers of two, which change no digits. Rounding errors then follow the norms of a pixel and a
filter, so sums that come out far below those, or are not finite, are computed again without pairs.
"""

from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from weldnn.core.integers import ceil_div
from weldnn.core.target import CACHE_LINE, Target
from weldnn.jit import (
    F32,
    I32,
    Accumulators,
    Value,
    View,
    constant,
    fma,
    maximum,
    minimum,
    reduce_lanes,
    select,
    shuffle,
)
from weldnn.jit.vectors import any_lane
from weldnn.kernels.common.prefetch import Prefetcher
from weldnn.kernels.gemm.loops import TilePosition
from weldnn.kernels.gemm.microkernel import Microtile, multiply_row
from weldnn.kernels.gemm.paired_packing import (
    CORRECTIONS,
    LEAST_SUM,
    QUAD,
    UNITS,
    PairedWeights,
    PairSums,
    if_in_range,
    inverse_of,
    noise_of,
    unit_of,
)
from weldnn.kernels.gemm.product import Product, TapTerms

IN_PAIRS = ", in pairs"
PAIRED_MICROTILE = Microtile(6, 3)
"""Of 32 registers, it leaves enough for two rows of weights, two inputs and two additions."""
_CORRECTION, _UNIT, _NOISE = PIXEL_FACTS = range(3)
_CHUNK = 256  # terms
_LEAST_UNIT = 2.0**-60  # of a pixel, since gradients can be tiny. Its square is still normal.
_STAGING_CYCLES, _CHECKING_CYCLES = 9, 2  # for each vector of inputs, and of sums
_PIXEL_CYCLES = 35


def paired_cycles(channels: int, terms: int, target: Target) -> float:
    """The estimated time for one pixel's `channels` sums, each of `terms` products."""
    multiplying = PAIRED_MICROTILE.cycles(channels, terms, target) * (QUAD - 1) / QUAD
    staging = ceil_div(terms, target.lanes) * _STAGING_CYCLES + _PIXEL_CYCLES
    return multiplying + staging + ceil_div(channels, target.lanes) * _CHECKING_CYCLES


class Pairing(NamedTuple):
    """The run-time arguments of the paired form: regions, or in a kernel views."""

    weights: PairedWeights
    rows: Any
    """[pixel in block, term]: the inputs, brought to a size of about 1."""
    facts: Any
    """[pixel in block, fact]: its correction, its unit and its `noise_of`."""
    resumes: Any
    """Whether the thread's last call has left them as they should be."""


@dataclass
class PairedProduct(Product):
    """A product in the paired form. `stage` comes first, and serves all of the block's panels."""

    pairing: Pairing

    def stage(self, panel: Value) -> None:
        """Fill the block's `rows` and `facts`, and meanwhile prefetch the start of this panel."""
        k, block, depth = self.k, self.block, self.weights.shape[2]
        terms, term_units = self.pairing.rows.shape[1], self.pairing.weights.term_units
        neighbours = [lane ^ 1 for lane in range(k.lanes)]
        starts_quad = constant([lane % QUAD for lane in range(k.lanes)], I32).equals(0)
        chunk_bytes = minimum(terms, _CHUNK) * block.tiling.panels.width * F32.nbytes
        pace = minimum(chunk_bytes * k.lanes // ((block.end - block.first) * terms) + 1, CACHE_LINE)
        ahead = Prefetcher(k, self.weights[panel], pace, per_iteration=1)
        for pixel in k.loop(block.first, block.end, never_empty=True):
            tile = TilePosition(pixel, 1)
            (row,), (facts,) = self._staged(tile), self._facts(tile)
            squares = k.var(k.zeros(F32))
            for tap in k.each(self.taps, unroll_up_to=1):
                (inputs,) = self.inputs(tile, tap, 0)
                for c, count in k.vectors(depth):
                    x = inputs[c].load(count) * term_units[tap * depth + c].load(count)
                    row[tap * depth + c].store(x, count)
                    ahead.advance()
                    squares.value = fma(x, x, squares.value)
            square = reduce_lanes(squares.value)
            unit = unit_of(square, terms, _LEAST_UNIT)
            inverse = inverse_of(unit)
            pairs = PairSums(k)
            for c, count in k.vectors(terms):
                row[c].store(x := row[c].load(count) * inverse, count)
                pairs.add(x, shuffle(x, neighbours))
            correction, pair_squares = (
                reduce_lanes(select(starts_quad, total.value, 0.0))
                for total in (pairs.products, pairs.squares)
            )
            facts[_CORRECTION].store(if_in_range(square, correction))
            facts[_UNIT].store(unit)
            facts[_NOISE].store(
                noise_of(square * inverse * inverse, correction, pair_squares, terms)
            )
            with k.when(square.equals(0.0), is_rare=True):
                self._trust_zeros(row, facts)

    def _trust_zeros(self, row: View, facts: View) -> None:
        """Spare a pixel of zeros the recomputation. Gradients have many, as of dropped branches."""
        k = self.k
        peak = k.var(k.zeros(F32))
        for c, count in k.vectors(self.pairing.rows.shape[1]):
            peak.value = maximum(peak.value, abs(row[c].load(count)))
        with k.when(~any_lane(peak.value > 0.0)):
            for fact in _UNIT, _NOISE:
                facts[fact].store(constant(0.0, F32))

    def multiply_tap(self, acc: Accumulators, terms: TapTerms, ahead: Prefetcher) -> None:
        tile, tap, chunk, weights = terms
        k, start = self.k, tap * self.weights.shape[2] + chunk.channel
        pixels = [row.moved_to(k.opaque(row[start].address)) for row in self._staged(tile)]
        for c in k.loop(0, chunk.depth, QUAD, never_empty=True):
            ahead.advance()
            rows = weights[c:]
            w0, w1 = ([rows[i, v * k.lanes].load() for v in range(acc.vectors)] for i in range(2))
            for p, pixel in enumerate(pixels):
                x0, x1 = (pixel[c:][i].broadcast() for i in range(2))
                for v in range(acc.vectors):
                    factors = x0 + w1[v], x1 + w0[v]
                    acc[p, v] = k.settle(fma(*factors, acc[p, v]))
                    for factor in factors:  # or the sum replaces one, and has to be moved back
                        k.settle(factor)
            k.forget_loads()
            for i in range(2, QUAD):
                multiply_row(k, [pixel[c:][i] for pixel in pixels], rows[i], acc)

    def complete(self, acc: Accumulators, tile: TilePosition, column: Value) -> None:
        """Take off the corrections, check the sums, and undo the scaling."""
        k, facts, width = self.k, self._facts(tile), self.block.tiling.panels.width
        filters = self.pairing.weights.filters.with_rows_of(width)[panel := column // width]
        for p, v in acc:
            both = filters[CORRECTIONS, v * k.lanes].load() + facts[p][_CORRECTION].scalar()
            acc[p, v] = (acc[p, v] - both) * filters[UNITS, v * k.lanes].load()
        least, trusted = filters[LEAST_SUM, 0].scalar(), []
        for p in range(acc.pixels):
            largest = reduce(maximum, [abs(acc[p, v]) for v in range(acc.vectors)])
            trusted.append(any_lane(largest >= least * facts[p][_NOISE].scalar()))
        with k.when(~reduce(and_, trusted)):
            self._recompute(acc, trusted, tile, panel, filters)
        for p, v in acc:
            acc[p, v] *= facts[p][_UNIT].scalar()

    def _recompute(
        self,
        acc: Accumulators,
        trusted: list[Value],
        tile: TilePosition,
        panel: Value,
        filters: View,
    ) -> None:
        """Replace the sums of each pixel that is not trusted by plain ones."""
        k, pixels, terms = self.k, self._staged(tile), self.pairing.rows.shape[1]
        paired, plain = (k.local(acc.pixels, acc.vectors, k.lanes, element=F32) for _ in range(2))
        for cell in acc:
            paired[cell].store(acc[cell])
            plain[cell].store(k.zeros(F32))
        for first in k.loop(0, terms, _CHUNK, never_empty=True):
            for cell in acc:
                acc[cell] = k.zeros(F32)
            for c in k.loop(first, minimum(first + _CHUNK, terms), never_empty=True):
                multiply_row(k, [pixel[c] for pixel in pixels], self.weights[panel, 0, c], acc)
            for cell in acc:
                plain[cell].store(plain[cell].load() + acc[cell])
        for p, v in acc:
            again = plain[p, v].load() * filters[UNITS, v * k.lanes].load()
            acc[p, v] = select(trusted[p], paired[p, v].load(), again)

    def _staged(self, tile: TilePosition) -> list[View]:
        rows: View = self.pairing.rows
        return rows[tile.pixel - self.block.first :].rows(tile.height)

    def _facts(self, tile: TilePosition) -> list[View]:
        facts: View = self.pairing.facts.with_rows_of(len(PIXEL_FACTS))
        return facts[tile.pixel - self.block.first :].rows(tile.height)
