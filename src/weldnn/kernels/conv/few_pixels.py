"""A convolution with a few output pixels, which reads its weight as it lies.

Packing a weight for one use would take longer than the product, so the windows are copied to match
the weight instead. If each filter is dense, each sum is a dot product. If the outputs are adjacent,
each input scales a row of the weight.
"""

import math
from dataclasses import dataclass

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import FLOAT32
from weldnn.core.epilogue import Epilogue
from weldnn.core.integers import ceil_div, even_share, round_up
from weldnn.core.target import Target
from weldnn.jit import F32, Index, Kernel, Value, View, fma, minimum, reduce_lanes
from weldnn.kernels.common.epilogue import Destination
from weldnn.kernels.common.schedule import Declined, UnpackedSchedule
from weldnn.kernels.common.windows import Sliding, padding_run, window_cells
from weldnn.kernels.conv.direct import product_kind
from weldnn.kernels.gemm.microkernel import Microtile, microtile_of
from weldnn.runtime import Region, Step, external, kernel, scratch, temporary
from weldnn.runtime.regions import viewed

_LONGEST_SUM = 256  # additions one after the other, which limits rounding
_LEAST_ROWS = 16  # of the weight, that are read side by side
_MOST_PIXELS, _MOST_SUMS = 16, 4096


@kernel
def copy_windows(
    k: Kernel, src: View, dst: View, sliding: Sliding, *, kernel_size: tuple[int, ...]
) -> None:
    """An item is one output pixel. `dst` is [image, *spatial, channel, tap], with any strides."""
    for image, *position in k.work(*dst.shape[:-2]):
        origin, window = sliding.origin(position), dst[image, *position]
        for tap, cell, inside in window_cells(k, src[image], origin, kernel_size, sliding.dilation):
            channels = View.at(sliding.address(cell, inside), F32)
            for c in k.loop(window.shape[0]):
                window[c, tap].store(channels[c].scalar())


