"""Chooses how a Winograd layer is split among threads. All ways give the same bits."""

import math
from enum import Enum, auto
from typing import NamedTuple

from weldnn.core.conv import ConvProblem
from weldnn.core.target import Target
from weldnn.kernels.winograd.on_the_fly import OnTheFlyProduct
from weldnn.kernels.winograd.prepacked import PrepackedProduct

_ENOUGH_SLICES = 4  # for each thread, so that a remainder matters little


class SplitBy(Enum):
    """What a work item of the product takes."""

    BLOCK = auto()
    """Some tiles, from input to output. They stay on one core, which reads all the weights."""
    SLICE = auto()
    """Some output channels of a block, after all inputs have been transformed."""
    POSITION = auto()
    """One position of every tile, for one slice. The products then pass between cores too."""


class Split(NamedTuple):
    by: SplitBy
    parts: int | None = None
    """The number of blocks is a multiple of this. Each part reads all the weights."""


def has_slices_for_all(slices: int, target: Target) -> bool:
    """Whether so many work items keep all threads busy."""
    return slices >= _ENOUGH_SLICES * target.threads or slices % target.threads == 0


def choose_split(
    problem: ConvProblem, product: PrepackedProduct | OnTheFlyProduct, tiles: int, target: Target
) -> Split:
    """Split by tiles if there are enough to pay for each thread reading all the weights."""
    if isinstance(product, OnTheFlyProduct):
        return Split(SplitBy.SLICE)
    threads, (slices, _) = target.threads, product.slices
    # Multiplying this many tiles by a vector of weights takes as long as loading it from memory.
    break_even = 4 * target.lanes * target.costs.fma_rate / target.costs.cold_bytes
    is_reread_anyway = tiles > (threads - 1) * product.block_tiles(tiles, None)
    if tiles >= threads * break_even or is_reread_anyway:
        return Split(SplitBy.BLOCK, threads)
    if has_slices_for_all(slices, target):
        return Split(SplitBy.SLICE)
    parts = threads // math.gcd(slices, threads)
    reread = threads * problem.group_inputs * problem.out_channels
    passed_on = 2 * tiles * (problem.in_channels + problem.out_channels)  # written, and read
    if threads > 2 and tiles < parts * break_even and reread > passed_on:
        return Split(SplitBy.POSITION)
    return Split(SplitBy.BLOCK if parts == threads else SplitBy.SLICE, parts)
