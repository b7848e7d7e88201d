"""Sums of outer products that skip the factors that are zero.

One row of the sums meets a strip of columns, and its mask runs along a chunk's terms. The strip's
vectors stay in L1 while the rows pass.
"""

from typing import NamedTuple

from weldnn.core.target import LINE_FLOATS
from weldnn.jit import F32, I64, U32, Index, Kernel, Value, View, constant, minimum, select
from weldnn.jit.vectors import count_lanes
from weldnn.kernels.common.prefetch import Lookahead
from weldnn.kernels.gemm.microkernel import Panels, new_accumulators
from weldnn.kernels.gemm.outer_products import SumBlock, add_to_rows
from weldnn.kernels.gemm.skipping import (
    FiniteCheck,
    bit_range,
    count_skipped,
    skipping_microkernel,
)

MOST_TERMS = 64
"""In a chunk: the bits of a mask."""
_SAMPLED_VECTORS = 32


class SparseSums(NamedTuple):
    """A chunk's products: `sums[row, column] += factors[term, row] * vectors[term, column]`."""

    k: Kernel
    block: SumBlock
    strips: Panels
    factors: View
    vectors: View
    terms: Value

    def pays(self, vectors: FiniteCheck, break_even: float) -> Value:
        """Whether the vectors are finite, and a sample of the factors is less dense than that."""
        k, total = self.k, self.k.var(0)
        for number in k.loop(_SAMPLED_VECTORS, never_empty=True):
            term = self.terms * number // _SAMPLED_VECTORS
            row = self.block.rows // k.lanes * (13 * number % _SAMPLED_VECTORS) // _SAMPLED_VECTORS
            sample = self.factors[term, row * k.lanes].load(minimum(self.block.rows, k.lanes))
            total.value += count_lanes(sample.differs(0.0))
        most = int(break_even * _SAMPLED_VECTORS)
        is_sparse: Value = total.value < most * minimum(self.block.rows, k.lanes)
        return is_sparse & vectors.result.equals(0.0)

    def add(
        self, sums: View, is_first: Value, ahead: Lookahead, prefetches: int, counter: View | None
    ) -> None:
        """As `SumBlock.add_products`, with so many `prefetches` for each row of a strip."""
        k, block, strips = self.k, self.block, self.strips
        tile, masks = k.local(MOST_TERMS, k.lanes, element=F32), k.local(2, k.lanes, element=U32)
        strip_count = (block.columns + strips.width - 1) // strips.width
        ahead.spread(strip_count * block.rows * prefetches)
        for column in k.loop(0, block.columns, strips.width, never_empty=True):
            for width in strips.widths(k, block.columns - column <= strips.last_width):
                vectors, columns = self.vectors[:, column:], minimum(block.columns - column, width)
                for top in k.loop(0, block.rows, k.lanes, never_empty=True):
                    count = minimum(block.rows - top, k.lanes)
                    self._stage(top, count, tile, masks)
                    for row in k.loop(count, never_empty=True):
                        for _ in range(prefetches):
                            ahead.advance()
                        own = sums[top + row, column:]
                        for c in range(0, width, LINE_FLOATS):
                            own[c].prefetch()
                        low, high = (masks[half, row].scalar().to(I64) for half in range(2))
                        mask, acc = low | high << U32.bits, new_accumulators(k, 1, width)
                        skipping_microkernel(k, [tile[:, row]], mask, [vectors], width, acc)
                        count_skipped(counter, bit_range(0, self.terms) ^ mask, columns)
                        add_to_rows(k, acc, [own], is_first, drops_sign=True)

    def _stage(self, top: Value, count: Index, tile: View, masks: View) -> None:
        """Copy the factors of `count` rows to `tile`, and make both halves of each row's mask."""
        k = self.k
        for half in range(2):
            bits, bit = k.var(k.zeros(U32)), k.var(constant(1, U32.times(k.lanes)))
            for term in k.loop(half * U32.bits, minimum(self.terms, (half + 1) * U32.bits)):
                factors = self.factors[term, top].load(count)
                tile[term].store(factors)
                bits.value = select(factors.differs(0.0), bits.value | bit.value, bits.value)
                bit.value += bit.value
            masks[half].store(bits.value)
