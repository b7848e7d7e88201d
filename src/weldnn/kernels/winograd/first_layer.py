"""A first layer with Winograd's algorithm along the height, and direct sums along the width.

With so few channels a transform on both axes would cost as much as it saves. On one axis the
input's transform is a sum of whole rows, and the output's is shared by a long row of taps.
"""

from dataclasses import dataclass
from typing import NamedTuple

from weldnn.core.conv import ConvProblem
from weldnn.core.epilogue import Epilogue
from weldnn.core.integers import ceil_div, round_up
from weldnn.core.target import Target
from weldnn.jit import F32, Accumulators, Index, Kernel, Value, View, minimum, select
from weldnn.jit.vectors import count_lanes
from weldnn.kernels.common.epilogue import Destination
from weldnn.kernels.common.schedule import Algorithm, ConvOperands, Declined, ImageSchedule, Packing
from weldnn.kernels.common.windows import padding_run, pixels_or_spare, select_view
from weldnn.kernels.conv.direct import direct_cycles
from weldnn.kernels.conv.first_layer import FirstLayer, RowFilter, schedule_first_layer
from weldnn.kernels.gemm.microkernel import Microtile, Panels, multiply_row, new_accumulators
from weldnn.kernels.winograd.checks import fails_column_check
from weldnn.kernels.winograd.filters import FilterPacking
from weldnn.kernels.winograd.linear import transform
from weldnn.kernels.winograd.matrices import F
from weldnn.runtime import Region, Step, Subroutine, kernel, scratch
from weldnn.runtime.regions import viewed


class Margins(NamedTuple):
    """The padding above the image in rows, and left of it in pixels."""

    top: Index
    left: Index


