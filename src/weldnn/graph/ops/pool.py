"""Max and average pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import BYTES, FLOAT64, INT16, DType
from weldnn.core.errors import ArgumentError
from weldnn.core.sizes.symbolic import at_most, is_positive
from weldnn.core.window import Window, check_fit
from weldnn.graph.ir import Node
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.banded import Band, Banding, BandOp, Work
from weldnn.kernels.common.pooling import typical_cells
from weldnn.kernels.pool.forward import pool_steps
from weldnn.reference.pool import average_pool, max_pool
from weldnn.runtime import Step

POOLED_INTEGERS = BYTES | {INT16}


@dataclass(frozen=True)
class Pool(BandOp):
    window: Window
    counted: Window | None = None
    """None for a max pool. An average divides by the count of this window's unpadded cells."""

    @property
    def label(self) -> str:
        return "average pool" if self.counted else "max pool"

    def shapes(self, x: Shape) -> Sequence[Shape]:
        if len(x) < 3 or x[2:] != self.window.size:
            raise ArgumentError(f"x must be images of size {self.window.size}, got shape {x}")
        return [(*x[:2], *self.window.output)]

    def dtypes(self, x: DType) -> Sequence[DType]:
        is_kept = x == FLOAT64 or (x in POOLED_INTEGERS and not self.counted)
        return [x] if is_kept else super().dtypes(x)

    def evaluate(self, x: Array) -> Sequence[Array]:
        if self.counted:
            return [average_pool(x, self.window, self.counted)]
        return [max_pool(x, self.window).astype(x.dtype if x.dtype in POOLED_INTEGERS else float)]

    def band_window(self, node: Node) -> Window | None:
        return self.window

    def work(self, plan: Lowering, node: Node, banding: Banding | None = None) -> Work:
        def steps(band: Band) -> list[Step]:
            src, dst = band.source(node.operands[0]), band.result(node.output)
            counted = self.counted
            counted = counted.band(band.writes)[1] if counted and band.writes else counted
            return pool_steps(src, dst, band.window or self.window, counted, plan.target)

        flops = math.prod(node.output.shape) * typical_cells(self.window)
        return Work(self.label, steps, flops, reads=attrgetter("has_adjacent_last_axis"))


def make_pool(
    window: Window,
    *,
    average: bool,
    ceil_mode: bool = False,
    count_padding: bool = False,
    may_be_empty: bool = False,
) -> Pool:
    """A max or average pool. `ceil_mode` adds a last, partial window if it starts in the image."""
    after = list(window.after)
    for axis, count in enumerate(window.output if ceil_mode else ()):
        size, stride, reach = window.size[axis], window.stride[axis], window.reach[axis]
        start = count * stride - window.before[axis]
        overhang = start + reach - size
        is_added = is_positive(at_most(size - start, after[axis] + stride - overhang))
        after[axis] += is_added * (overhang - after[axis])
    whole = window._replace(after=tuple(after))
    if not may_be_empty or any(count < 0 for count in whole.output):
        check_fit(whole)
    if not (average and count_padding):
        return Pool(whole, whole if average else None)
    counted = whole._replace(
        size=tuple(map(sum, zip(window.size, window.before, window.after, strict=True))),
        before=(0,) * window.rank,
        after=tuple(new - old for new, old in zip(after, window.after, strict=True)),
    )
    return Pool(whole, counted)


def summing_pool(window: Window) -> Pool:
    """A pool that sums each window: an average whose divisor is always 1."""
    ones, zeros = (1,) * window.rank, (0,) * window.rank
    return Pool(window, Window(window.output, ones, ones, window.dilation, zeros, zeros))
