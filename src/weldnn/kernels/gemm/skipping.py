"""The microkernel's second form, which skips the inputs that are zero, as half are after a ReLU.

One pixel meets a strip of panels, about eight vectors wide. A bit mask marks those of up to 64
inputs that are not zero, and only their rows of weights are multiplied. The rows of that run stay
in L1 while a block's pixels pass. See Gong et al., "SparseTrain" (2020). Two pixels may also share
a mask, which then marks the inputs that are not zero in either.

Both forms add the same products in the same order, and so give the same bits, with two provisos:

- Zero times infinity is NaN, so nothing is skipped where a weight is not finite.
- A skipped product could have turned a sum of -0 into +0, so both forms end by adding +0.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from operator import or_
from typing import NamedTuple

from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import FLOAT32
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import typical
from weldnn.core.target import Target
from weldnn.jit import F32, I32, I64, Accumulators, Index, Kernel, Value, View, constant, maximum
from weldnn.jit.system import atomic_add
from weldnn.jit.vectors import lowest_bit, pack_mask, reduce_lanes
from weldnn.kernels.gemm.dot import FMA, Dot
from weldnn.kernels.gemm.microkernel import Microtile, multiply_vectors

SKIPS_ZEROS = ", skips zeros"
"""The end of a schedule's name."""
_STRIP_VECTORS = 8  # independent sums, enough to hide the latency of two FMA units
_LEAST_VECTORS = 4  # fewer would wait for each other longer than skipping saves
_ENOUGH_PIXELS = 64  # for a thread, to be worth reading all the weights
_NARROW_MARGIN = 0.8
_FINE_MAP = 8  # pixels for each channel
_RUNS = 64, 32
_MASK_CYCLES = 14  # to make one, and to mispredict the end of its loop
_CARRY_CYCLES = 3  # to carry a vector of sums from one run to the next


class Strips(NamedTuple):
    """The shape in which a product skips zeros."""

    panels: int
    """The panels in a strip."""
    run: int
    """The inputs that one mask covers."""
    pixels: int = 1
    """Those that share a mask, and so each row of weights that is loaded."""


