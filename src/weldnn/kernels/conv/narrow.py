"""Grouped convolution whose groups are narrower than a vector, including depthwise.

A vector holds several whole groups. A microtile is one vector of channels for a small rectangle of
pixels, so that an input is loaded once for all the taps that meet it. No dot product suits such
short runs, so integers are multiplied as floats, which is exact for short sums.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import product
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import BFLOAT16, FLOAT32
from weldnn.core.epilogue import Epilogue
from weldnn.core.integers import ceil_div, even_share, round_up
from weldnn.core.sizes.symbolic import typical
from weldnn.core.target import Target
from weldnn.jit import (
    F32,
    I64,
    Accumulators,
    Index,
    Kernel,
    Type,
    Value,
    View,
    constant,
    fma,
    minimum,
    select,
    shuffle,
)
from weldnn.kernels.common.epilogue import Destination
from weldnn.kernels.common.schedule import Algorithm, ConvOperands, Declined, ImageSchedule, Packing
from weldnn.kernels.common.windows import Sliding, padding_run, window_cells
from weldnn.kernels.gemm.packing import panel_packing
from weldnn.runtime import Step, kernel, scratch
from weldnn.runtime.regions import viewed


class Side(NamedTuple):
    """A microtile's geometry along one axis."""

    pixels: int
    taps: int
    """The taps that are unrolled. A longer filter is cut into segments of this many."""
    stride: int
    dilation: int

    @property
    def cells(self) -> list[int]:
        """The offsets of the inputs that it reads."""
        pairs = product(range(self.pixels), range(self.taps))
        return sorted({pixel * self.stride + tap * self.dilation for pixel, tap in pairs})

    def readers(self, cell: int) -> list[tuple[int, int]]:
        """The pairs of pixel and tap that read the input at this offset."""
        pairs = product(range(self.pixels), range(self.taps))
        return [(p, tap) for p, tap in pairs if p * self.stride + tap * self.dilation == cell]


