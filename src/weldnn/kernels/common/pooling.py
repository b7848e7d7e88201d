"""Clips a pool's windows to the image, so that its kernels never visit padding."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from weldnn.core.sizes.symbolic import typical
from weldnn.core.window import Window
from weldnn.jit import Index, Kernel, Value, maximum, minimum, select


class PoolAxis(NamedTuple):
    """A window along one axis, as a kernel gets it at run time. The dilation is compiled in."""

    size: Index
    reach: Index
    stride: Index
    before: Index


class Cells(NamedTuple):
    """Along one axis, the range of a window's coordinates that lie inside the image."""

    start: Value
    stop: Value
    step: int
    origin: Value
    """The coordinate of the window's first tap, which may lie in the padding."""

    def length(self) -> Value:
        return maximum(self.stop - self.start + (self.step - 1), 0) // self.step

    def tap(self, coordinate: Value) -> Value:
        return (coordinate - self.origin) // self.step


def pool_axes(window: Window) -> tuple[PoolAxis, ...]:
    return tuple(map(PoolAxis, window.size, window.reach, window.stride, window.before))


def typical_cells(window: Window) -> int:
    """About how many cells a window covers, to estimate work."""
    return math.prod(map(min, window.kernel, map(typical, window.size)))


def cells_inside(
    position: Sequence[Value], axes: Sequence[PoolAxis], dilation: Sequence[int]
) -> list[Cells]:
    """For each axis, the cells that the window at this output position covers."""
    found = []
    for at, axis, step in zip(position, axes, dilation, strict=True):
        origin = at * axis.stride - axis.before
        start = select(origin < 0, step - 1 - (-1 - origin) % step, origin)
        found.append(Cells(start, minimum(origin + axis.reach, axis.size), step, origin))
    return found


def each_cell(k: Kernel, cells: Sequence[Cells]) -> Iterator[tuple[Value, ...]]:
    """Loop over the cells' coordinates, last axis fastest."""
    if not cells:
        yield ()
        return
    for at in k.loop(cells[0].start, cells[0].stop, cells[0].step):
        for rest in each_cell(k, cells[1:]):
            yield at, *rest
