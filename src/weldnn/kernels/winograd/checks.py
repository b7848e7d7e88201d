"""Finds the results that Winograd's rounding may have spoilt, so that they are computed directly.

Its rounding errors scale with all the inputs under a tile, not just with those in a result's own
window. There are two checks, since neither is complete alone:

- The input check finds a window whose inputs are far smaller than its tile's, whatever the filters.
  It misses a filter that has weights only for the channels with small inputs.
- The output check finds results that are far smaller than the products that they were summed from.
  It misses an outlier that the filters cancel between channels.
"""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from weldnn.jit import F32, I32, Index, Kernel, Value, fma, maximum, minimum, select
from weldnn.jit.vectors import count_lanes, first_lanes, reduce_lanes
from weldnn.kernels.winograd.matrices import Axes, F, Matrix
from weldnn.kernels.winograd.tiles import CHANNELS_AT_ONCE, Patch, channel_runs

_MOST_CONTRAST = 32.0
"""The largest allowed ratio of a tile's largest input to any of its windows' largest input."""
_NOISE = 2.0**-19
"""A result below this fraction of its terms' size may be nothing but rounding error."""
_CANCELLATION = 2.0**-10
"""One result may be below this fraction of its terms' size by chance, but not most of a vector."""
_MOST_INPUT = 2.0**100
"""Transforms of larger inputs might overflow."""


class Extremes(NamedTuple):
    """The two magnitudes that the input transform stores for each tile, as [block, tile]."""

    largest: Any
    weakest: Any
    """A lower bound, over the tile's windows, on a window's largest input."""


def largest_magnitude(values: Iterable[Value]) -> Value:
    """The largest absolute value in each lane. It may miss NaN, which the output check finds."""
    sizes = [*map(abs, values)]
    while len(sizes) > 1:
        sizes = [*sizes[2:], maximum(*sizes[:2])]
    return sizes[0]


def weakest_window(
    k: Kernel, patch: Patch, axes: Axes, room: Sequence[Index], largest: Value, last_lanes: int
) -> Value:
    """A lower bound on the largest input of each window in a tile.

    It samples a few pixels first. Only if those are far below the tile's `largest` input does it
    read all, and give the exact value. `room` is the output's size from the tile's first pixel on.
    """

    def least_over(steps: list[int], taps: list[range], channels: Index) -> Value:
        (tall, wide), least = axes, k.var(largest)
        for y in k.loop(0, tall.outputs, steps[0], never_empty=True):
            for x in k.loop(0, wide.outputs, steps[1], never_empty=True):
                size = k.var(k.zeros(F32))
                with k.when((y * patch.dilation[0] < room[0]) & (x * patch.dilation[1] < room[1])):
                    for i in k.each(len(taps[0]), unroll_up_to=1):
                        for j in k.each(len(taps[1]), unroll_up_to=1):
                            at = y * tall.stride + taps[0][0] + i, x * wide.stride + taps[1][0] + j
                            for first, run in channel_runs(k, channels):
                                pixel = patch.cell(*at, first)
                                for c, count in k.vectors(run, rest=last_lanes):
                                    inputs = pixel[c].load(count).to(F32)
                                    size.value = maximum(size.value, abs(inputs))
                    least.value = minimum(least.value, reduce_lanes(size.value, maximum))
        return least.value

    # The middle of one window also lies in the next few.
    middles, channels = [range(f.taps // 2, f.taps // 2 + 1) for f in axes], patch.image.shape[-1]
    steps = [f.taps // 2 // f.stride + 1 for f in axes]
    weakest = k.var(least_over(steps, middles, minimum(channels, CHANNELS_AT_ONCE)))
    with k.when(_has_high_contrast(largest, weakest.value), is_rare=True):
        weakest.value = least_over([1, 1], [range(f.taps) for f in axes], channels)
    return weakest.value


def _has_high_contrast(largest: Value, weakest: Value, most: float = _MOST_CONTRAST) -> Value:
    return weakest < largest * (1 / most)


def initial_norm(parts: Sequence[Extremes], block: Value, tile: Value) -> Value:
    """The start of a tile's norm: zero, or infinity to fail all its results if its inputs fail."""
    largest, weakest = (
        reduce(maximum, [part[block, tile].scalar() for part in kind])
        for kind in zip(*parts, strict=True)
    )
    return select(_has_high_contrast(largest, weakest), math.inf, 0.0)


def sum_of_magnitudes(products: Sequence[Value]) -> Value:
    return reduce(Value.__add__, map(abs, products))


def fails_output_check(
    least: Value, norm: Value, count: Index, matrices: Sequence[Matrix]
) -> Value:
    """The output check: whether to recompute some results, with `count` lanes in use.

    For each lane, `least` is the smallest magnitude of its results, and `norm` the L1 norm of the
    products that `matrices` transformed into them. A norm that is not finite fails.
    """
    gain, used = _gain(matrices), first_lanes(count, norm.type.lanes)
    is_noise = ~(fma(norm, -gain * _NOISE, least) >= 0.0)
    has_cancelled = least < norm * (gain * _CANCELLATION)
    return (count_lanes(is_noise & used) > 0) | (count_lanes(has_cancelled & used) * 2 > count)


def checked_taps(
    taps: Sequence[Value], norm: Value, count: Index, matrices: Sequence[Matrix]
) -> tuple[list[Value], Value]:
    """The output check for a weight gradient: its cleaned taps, and whether to recompute them.

    Sparse gradients leave exact zeros in most vectors, too many to recompute. So a tap fails only
    if one lane's rounding error is large compared with all its lanes, and mere noise becomes zero.
    """
    terms, used = norm * _gain(matrices), first_lanes(count, norm.type.lanes)
    cleaned, fails = [], list[Value]()
    for tap in taps:
        largest = reduce_lanes(select(used, abs(tap), 0.0), maximum)
        fails.append(~(fma(terms, -_CANCELLATION, largest) >= 0.0))
        cleaned.append(select(abs(tap) < terms * _NOISE, 0.0, tap))
    return cleaned, count_lanes(reduce(or_, fails)) > 0


def _gain(matrices: Sequence[Matrix]) -> float:
    """The factor from the L1 norm of a tile's products to the size of a typical result's terms."""
    return math.prod(math.sqrt(np.square(m).mean() / len(m[0])) for m in matrices)


def fails_column_check(column: Sequence[Value], axis: F, windows: Index) -> Value:
    """The only check for a one-axis transform of inputs that have not passed a ReLU.

    Each lane is one channel of one pixel and is checked alone, so this holds for any filter. Only
    the first `windows` windows have a result.
    """
    sizes = [abs(value).bits_as(I32) for value in column]  # as integers, NaN is the largest
    largest = reduce(maximum, sizes).bits_as(F32)
    fails = ~(largest < _MOST_INPUT)
    for window in range(axis.outputs):
        own = reduce(maximum, sizes[window * axis.stride :][: axis.taps]).bits_as(F32)
        # One transform rounds less than two do.
        fails |= _has_high_contrast(largest, own, 4 * _MOST_CONTRAST) & (window < windows)
    return fails


def is_not_finite(results: Sequence[Value], count: Index) -> Value:
    """The only check for tiles in which each result depends on its own window alone."""
    total = reduce(Value.__add__, results)
    return count_lanes((total - total).is_nan() & first_lanes(count, total.type.lanes)) > 0