class Patch(NamedTuple):
    """A microtile's geometry along the last two spatial axes."""

    down: Side
    across: Side

    @property
    def pixels(self) -> int:
        return self.down.pixels * self.across.pixels

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    @property
    def registers(self) -> int:
        """The sums, the weights that meet one row of inputs, and an input."""
        filter_rows = max(len(self.down.readers(row)) for row in self.down.cells)
        return self.pixels + filter_rows * self.across.taps + 1

    def table_shape(self, target: Target) -> tuple[int, int]:
        """Of one segment's input addresses. Rows are whole vectors."""
        return len(self.down.cells), round_up(len(self.across.cells), target.lanes // 2)


class Groups(NamedTuple):
    """The channels of one group, and how many groups a vector holds."""

    inputs: int
    outputs: int
    per_vector: int
    in_last_vector: int
    """The groups in the last vector, or 0 if that is full."""

    @staticmethod
    def of(problem: ConvProblem, target: Target) -> "Groups | None":
        inputs, outputs = problem.group_inputs, problem.group_outputs
        per_vector = target.lanes // max(inputs, outputs)
        if problem.groups == 1 or not per_vector or not problem.window.rank:
            return None
        return Groups(inputs, outputs, per_vector, problem.groups % per_vector)

    @property
    def name(self) -> str:
        return "depthwise" if self.inputs == 1 else "narrow groups"

    def spread_input(self, inputs: Value, member: int) -> Value:
        """Copy the input `member` of each group to the lanes of that group's outputs."""
        lanes = inputs.type.lanes
        sources = (lane // self.outputs * self.inputs + member for lane in range(lanes))
        return shuffle(inputs, [min(lane, lanes - 1) for lane in sources])


@kernel
def convolve_narrow(
    k: Kernel,
    src: View,
    weights: View,
    epilogue: Epilogue[View],
    dst: View,
    sliding: Sliding,
    part_groups: Value,
    table: View,
    outputs: View,
    spare: View,
    *,
    kernel_size: tuple[int, ...],
    patch: Patch,
    groups: Groups,
) -> None:
    """An item is one microtile for `part_groups` groups, which fill whole vectors.

    src, add, dst: [image, *spatial, channel], with at least two spatial axes
    weights:       [vector, segment, row, column, input in group, lane]
    table:         [segment, row, column], addresses of inputs
    outputs:       [add or dst, row, column], addresses
    """
    (*outer, height, width, channels), (down, across) = dst.shape, patch
    segments, images = math.prod(kernel_size) // patch.taps, epilogue.images(dst)
    weights = weights.with_rows_of(segments, down.taps, across.taps, groups.inputs, k.lanes)
    table = table.with_rows_of(*patch.table_shape(k.target))
    outputs = outputs.with_rows_of(down.pixels, _MOST_COLUMNS)
    all_groups = channels // groups.outputs
    cuts = (height, down.pixels), (width, across.pixels), (all_groups, part_groups)
    extents = [(size + step - 1) // step for size, step in cuts]
    for image, *plane, row, column, part in k.work(*outer, *extents):
        y, x, first = row * down.pixels, column * across.pixels, part * part_groups
        source, channel = src[image].shifted(first * groups.inputs), first * groups.outputs
        _find_inputs(k, source, [*plane, y, x], sliding, table, kernel_size, patch)
        for number, tensor in enumerate(images):
            offsets, is_in_row = _columns(tensor, constant(range(_MOST_COLUMNS), I64) + x)
            for i in range(down.pixels):
                start = tensor[image, *plane, y + i, 0, channel].address
                inside = is_in_row & (y + i < height)
                outputs[number, i].store(select(inside, offsets + start, spare.address))

        own = minimum(all_groups - first, part_groups)
        for group, count in k.vectors(own, groups.per_vector, rest=groups.in_last_vector):
            acc = k.accumulators(patch.pixels, 1, F32)
            filters = weights[(first + group) // groups.per_vector]
            for segment in _segments_in_chunks(k, segments, patch.taps, groups.inputs, acc):
                runs = _Runs(table[segment], src.element, group, count)
                _multiply_segment(k, runs, filters[segment], acc, patch, groups)
            for i in range(down.pixels):
                pixels = [
                    [outputs[number, i, j].follow(tensor.element) for j in range(across.pixels)]
                    for number, tensor in enumerate(images)
                ]
                sums = [acc[i * across.pixels + j, 0] for j in range(across.pixels)]
                destination = Destination(epilogue, pixels, channel)
                destination.store(sums, group * groups.outputs, count * groups.outputs)


def _columns(image: View, columns: Value) -> tuple[Value, Value]:
    """The byte offsets of a vector of columns in a row, and which of them lie in the image."""
    return columns * (image.strides[-2] * image.element.nbytes), columns.within(image.shape[-2])


def _find_inputs(
    k: Kernel,
    image: View,
    corner: list[Value],
    sliding: Sliding,
    table: View,
    kernel_size: tuple[int, ...],
    patch: Patch,
) -> None:
    """Fill the table for the microtile whose first output pixel is `corner`."""
    *outer_kernel, filter_height, filter_width = kernel_size
    (*origin, top, left), (down, across) = sliding.origin(corner), patch
    tall, wide = filter_height // down.taps, filter_width // across.taps  # in segments
    cells = across.cells + [0] * (patch.table_shape(k.target)[1] - len(across.cells))
    for j in k.each(wide, unroll_up_to=1):
        columns = constant(cells, I64) + (left + j * across.taps * across.dilation)
        offsets, is_in_row = _columns(image, columns)
        for tap, plane, is_in_volume in window_cells(
            k, image, origin, outer_kernel, sliding.dilation
        ):
            for i in k.each(tall, unroll_up_to=3):
                for number, cell in enumerate(down.cells):
                    y = top + i * down.taps * down.dilation + cell
                    inside = is_in_row & (y.within(plane.shape[0]) & is_in_volume)
                    addresses = select(inside, offsets + plane[y].address, sliding.padding.address)
                    table[(tap * tall + i) * wide + j, number].store(addresses)


def _segments_in_chunks(
    k: Kernel, segments: int, taps: int, inputs: int, acc: Accumulators
) -> Iterator[Index]:
    """A long sum starts from zero in each chunk, which keeps it accurate."""
    if segments <= (chunk := _CHUNK_TERMS // (taps * inputs)):
        yield from k.each(segments, unroll_up_to=3 // inputs)
        return
    totals = k.local(acc.pixels, k.lanes, element=F32)
    for p, _ in acc:
        totals[p].store(k.zeros(F32))
    for first in k.loop(0, segments, chunk):
        for cell in acc:
            acc[cell] = k.zeros(F32)
        yield from k.loop(first, minimum(first + chunk, segments))
        for p, v in acc:
            acc[p, v] += totals[p].load()
            totals[p].store(acc[p, v])


class _Runs(NamedTuple):
    """The inputs of some groups, in the pixels that a table points to."""

    addresses: View
    element: Type
    first_group: Index
    groups: Index

    def load(self, row: int, column: int, inputs: int) -> Value:
        run = self.addresses[row, column].follow(self.element)
        return run[self.first_group * inputs].load(self.groups * inputs).to(F32)


def _multiply_segment(
    k: Kernel, runs: _Runs, filters: View, acc: Accumulators, patch: Patch, groups: Groups
) -> None:
    """Each sum takes its taps in the same order, whatever the microtile's size."""
    down, across = patch
    is_tight = k.target.has_few_registers or down.pixels > 1  # LLVM's own order would spill
    for member in range(groups.inputs):
        weight = cache(lambda *tap, member=member: filters[*tap, member].load())
        for (i, row), (j, column) in product(enumerate(down.cells), enumerate(across.cells)):
            x = groups.spread_input(runs.load(i, j, groups.inputs), member)
            for (p, tap_row), (q, tap) in product(down.readers(row), across.readers(column)):
                pixel = p * across.pixels + q
                total = fma(x, weight(tap_row, tap), acc[pixel, 0])
                acc[pixel, 0] = k.settle(total) if is_tight else total


_CHUNK_TERMS = 1024
_MOST_ROWS, _MOST_COLUMNS = 3, 8  # of a microtile
_MOST_UNROLLED_TAPS = 7  # along one axis
_MOST_PART_VECTORS = 16
_EXACT_BITS = 24  # sums that float32 holds exactly: with their sign, and a bit for the offset


@lru_cache(maxsize=1024)
def choose_patch(
    height: int,
    width: int,
    kernel_size: Shape,
    stride: Shape,
    dilation: Shape,
    inputs: int,
    target: Target,
) -> Patch:
    """The quickest microtile for a result of this size, from groups of `inputs` channels.

    Inputs come from L2, so a microtile of several rows is quicker: it loads fewer for each sum.
    """
    *outer, filter_height, filter_width = kernel_size
    taps = next(n for n in range(_MOST_UNROLLED_TAPS, 0, -1) if filter_width % n == 0)
    down, across = (partial(Side, stride=stride[a], dilation=dilation[a]) for a in (-2, -1))
    downs = [down(1, 1)]
    is_small = max(filter_height, filter_width) <= _MOST_UNROLLED_TAPS and not outer
    if is_small and inputs == 1 and not target.has_few_registers:
        downs += [down(rows, filter_height) for rows in range(2, _MOST_ROWS + 1)]
    patches = [
        Patch(side, across(columns, taps))
        for side, columns in product(downs, range(_MOST_COLUMNS, _MOST_COLUMNS // 2, -1))
    ]

    def cycles(patch: Patch) -> float:
        tiles = ceil_div(height, patch.down.pixels) * ceil_div(width, patch.across.pixels)
        loads = len(patch.down.cells) * len(patch.across.cells) + patch.taps
        multiplying = max(patch.pixels / target.costs.fma_rate, target.costs.fma_latency)
        return tiles * (multiplying + loads / patch.taps)

    return min(
        (p for p in patches if p.down.pixels == 1 or p.registers < target.registers), key=cycles
    )


@dataclass(frozen=True)
class Narrow(ImageSchedule):
    groups: Groups
    input_dtype = None

    @property
    def name(self) -> str:
        return self.groups.name

    @property
    def packings(self) -> list[Packing]:
        step = self.groups.per_vector * self.groups.outputs
        return [panel_packing(self.problem.weight_shape, 1, step, self.target.lanes)]

    def steps(self, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        problem, (src, (packed,), epilogue, dst) = self.problem, operands
        window = problem.window
        if window.rank == 1:
            as_row = methodcaller("new_axis", 1, 1)
            window, epilogue = window.with_leading_axis(1), epilogue.with_add(as_row)
            src, dst = as_row(src), as_row(dst)
        *outer, height, width, _ = dst.shape
        filter_shape = window.kernel, window.stride[-2:], window.dilation[-2:]
        patch = choose_patch(
            typical(height), typical(width), *filter_shape, self.groups.inputs, self.target
        )
        (down, across), segments, vectors = patch, window.taps // patch.taps, packed.shape[1]
        part = even_share(vectors, _MOST_PART_VECTORS)
        step = convolve_narrow(
            src,
            viewed(packed, vectors, segments, down.taps, across.taps, *packed.shape[-2:]),
            epilogue,
            dst,
            Sliding.of(window, padding_run(problem.in_channels, problem.fill, src.dtype)),
            part * self.groups.per_vector,
            scratch((segments, *patch.table_shape(self.target)), np.int64),
            scratch((2, down.pixels, _MOST_COLUMNS), np.int64),
            scratch((problem.out_channels,), FLOAT32),
            kernel_size=window.kernel,
            patch=patch,
            groups=self.groups,
        )
        tiles = math.prod(outer) * ceil_div(height, down.pixels) * ceil_div(width, across.pixels)
        cycles = patch.pixels * part * window.taps * self.groups.inputs
        return [step.over(tiles * ceil_div(vectors, part), cycles=cycles)]


def schedule_narrow(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> Narrow | Declined:
    groups = Groups.of(problem, target)
    if not groups or groups.per_vector < 2:
        return Declined("it takes images in groups of which two fit a vector")
    if problem.dtypes[0] == BFLOAT16:
        return Declined("it multiplies in float32")
    if problem.is_integer and problem.sum_bits > _EXACT_BITS:
        return Declined("its sums are too long for a float")
    return Narrow(problem, target, groups)
