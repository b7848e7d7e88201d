"""Products whose left side lies in a work item's scratch, padded to whole microtiles."""

from collections.abc import Iterator

from weldnn.core.target import Target
from weldnn.jit import F32, Index, Kernel, Value, View
from weldnn.kernels.common.prefetch import Prefetcher
from weldnn.kernels.gemm.microkernel import Microtile, choose_microtile, microkernel

UNROLL = 4


def full_microtile(target: Target) -> Microtile:
    """One microtile for all sizes, so that a kernel and a packing serve any sequence length."""
    return choose_microtile(target.registers // 8 * target.lanes, target)


def multiply_panel(
    k: Kernel, left: View, panel: View, tile: Microtile, ahead: Prefetcher
) -> Iterator[tuple[Value, int, Value]]:
    """Yield (row, column, vector) over `left @ panel`, for the microtile's width."""
    rows, depth = left.shape
    rest: Index = depth % UNROLL
    for top in k.loop(0, rows, tile.pixels, never_empty=True):
        acc, pixels = k.accumulators(tile.pixels, tile.vectors, F32), left[top:].rows(tile.pixels)
        for first, count, unroll in (0, depth - rest, UNROLL), (depth - rest, rest, 1):
            with k.when(count > 0):
                inputs = [pixel[first:] for pixel in pixels]
                microkernel(k, inputs, panel[first:], count, acc, ahead, unroll, tile.dot, 1)
        for p, v in acc:
            yield top + p, v * k.lanes, acc[p, v]
