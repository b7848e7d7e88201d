"""Chooses the register tile for a count of output channels."""

from functools import lru_cache
from typing import NamedTuple

from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.kernels.tile import Panels

_MOST_PIXELS = 8  # each takes an address register, of which x86 has 15
_RESERVED_REGISTERS = {"avx512": 1, "avx2": 1, "generic": 2, "neon": 6}
"""Beside the sums and a row of weights: for a broadcast, a product, or several pixels at once."""
_UNFOLDING_CYCLES = 2  # for each pair of vectors: two shuffles and an addition
_WORTH_FOLDING = 0.93


class TileShape(NamedTuple):
    pixels: int
    vectors: int
    fold: int = 1
    """The lanes of each output channel."""

    def width(self, lanes: int) -> int:
        return self.vectors * lanes // self.fold

    def panels(self, channels: int, lanes: int) -> Panels:
        return Panels(self.width(lanes), (channels - 1) % self.width(lanes) + 1)

    def cycles(self, channels: int, terms: int, target: Target) -> float:
        """For one pixel's sums of so many terms."""
        full, rest = divmod(ceil_div(channels * self.fold, target.lanes), self.vectors)
        total = 0.0
        for vectors in [self.vectors] * full + [rest] * bool(rest):
            # A core starts two FMAs and two loads a cycle, and a sum waits four for the last.
            row = max(self.pixels * vectors / 2, (self.pixels + vectors) / 2 + 0.5, 4)
            pairs = sum(ceil_div(vectors, 2**level) for level in range(1, self.fold.bit_length()))
            total += terms / self.fold * row / self.pixels + pairs * _UNFOLDING_CYCLES
        return total * 2 / target.fma_rate


@lru_cache(maxsize=1024)
def choose_tile(channels: int, target: Target, *, fold: int = 1, even: bool = False) -> TileShape:
    """The tile that takes the fewest cycles. With `even`, the last panel is computed in full."""
    needed, preferred = ceil_div(channels * fold, target.lanes), target.registers // 8

    def shape(vectors: int) -> TileShape:
        free = target.registers - vectors - _RESERVED_REGISTERS[target.isa]
        return TileShape(min(free // vectors, _MOST_PIXELS), vectors, fold)

    def cost(tile: TileShape) -> tuple[float, int]:
        width = tile.width(target.lanes)
        computed = ceil_div(channels, width) * width if even else channels
        return round(tile.cycles(computed, 1024, target), 6), abs(tile.vectors - preferred)

    return min(map(shape, range(1, min(needed, preferred + 1, 4) + 1)), key=cost)


@lru_cache(maxsize=1024)
def choose_folded_tile(channels: int, depth: int, taps: int, target: Target) -> TileShape:
    """As `choose_tile`, for `taps` runs of `depth` inputs, and folded where that clearly pays."""
    folds = [2**level for level in range(target.lanes.bit_length()) if depth % 2**level == 0]

    def cost(tile: TileShape) -> float:
        return tile.cycles(channels, depth * taps, target) * (tile.fold > 1 or _WORTH_FOLDING)

    return min((choose_tile(channels, target, fold=fold) for fold in folds), key=cost)
