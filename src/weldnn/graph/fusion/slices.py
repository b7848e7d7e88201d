"""Cuts a window into slices of rows, each a smaller window that runs without the others.

Either the output rows or the input rows are divided among the slices. On the other side, each slice
takes all the rows that its own rows touch, so neighbours overlap there.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from weldnn.core.integers import ceil_div, round_up
from weldnn.core.sizes.symbolic import Span
from weldnn.core.window import Window


class RowSlice(NamedTuple):
    inputs: range
    outputs: range
    window: Window
    """The window between just those rows."""


def can_slice(window: Window) -> bool:
    """Whether every slice would have input and output rows that are not padding."""
    if not window.rank or 0 in window.size:
        return False
    size, _, stride, _, before, after = (field[0] for field in window)
    reach = window.reach[0]
    return max(before, after) < reach <= size and (reach >= stride or not before)


def slices_of_outputs(window: Window, rows: int) -> list[RowSlice]:
    """Slices that divide the output rows, about `rows` to each."""
    bands = _even_ranges(window.output[0], rows, 1)
    parts = [(band, *window.band(Span(band.start, len(band)))) for band in bands]
    return [RowSlice(range(read.start, read.stop), band, part) for band, read, part in parts]


def slices_of_inputs(window: Window, rows: int) -> list[RowSlice]:
    """Slices that divide the input rows, about `rows` to each, for a backward pass."""
    size, _, stride, _, before, _ = (field[0] for field in window)
    reach, count = window.reach[0], window.output[0]
    bands = _even_ranges(min(size, (count - 1) * stride - before + reach), rows, stride)
    slices = []
    for band in *bands[:-1], range(bands[-1].start, size):
        first = max(ceil_div(band.start + before - reach + 1, stride), 0)
        stop = min(ceil_div(band.stop + before, stride), count)
        part = window._replace(
            size=(len(band), *window.size[1:]),
            before=(band.start + before - first * stride, *window.before[1:]),
            after=(max((stop - 1) * stride - before + reach - band.stop, 0), *window.after[1:]),
        )
        slices.append(RowSlice(band, range(first, stop), part))
    return slices


def covering(bands: Sequence[range], size: int) -> list[range]:
    """The bands, extended so that each of the `size` rows is in at least one."""
    ends = [*(band.start for band in bands[1:]), size]
    return [
        range(band.start if number else 0, max(band.stop, end))
        for number, (band, end) in enumerate(zip(bands, ends, strict=True))
    ]


def _even_ranges(size: int, rows: int, unit: int) -> list[range]:
    """`range(size)` in pieces of about `rows`, which start at multiples of `unit`."""
    step = round_up(ceil_div(size, ceil_div(size, rows)), unit)
    return [range(start, stop) for start, stop in pairwise([*range(0, size, step), size])]