def choose_strips(tile: Microtile, channels: int, depth: int, target: Target) -> Strips | None:
    """The strips for a product with this many outputs and inputs, or None if it cannot skip."""
    vectors = ceil_div(channels, target.lanes)
    is_plain = tile.dot.inputs == FLOAT32 and tile.split == 1
    if not is_plain or vectors < _LEAST_VECTORS or depth < _RUNS[-1]:
        return None
    panels = ceil_div(min(vectors, _STRIP_VECTORS), tile.vectors)
    row_bytes = panels * tile.width(target.lanes) * FLOAT32.itemsize
    most = min(depth, target.l1 * 3 // 4 // row_bytes)
    return Strips(panels, next((run for run in _RUNS if run <= most), _RUNS[-1]))


def waits_for_sums(vectors: int) -> bool:
    """Whether so few vectors of sums leave the FMA units idle for much of their latency."""
    return vectors < _STRIP_VECTORS * 3 // 4


def fit_strips(strips: Strips, tile: Microtile, problem: ConvProblem, target: Target) -> Strips:
    """Adapt strips to the threads and to the map. That changes neither the bits nor the packing."""
    outputs, threads = ceil_div(problem.group_outputs, target.lanes), target.threads

    def busiest(panels: int) -> int:
        """The most vectors that a thread gets, if threads share out strips of so many panels."""
        width = panels * tile.vectors
        count = ceil_div(outputs, width)
        ends = [min(count * thread // threads * width, outputs) for thread in range(threads + 1)]
        return max(end - start for start, end in pairwise(ends))

    narrow = ceil_div(_LEAST_VECTORS, tile.vectors)
    has_few_pixels = typical(problem.pixels) * problem.groups < threads * _ENOUGH_PIXELS
    if has_few_pixels and busiest(narrow) <= _NARROW_MARGIN * busiest(strips.panels):
        strips = strips._replace(panels=narrow)
    vectors, window = min(strips.panels * tile.vectors, outputs), problem.window
    # In the fine maps of a network's early layers, neighbours have mostly the same zeros.
    is_fine = window.rank > 0 and typical(window.size[-1]) ** 2 > _FINE_MAP * problem.group_inputs
    wants_pairs = waits_for_sums(vectors) or (is_fine and window.taps == 1)
    has_room = 3 * vectors + target.reserved <= target.registers
    is_paired = wants_pairs and has_room and typical(problem.pixels) > 1
    return strips._replace(pixels=2 if is_paired else 1)


class Walk(NamedTuple):
    """The work under one mask, from which the time of skipping is estimated."""

    run: int
    vectors: int
    pixels: int = 1

    def relative_time(self, density: float, target: Target) -> float:
        """Skipping's time over the dense form's, if the share `density` of a mask's bits is set."""
        return min(self._overhead(target) + density * self._slowdown, 1)

    def break_even(self, target: Target) -> float:
        """The density below which skipping is quicker."""
        return (1 - self._overhead(target)) / self._slowdown

    def _overhead(self, target: Target) -> float:
        sums = self.pixels * self.vectors
        return (_MASK_CYCLES + _CARRY_CYCLES * sums) * target.costs.fma_rate / (self.run * sums)

    @property
    def _slowdown(self) -> float:
        """A lone pixel is bound by loads: of a vector for each product, and of its own input."""
        return 1 + 2 / self.vectors if self.pixels == 1 else 1


class FiniteCheck:
    """Finds out whether all the vectors that it is shown are finite."""

    def __init__(self, k: Kernel) -> None:
        self._largest = k.var(k.zeros(I32))  # magnitudes order as their bits do, with NaN last

    def include(self, vector: Value) -> None:
        self._largest.value = maximum(self._largest.value, abs(vector.widened()).bits_as(I32))

    @property
    def result(self) -> Value:
        """Zero if they are, and otherwise NaN."""
        return reduce_lanes(self._largest.value, maximum).bits_as(F32) * 0.0


def nonzero_mask(pixels: Sequence[View], count: int) -> Value:
    """One bit for each of `count` adjacent inputs, which is set unless it is zero in all pixels.

    NaN is not zero.
    """
    merged = reduce(or_, (inputs.load(lanes=count).bits_as(I32) for inputs in pixels))
    return pack_mask(merged.bits_as(F32).differs(0.0)).to(I64)


def skipping_microkernel(
    k: Kernel,
    pixels: Sequence[View],
    mask: Value,
    panels: Sequence[View],
    width: int,
    acc: Accumulators,
    dot: Dot = FMA,
) -> None:
    """Add `pixels[p][c] * weights[c]` for each bit `c` of `mask`, lowest first.

    A row of weights is the rows of the `panels`, [input, width], side by side.
    """
    left = k.var(mask)
    with k.when(mask.differs(0)), k.repeat() as leave_if:
        c = lowest_bit(left.value)
        # Loads from a plain pointer are cheaper than those with an index.
        rows = [replace(row, pointer=k.opaque(row.pointer)) for row in (p[c] for p in panels)]
        places = [divmod(v * k.lanes, width) for v in range(acc.vectors)]
        weights = [rows[panel][column].load() for panel, column in places]
        multiply_vectors(k, [inputs[c] for inputs in pixels], weights, acc, dot)
        left.value &= left.value - 1
        leave_if(left.value.equals(0))


def bit_range(first: Index, count: Index) -> Value:
    """A mask of `count` bits, from 1 to 64, that start at bit `first`."""
    return ~(constant(-2) << count - 1) << first


def count_skipped(counter: View | None, skipped: Value, channels: Index) -> None:
    """If there is a counter, add the products of `channels` with each input in this mask."""
    if counter:
        atomic_add(counter, skipped.apply("ctpop") * channels)


def drop_sign_of_zero(acc: Accumulators) -> None:
    """Turn sums of -0, which only an underflow leaves, into +0."""
    for cell in acc:
        acc[cell] += 0.0