@kernel
def convolve_image_by_rows(
    k: Kernel,
    src: View,
    weights: View,
    epilogue: Epilogue[View],
    dst: View,
    margins: Margins,
    zeros: View,
    rows: View,
    direct: Subroutine,
    *,
    tall: F,
    taps: int,
    row_filter: RowFilter,
    panels: Panels,
) -> None:
    """An item is `tall.outputs` rows. A row of the input is one run, or one for each channel.

    Rows whose inputs fail their check are computed by `direct`, whose items are single rows.

    src:      [image, y, run, element]
    add, dst: [image, y, x, channel]
    weights:  [panel, position, tap, input, width]
    rows:     [position, run, element]: transformed, with their padding
    """
    height, stride, _, pitch = row_filter
    images, output_rows, width, _ = dst.shape
    weights, count = weights.with_rows_of(panels.width), weights.shape[0]
    products = k.local(tall.size, height, panels.width, element=F32)
    spare = k.local(panels.width, element=dst.element)
    for image, band in k.work(images, (output_rows + tall.outputs - 1) // tall.outputs):
        top = band * tall.outputs
        first = top * tall.stride - margins.top
        real = minimum(output_rows - top, tall.outputs)
        fails = _transform_rows(k, src[image], first, margins.left * pitch, zeros, rows, tall, real)
        with k.when(fails, is_rare=True):
            direct.run(image * output_rows + top, image * output_rows + top + real)
        starts = k.loop(0, select(fails, 0, width), height)
        for x, panel in ((x, panel) for x in starts for panel in k.loop(count)):
            inputs, column = rows[:, :, x * stride * pitch :], panel * panels.width
            for channels in panels.widths(k, panel.equals(count - 1)):
                for i in k.loop(tall.size):
                    acc = new_accumulators(k, height, channels)
                    _multiply(k, inputs[i], weights[panel, i], acc, taps, row_filter)
                    for cell, v in acc:
                        products[i, cell, v * k.lanes].store(acc[cell, v])
                for p in k.loop(minimum(height, width - x), never_empty=True):
                    columns = [t[image, :, x + p, column:] for t in epilogue.images(dst)]
                    pixels = [pixels_or_spare(t, top, tall.outputs, spare) for t in columns]
                    for c in range(0, channels, k.lanes):
                        sums = [products[position, p, c].load() for position in range(tall.size)]
                        results = transform(tall.output_matrix, sums)
                        Destination(epilogue, pixels, column).store(results, c, channels - c)


def _multiply(
    k: Kernel, runs: View, filters: View, acc: Accumulators, taps: int, row_filter: RowFilter
) -> None:
    for c in k.loop(filters.shape[1], never_empty=True):
        values = runs[c] if row_filter.pitch == 1 else runs[0, c:]
        for tap in range(taps):
            multiply_row(k, row_filter.under_tap(values, tap), filters[tap, c], acc)


def _transform_rows(
    k: Kernel,
    image: View,
    first: Value,
    margin: Index,
    zeros: View,
    rows: View,
    tall: F,
    windows: Index,
) -> Value:
    """Transform the input rows under a tile into `rows`, and return whether they fail the check."""
    (height, runs, length), failures = image.shape, k.var(0)
    for run in k.loop(runs):
        for row in k.loop(tall.size):
            for start, stop in [(0, margin), (margin + length, rows.shape[-1] - k.lanes)]:
                for blank in k.loop(start, stop, k.lanes):
                    rows[row, run, blank].store(k.zeros(F32))
        ys = [first + i for i in range(tall.span)]
        sources = [select_view(y.within(height), image[y, run], zeros) for y in ys]
        for i, count in k.vectors(length):
            values = [source[i].load(count) for source in sources]
            for position, value in enumerate(transform(tall.input_matrix, values)):
                rows[position, run, margin + i].store(value)
            failures.value += count_lanes(fails_column_check(values, tall, windows))
    return failures.value > 0


_MOST_SPAN = 24


@dataclass(frozen=True)
class FirstWinograd(ImageSchedule):
    microtile: Microtile
    tall: F
    is_winograd = runs_on_bands = reads_planes = True

    @property
    def direct(self) -> FirstLayer:
        return FirstLayer(self.problem, self.target, self.microtile)

    @property
    def name(self) -> str:
        return f"first layer, Winograd {self.tall}"

    @property
    def band_grain(self) -> int:
        return self.tall.outputs

    @property
    def packings(self) -> list[Packing]:
        outputs, inputs, _, across = self.problem.weight_shape
        width = self.microtile.width(self.target.lanes)
        shape = (ceil_div(outputs, width), self.tall.size, across, 1, inputs, width)
        return [FilterPacking((self.tall, F(1, across)), shape, 1), *self.direct.packings]

    def reads(self, src: Region) -> bool:
        """It reads planar images, and dense channels-last ones."""
        return src.strides[-2] == 1 or src.strides[-2:] == (src.shape[-1], 1)

    def steps(self, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        problem, (src, (packed, plain), epilogue, dst) = self.problem, operands
        window, lanes, pitch = problem.window, self.target.lanes, src.strides[-2]
        if pitch == 1:
            runs = src.move_axis(-1, -2)
        else:
            runs = viewed(src, *src.shape[:2], 1, src.shape[2] * pitch)
        read = round_up(dst.shape[2], self.microtile.pixels) * window.stride[1] + window.reach[1]
        length = round_up(max(read, window.before[1] + window.size[1]) * pitch, lanes) + 2 * lanes
        step = convolve_image_by_rows(
            runs,
            packed[:, :, :, 0],
            epilogue,
            dst,
            Margins(*window.before),
            padding_run(runs.shape[-1]),
            scratch((self.tall.size, runs.shape[2], length), src.dtype),
            *self.direct.steps(operands._replace(packed=[plain])),
            tall=self.tall,
            taps=window.kernel[1],
            row_filter=RowFilter.of(window, self.microtile, pitch),
            panels=self.microtile.panels(problem.out_channels, lanes),
        )
        items = dst.shape[0] * ceil_div(dst.shape[1], self.tall.outputs)
        return [step.over(items, cycles=dst.shape[2] * packed.size / lanes / 2)]


def schedule_first_winograd(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> FirstWinograd | Declined:
    window, costs = problem.window, target.costs
    if isinstance(direct := schedule_first_layer(problem, target, algorithm), Declined):
        return direct
    if algorithm != Algorithm() or direct_cycles(problem, target) <= costs.least_winograd:
        return Declined("it takes large layers that may have any tile")
    if window.rank != 2 or window.dilation[0] > 1 or min(window.size) < 2:
        return Declined("it takes images of two axes, without dilation down them")
    (taps, across), stride = window.kernel, window.stride[0]
    candidates = [F(outputs, taps, stride) for outputs in (4, 3)]
    tall = min(candidates, key=lambda axis: axis.size / axis.outputs)
    row_cycles = across * problem.in_channels / costs.fma_rate
    tiles = ceil_div(window.output[0], tall.outputs)
    cycles = (row_cycles + costs.row_transform) * tall.size * tiles
    allowed = costs.row_winograd_margin * row_cycles * taps * window.output[0]
    if tall.span > _MOST_SPAN or cycles > allowed:
        return Declined("the filter is too short or too long to gain")
    return FirstWinograd(problem, target, direct.microtile, tall)
