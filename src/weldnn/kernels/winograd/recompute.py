"""Computes a row of a tile directly, where Winograd's results have failed their check.

The filters are recovered from their transforms, so no second copy of the weights is kept.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from weldnn.core.dtype import FLOAT32, INT64
from weldnn.jit import F32, Index, Kernel, Value, View, maximum, minimum, shuffle
from weldnn.jit.values import sum_of_products
from weldnn.kernels.winograd.linear import transform
from weldnn.kernels.winograd.matrices import Axes, Matrix
from weldnn.kernels.winograd.tiles import CHANNELS_AT_ONCE, TiledInput
from weldnn.runtime import Region, fuse, kernel, scratch


class StoredFilters(NamedTuple):
    """Packed weights, with the matrices that recover the original taps along each axis."""

    packed: Region
    """[slice, row, column, panel in slice, input, width]"""
    recovery: tuple[Matrix, Matrix]
    terms: int = 1
    """How many inputs have their weights interleaved."""


class DirectRow(NamedTuple):
    """The subroutine that recomputes a row, with the scratch for its arguments and results."""

    step: Any
    place: Any
    sums: Any

    def where(self, k: Kernel, fails: Value, sums: list[Value], *place: Index) -> list[Value]:
        """Return the `sums` of a row's pixels, or if the check `fails`, directly computed ones.

        The row starts at the `place` (image, y, x, slice, channel in slice).
        """
        results = [*map(k.var, sums)]
        with k.when(fails, is_rare=True):
            for index, coordinate in enumerate(place):
                self.place[index].store(coordinate)
            for pixel in range(len(sums)):
                self.sums[pixel].store(k.zeros(F32))
            self.step.run(0, 1)
            for pixel, result in enumerate(results):
                result.value = self.sums[pixel].load()
        return [result.value for result in results]


def direct_row(
    parts: Sequence[TiledInput], filters: StoredFilters, groups: int, axes: Axes, lanes: int
) -> DirectRow:
    """The subroutine for an input that is the concatenation of `parts`."""
    place, sums = scratch((5,), INT64), scratch((axes[1].outputs, lanes), FLOAT32)
    (packed, recovery, terms), steps, first = filters, [], 0
    by_group = packed.split_axis(0, groups, packed.shape[0] // groups)
    for part in parts:
        steps.append(
            add_row(part, first, by_group, place, sums, axes=axes, recovery=recovery, terms=terms)
        )
        first += part.images.shape[-1]
    return DirectRow(fuse([steps]), place, sums)


@kernel
def add_row(
    k: Kernel,
    src: TiledInput,
    first_input: Value,
    weights: View,
    place: View,
    sums: View,
    *,
    axes: Axes,
    recovery: tuple[Matrix, Matrix],
    terms: int,
) -> None:
    """Add the products of `src`, the inputs from `first_input` on, to one vector of outputs.

    weights: [group, slice, row, column, panel in slice, input, width]
    sums:    [pixel, lane]
    """
    (tall, wide), (_, slices, _, _, _, depth, width) = axes, weights.shape
    image, y, x, part, output = (place[index].scalar() for index in range(5))
    group, patch = part // slices, src.patch(image, y, x, axes)
    filters = weights[group, part % slices, :, :, output // width].shifted(output % width * terms)
    start = maximum(group * depth, first_input)
    stop = minimum((group + 1) * depth, first_input + patch.image.shape[-1])
    # A part may start or end inside a set of interleaved weights. The missing inputs are zeros.
    inputs = k.local(tall.taps, wide.span, CHANNELS_AT_ONCE + k.lanes, element=F32)
    for first in k.loop(start - start % terms, stop, CHANNELS_AT_ONCE):
        run, skipped = minimum(stop - first, CHANNELS_AT_ONCE), maximum(start - first, 0)
        for i, j in k.grid(inputs.shape[:2]):
            pixel, copy = patch.cell(i, j, first + skipped - first_input), inputs[i, j]
            for edge in (0, run) if terms > 1 else ():
                copy[edge].store(0.0)
            for c, count in k.vectors(run - skipped):
                copy[skipped + c].store(pixel[c].load(count).to(F32))
        acc = k.accumulators(wide.outputs, 1, F32)
        for c in k.loop(0, run, terms, never_empty=True):
            for term in range(terms):
                stored = filters[:, :, first - group * depth + c]
                taps = _recovered(k, stored, recovery, term, terms)
                for p in range(wide.outputs):
                    window = inputs[:, p * wide.stride :, c + term]
                    pairs = [(window[at].broadcast(), w) for at, w in taps.items()]
                    acc[p, 0] += sum_of_products(pairs)
        for p in range(wide.outputs):
            sums[p].store(sums[p].load() + acc[p, 0])


def _recovered(
    k: Kernel, stored: View, recovery: tuple[Matrix, Matrix], term: int, terms: int
) -> dict[tuple[int, int], Value]:
    """The taps of one input's filters, by (y, x). LLVM drops the loads that they do not need."""

    def load(i: int, j: int) -> Value:
        weights = stored[i, j].load(lanes=k.lanes * terms)
        return shuffle(weights, range(term, k.lanes * terms, terms)).to(F32)

    down, across = recovery
    columns = [
        transform(down, [load(i, j) for i in range(len(down[0]))]) for j in range(len(across[0]))
    ]
    rows = [transform(across, row) for row in zip(*columns, strict=True)]
    return {(y, x): rows[y][x] for y, x in product(range(len(down)), range(len(across)))}
