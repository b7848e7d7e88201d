"""Copies from one layout to another."""

import math
from collections.abc import Iterator, Sequence

from weldnn.core.expression import Operand
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import at_most, is_positive, known, typical
from weldnn.core.target import Target
from weldnn.jit import I64, Index, Kernel, Value, View, minimum, transpose
from weldnn.kernels.common.windows import padding_run
from weldnn.kernels.pointwise.elementwise import (
    WIDEST_SPACING,
    elementwise_steps,
    in_memory_order,
    load_span,
    pick_lanes,
)
from weldnn.runtime import Region, Step, kernel


@kernel
def copy_elements(k: Kernel, src: View, dst: View) -> None:
    """An item is one element. This is for a `dst` that has no adjacent axis at all."""
    for index in k.work(*dst.shape):
        dst[index].store(src[index].scalar())


@kernel
def copy_transposed(k: Kernel, src: View, dst: View, run: int, *, rows: int, columns: int) -> None:
    """Transpose: the row axis has stride 1 in `src`, and the last, column axis in `dst`.

    Blocks of `rows` by `columns` are transposed in registers. The last block on each axis overlaps
    the one before, so none is partial. An item is up to `run` by `run` elements, but the last on
    each axis takes the remainder too, so that no two items write the same element.
    """
    *outer, height, width = dst.shape
    down, across = (height + run - rows) // run, (width + run - columns) // run
    for *index, i, j in k.work(*outer, down, across):
        bottom = (i + 1) * run + (i + 1).equals(down).to(I64) * rows
        right = (j + 1) * run + (j + 1).equals(across).to(I64) * columns
        for top in k.loop(i * run, minimum(bottom, height), rows):
            for left in k.loop(j * run, minimum(right, width), columns):
                row, column = minimum(top, height - rows), minimum(left, width - columns)
                source, target = src[*index, row:, column:], dst[*index, row:, column:]
                square = [
                    source[0, c].load(rows) if c < columns else k.zeros(src.element)
                    for c in range(k.lanes)
                ]
                for r, vector in enumerate(transpose(square)[:rows]):
                    target[r, 0].store(vector, columns)


@kernel
def interleave(k: Kernel, src: View, dst: View, run: Value, *, ways: int) -> None:
    """Copy [*outer, way, cell] from `ways` planes into one dense, interleaved array.

    An item is `run` cells of every way.
    """
    for source, target, count in _vectors_of_cells(k, src, dst, run):
        store_interleaved(k, [source[way] for way in range(ways)], target, count)


def store_interleaved(k: Kernel, runs: Sequence[View], dst: View, count: Index) -> None:
    """Interleave `count` elements, at most a vector, from each of `runs`."""
    vectors, ways = [run.load(count) for run in runs], len(runs)
    for at in range(0, ways * k.lanes, k.lanes):
        lanes = [i % ways * k.lanes + i // ways for i in range(at, at + k.lanes)]
        dst.shifted(at).store(pick_lanes(vectors, lanes).to(dst.element), count * ways - at)


@kernel
def deinterleave(k: Kernel, src: View, dst: View, run: Value, *, ways: int, spacing: int) -> None:
    """The reverse of `interleave`, but the cells of `src` lie `spacing` apart."""
    for source, target, count in _vectors_of_cells(k, src, dst, run):
        vectors = load_span(k, source, spacing, (count - 1) * spacing + ways)
        for way in range(ways):
            target[way].store(pick_lanes(vectors, range(way, spacing * k.lanes, spacing)), count)


def _vectors_of_cells(
    k: Kernel, src: View, dst: View, run: Value
) -> Iterator[tuple[View, View, Index]]:
    *outer, _, cells = dst.shape
    for *index, piece in k.work(*outer, (cells + run - 1) // run):
        source, target = (view[*index, :, piece * run :] for view in (src, dst))
        for i, count in k.vectors(minimum(target.shape[1], run)):
            yield source[:, i], target[:, i], count


_SQUARE = 64  # a square of this side stays in L1, in both source and destination
_RUN = 1024


def reorder_steps(src: Region, dst: Region, target: Target) -> list[Step]:
    """Copy `src`, broadcast to the shape of `dst`. Both may have any strides."""
    if not dst.size:
        return []
    dst, src = in_memory_order(dst, src)
    if known(dst.strides[-1]) != 1:
        return [copy_elements(src, dst).over(dst.size, cycles=3)]
    strides = [*map(known, src.strides)]
    if strides[-1] not in {0, 1} and 1 in strides:
        axis = strides.index(1)
        return _transposing(src.move_axis(axis, -2), dst.move_axis(axis, -2), target)
    return elementwise_steps(Operand(0), [src], dst)


def _transposing(src: Region, dst: Region, target: Target) -> list[Step]:
    *outer, height, width = dst.shape
    planes, few = math.prod(outer), range(WIDEST_SPACING + 1)
    if known(width) in few and known(height) not in few and known(dst.strides[-2]) == width:
        step = interleave(src.move_axis(-1, -2), dst.move_axis(-1, -2), _RUN, ways=width)
        return [_over_runs(step, planes, width, height)]
    spacing = known(src.strides[-1])
    if spacing in few and known(height) in few[: (spacing or 0) + 1] and known(width) not in few:
        step = deinterleave(src, dst, _RUN, ways=height, spacing=spacing)
        return [_over_runs(step, planes, height, width)]
    rows, columns = (min(known(size) or target.lanes, target.lanes) for size in (height, width))
    squares = ((height + _SQUARE - rows) // _SQUARE) * ((width + _SQUARE - columns) // _SQUARE)
    step = copy_transposed(src, dst, _SQUARE, rows=rows, columns=columns)
    cycles = typical(height * width) / max(typical(squares), 1)
    # An open side may be shorter than a block, and then the other step does the work.
    fits = is_positive(at_most(height - rows, width - columns) + 1)
    short = [] if known(fits) else [copy_elements(src, dst).over((1 - fits) * dst.size, cycles=3)]
    return [step.over(fits * planes * squares, cycles=cycles), *short]


def _over_runs(step: Step, planes: int, ways: int, cells: int) -> Step:
    return step.over(planes * ceil_div(cells, _RUN), cycles=10 + ways * at_most(cells, _RUN) / 4)


def zero_steps(dst: Region, target: Target) -> list[Step]:
    return reorder_steps(padding_run(1, 0, dst.dtype)[:1], dst, target)
