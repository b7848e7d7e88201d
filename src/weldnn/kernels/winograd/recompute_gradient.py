"""Computes weight gradients directly, where Winograd's have failed their check."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from weldnn.jit import F32, I64, Index, Kernel, Value, View, fma, minimum, pack_mask
from weldnn.kernels.winograd.matrices import Axes
from weldnn.kernels.winograd.tiles import CHANNELS_AT_ONCE, Patch


class _Pixels(NamedTuple):
    """Some of a tile's pixels, row by row."""

    number: Value
    places: View
    """[pixel, (row, column)]"""
    factors: View
    """[pixel, output]: their gradients"""


class Failures:
    """Which checks failed: a bit for each of some output channels, for each vector of inputs."""

    def __init__(self, k: Kernel, axes: Axes) -> None:
        self.k, self.axes = k, axes
        self.outputs = max(min((k.target.registers - 2) // axes[1].taps - 1, k.lanes), 1)
        """The output channels in a group. Each needs registers for a row of taps."""
        self._failed, self._not_finite = (k.local(CHANNELS_AT_ONCE, element=I64) for _ in range(2))

    def clear(self, c: Index) -> None:
        self._failed[c].store(0)
        self._not_finite[c].store(0)

    def record(self, output: Value, c: Index, fails: Value, is_not_finite: Value) -> None:
        for table, flag in (self._failed, fails), (self._not_finite, is_not_finite):
            table[c].store(table[c].scalar() | flag.to(I64) << output)

    def repair(self, tiles: Iterable[tuple[Patch, Patch]], filters: View) -> None:
        """Recompute those `filters` that failed. They are [output, y, x, input in run].

        `tiles` loops over each tile's gradients and inputs, from the first of these channels on.
        """
        k, (tall, wide), (outputs, *_, run) = self.k, self.axes, filters.shape
        failed, not_finite = k.var(0), k.var(0)
        for c in k.loop(0, run, k.lanes, never_empty=True):
            failed.value |= self._failed[c].scalar()
            not_finite.value |= self._not_finite[c].scalar()
        with k.when(failed.value.differs(0), is_rare=True):
            totals = k.local(self.outputs, tall.taps, wide.taps, CHANNELS_AT_ONCE, element=F32)
            for c, _ in self._failed_vectors(run):
                for cell in k.grid(totals.shape[:3]):
                    totals[*cell, c].store(k.zeros(F32))
            for gradients, cells in tiles:
                pixels = self._pixels_that_matter(
                    gradients, outputs, failed.value, not_finite.value
                )
                with k.when(pixels.number.differs(0)):
                    for c, count in self._failed_vectors(run):
                        self._add_tile(pixels, cells, c, count, totals[:, :, :, c:])
            for c, count in self._failed_vectors(run):
                for cell in k.grid(totals.shape[:3], 0, outputs * tall.taps * wide.taps):
                    with k.when((self._failed[c].scalar() >> cell[0] & 1).differs(0)):
                        filters[*cell, c].store(totals[*cell, c].load(), count)

    def _failed_vectors(self, run: Index) -> Iterator[tuple[Value, Index]]:
        """Loop over the first input and the number of inputs of each."""
        for c in self.k.loop(0, run, self.k.lanes, never_empty=True):
            with self.k.when(self._failed[c].scalar().differs(0)):
                yield c, minimum(run - c, self.k.lanes)

    def _pixels_that_matter(
        self, gradients: Patch, outputs: Index, failed: Value, not_finite: Value
    ) -> _Pixels:
        """Most failures are due to sparse gradients. Zeros matter only if a sum is not finite."""
        k, (tall, wide), count = self.k, self.axes, self.k.var(0)
        places = k.local(tall.outputs * wide.outputs, 2, element=I64)
        factors = k.local(tall.outputs * wide.outputs, k.lanes, element=F32)
        for y in k.loop(tall.outputs):
            for x in range(wide.outputs):
                values = gradients.cell(y, x).load(outputs)
                factors[count.value].store(values)
                places[count.value, 0].store(y)
                places[count.value, 1].store(x)
                matters = (pack_mask(values.differs(0.0)).to(I64) | not_finite) & failed
                count.value += (gradients.has(y, x) & matters.differs(0)).to(I64)
        return _Pixels(count.value, places, factors)

    def _add_tile(
        self, pixels: _Pixels, cells: Patch, c: Index, count: Index, totals: View
    ) -> None:
        k, (tall, wide) = self.k, self.axes
        inputs = k.local(tall.span, wide.span, k.lanes, element=F32)
        first, last = (pixels.places[i, 0].scalar() for i in (0, pixels.number - 1))
        for y in k.loop(first, last + tall.taps, never_empty=True):
            for x in range(wide.span):
                inputs[y, x].store(cells.cell(y, x, c).load(count))
        for i in k.loop(tall.taps):
            acc = k.accumulators(self.outputs, wide.taps, F32)
            for pixel in k.loop(pixels.number, never_empty=True):
                row, column = (pixels.places[pixel, axis].scalar() for axis in range(2))
                window = [inputs[row + i, column + j].load() for j in range(wide.taps)]
                for output, j in acc:
                    factor = pixels.factors[pixel, output].broadcast()
                    acc[output, j] = fma(factor, window[j], acc[output, j])
            for output, j in acc:
                totals[output, i, j].store(totals[output, i, j].load() + acc[output, j])
