"""Cuts a convolution's outputs into blocks, and says where a block's inputs are staged.

A matrix register loads 16 rows at one pitch, so no indirection buffer can serve it. A block's
inputs are copied ("staged") instead, with their padding, and numbered as one row of positions. The
inputs of 16 consecutive positions, under any tap, then lie at one pitch. Positions between two rows
of the image have no output. With a stride, each phase of it is staged in a plane of its own.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.integers import ceil_div, even_share, round_up
from weldnn.core.sizes.symbolic import at_least, at_most, is_open, typical
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.jit.amx import ROW_BYTES, ROWS

SIDE = 2 * ROWS
"""The positions, and the output channels, in a microtile of two by two registers."""
STEP_BYTES = SIDE * ROW_BYTES
"""The weights that a microtile takes in one step."""
_WIDEST_BLOCK = 256  # so that a block has enough rows to outweigh its halo
_ITEM_CYCLES = 1200
_FIRST_LOAD_CYCLES = 48  # extra cycles for a step that is the first to load its weights


class Axis(NamedTuple):
    """One axis of a block. Its fields reach the kernels when they run."""

    block: int
    """The outputs in a block. The last block may have fewer."""
    halo: int
    """The staged cells beyond one for each output."""
    pitch: int
    """Positions from one cell to the next."""
    taps: int
    phases: int
    """Tap `t` reads the plane `t % phases`, shifted by `t // phases * jump` cells."""
    jump: int


class Cut(NamedTuple):
    """How a convolution is cut into blocks and work items."""

    blocks: Shape
    """The number of blocks along each axis."""
    plane_per_tap: tuple[bool, ...]
    """For each axis, whether every tap gets a plane. That copies more, but needs no halo."""
    shares: int = 1
    """The work items of a block, each with its own panels."""


class Product(NamedTuple):
    """The sizes that decide a cut's cost. The window's first axis is the batch."""

    window: Window
    groups: int
    chunks: int
    """A chunk is the input channels that fill a row of a register."""
    panels: int
    is_in_place: bool = False
    """Whether the inputs need no staging."""
    most_positions: int = 1024

    @property
    def steps(self) -> int:
        return self.chunks * self.window.taps

    def axes(self, cut: Cut) -> list[Axis]:
        window, pitch, axes = self.window, 1, list[Axis]()
        for a in reversed(range(window.rank)):
            size, shared = window.output[a], 0
            block = ceil_div(typical(size), cut.blocks[a])
            block = at_most(even_share(at_least(size, 1), block), block) if is_open(size) else block
            taps, stride, dilation = window.kernel[a], window.stride[a], window.dilation[a]
            common = math.gcd(stride, dilation)
            phases, jump = (
                taps if cut.plane_per_tap[a] else min(taps, stride // common),
                dilation // common,
            )
            halo = (taps - 1) // phases * jump
            # One row's padding is also the next one's.
            if cut.blocks[a] == stride == 1 and not is_open(size):
                shared = at_most(at_most(window.before[a], window.after[a]), halo)
            axes.append(Axis(block, halo, pitch, taps, phases, jump))
            pitch *= block + halo - shared
        return axes[::-1]


def positions(axes: Sequence[Axis]) -> int:
    """The number of positions from a whole block's first output to its last."""
    return 1 + sum((axis.block - 1) * axis.pitch for axis in axes)


def plane_cells(axes: Sequence[Axis]) -> int:
    """The cells of one staged plane, including those that the last microtile reads in excess."""
    return round_up(positions(axes), SIDE) + sum(axis.halo * axis.pitch for axis in axes)


def odd(cells: int) -> int:
    """Round up to an odd count, so that consecutive chunks use different cache sets."""
    return cells // 2 * 2 + 1


def planes(axes: Sequence[Axis]) -> int:
    return math.prod(axis.phases for axis in axes)


def choose_cut(product: Product, target: Target, *, by_image: bool = False) -> tuple[float, Cut]:
    """The cycles of the quickest cut, and that cut. No cut changes a bit of the result."""
    window = Window(*(tuple(map(typical, field)) for field in product.window))
    if min(window.output) < 1:
        window = window._replace(size=window.reach, before=(0,) * window.rank, after=window.before)
    return _quickest(product._replace(window=window), target, by_image)


@lru_cache(maxsize=1024)
def _quickest(product: Product, target: Target, by_image: bool) -> tuple[float, Cut]:
    return min((_cycles(product, cut, target), cut) for cut in _cuts(product, target, by_image))


def _cuts(product: Product, target: Target, by_image: bool) -> Iterator[Cut]:
    window, threads = product.window, target.threads
    pixels, rank = math.prod(window.output), window.rank
    counts, count = set[int](), ceil_div(pixels, product.most_positions)
    while not counts or count * SIDE <= pixels:
        counts |= {count, round_up(count, threads)}
        count = ceil_div(3 * count, 2)
    has_halo = [reach > stride for reach, stride in zip(window.reach, window.stride, strict=True)]
    choices = {tuple(halo and a >= first for a, halo in enumerate(has_halo)) for first in range(4)}
    for blocks in {
        _blocks_per_axis(count, window, any(has_halo[:-1]), by_image) for count in counts
    }:
        lacking = ceil_div(threads, math.prod(blocks) * product.groups)
        for shares in {min(n, product.panels) for n in (1, *(lacking << i for i in range(4)))}:
            yield from (
                Cut(blocks, plane_per_tap, shares) for plane_per_tap in {*choices, (False,) * rank}
            )


def _blocks_per_axis(count: int, window: Window, has_halo: bool, by_image: bool) -> Shape:
    """The blocks along each axis for about `count` in all, cutting the outer axes first."""
    sizes, blocks = window.output, [1] * window.rank
    blocks[-1] = ceil_div(sizes[-1], _WIDEST_BLOCK) if has_halo else 1
    blocks[0] = sizes[0] if by_image else blocks[0]
    for axis, size in enumerate(sizes):
        wanted = blocks[axis] * ceil_div(count, math.prod(blocks))
        blocks[axis] = ceil_div(size, ceil_div(size, wanted))
    return tuple(blocks)


def _cycles(product: Product, cut: Cut, target: Target) -> float:
    axes, costs, steps = product.axes(cut), target.costs, product.steps
    panels = ceil_div(product.panels, cut.shares)
    microtile = steps * costs.matrix_step + costs.matrix_epilogue
    microtiles = ceil_div(positions(axes), ROWS) / 2
    multiplying = panels * (microtiles * microtile + steps * _FIRST_LOAD_CYCLES)
    lines = planes(axes) * plane_cells(axes) * product.chunks
    staging = lines * costs.staging
    if lines * ROW_BYTES > target.l2 // 2:
        multiplying *= lines * ROW_BYTES // (target.l2 // 2) + 1
    weights = panels * steps * STEP_BYTES
    cold = max(multiplying, weights / costs.cold_bytes)
    parts = product.groups * cut.shares
    rounds = ceil_div(math.prod(cut.blocks) * parts, target.threads)
    cold_rounds = min(rounds, parts) if weights * parts <= target.l2 // 2 else rounds
    overhead = staging * (not product.is_in_place) + _ITEM_CYCLES
    # A slow core's last item cannot be stolen, and another core wrote most of a shared block.
    contention = (multiplying + overhead) / 2 + staging * (math.prod(cut.blocks) < target.threads)
    return (
        rounds * (overhead + multiplying)
        + cold_rounds * (cold - multiplying)
        + contention * (target.threads > 1)
    )
