"""Computes weight gradients directly, where Winograd's have failed their check."""

from collections.abc import Iterable

from weldnn.jit import F32, I64, Index, Kernel, Value, View, fma, minimum, pack_mask
from weldnn.kernels.winograd.matrices import Axes
from weldnn.kernels.winograd.tiles import CHANNELS_AT_ONCE, Patch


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

    def repair(self, c: Index, tiles: Iterable[tuple[Patch, Patch]], filters: View) -> None:
        """Recompute those `filters` that failed. They are [output, y, x, input in run].

        `tiles` loops over each tile's gradients and inputs, from the first of these channels on.
        """
        k, (tall, wide), failed = self.k, self.axes, self._failed[c].scalar()
        with k.when(failed.differs(0), is_rare=True):
            count = minimum(filters.shape[-1] - c, k.lanes)
            totals = k.local(self.outputs, tall.taps, wide.taps, k.lanes, element=F32)
            for cell in k.grid(totals.shape[:3]):
                totals[cell].store(k.zeros(F32))
            for gradients, cells in tiles:
                self._add_tile(gradients, cells, filters.shape[0], c, count, totals)
            for cell in k.grid(totals.shape[:3], 0, filters.shape[0] * tall.taps * wide.taps):
                with k.when((failed >> cell[0] & 1).differs(0)):
                    filters[*cell, c].store(totals[cell].load(), count)

    def _add_tile(
        self, gradients: Patch, cells: Patch, outputs: Index, c: Index, count: Index, totals: View
    ) -> None:
        k, (tall, wide) = self.k, self.axes
        pixels = tall.outputs, wide.outputs
        factors, is_real = k.local(*pixels, k.lanes, element=F32), k.local(*pixels, element=I64)
        inputs = k.local(tall.span, wide.span, k.lanes, element=F32)
        # Most failures are due to sparse gradients. Skip their zeros, unless a sum is not finite.
        needed = k.var(self._not_finite[c].scalar())
        for y in k.loop(tall.outputs):
            for x in range(wide.outputs):
                values = gradients.cell(y, x).load(outputs)
                factors[y, x].store(values)
                is_real[y, x].store(gradients.has(y, x).to(I64))
                needed.value |= pack_mask(values.differs(0.0)).to(I64)
        with k.when((needed.value & self._failed[c].scalar()).differs(0)):
            for y in k.loop(tall.span):
                for x in range(wide.span):
                    inputs[y, x].store(cells.cell(y, x, c).load(count))
            for i in k.loop(tall.taps):
                acc = k.accumulators(self.outputs, wide.taps, F32)
                for row, column in ((y, x) for y in k.loop(pixels[0]) for x in k.loop(pixels[1])):
                    with k.when(is_real[row, column].scalar().differs(0)):
                        window = [inputs[row + i, column + j].load() for j in range(wide.taps)]
                        for output, j in acc:
                            factor = factors[row, column, output].broadcast()
                            acc[output, j] = fma(factor, window[j], acc[output, j])
                for output, j in acc:
                    totals[output, i, j].store(totals[output, i, j].load() + acc[output, j])
