"""The microkernel on vector registers, for matrix products and most convolutions.

It updates a microtile of MR pixels by NR vectors of output channels, as in Van Zee and van de
Geijn, "BLIS: A Framework for Rapidly Instantiating BLAS Functionality" (2015). Each step of its
reduction loads one row of packed weights, and broadcasts the inputs of each pixel. Inputs may thus
lie anywhere. docs/architecture.md has the contract, and `skipping.py` and `pairing.py` two
more forms.

AMX has its own in `kernels/amx/`. Depthwise and narrow groups, Winograd's on-the-fly product and
its direct recomputation also multiply in loops of their own.

Where output channels would leave lanes idle, the reduction is split over lanes: each channel takes
`split` lanes, which work on consecutive steps at once and are added up at the end.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from weldnn.core.integers import ceil_div, round_up
from weldnn.core.sizes.symbolic import known
from weldnn.core.target import Target
from weldnn.jit import Accumulators, Index, Kernel, Type, Value, View, shuffle
from weldnn.kernels.common.prefetch import Prefetcher
from weldnn.kernels.gemm.dot import FMA, Dot


class Panels(NamedTuple):
    """How output channels are cut into panels, each as wide as a microtile."""

    width: int
    last_width: int
    """The channels in the last panel, or 0 if only a run knows them."""

    def widths(self, k: Kernel, is_last: Value) -> Iterator[int]:
        """Yield this panel's width. The body is written twice if the last panel is narrower."""
        assert self.last_width
        for last in k.branch(is_last if self.last_width != self.width else False):
            yield self.last_width if last else self.width


def new_accumulators(k: Kernel, pixels: int, channels: int, dot: Dot = FMA) -> Accumulators:
    return k.accumulators(pixels, ceil_div(channels, k.lanes), Type.of(dot.sums))


def multiply_row(
    k: Kernel,
    inputs: Sequence[View],
    weights: View,
    acc: Accumulators,
    dot: Dot = FMA,
    split: int = 1,
) -> None:
    """One step of the reduction: the next inputs of each pixel, times a row of weights."""
    lanes = k.lanes * dot.terms
    row = [weights[v * lanes].load(lanes=lanes) for v in range(acc.vectors)]
    multiply_vectors(k, inputs, row, acc, dot, split)
    k.forget_loads()  # or LLVM loads later rows early, and spills


def multiply_vectors(
    k: Kernel,
    inputs: Sequence[View],
    row: Sequence[Value],
    acc: Accumulators,
    dot: Dot,
    split: int = 1,
) -> None:
    """As `multiply_row`, for a row of weights that has been loaded."""
    for p, source in enumerate(inputs):
        x = source.broadcast(split * dot.terms, lanes=k.lanes * dot.terms)
        for v, w in enumerate(row):
            total = dot.emit(x, w, acc[p, v])
            # Left alone, LLVM puts off the products, or regroups their additions, and spills.
            acc[p, v] = k.pin(total, p * acc.vectors + v) if dot.temporaries else k.settle(total)


def microkernel(
    k: Kernel,
    pixels: Sequence[View],
    weights: View,
    depth: Index,
    acc: Accumulators,
    ahead: Prefetcher,
    unroll: int,
    dot: Dot,
    split: int,
) -> None:
    """Add `pixels[p][c] * weights[c]` over `depth` channels, a multiple of `unroll`."""
    for first in k.loop(0, depth, unroll, never_empty=True):
        ahead.advance()
        for c in range(0, unroll, split * dot.terms):
            inputs = [pixel[first:][c] for pixel in pixels]
            multiply_row(k, inputs, weights[first:][c], acc, dot, split)


def sum_lanes(k: Kernel, acc: Accumulators, split: int) -> Accumulators:
    """Add up the `split` lanes of each output channel, which leaves one lane for each."""
    if split == 1:
        return acc
    halved = k.accumulators(acc.pixels, ceil_div(acc.vectors, 2), acc.element)
    for p, v in halved:
        low, high = acc[p, 2 * v], acc[p, min(2 * v + 1, acc.vectors - 1)]
        even, odd = (shuffle(low, range(first, 2 * k.lanes, 2), high) for first in range(2))
        halved[p, v] = even + odd
    return sum_lanes(k, halved, split // 2)


_MOST_PIXELS = 8  # each takes an address register, of which x86 has 15


class Microtile(NamedTuple):
    pixels: int
    vectors: int
    split: int = 1
    """The lanes of each output channel."""
    dot: Dot = FMA

    @property
    def name(self) -> str:
        split = f" split over {self.split} lanes" * (self.split > 1)
        return f"tile {self.pixels}×{self.vectors}{split}{self.dot.suffix}"

    @property
    def terms(self) -> int:
        """The inputs of a pixel that one step of the reduction takes."""
        return self.split * self.dot.terms

    def width(self, lanes: int) -> int:
        return self.vectors * lanes // self.split

    def panels(self, channels: int, lanes: int) -> Panels:
        return Panels(self.width(lanes), known((channels - 1) % self.width(lanes) + 1) or 0)

    def cycles(self, channels: int, terms: int, target: Target) -> float:
        """The estimated time for one pixel's `channels` sums, each of `terms` products."""
        full, rest = divmod(ceil_div(channels * self.split, target.lanes), self.vectors)
        costs, total = target.costs, 0.0
        for vectors in [self.vectors] * full + [rest] * bool(rest):
            multiplying = self.pixels * vectors / self.dot.rate / 2
            loading = (self.pixels + vectors + 1) / costs.load_rate
            row = max(multiplying, loading, costs.fma_latency)
            pairs = sum(ceil_div(vectors, 2**level) for level in range(1, self.split.bit_length()))
            total += terms / self.terms * row / self.pixels + pairs * costs.lane_sum
        return total * 2 / costs.fma_rate  # half-width units take every instruction twice


def microtile_of(vectors: int, target: Target, dot: Dot = FMA, split: int = 1) -> Microtile:
    """The tallest microtile of this width that fits the registers."""
    free = target.registers - vectors - target.reserved - dot.temporaries
    return Microtile(min(free // vectors, _MOST_PIXELS), vectors, split, dot)


@lru_cache(maxsize=1024)
def choose_microtile(
    channels: int, target: Target, dot: Dot = FMA, *, split: int = 1, even: bool = False
) -> Microtile:
    """The quickest microtile. With `even`, a partial last panel costs as much as a full one."""
    needed, preferred = ceil_div(channels * split, target.lanes), target.registers // 8

    def cost(microtile: Microtile) -> tuple[float, int]:
        computed = round_up(channels, microtile.width(target.lanes)) if even else channels
        cycles = round(microtile.cycles(computed, 1024, target), 6)
        return cycles, abs(microtile.vectors - preferred)

    widths = range(1, min(needed, preferred + 1, 4) + 1)
    return min((microtile_of(vectors, target, dot, split) for vectors in widths), key=cost)


@lru_cache(maxsize=1024)
def choose_split_microtile(
    channels: int, depth: int, taps: int, target: Target, dot: Dot = FMA
) -> Microtile:
    """The quickest microtile for `taps` runs of `depth` inputs, split over lanes if that pays."""
    powers = (2**level for level in range(target.lanes.bit_length()))
    splits = [split for split in powers if depth % (split * dot.terms) == 0]

    def cost(microtile: Microtile) -> float:
        margin = microtile.split > 1 or target.costs.lane_split_margin
        return microtile.cycles(channels, depth * taps, target) * margin

    return min((choose_microtile(channels, target, dot, split=n) for n in splits), key=cost)
