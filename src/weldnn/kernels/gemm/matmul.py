"""Batched matrix products on the convolution's microkernel."""

import math
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.epilogue import Epilogue
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import at_most, is_open, known, typical
from weldnn.core.target import Target
from weldnn.jit import Index, Kernel, View, minimum, transpose
from weldnn.kernels.common.schedule import ConvOperands
from weldnn.kernels.gemm.blocking import product_step
from weldnn.kernels.gemm.microkernel import choose_microtile, microtile_of
from weldnn.kernels.pointwise.elementwise import load_operands
from weldnn.runtime import Region, Step, kernel

_ROWS = 128


@kernel
def pack_columns(k: Kernel, src: View, dst: View, *, transposes: bool) -> None:
    """An item is some rows of a panel.

    src: [*batch, row, column]. If it `transposes`, the row axis has stride 1.
    dst: [*batch, panel, row, width]
    """
    c: Index
    *outer, rows, width = dst.shape
    for *batch, panel, block in k.work(*outer, (rows + _ROWS - 1) // _ROWS):
        part = slice(block * _ROWS, minimum((block + 1) * _ROWS, rows))
        source, target = src[*batch, part, panel * width :], dst[*batch, panel, part]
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

    @staticmethod
    def of(right: Shape, target: Target) -> "ColumnPacking":
        *batch, depth, columns = right
        microtile = choose_microtile(typical(columns), target, even=is_open(columns))
        width = microtile.width(target.lanes)
        return ColumnPacking((*batch, ceil_div(columns, width), depth, width))

    def steps(
        self, weight: Region, gain: Region | None, packed: Region, *, target: Target
    ) -> list[Step]:
        """The last panel's unused columns stay uninitialized: their products are never stored."""
        *outer, rows, width = packed.shape
        transposes = known(weight.strides[-1]) != 1 and known(weight.strides[-2]) == 1
        step = pack_columns(weight, packed, transposes=transposes)
        items = math.prod(outer) * ceil_div(rows, _ROWS)
        return [step.over(items, cycles=20 + at_most(rows, _ROWS) * width / 2)]


def matmul_steps(left: Region, packed: Region, dst: Region, target: Target) -> list[Step]:
    """`dst = left @ right`, with broadcasting. `left` and `dst` have adjacent last axes."""
    batch = dst.shape[:-2]
    left = left.broadcast_to((*batch, *left.shape[-2:])).new_axis(-2)
    packed = packed.broadcast_to((*batch, *packed.shape[-3:]))
    microtile = microtile_of(packed.shape[-1] // target.lanes, target)
    weights = packed.new_axis(-4).new_axis(-3)
    operands = ConvOperands(left, [weights], Epilogue(), dst.new_axis(-2))
    return [product_step(operands, None, microtile, target, unrollings=(4, 2, 1))]
