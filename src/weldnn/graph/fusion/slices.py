"""Cuts a window into slices of rows, each a smaller window that runs without the others.

The rows of the side that is written are divided among the slices. On the other side, each slice
takes all the rows that its own rows touch, so neighbours overlap there. A slice is a formula of its
number, which may be a native loop's counter.
"""

from typing import NamedTuple

from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import Span, at_least, at_most, is_positive, known
from weldnn.core.window import Window


class RowSlice(NamedTuple):
    reads: Span
    writes: Span
    window: Window
    """The window between just those rows."""


def can_slice(window: Window) -> bool:
    """Whether every slice would have input and output rows that are not padding."""
    if not window.rank or 0 in window.size:
        return False
    size, _, stride, _, before, after = (field[0] for field in window)
    reach = window.reach[0]
    is_tall = at_least(before, after) < reach and max(reach, stride) <= size
    return is_tall and (reach >= stride or not before)


class Slicing:
    """Slices that write about `rows` rows each: the window's inputs, if data flow `backward`."""

    def __init__(self, window: Window, rows: int, *, backward: bool) -> None:
        self._window, self._backward = window, backward
        size, _, stride, _, before, _ = (field[0] for field in window)
        reach, outputs = window.reach[0], window.output[0]
        self._read_height, self._height = (outputs, size) if backward else (size, outputs)
        # Slices start at multiples of the unit, within the rows that some window covers.
        self._unit = stride if backward else 1
        covered = at_most(size, (outputs - 1) * stride - before + reach) if backward else outputs
        self._units = at_least(
            at_most(ceil_div(covered, self._unit), self._height // self._unit), 1
        )
        self.count = at_most(ceil_div(self._units * self._unit, rows), self._units)
        left_over = at_least(self._height - self._units * self._unit, 0)
        self.most_written = ceil_div(self._units, self.count) * self._unit + left_over
        self.most_read = (
            ceil_div(self.most_written + reach - 1, stride)
            if backward
            else self.most_written * stride + reach - 1
        )
        """Bounds on the rows of `writes` and of `covering`."""

    def slice(self, number: int) -> RowSlice:
        start, stop = self._first_row(number), self._first_row(number + 1)
        stop = at_least(stop, self._is_last(number) * self._height)
        writes = _within(start, stop, self.most_written)
        if self._backward:
            return self._slice_of_inputs(writes)
        reads, window = self._window.band(writes)
        return RowSlice(reads, writes, window)

    def covering(self, number: int) -> Span:
        """The rows that a slice reads, extended so that each row is in at least one slice."""
        reads, following = self.slice(number).reads, self._first_read(self._first_row(number + 1))
        end = at_least(following, self._is_last(number) * self._read_height)
        stop = at_most(at_least(reads.stop, end), self._read_height)
        return _within(is_positive(number) * reads.start, stop, self.most_read)

    def _first_row(self, number: int) -> int:
        return self._units * number // self.count * self._unit

    def _is_last(self, number: int) -> int:
        return is_positive(number + 2 - self.count)

    def _first_read(self, row: int) -> int:
        """The first row that is read for this one."""
        window = self._window
        stride, before, reach = window.stride[0], window.before[0], window.reach[0]
        first = (row + before - reach) // stride + 1 if self._backward else row * stride - before
        return at_least(first, 0)

    def _slice_of_inputs(self, rows: Span) -> RowSlice:
        window = self._window
        stride, before, reach = window.stride[0], window.before[0], window.reach[0]
        size = rows.length, *window.size[1:]
        if reach == stride == 1 and known(before) == known(window.after[0]) == 0:
            return RowSlice(rows, rows, window._replace(size=size))  # which is visibly pointwise
        first = self._first_read(rows.start)
        stop = at_most(ceil_div(rows.stop + before, stride), window.output[0])
        overhang = (stop - 1) * stride - before + reach - rows.stop
        part = window._replace(
            size=size,
            before=(rows.start + before - first * stride, *window.before[1:]),
            after=(at_least(overhang, at_most(window.after[0], 0)), *window.after[1:]),
        )
        return RowSlice(_within(first, stop, self.most_read), rows, part)


def _within(start: int, stop: int, most: int) -> Span:
    """The rows from `start` to `stop`, in a form that shows that they are from 1 to `most`."""
    return Span(start, at_most(at_least(stop - start, 1), most))
