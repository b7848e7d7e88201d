"""Grouped convolution whose groups are narrower than a vector, including depthwise.

A vector holds several whole groups. A microtile is one vector of channels for a few neighbours in a
row, so that an input is loaded once for all the taps that meet it. No dot product suits such short
runs, so integers are multiplied as floats, which is exact for short sums.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import BFLOAT16, FLOAT32
from weldnn.core.epilogue import Epilogue
from weldnn.core.integers import ceil_div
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
    fma,
    minimum,
    shuffle,
)
from weldnn.kernels.common.epilogue import Destination
from weldnn.kernels.common.schedule import Algorithm, ConvOperands, Declined, ImageSchedule, Packing
from weldnn.kernels.common.windows import Sliding, padding_run, pixels_or_spare, window_cells
from weldnn.kernels.gemm.packing import panel_packing
from weldnn.runtime import Step, kernel, scratch
from weldnn.runtime.regions import viewed


class Strip(NamedTuple):
    """A microtile's geometry along the last spatial axis."""

    pixels: int
    taps: int
    """The taps that are unrolled. A wider filter is cut into segments of this many."""
    stride: int
    dilation: int

    def column(self, pixel: int, tap: int) -> int:
        return pixel * self.stride + tap * self.dilation

    @property
    def columns(self) -> list[int]:
        return sorted({self.column(p, t) for p in range(self.pixels) for t in range(self.taps)})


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
    table: View,
    spare: View,
    *,
    kernel_size: tuple[int, ...],
    strip: Strip,
    groups: Groups,
) -> None:
    """An item is one microtile for all channels. A line is one segment of one row of the filter.

    src, add, dst: [image, *spatial, channel]
    weights:       [vector, line, tap, input in group, lane]
    table:         [line, column], addresses
    """
    *outer_kernel, filter_width = kernel_size
    segments = filter_width // strip.taps
    lines, (*outer, width, channels) = math.prod(outer_kernel) * segments, dst.shape
    table, outputs = table.with_rows_of(len(strip.columns)), k.local(2, strip.pixels, element=I64)
    images = epilogue.images(dst)
    for image, *row, tile in k.work(*outer, (width + strip.pixels - 1) // strip.pixels):
        x = tile * strip.pixels
        *origin, left = sliding.origin([*row, x])
        for tap, cell, inside in window_cells(
            k, src[image], origin, outer_kernel, sliding.dilation
        ):
            for segment in k.each(segments, unroll_up_to=1):
                for i, column in enumerate(strip.columns):
                    at = left + strip.column(0, 1) * strip.taps * segment + column
                    address = sliding.address(cell[at], at.within(cell.shape[0]) & inside)
                    table[tap * segments + segment, i].store(address)
        for side, tensor in enumerate(images[::-1]):
            for p, pixel in enumerate(pixels_or_spare(tensor[image, *row], x, strip.pixels, spare)):
                outputs[side, p].store(pixel.address)

        covered = k.vectors(
            channels // groups.outputs, groups.per_vector, rest=groups.in_last_vector
        )
        for group, count in covered:
            acc, filters = k.accumulators(strip.pixels, 1, F32), weights[group // groups.per_vector]
            for line in _lines_in_chunks(k, lines, strip.taps, groups.inputs, acc):
                _multiply_line(
                    k, table[line], src.element, group, count, filters[line], acc, strip, groups
                )
            pixels = [
                [outputs[side, p].follow(tensor.element) for p in range(strip.pixels)]
                for side, tensor in enumerate(images[::-1])
            ][::-1]
            sums, c = [acc[cell] for cell in acc], group * groups.outputs
            Destination(epilogue, pixels).store(sums, c, count * groups.outputs)


def _lines_in_chunks(
    k: Kernel, lines: int, taps: int, inputs: int, acc: Accumulators
) -> Iterator[Index]:
    """A long sum starts from zero in each chunk, which keeps it accurate."""
    if lines <= (chunk := _CHUNK_TERMS // (taps * inputs)):
        yield from k.each(lines, unroll_up_to=3 // inputs)
        return
    totals = k.local(acc.pixels, k.lanes, element=F32)
    for p, _ in acc:
        totals[p].store(k.zeros(F32))
    for first in k.loop(0, lines, chunk):
        for cell in acc:
            acc[cell] = k.zeros(F32)
        yield from k.loop(first, minimum(first + chunk, lines))
        for p, v in acc:
            acc[p, v] += totals[p].load()
            totals[p].store(acc[p, v])


def _multiply_line(
    k: Kernel,
    addresses: View,
    element: Type,
    group: Index,
    count: Index,
    filters: View,
    acc: Accumulators,
    strip: Strip,
    groups: Groups,
) -> None:
    is_tight = k.target.has_few_registers  # LLVM would load far ahead, and spill
    for member in range(groups.inputs):
        taps = [filters[tap, member].load() for tap in range(strip.taps)]
        for i, column in enumerate(strip.columns):
            run = addresses[i].follow(element)
            x = run[group * groups.inputs].load(count * groups.inputs).to(F32)
            x = groups.spread_input(x, member)
            for tap, w in enumerate(taps):
                pixel, rest = divmod(column - strip.column(0, tap), strip.stride)
                if not rest and 0 <= pixel < strip.pixels:
                    total = fma(x, w, acc[pixel, 0])
                    acc[pixel, 0] = k.pin(total, pixel) if is_tight else total
            if is_tight and groups.inputs > 1:
                k.forget_loads()


_CHUNK_TERMS = 1024
_MOST_UNROLLED_TAPS = 7
_EXACT_BITS = 24  # sums that float32 holds exactly: with their sign, and a bit for the offset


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
        window, width = problem.window, dst.shape[-2]
        taps = next(n for n in range(_MOST_UNROLLED_TAPS, 0, -1) if window.kernel[-1] % n == 0)
        # Eight sums hide the latency of FMA. Seven nearly do, and divide many common widths.
        pixels = min((8, 7), key=lambda count: ceil_div(typical(width), count) * (count + 1))
        strip = Strip(pixels, taps, window.stride[-1], window.dilation[-1])
        lines = window.taps // taps
        step = convolve_narrow(
            src,
            viewed(packed, packed.shape[1], lines, taps, *packed.shape[-2:]),
            epilogue,
            dst,
            Sliding.of(window, padding_run(problem.in_channels, problem.fill, src.dtype)),
            scratch((lines, len(strip.columns)), np.int64),
            scratch((problem.out_channels,), FLOAT32),
            kernel_size=window.kernel,
            strip=strip,
            groups=self.groups,
        )
        items = math.prod(dst.shape[:-2]) * ceil_div(width, pixels)
        return [step.over(items, cycles=pixels * packed.size / self.target.lanes)]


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
