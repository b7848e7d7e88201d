"""Copies a block's inputs into the planes that `blocks.py` describes, in AMX's operand type."""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from weldnn.jit import Index, Kernel, Value, View, maximum, minimum, select
from weldnn.jit.amx import ROW_BYTES
from weldnn.kernels.amx.blocks import Axis
from weldnn.kernels.common.windows import Sliding, select_view
from weldnn.kernels.movement.reorder import store_interleaved
from weldnn.runtime import kernel


class Block(NamedTuple):
    """A block's first output and its number of outputs, along each axis."""

    starts: list[Any]
    sizes: list[Any]

    @staticmethod
    def at(index: Sequence[Value], axes: Sequence[Axis], outputs: Sequence[Index]) -> "Block":
        starts = [i * axis.block for i, axis in zip(index, axes, strict=True)]
        sides = zip(outputs, starts, axes, strict=True)
        return Block(starts, [minimum(size - start, axis.block) for size, start, axis in sides])

    def positions(self, axes: Sequence[Axis]) -> Any:
        return 1 + position_of([size - 1 for size in self.sizes], axes)


def position_of(cell: Sequence[Any], axes: Sequence[Axis]) -> Any:
    """A cell's position in its block. Missing coordinates at the end count as zero."""
    return sum(at * axis.pitch for at, axis in zip(cell, axes, strict=False))


class Runs(NamedTuple):
    """Staging for few channels, where a cell holds all the pixels under one filter row."""

    row: Any
    """Room for a block's pixels in one row, with their padding."""
    length: Index


@kernel
def stage_inputs(
    k: Kernel,
    src: View,
    staged: View,
    axes: tuple[Axis, ...],
    outputs: tuple[Value, ...],
    sliding: Sliding,
    zoom: Value,
    runs: Runs | None,
    items: tuple[Value, ...],
    *,
    rest: int,
    planes: int,
) -> None:
    """An item is (*block, group, share). `src` is read as if upsampled by 2 ** `zoom`.

    With `runs`, `src` is dense channels-last, or else planar with `planes` channels.

    src:    [image, *spatial, group, channel]
    staged: [chunk, plane, position, element]
    """
    for *index, group, _ in k.work(*items):
        image, block = src[*(slice(None) for _ in axes), group], Block.at(index, axes, outputs)
        for row in staged_rows(k, image, staged, axes, block, sliding, zoom):
            if runs:
                _copy_runs(k, row, sliding, runs, rest, planes)
            else:
                _copy_cells(k, row, sliding, rest, zoom)


class Row(NamedTuple):
    src: View
    """[x, channel]"""
    dst: View
    """[chunk, cell, element]"""
    left: Value
    cells: Value
    is_inside: Value


def staged_rows(
    k: Kernel,
    src: View,
    staged: View,
    axes: Sequence[Axis],
    block: Block,
    sliding: Sliding,
    zoom: Index = 0,
) -> Iterator[Row]:
    *extents, width = (size + axis.halo for size, axis in zip(block.sizes, axes, strict=True))
    corner, plane = sliding.origin(block.starts), k.var(0)
    for phase in k.grid([axis.phases for axis in axes]):
        *origin, left = (c + p * d for c, p, d in zip(corner, phase, sliding.dilation, strict=True))
        for cell in k.grid(extents):
            image, *at = (o + i * s for o, i, s in zip(origin, cell, sliding.stride, strict=False))
            at = [image, *(coordinate >> zoom for coordinate in at)]
            inside = reduce(and_, map(Value.within, at, src.shape))
            yield Row(
                src[*at], staged[:, plane.value, position_of(cell, axes) :], left, width, inside
            )
        plane.value += 1


def _copy_cells(k: Kernel, row: Row, sliding: Sliding, rest: int, zoom: Index = 0) -> None:
    for x in k.loop(row.cells, never_empty=True):
        at = row.left + x * sliding.stride[-1] >> zoom
        pixel = select_view(
            row.is_inside & at.within(row.src.shape[0]), row.src[at], sliding.padding
        )
        _copy_cell(k, pixel, row.src.shape[1], rest, row.dst[:, x])


def _copy_cell(k: Kernel, src: View, length: Index, rest: int, chunks: View) -> None:
    """Copy a pixel's channels into chunks. A last chunk of `rest` elements is zero-padded."""
    lanes, chunk = ROW_BYTES // chunks.element.nbytes, k.var(chunks.address)

    def copy(first: Index, count: int) -> None:
        vector = src[first].load(count, lanes=lanes).to(chunks.element)
        chunks.moved_to(chunk.value).store(vector)
        chunk.value += chunks.strides[0] * chunks.element.nbytes

    for c in k.loop(0, length - rest, lanes, never_empty=not rest):
        copy(c, lanes)
    if rest:
        copy(length - rest, rest)


def _copy_runs(k: Kernel, row: Row, sliding: Sliding, runs: Runs, rest: int, planes: int) -> None:
    i: Index
    (width, channels), element = row.src.shape, row.dst.element
    pitch, lanes = sliding.stride[-1] * channels, ROW_BYTES // element.nbytes
    pixels = (row.cells - 1) * sliding.stride[-1] + runs.length // channels
    start = minimum(maximum(-row.left, 0), pixels)
    stop = select(row.is_inside, maximum(minimum(width - row.left, pixels), start), start)
    for first, last in (0, start), (stop, pixels):
        for i in k.loop(first * channels, last * channels, lanes):
            runs.row[i].store(sliding.padding.broadcast(lanes=lanes).to(element))
    src, dst = row.src[row.left + start :], runs.row[start * channels :]
    if planes:
        for x, count in k.vectors(stop - start):
            store_interleaved(k, [src[x, c] for c in range(planes)], dst[x * planes], count)
    else:
        for i, count in k.vectors((stop - start) * channels, lanes):
            dst[i].store(src.shifted(i).load(count, lanes=lanes).to(element), count)
    for x in k.loop(row.cells, never_empty=True):
        _copy_cell(k, runs.row[x * pitch :], runs.length, rest, row.dst[:, x])
