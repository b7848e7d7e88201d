"""The cells around a position and their weights. A position is a scalar, or a vector of several."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from weldnn.core.sampling import CUBIC_A, Interpolation
from weldnn.jit import F32, I32, I64, Index, Value, View, constant, fma, maximum, minimum, select
from weldnn.jit.functions import clamp
from weldnn.jit.values import as_value, sum_of_products
from weldnn.kernels.common.windows import select_view

_FAR = 2.0**30


class Tap(NamedTuple):
    offset: Value
    """The cell's offset in elements. It is always inside the image, whatever the position."""
    weight: Value
    is_inside: Value | None
    """Where this is false, the cell reads as zero. None means always true."""

    def crossed(self, other: "Tap") -> "Tap":
        masks = [mask for mask in (self.is_inside, other.is_inside) if mask is not None]
        is_inside = reduce(Value.__and__, masks) if masks else None
        return Tap(self.offset + other.offset, self.weight * other.weight, is_inside)

    def run(self, image: View, zeros: View) -> View:
        """The cell's channels."""
        cell = image.shifted(self.offset)
        return cell if self.is_inside is None else select_view(self.is_inside, cell, zeros)

    def gather(self, plane: View, count: Index) -> Value:
        """One channel of each lane's cell."""
        cells = plane.gather(self.offset, count)
        return cells if self.is_inside is None else select(self.is_inside, cells, 0.0)


def axis_taps(position: Value, size: Index, stride: Index, how: Interpolation) -> list[Tap]:
    """The taps for a position along one axis, on which cell i has its centre at i."""
    taps, size = [], as_value(size)
    for cell, weight in _weighted_cells(clamp(position, -_FAR, _FAR), how.mode):
        if how.padding == "reflection":
            cell = _reflected(cell, size.to(F32), how.coordinates == "corners")
        index = cell.to(I32).to(I64)
        is_inside = index.within(size) if how.padding == "zeros" else None
        taps.append(Tap(minimum(maximum(index, 0), size - 1) * stride, weight, is_inside))
    return taps


def crossed(first: Sequence[Tap], second: Sequence[Tap]) -> list[Tap]:
    """The taps of two axes together."""
    return [a.crossed(b) for a in first for b in second]


def blend(taps: Sequence[Tap], cells: Sequence[Value], total: Value | None = None) -> Value:
    return sum_of_products(zip(cells, (tap.weight for tap in taps), strict=True), total)


def _weighted_cells(position: Value, mode: str) -> list[tuple[Value, Value]]:
    if mode == "nearest":
        return [(position.apply("nearbyint"), constant(1.0, position.type))]
    first = position.apply("floor")
    t = position - first
    if mode == "linear":
        return [(first, 1.0 - t), (first + 1.0, t)]
    near = [fma(fma(d, CUBIC_A + 2, -CUBIC_A - 3), d * d, 1.0) for d in (t, 1.0 - t)]
    far = [CUBIC_A * d * (1.0 - d) * (1.0 - d) for d in (t, 1.0 - t)]
    return [(first + step, weight) for step, weight in enumerate([far[0], *near, far[1]], -1)]


def _reflected(cell: Value, size: Value, at_centres: bool) -> Value:
    """Reflect a cell into the image, about the outer cells' centres or else their edges."""
    period = maximum(size - 1.0, 0.5) * 2.0 if at_centres else size * 2.0
    cell -= (cell / period).apply("floor") * period
    return select(cell < size, cell, period - cell - (0.0 if at_centres else 1.0))
