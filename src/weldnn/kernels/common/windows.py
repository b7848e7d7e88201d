"""Finds the input cells under a window, so that no kernel needs a padded copy of its input.

Kernels store the cells' addresses in an indirection buffer, where a cell in the padding gets the
address of one shared run of padding values. Their inner loops then have no edges.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np

from weldnn.core.dtype import FLOAT32, DType
from weldnn.core.sizes.symbolic import ceiling, is_open, typical
from weldnn.core.window import Window
from weldnn.jit import Index, Kernel, Value, View, maximum, minimum, select
from weldnn.runtime import Region, constant

_MOST_GROWTH = 16  # of an open size over its typical value, before that takes another plan
_LONGEST_GUESS = 2**20 - 1  # a product of typical sizes may be far beyond any real one


class Sliding(NamedTuple):
    """A window's run-time arguments. The filter's size is compiled in."""

    stride: tuple[Index, ...]
    dilation: tuple[Index, ...]
    before: tuple[Index, ...]
    padding: Any
    """The region, or in a kernel the view, that is read in place of a cell in the padding."""

    @staticmethod
    def of(window: Window, padding: Region) -> "Sliding":
        return Sliding(window.stride, window.dilation, window.before, padding)

    def origin(self, position: Sequence[Value]) -> list[Value]:
        """The input coordinates of the first tap for this output position."""
        return [p * s - b for p, s, b in zip(position, self.stride, self.before, strict=False)]

    def lies_within(
        self, origin: Sequence[Value], kernel: Sequence[int], sizes: Sequence[Index]
    ) -> Value:
        """Whether the window that starts at `origin` is wholly inside the image."""
        axes = zip(origin, kernel, self.dilation, sizes, strict=True)
        return reduce(and_, [(at >= 0) & (at + (n - 1) * d < size) for at, n, d, size in axes])

    def address(self, cell: View, inside: Value | bool) -> Value:
        if isinstance(inside, bool):
            return cell.address
        return select(inside, cell.address, self.padding.address)


def window_cells(
    k: Kernel,
    image: View,
    origin: Sequence[Value],
    kernel: Sequence[int],
    dilation: Sequence[Index],
    number: Index = 0,
    inside: Value | bool = True,
) -> Iterator[tuple[Index, View, Value | bool]]:
    """Yield (tap number, cell, whether it is inside the image) for a window on the leading axes."""
    if not kernel:
        yield number, image, inside
        return
    for tap in k.each(kernel[0], unroll_up_to=3):
        at = origin[0] + tap * dilation[0]
        still_inside = at.within(image.shape[0]) & inside
        rest = (origin[1:], kernel[1:], dilation[1:])
        yield from window_cells(k, image[at], *rest, number * kernel[0] + tap, still_inside)


def pixels_or_spare(row: View, first: Value, count: int, spare: View) -> list[View]:
    """`count` pixels of a row. Those past its end become `spare`, which absorbs their stores."""
    return [select_view(first + p < row.shape[0], row[first + p], spare) for p in range(count)]


def select_view(condition: Value, view: View, other: View) -> View:
    """A run-time choice of address: `view` if the condition holds, and otherwise `other`."""
    return view.moved_to(select(condition, view.address, other.address))


def padding_run(length: int, value: float = 0.0, dtype: DType = FLOAT32) -> Region:
    """At least `length` copies of a value, for a kernel to read in place of padding."""
    length = ceiling(length)
    expected = min(typical(length) * _MOST_GROWTH, _LONGEST_GUESS) if is_open(length) else length
    enough = 1 << max(int(expected), 1024).bit_length()
    while length > enough:
        enough *= _MOST_GROWTH
    return _run(enough, value, dtype)


@lru_cache(maxsize=32)
def _run(length: int, value: float, dtype: DType) -> Region:
    return constant(np.full(length, value, dtype))


class Axis(NamedTuple):
    """A window along one axis, compiled in so that its divisions become multiplications."""

    taps: int
    stride: int
    dilation: int


def covering_windows(
    k: Kernel,
    cell: Sequence[Value],
    windows: Sequence[Index],
    axes: Sequence[Axis],
    position: tuple[Value, ...] = (),
    number: Index = 0,
) -> Iterator[tuple[tuple[Value, ...], Index]]:
    """Yield (window position, tap number) for each window over a cell of the padded image."""
    if not axes:
        yield position, number
        return
    taps, stride, dilation = axes[0]
    first = (maximum(cell[0] - (taps - 1) * dilation, 0) + stride - 1) // stride
    for window in k.loop(first, minimum(cell[0] // stride + 1, windows[0])):
        offset = cell[0] - window * stride
        with k.when((offset % dilation).equals(0)):
            tap = number * taps + offset // dilation
            yield from covering_windows(
                k, cell[1:], windows[1:], axes[1:], (*position, window), tap
            )


def vector_runs(k: Kernel, channels: Index, last: int) -> Iterator[list[tuple[Index, int]]]:
    """Loop over channels `VECTORS` vectors at a time, each as (first channel, lanes in use)."""
    for first, count in k.vectors(channels, VECTORS * k.lanes, rest=last):
        assert isinstance(count, int)
        yield [(first + c, count - c) for c in range(0, count, k.lanes)]


VECTORS = 4  # independent chains, to hide the latency of each
