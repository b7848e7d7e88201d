"""Batched matrix products on the convolution's microkernel."""

import math
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.epilogue import Epilogue
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import at_most, may_vary
from weldnn.core.sizes.trace import probes_of
from weldnn.core.target import Target
from weldnn.jit import Index, Kernel, Value, View, minimum, transpose
from weldnn.kernels.common.schedule import ConvOperands
from weldnn.kernels.gemm.blocking import product_step
from weldnn.kernels.gemm.microkernel import choose_microtile, microtile_of
from weldnn.kernels.pointwise.elementwise import load_operands
from weldnn.runtime import Region, Step, kernel

_ROWS = 128


@kernel
def pack_columns(k: Kernel, src: View, dst: View, last: Value, *, transposes: bool) -> None:
    """An item is some rows of a panel, which starts at the column `last` at the latest.

    src: [*batch, row, column]. If it `transposes`, the row axis has stride 1.
    dst: [*batch, panel, row, width]
    """
    c: Index
    *outer, rows, width = dst.shape
    for *batch, panel, block in k.work(*outer, (rows + _ROWS - 1) // _ROWS):
        part = slice(block * _ROWS, minimum((block + 1) * _ROWS, rows))
        source, target = src[*batch, part, minimum(panel * width, last) :], dst[*batch, panel, part]
        height, used = target.shape[0], minimum(source.shape[1], width)
        if transposes:
            for c in k.loop(0, used, k.lanes):
                _pack_transposed(k, source[:, c:], target[:, c:])
            continue
        spacing = 1 if isinstance(src.strides[-1], int) else None
        for row in k.loop(height):
            for c, count in k.vectors(used):
                (vector,) = load_operands(k, [source[row]], [spacing], c, count)
                target[row, c].store(vector)


def _pack_transposed(k: Kernel, source: View, target: View) -> None:
    """Pack one vector of columns by transposing. Lanes past the last column repeat it."""
    columns = [source[0, minimum(lane, source.shape[1] - 1)] for lane in range(k.lanes)]
    for first, count in k.vectors(target.shape[0]):
        square = transpose([column.shifted(first).load(count) for column in columns])
        for row, vector in enumerate(square):
            with k.when(row < count):
                target[first + row].store(vector)


class ColumnPacking(NamedTuple):
    """Packs a right operand of [*batch, row, column] as [*batch, panel, row, width]."""

    shape: Shape
    overlaps: bool = False
    """Whether the last panel overlaps the one before to be full, so its code serves any size."""

    @staticmethod
    def of(right: Shape, target: Target) -> "ColumnPacking":
        *batch, depth, columns = right
        overlaps = may_vary(columns) and columns > target.lanes
        least = max((min(probes_of(columns)) - 1) // target.lanes, 1) * target.lanes
        microtile = choose_microtile(least if overlaps else int(columns), target, even=overlaps)
        width = microtile.width(target.lanes)
        overlaps = overlaps and columns > width
        return ColumnPacking((*batch, ceil_div(columns, width), depth, width), overlaps)

    def steps(
        self, weight: Region, gain: Region | None, packed: Region, *, target: Target
    ) -> list[Step]:
        """The last panel's unused columns stay uninitialized: their products are never stored."""
        *outer, rows, width = packed.shape
        last = weight.shape[-1] - width * self.overlaps
        transposes = weight.strides[-1] != 1 and weight.strides[-2] == 1
        step = pack_columns(weight, packed, last, transposes=transposes)
        items = math.prod(outer) * ceil_div(rows, _ROWS)
        return [step.over(items, cycles=20 + at_most(rows, _ROWS) * width / 2)]


def matmul_steps(
    left: Region, packing: ColumnPacking, packed: Region, dst: Region, target: Target
) -> list[Step]:
    """`dst = left @ right`, with broadcasting. `left` and `dst` have adjacent last axes."""
    *batch, _, count = dst.shape
    left, steps = left.broadcast_to((*batch, *left.shape[-2:])).new_axis(-2), []
    packed = packed.broadcast_to((*batch, *packed.shape[-3:]))
    microtile = microtile_of(packed.shape[-1] // target.lanes, target)
    pieces = [(packed, dst)]
    if packing.overlaps:
        panels, _, width = packed.shape[-3:]
        pieces = [(packed.narrow(-3, 0, -1), dst.narrow(-1, 0, (panels - 1) * width))]
        pieces.append((packed.narrow(-3, -1, panels), dst.narrow(-1, -width, count)))
    for weights, result in pieces:
        operands = ConvOperands(
            left, [weights.new_axis(-4).new_axis(-3)], Epilogue(), result.new_axis(-2)
        )
        steps.append(product_step(operands, None, microtile, target, unrollings=(4, 2, 1)))
    return steps
