"""Convolution of an image with very few channels, read in place in any layout.

The general kernel's inner loop, over channels, would be too short. This one unrolls the filter's
width instead. A microtile's pixels are neighbours in a row, so one address serves them all. A dot
product of several terms covers that many neighbouring taps.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import DType
from weldnn.core.epilogue import Epilogue
from weldnn.core.integers import round_up
from weldnn.core.sizes.symbolic import known
from weldnn.core.target import CACHE_LINE, Target
from weldnn.core.window import Window
from weldnn.jit import F32, I64, Index, Kernel, Type, Value, View, maximum, minimum, select
from weldnn.kernels.common.epilogue import Destination
from weldnn.kernels.common.schedule import Algorithm, ConvOperands, Declined, ImageSchedule, Packing
from weldnn.kernels.common.windows import (
    Sliding,
    padding_run,
    pixels_or_spare,
    select_view,
    window_cells,
)
from weldnn.kernels.gemm.dot import Dot, fitting_dots
from weldnn.kernels.gemm.microkernel import (
    Microtile,
    Panels,
    choose_microtile,
    multiply_row,
    new_accumulators,
)
from weldnn.kernels.gemm.packing import interleaved, panel_packing
from weldnn.runtime import Region, Step, kernel
from weldnn.runtime.regions import viewed


class RowFilter(NamedTuple):
    """The geometry along the last spatial axis."""

    height: int
    """The pixels in a microtile."""
    stride: int
    dilation: int
    pitch: int
    """Elements from one input pixel to the next."""

    @staticmethod
    def of(window: Window, microtile: Microtile, pitch: int = 1) -> "RowFilter":
        return RowFilter(microtile.pixels, window.stride[-1], window.dilation[-1], pitch)

    def span(self, taps: int) -> int:
        """The input pixels under a microtile."""
        return (self.height - 1) * self.stride + (taps - 1) * self.dilation + 1

    def under_tap(self, row: View, tap: int) -> list[View]:
        """The input that each pixel of a microtile multiplies with this tap."""
        pixels = range(self.height)
        return [row[(p * self.stride + tap * self.dilation) * self.pitch] for p in pixels]


@kernel
def convolve_image(
    k: Kernel,
    src: View,
    weights: View,
    epilogue: Epilogue[View],
    dst: View,
    sliding: Sliding,
    *,
    kernel_size: tuple[int, ...],
    in_channels: int,
    row_filter: RowFilter,
    panels: Panels,
    dot: Dot,
) -> None:
    """An item is one output row. A line is one input channel under one row of the filter.

    src, add, dst: [image, *spatial, channel]
    weights:       [panel, line, tap, width]
    """
    *outer_kernel, taps = kernel_size
    height, stride, _, pitch = row_filter
    line_count, span = math.prod(outer_kernel) * in_channels, row_filter.span(taps)
    lines, edge_lines = k.local(line_count, element=I64), k.local(line_count, element=I64)
    patch = k.local(line_count, round_up(span * pitch, k.lanes), element=src.element)
    spare = k.local(panels.width, element=F32)
    for line in k.loop(line_count):
        edge_lines[line].store(patch[line].address)

    for image, *row in k.work(*dst.shape[:-2]):
        origin = sliding.origin(row)
        for tap, cell, inside in window_cells(
            k, src[image], origin, outer_kernel, sliding.dilation
        ):
            for c in range(in_channels):
                lines[tap * in_channels + c].store(sliding.address(cell[0, c], inside))
        for x in k.loop(0, dst.shape[-2], height):
            left = x * stride - sliding.before[-1]
            is_edge = (left < 0) | (left + span > src.shape[-2])
            with k.when(is_edge):
                _copy_patch(k, lines, left, src.shape[-2], patch, span, pitch, sliding.padding)
            if outer_kernel:
                below = sliding.stride[-2] * src.strides[-3] + left * pitch
                _prefetch(k, lines, src.element, below, height * stride * pitch)
            table = select_view(is_edge, edge_lines, lines)
            shift = select(is_edge, 0, left * pitch)
            for panel in k.loop(weights.shape[0]):
                column = panel * panels.width
                for channels in panels.widths(k, panel.equals(weights.shape[0] - 1)):
                    acc = new_accumulators(k, height, channels, dot)
                    for line in k.loop(line_count):
                        values = table[line].follow(src.element)[shift:]
                        filters = weights.with_rows_of(panels.width)[panel, line]
                        for tap in range(0, taps, dot.terms):
                            inputs = row_filter.under_tap(values, tap)
                            multiply_row(k, inputs, filters[tap], acc, dot)
                    rows = [t[image, *row, :, column:] for t in epilogue.images(dst)]
                    pixels = [pixels_or_spare(row, x, height, spare) for row in rows]
                    Destination(epilogue, pixels, column).store_microtile(k, acc, channels)


def _prefetch(k: Kernel, lines: View, element: Type, start: Index, count: int) -> None:
    """Prefetch a part of each line.

    The image is rarely in cache, and its rows are too short for the processor's own prefetcher.
    """
    for line in k.each(lines.shape[0]):
        for offset in range(0, count, CACHE_LINE // element.nbytes):
            lines[line].follow(element)[start + offset].prefetch(level=2)


def _copy_patch(
    k: Kernel,
    lines: View,
    left: Value,
    width: Value | int,
    patch: View,
    span: int,
    pitch: int,
    padding: View,
) -> None:
    """Copy the inputs of a microtile that overhangs the image, with padding beyond its edge."""
    start, stop = maximum(-left, 0) * pitch, (minimum(width - left, span) - 1) * pitch + 1
    for line in k.loop(patch.shape[0]):
        source, copy = lines[line].follow(patch.element)[left * pitch :], patch[line]
        for i in k.loop(0, span * pitch, k.lanes):
            copy[i].store(padding.broadcast())
        for is_long in k.branch(stop - start >= k.lanes):
            for i in k.loop(start, stop, k.lanes if is_long else 1):
                at = minimum(i, stop - k.lanes) if is_long else i  # the last vector overlaps
                copy[at].store(source[at].load() if is_long else source[at].scalar())


MOST_CHANNELS = 4
_MOST_UNROLLED_TAPS = 16
_MOST_PATCH = 8192  # floats on the stack


@dataclass(frozen=True)
class FirstLayer(ImageSchedule):
    microtile: Microtile
    reads_planes = True

    @property
    def name(self) -> str:
        return f"first layer, {self.microtile.name}"

    @property
    def packings(self) -> list[Packing]:
        width, last = self.microtile.width(self.target.lanes), 1 + self.problem.window.rank
        axes = (*range(2, last), 1, last)
        plain = panel_packing(self.problem.weight_shape, 1, width, width, axes)
        return [interleaved(plain, self.microtile.terms, width)]

    @property
    def packed_dtype(self) -> DType:
        return self.microtile.dot.weights

    def reads(self, src: Region) -> bool:
        """It reads planar and channels-last images, and any others whose pixels are as close."""
        widest = MOST_CHANNELS if self.microtile.terms == 1 else 1
        return (
            not src.size or known(src.shape[-2]) == 1 or 0 < (known(src.strides[-2]) or 0) <= widest
        )

    def steps(self, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        problem, (src, (packed,), epilogue, dst) = self.problem, operands
        window, panels, width = problem.window, packed.shape[1], packed.shape[-1]
        pitch, taps = (
            src.strides[-2] if known(src.shape[-2]) != 1 and src.size else 1,
            window.kernel[-1],
        )
        step = convolve_image(
            src,
            viewed(packed, panels, packed.size // (panels * taps * width), taps, width),
            epilogue,
            dst,
            Sliding.of(window, padding_run(window.size[-1] * pitch, problem.fill, src.dtype)),
            kernel_size=window.kernel,
            in_channels=problem.in_channels,
            row_filter=RowFilter.of(window, self.microtile, pitch),
            panels=self.microtile.panels(problem.out_channels, self.target.lanes),
            dot=self.microtile.dot,
        )
        cycles = dst.shape[-2] * packed.size / self.target.lanes / 2
        return [step.over(math.prod(dst.shape[:-2]), cycles=cycles)]


def schedule_first_layer(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> FirstLayer | Declined:
    window = problem.window
    if problem.in_channels > MOST_CHANNELS or problem.groups > 1 or not window.rank:
        return Declined(f"it takes images of at most {MOST_CHANNELS} channels, in one group")
    if not (dots := fitting_dots(*problem.dtypes, target)):
        return Declined("nothing multiplies these types")
    taps, dot = window.kernel[-1], dots[0]
    tile = choose_microtile(problem.out_channels, target, dot)
    if tile.vectors == 1 and not target.has_few_registers:  # its pixels share one address register
        tile = tile._replace(pixels=2 * tile.pixels)
    span = RowFilter.of(window, tile).span(taps)
    patch = window.taps // taps * problem.in_channels * span * MOST_CHANNELS
    if taps > _MOST_UNROLLED_TAPS * dot.terms or patch > _MOST_PATCH * dot.terms:
        return Declined("the filter is too large")
    if dot.terms > 1 and (problem.in_channels > 1 or window.dilation[-1] > 1 or taps % dot.terms):
        return Declined(f"{dot.name} takes {dot.terms} adjacent taps of one channel")
    return FirstLayer(problem, target, tile)
