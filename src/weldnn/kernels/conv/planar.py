"""Depthwise convolution with vectors along the rows of each channel's plane.

Planar images then need no transposing, and few channels leave no lanes idle. A block of the input
is staged with its padding, and split by the phase of the stride, so that each tap is an offset.
Up to 256 taps are summed in the order of the channels-last kernel, which gives the same bits.
"""

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import FLOAT32
from weldnn.core.epilogue import Epilogue
from weldnn.core.integers import ceil_div, even_share, round_up
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.jit import F32, Accumulators, Index, Kernel, Value, View, fma, maximum, minimum, select
from weldnn.kernels.common.formula import activate
from weldnn.kernels.common.schedule import Declined, UnpackedSchedule
from weldnn.kernels.pointwise.elementwise import Spacing, load_operands, spacing_of
from weldnn.runtime import Region, Step, constant, kernel, scratch

_SUMS = 8  # in a microtile, which hides the latency of FMA
_LONGEST_SUM = 256  # a larger filter is summed in pieces of its rows, which limits rounding
_BLOCK_OUTPUTS, _BLOCK_COLUMNS = 4096, 1024


class Placing(NamedTuple):
    """Where the blocks lie, along the height and the width."""

    block: tuple[Index, Index]
    """Outputs in a block, in whole microtiles."""
    before: tuple[Index, Index]
    row_stride: Index


