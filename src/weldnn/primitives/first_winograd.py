"""Schedules the first layer's Winograd kernel."""

from typing import NamedTuple

from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div, round_up
from weldnn.core.target import Target
from weldnn.core.winograd import Minimal
from weldnn.kernels.first_layer import RowFilter
from weldnn.kernels.first_winograd import Margins, convolve_image_by_rows
from weldnn.primitives.first_layer import FirstLayer
from weldnn.primitives.schedule import ConvOperands, Declined, padding_run, viewed
from weldnn.primitives.tile_shape import TileShape
from weldnn.primitives.winograd_products import FilterPacking
from weldnn.runtime import Region, Step, scratch

_MOST_SPAN = 24
_TRANSFORM_CYCLES = 4  # for each vector of products
_WORTHWHILE = 0.8


class FirstWinograd(NamedTuple):
    packing: FilterPacking
    tile: TileShape
    target: Target

    @property
    def tall(self) -> Minimal:
        return self.packing.axes[0]

    @property
    def name(self) -> str:
        return f"first layer, Winograd {self.tall}"

    @staticmethod
    def reads(src: Region) -> bool:
        """Whether it takes this image as it lies: planar, or channels-last without gaps."""
        return src.strides[-2] == 1 or src.strides[-2:] == (src.shape[-1], 1)

    def steps(self, problem: ConvProblem, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        src, packed, bias, add, dst = operands
        window, lanes, pitch = problem.window, self.target.lanes, src.strides[-2]
        runs = (
            src.move_axis(-1, -2)
            if pitch == 1
            else viewed(src, *src.shape[:2], 1, src.shape[2] * pitch)
        )
        read = round_up(dst.shape[2], self.tile.pixels) * window.stride[1] + window.reach[1]
        length = round_up(max(read, window.before[1] + window.size[1]) * pitch, lanes) + 2 * lanes
        step = convolve_image_by_rows(
            runs,
            packed[:, :, :, 0],
            bias,
            add,
            dst,
            Margins(*window.before),
            padding_run(runs.shape[-1]),
            scratch((self.tall.size, runs.shape[2], length)),
            tall=self.tall,
            taps=window.kernel[1],
            row_filter=RowFilter(self.tile.pixels, window.stride[1], window.dilation[1], pitch),
            panels=self.tile.panels(problem.out_channels, lanes),
            activation=problem.activation,
        )
        items = dst.shape[0] * ceil_div(dst.shape[1], self.tall.outputs)
        return [step.over(items, cycles=dst.shape[2] * packed.size / lanes / 2)]


def schedule_first_winograd(problem: ConvProblem, direct: FirstLayer) -> FirstWinograd | Declined:
    """`direct` is the schedule that this has to beat."""
    window, (_, _, tile, target) = problem.window, direct
    if window.rank != 2 or window.dilation[0] > 1 or min(window.size) < 2:
        return Declined("it takes images of two axes, without dilation down them")
    (taps, across), stride = window.kernel, window.stride[0]
    candidates = [Minimal(outputs, taps, stride) for outputs in (4, 3)]
    tall = min(candidates, key=lambda axis: axis.size / axis.outputs)
    row_cycles = across * problem.in_channels / target.fma_rate
    cycles = (row_cycles + _TRANSFORM_CYCLES) * tall.size * ceil_div(window.output[0], tall.outputs)
    if tall.span > _MOST_SPAN or cycles > _WORTHWHILE * row_cycles * taps * window.output[0]:
        return Declined("the filter is too short or too long to gain")
    width = tile.width(target.lanes)
    panels = ceil_div(problem.out_channels, width)
    shape = (panels, tall.size, across, 1, problem.in_channels, width)
    return FirstWinograd(FilterPacking((tall, Minimal(1, across)), shape, 1), tile, target)