@kernel
def multiply_unpacked(
    k: Kernel,
    src: View,
    weight: View,
    epilogue: Epilogue[View],
    dst: View,
    sums: View,
    chunk: Value,
    *,
    tile: Microtile,
    by_dot_products: bool,
) -> None:
    """An item is a block of outputs for all pixels. Microtiles repeat the last pixel to be full.

    A `chunk` of inputs is summed in registers.

    src:      [pixel, input]
    weight:   [output, input] for dot products, and otherwise [input, output]
    add, dst: [image, *spatial, output]
    sums:     [pixel, output in block]
    """
    *image, outputs = dst.shape
    for (block,) in k.work((outputs + sums.shape[1] - 1) // sums.shape[1]):
        first = block * sums.shape[1]
        span = slice(first, minimum(first + sums.shape[1], outputs))
        for i in k.loop(0, sums.shape[0] * sums.shape[1], k.lanes):
            sums.shifted(i).store(k.zeros(F32))
        for start in k.loop(0, src.shape[1], chunk):
            inputs = slice(start, minimum(start + chunk, src.shape[1]))
            if by_dot_products:
                _add_dot_products(k, src[:, inputs], weight[span, inputs], sums, tile)
            else:
                _add_scaled_rows(k, src[:, inputs], weight[inputs, span], sums, tile)
        pixel = k.var(0)
        for position in k.grid(image):
            pixels = [[tensor[*position, span]] for tensor in epilogue.images(dst)]
            for c, count in k.vectors(span.stop - first):
                Destination(epilogue, pixels, first).store([sums[pixel.value, c].load()], c, count)
            pixel.value += 1


def _add_dot_products(k: Kernel, src: View, weight: View, sums: View, tile: Microtile) -> None:
    for output in k.loop(0, weight.shape[0], tile.vectors):
        rows = _rows(weight, output, tile.vectors)
        for pixel in k.loop(0, src.shape[0], tile.pixels):
            inputs = _rows(src, pixel, tile.pixels)
            acc = k.accumulators(tile.pixels, tile.vectors, F32)
            for c, count in k.vectors(src.shape[1]):
                weights = [row[c].load(count) for row in rows]
                for row in rows:
                    row[c].shifted(tile.vectors * weight.strides[0]).prefetch(level=2)
                for p, v in acc:
                    acc[p, v] = fma(inputs[p][c].load(count), weights[v], acc[p, v])
            for p, v in acc:
                total = sums[pixel + p, output + v]
                total.store(total.scalar() + reduce_lanes(acc[p, v]))


def _add_scaled_rows(k: Kernel, src: View, weight: View, sums: View, tile: Microtile) -> None:
    (depth, outputs), starts = weight.shape, range(0, tile.vectors * k.lanes, k.lanes)
    for output, count in k.vectors(outputs, starts.stop):
        for pixel in k.loop(0, src.shape[0], tile.pixels):
            inputs = _rows(src, pixel, tile.pixels)
            acc = k.accumulators(tile.pixels, tile.vectors, F32)
            for c in k.loop(0, depth, never_empty=True):
                weights = [weight[c, output + at].load(count - at) for at in starts]
                for at in starts:
                    weight[c + depth, output + at].prefetch(level=2)
                for p, v in acc:
                    acc[p, v] = fma(inputs[p][c].broadcast(), weights[v], acc[p, v])
            for p, v in acc:
                total = sums[pixel + p, output + starts[v]]
                total.store(total.load() + acc[p, v])


def _rows(matrix: View, first: Value, count: int) -> list[View]:
    last: Index = matrix.shape[0] - 1
    return [matrix[minimum(first + i, last)] for i in range(count)]


@dataclass(frozen=True)
class FewPixels(UnpackedSchedule):
    by_dot_products: bool
    has_taps_last: bool
    """Whether a filter lies as [input, tap], and not as [tap, input]."""

    @property
    def name(self) -> str:
        return f"{product_kind(self.problem.window)}, unpacked"

    def steps(
        self, src: Region, weight: Region, epilogue: Epilogue[Region], dst: Region
    ) -> list[Step]:
        problem, target, window = self.problem, self.target, self.problem.window
        matrix, pixels, steps = _as_matrix(weight, self.has_taps_last), problem.pixels, []
        assert matrix
        outputs, depth = matrix.shape
        if not window.is_pointwise:
            image, axes = src, (problem.in_channels, window.taps)
            src = temporary(
                (*dst.shape[:-1], *(axes if self.has_taps_last else axes[::-1])), FLOAT32
            )
            windows = src if self.has_taps_last else src.move_axis(-1, -2)
            sliding = Sliding.of(window, padding_run(problem.in_channels))
            copying = copy_windows(image, windows, sliding, kernel_size=window.kernel)
            steps.append(copying.over(pixels, cycles=depth))
        tile = microtile_of(target.registers // 8, target)
        tile, block = tile._replace(pixels=even_share(pixels, tile.pixels)), target.lanes
        chunk = _LONGEST_SUM * target.lanes
        if not self.by_dot_products:  # a wide block reads long runs of each row
            chunk = max(_LEAST_ROWS, depth // _LONGEST_SUM)
            widest = min(_MOST_SUMS // pixels, ceil_div(outputs, target.threads))
            block = round_up(even_share(outputs, widest), tile.width(target.lanes))
        step = multiply_unpacked(
            viewed(src, pixels, depth),
            matrix if self.by_dot_products else matrix.transpose(1, 0),
            epilogue,
            dst,
            scratch((round_up(pixels, tile.pixels), block), FLOAT32),
            chunk,
            tile=tile,
            by_dot_products=self.by_dot_products,
        )
        cycles = block * depth / target.lanes * (2 + pixels / 2)
        return [*steps, step.over(ceil_div(outputs, block), cycles=cycles)]


def _as_matrix(weight: Region, has_taps_last: bool) -> Region | None:
    filters = weight if has_taps_last else weight.move_axis(1, -1)
    return filters.reshape(weight.shape[0], math.prod(weight.shape[1:]))


def schedule_few_pixels(
    problem: ConvProblem, target: Target, weight_strides: Shape
) -> FewPixels | Declined:
    pixels, is_pointwise = problem.pixels, problem.window.is_pointwise
    if problem.groups > 1 or 0 in problem.weight_shape + problem.window.size:
        return Declined("it takes one group, with some inputs and outputs")
    # Winograd may save more on larger maps, and windows are copied an element at a time.
    most = _MOST_PIXELS if is_pointwise else min(_MOST_PIXELS // 2, problem.out_channels // 8)
    if not 0 < pixels <= most:
        return Declined("so many pixels repay the packing")
    weight = external(problem.weight_shape).restrided(problem.weight_shape, weight_strides)
    for has_taps_last in True, False:
        if not (matrix := _as_matrix(weight, has_taps_last)):
            continue
        if matrix.strides[0] == 1:
            return FewPixels(problem, target, False, has_taps_last)
        # Adding up the lanes of each sum must cost less than packing its weights would.
        if matrix.strides[1] == 1 and matrix.shape[1] >= pixels * math.sqrt(target.lanes):
            return FewPixels(problem, target, True, has_taps_last)
    return Declined("the weight has no long runs")
