"""Copies images into the layouts that vector kernels need. Each copy is appended to `steps`."""

import math
from collections.abc import Sequence

from weldnn.core.sizes.symbolic import Span, at_least, known
from weldnn.core.target import Target
from weldnn.kernels.movement.reorder import reorder_steps, zero_steps
from weldnn.runtime import Region, Step, temporary
from weldnn.runtime.regions import strides_in_order


def dense_copy(image: Region, steps: list[Step], target: Target) -> Region:
    copy = temporary(image.shape, image.dtype)
    steps += reorder_steps(image, copy, target)
    return copy


def with_adjacent_channels(image: Region, steps: list[Step], target: Target) -> Region:
    """The image itself if its channels are adjacent, and otherwise a dense copy."""
    return image if image.has_adjacent_last_axis else dense_copy(image, steps, target)


def as_rows(image: Region, steps: list[Step], target: Target) -> Region:
    """The image as (pixels, channels) with adjacent channels: a view if possible, else a copy."""
    shape = (math.prod(image.shape[:-1]), image.shape[-1])
    rows = image.reshape(*shape)
    if rows and rows.has_adjacent_last_axis:
        return rows
    return dense_copy(image, steps, target).restrided(shape, (shape[1], 1))


def zero_padded(
    image: Region,
    sides: dict[int, tuple[int, int]],
    order: Sequence[int],
    steps: list[Step],
    target: Target,
) -> Region:
    """A copy with its axes in this `order` in memory, and (before, after) zeros on some of them."""
    shape = [*image.shape]
    for axis, (before, after) in sides.items():
        shape[axis] += before + at_least(after, 0)
    inner = padded = temporary(shape, image.dtype).restrided(shape, strides_in_order(shape, order))
    for axis, (before, after) in sides.items():
        for width, is_after in (before, False), (at_least(after, 0), True):
            if known(width) != 0:
                cells = at_least(width, 1)  # if an open width is 0, the image overwrites this cell
                border = Span(shape[axis] - cells if is_after else 0, cells)
                steps += zero_steps(inner.spanned(axis, border), target)
        inner = inner.spanned(axis, Span(before, image.shape[axis]))
    steps += reorder_steps(image, inner, target)
    return padded