@kernel
def convolve_planes(
    k: Kernel,
    src: View,
    weight: View,
    epilogue: Epilogue[View],
    dst: View,
    staged: View,
    offsets: View,
    placing: Placing,
    *,
    tile: tuple[int, int],
    stride: int,
    spacings: tuple[Spacing, Spacing],
    in_pieces: bool,
) -> None:
    """An item is a block of one input plane. `tile` is in rows and vectors.

    src:      [image, channel, row, column], whose columns `spacings[0]` describes at this `stride`
    weight:   [channel, output in group, row, column]
    add, dst: [image, channel, output in group, row, column]
    staged:   [row, phase, cell]
    offsets:  [row, column] of each tap in `staged`
    """
    (images, channels, multiplier, *size), (rows, columns) = dst.shape, placing.block
    blocks = [(n + block - 1) // block for n, block in zip(size, placing.block, strict=True)]
    sum_taps = _sum_in_pieces if in_pieces else _sum_taps
    for image, c, down, across in k.work(images, channels, *blocks):
        top, left = down * rows, across * columns
        corner = top * placing.row_stride - placing.before[0], left * stride - placing.before[1]
        _stage(k, src[image, c], corner, staged, stride, spacings[0])
        extent = minimum(rows, size[0] - top), minimum(columns, size[1] - left)
        for member in k.loop(multiplier):
            bias = epilogue.bias and epilogue.bias[c * multiplier + member].broadcast()
            planes = [t[image, c, member, top:, left:] for t in epilogue.images(dst)]
            for y in k.loop(0, extent[0], tile[0]):
                for x in k.loop(0, extent[1], tile[1] * k.lanes):
                    cells = [staged[(y + r) * placing.row_stride, 0, x:] for r in range(tile[0])]
                    acc = sum_taps(k, cells, weight[c, member], offsets, tile[1])
                    for r, v in acc:
                        total, at = acc[r, v] if bias is None else acc[r, v] + bias, x + v * k.lanes
                        with k.when((y + r < extent[0]) & (at < extent[1])):
                            runs = [plane[y + r, : extent[1]] for plane in planes]
                            _store(k, total, runs, at, spacings[1], epilogue.activation)


def _store(
    k: Kernel,
    total: Value,
    runs: list[View],
    at: Value,
    spacing: Spacing,
    activation: Activation | None,
) -> None:
    """`runs` are a row of the addend, if there is one, and then that of the result."""
    *addends, result = runs
    for is_whole in k.branch(result.shape[0] - at >= k.lanes):
        count = k.lanes if is_whole else result.shape[0] - at
        terms = load_operands(k, addends, [spacing] * len(addends), at, count)
        result[at].store(activate(sum(terms, total), activation), count)


def _stage(
    k: Kernel, plane: View, corner: tuple[Index, Index], staged: View, stride: int, spacing: Spacing
) -> None:
    """Copy the inputs from `corner` on, with zeros for padding. Stores may run into the spare."""
    i: Index
    (height, width), length = plane.shape, staged.shape[2]
    for phase in range(stride):
        left = corner[1] + phase
        start, stop = (
            minimum((maximum(edge - left, 0) + stride - 1) // stride, length - k.lanes)
            for edge in (0, width)
        )
        for row in k.loop(staged.shape[0]):
            cells, run = staged[row, phase], plane[corner[0] + row, left + start * stride :]
            run = View(run.pointer, run.shape, (run.strides[0] * stride,), run.element)
            end = select((corner[0] + row).within(height), stop, start)
            for i in k.loop(0, start, k.lanes):
                cells[i].store(k.zeros(F32))
            for i, count in k.vectors(end - start):
                cells[start + i].store(*load_operands(k, [run], [spacing], i, count))
            for i in k.loop(end, length - k.lanes, k.lanes):
                cells[i].store(k.zeros(F32))


def _sum_taps(
    k: Kernel, cells: list[View], taps: View, offsets: View, vectors: int
) -> Accumulators:
    acc = k.accumulators(len(cells), vectors, F32)
    for row in k.loop(0, taps.shape[0], never_empty=True):
        for column in k.loop(0, taps.shape[1], never_empty=True):
            w, offset = taps[row, column].broadcast(), offsets[row, column].scalar()
            for r, v in acc:
                acc[r, v] = fma(cells[r][offset:][v * k.lanes].load(), w, acc[r, v])
    return acc


def _sum_in_pieces(
    k: Kernel, cells: list[View], taps: View, offsets: View, vectors: int
) -> Accumulators:
    acc, (height, width) = k.accumulators(len(cells), vectors, F32), taps.shape
    for row in k.loop(height):
        for first in k.loop(0, width, _LONGEST_SUM):
            piece = slice(row, row + 1), slice(first, minimum(first + _LONGEST_SUM, width))
            sums = _sum_taps(k, cells, taps[piece], offsets[piece], vectors)
            for cell in acc:
                acc[cell] += sums[cell]
    return acc


@dataclass(frozen=True)
class Planar(UnpackedSchedule):
    is_planar = True

    @property
    def name(self) -> str:
        return "planar depthwise"

    @property
    def _window(self) -> Window:
        window = self.problem.window
        return window if window.rank == 2 else window.with_leading_axis(1)

    @property
    def _tile(self) -> tuple[int, int]:
        """The microtile that covers a plane with the fewest sums."""
        height, width = self._window.output
        vectors = ceil_div(width, self.target.lanes)
        tiles = [(_SUMS // v, v) for v in (8, 4, 2, 1)]
        return min(tiles, key=lambda t: ceil_div(height, t[0]) * ceil_div(vectors, t[1]))

    @property
    def _block(self) -> tuple[int, int]:
        (height, width), (rows, vectors) = self._window.output, self._tile
        columns = round_up(even_share(width, _BLOCK_COLUMNS), vectors * self.target.lanes)
        wanted = max(
            _BLOCK_OUTPUTS // columns // math.prod(self._window.stride), self._window.kernel[0]
        )
        return round_up(even_share(height, wanted), rows), columns

    @property
    def staged_shape(self) -> tuple[int, int, int]:
        """Each row has a spare vector, for the stores that run on."""
        window, (rows, columns), lanes = self._window, self._block, self.target.lanes
        cells = round_up(columns + (window.reach[1] - 1) // window.stride[1], lanes) + lanes
        return (rows - 1) * window.stride[0] + window.reach[0], window.stride[1], cells

    @property
    def _items(self) -> int:
        blocks = math.prod(map(ceil_div, self._window.output, self._block))
        return self.problem.batch * self.problem.groups * blocks

    @property
    def cycles(self) -> float:
        """Each product takes an unaligned load, and so about a cycle."""
        sums = math.prod(self._block) * self.problem.group_outputs * (self._window.taps + 2)
        return self._items * (sums + 2 * math.prod(self.staged_shape)) / self.target.lanes

    def steps(
        self, src: Region, weight: Region, epilogue: Epilogue[Region], dst: Region
    ) -> list[Step]:
        problem, window = self.problem, self._window

        def planes(tensor: Region) -> Region:
            return tensor if problem.window.rank == 2 else tensor.new_axis(-2)

        def grouped(tensor: Region, axis: int = 1) -> Region:
            return planes(tensor).split_axis(axis, problem.groups, problem.group_outputs)

        staged, stride = scratch(self.staged_shape, FLOAT32), window.stride[1]
        taps = product(
            *(range(0, n, d) for n, d in zip(window.reach, window.dilation, strict=True))
        )
        offsets = [staged[y, x % stride, x // stride :].offset for y, x in taps]
        strided = src.restrided([1], [src.strides[-1] * stride])
        step = convolve_planes(
            planes(src),
            grouped(weight[:, 0], 0),
            epilogue.with_add(grouped),
            grouped(dst),
            staged,
            constant(np.array(offsets, np.int64).reshape(window.kernel)),
            Placing(self._block, (window.before[0], window.before[1]), window.stride[0]),
            tile=self._tile,
            stride=stride,
            in_pieces=window.taps > _LONGEST_SUM,
            spacings=(spacing_of(strided), epilogue.add and spacing_of(epilogue.add)),
        )
        return [step.over(self._items, cycles=self.cycles / self._items)]


_MOST_STRIDE = 8  # its phases are unrolled


def schedule_planar(
    problem: ConvProblem, target: Target, are_planar: tuple[bool, bool]
) -> Planar | Declined:
    """`are_planar` says so of the input and of the result, each of which one kernel transposes."""
    window, schedule = problem.window, Planar(problem, target)
    if problem.group_inputs != 1 or window.rank > 2 or 0 in problem.output_shape + window.size:
        return Declined("it takes one input channel in each group, and one or two axes")
    if window.stride[-1] > _MOST_STRIDE or 4 * math.prod(schedule.staged_shape) > target.l2 // 2:
        return Declined("its windows are too far apart, or too wide")
    channels_last = problem.pixels * ceil_div(problem.out_channels, target.lanes)
    saved = channels_last * (window.taps * 0.6 + 4)
    for is_planar, shape in zip(
        are_planar, (problem.input_shape, problem.output_shape), strict=True
    ):
        transposing = math.prod(shape) / target.lanes * target.costs.transform * (shape[1] > 1)
        saved += transposing if is_planar else -transposing
    return schedule if schedule.cycles < saved else Declined("channels-last is as quick")
