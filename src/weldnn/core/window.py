"""The geometry of a sliding window, shared by convolution and pooling."""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import Span, always_equal, at_least, known

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]

MAX_GEOMETRY = 2**31 - 1
"""The largest stride, dilation or padding, so that no offset overflows 64 bits."""


class Window(NamedTuple):
    """A window over an image. Every field has one entry for each spatial axis."""

    size: Shape
    """The input's size, without padding."""
    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    after: Shape

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def reach(self) -> Shape:
        """How many input cells one window spans."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    @lru_cache(maxsize=1024)  # noqa: B019  (planning asks many times)
    def output(self) -> Shape:
        axes = zip(self.size, self.before, self.after, self.reach, self.stride, strict=True)
        return tuple((n + b + a - reach) // s + 1 for n, b, a, reach, s in axes)

    @property
    def is_padded(self) -> bool:
        """Open padding counts, though it may be 0 at some sizes."""
        return any(known(side) != 0 for side in self.before + self.after)

    @property
    def is_pointwise(self) -> bool:
        """Whether each output cell reads just the input cell in its own place."""
        is_plain = self.taps == 1 and not self.is_padded
        return is_plain and all(map(always_equal, self.output, self.size))

    def with_leading_axis(self, size: int) -> "Window":
        """The same window with a new first axis of this size, along which it is pointwise."""
        lead = (size, 1, 1, 1, 0, 0)
        return Window(*((first, *rest) for first, rest in zip(lead, self, strict=True)))

    def with_last_axis(self, size: int) -> "Window":
        """The same window, with its last axis replaced by a pointwise one of this size."""
        last = (size, 1, 1, 1, 0, 0)
        return Window(*((*rest[:-1], own) for own, rest in zip(last, self, strict=True)))

    def band(self, rows: Span) -> tuple[Span, "Window"]:
        """The input rows that some output rows read, and the window over just those."""
        first = rows.start * self.stride[0] - self.before[0]
        extent = (rows.length - 1) * self.stride[0] + self.reach[0]
        may_overhang = self.reach[0] > 1 or known(self.after[0]) != 0
        above = at_least(-first, 0)
        below = at_least(first + extent - self.size[0], 0) if may_overhang else 0
        read = Span(at_least(first, 0), at_least(extent - above - below, 1))
        return read, self._replace(
            size=(read.length, *self.size[1:]),
            before=(above, *self.before[1:]),
            after=(below, *self.after[1:]),
        )


def cell_counts(window: Window) -> list[Array]:
    """For each axis, how many of each window's taps lie in the image."""
    counts = []
    for size, taps, stride, dilation, before, _, windows in zip(
        *window, window.output, strict=True
    ):
        starts = np.arange(windows, dtype=np.int64) * stride - before
        first, end = (np.clip(-((starts - edge) // dilation), 0, taps) for edge in (0, size))
        counts.append(end - first)
    return counts


def make_window(
    size: Sequence[int],
    kernel: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    may_overhang: bool = False,
) -> Window:
    """Check a caller's arguments and spell them out for each axis.

    With `may_overhang` the kernel need not fit the padded input, as for a pool in ceiling mode.
    """
    rank = len(size)
    window = Window(
        tuple(size),
        per_axis("kernel", kernel, rank),
        per_axis("stride", stride, rank),
        per_axis("dilation", dilation, rank),
        (0,) * rank,
        (0,) * rank,
    )
    pairs = _padding_pairs(padding, window)
    before, after = (tuple(pair[side] for pair in pairs) for side in range(2))
    window = window._replace(before=before, after=after)
    return window if may_overhang else check_fit(window)


def check_fit(window: Window) -> Window:
    if any(size < 1 for size in window.output):
        padded = tuple(map(sum, zip(window.size, window.before, window.after, strict=True)))
        raise ArgumentError(
            f"the kernel spans {window.reach}, which must fit the padded input of size {padded}"
        )
    return window


def per_axis(name: str, value: Any, rank: int, *, least: int = 1) -> Shape:
    return tuple(whole_number(name, entry, least=least) for entry in _entries(name, value, rank))


def whole_number(name: str, value: Any, *, least: int, most: int = MAX_GEOMETRY) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be a whole number, got {value!r}") from None
    if not least <= number <= most:
        raise ArgumentError(f"{name} must be from {least} to {most}, got {number}")
    return number


def _entries(name: str, value: Any, count: int) -> list[Any]:
    try:
        entries = list(value)
    except TypeError:
        return [value] * count
    if len(entries) != count:
        raise ArgumentError(f"{name} must be one number or {count} of them, got {value!r}")
    return entries


def spell_out_padding(padding: Padding, rank: int) -> str | tuple[Shape, ...]:
    """A (before, after) pair for each axis, or "same", which depends on the input's size."""
    if isinstance(padding, str):
        if padding not in {"same", "valid"}:
            raise ArgumentError(f"padding must be 'same', 'valid' or numbers, got {padding!r}")
        return padding if padding == "same" else ((0, 0),) * rank
    return tuple(
        tuple(whole_number("padding", side, least=0) for side in _entries("padding", axis, 2))
        for axis in _entries("padding", padding, rank)
    )


def _padding_pairs(padding: Padding, window: Window) -> Sequence[Shape]:
    pairs = spell_out_padding(padding, window.rank)
    if not isinstance(pairs, str):
        return pairs
    axes = zip(window.size, window.stride, window.reach, strict=True)
    totals = [at_least((ceil_div(n, s) - 1) * s + reach - n, 0) for n, s, reach in axes]
    return [(total // 2, total - total // 2) for total in totals]
