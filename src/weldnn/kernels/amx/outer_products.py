"""A weight gradient on AMX: for each tap, a matrix product that sums over the positions.

AMX takes terms in pairs. Each position in a block's first half is paired with the same position in
its second half, so that a tap shifts both alike. The gradients are also transposed.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from weldnn.jit import BF16, F32, U32, Index, Kernel, Value, View, minimum, shuffle, transpose
from weldnn.jit.amx import ROWS, matrix_registers
from weldnn.kernels.amx.blocks import SIDE, Axis
from weldnn.kernels.amx.microkernel import MatrixTile
from weldnn.kernels.amx.product import store_pixel_addresses, store_tap_offsets
from weldnn.kernels.amx.staging import Block, staged_rows
from weldnn.kernels.common.windows import Sliding
from weldnn.kernels.gemm.dot import Dot
from weldnn.runtime import kernel


class Operand(NamedTuple):
    """The scratch in which a block of dy or of x is rearranged for AMX."""

    addresses: Any
    """[plane, cell]: the address of each pixel, or of zeros."""
    pairs: Any
    """For x, [chunk, plane, cell, channel × 2]. For dy, [chunk, step, channel, pair × 2]."""


class Shares(NamedTuple):
    """How blocks are grouped into the shares of split-K."""

    blocks: tuple[Index, ...]
    """The number of blocks along each axis."""
    share_blocks: Index
    """The blocks in a share."""
    adds: Index
    """Whether to add to `dst`, and not overwrite it."""


@kernel
def sum_outer_products(
    k: Kernel,
    dy: View,
    x: View,
    dst: View,
    axes: tuple[Axis, ...],
    sliding: Sliding,
    split: Shares,
    gradients: Operand,
    inputs: Operand,
    offsets: View,
    sums: View,
    *,
    dot: Dot,
) -> None:
    """An item is (share, group, run of outputs, run of inputs), with as many chunks as `sums`.

    dy, x: [*spatial, group, channel]
    dst:   [share, group, output, tap, input]
    sums:  [input chunk, output chunk, tap, output, input]
    """
    shares, groups, outputs, taps, depth = dst.shape
    sums, runs = sums.with_rows_of(SIDE, SIDE), [SIDE * chunks for chunks in sums.shape[1::-1]]
    transposed, paired = (
        gradients.pairs.with_rows_of(SIDE, SIDE),
        inputs.pairs.with_rows_of(2 * SIDE),
    )
    counts = [(size + run - 1) // run for size, run in zip((outputs, depth), runs, strict=True)]
    blocks = math.prod(split.blocks[1:], start=split.blocks[0])
    store_tap_offsets(k, offsets, axes, paired.strides[1], 2 * SIDE)
    with matrix_registers(k, dot.feature) as registers:
        tile = MatrixTile(k, registers, dot)
        for share, group, down, across in k.work(shares, groups, *counts):
            rows, columns = _run(down, runs[0], outputs), _run(across, runs[1], depth)
            images = [
                t[*(slice(None) for _ in axes), group, s] for t, s in [(dy, rows), (x, columns)]
            ]
            chunks = [(image.shape[-1] + SIDE - 1) // SIDE for image in images]
            first, is_later = share * split.share_blocks, k.var(0)
            for index in k.grid(split.blocks, first, minimum(first + split.share_blocks, blocks)):
                block = Block.at(index, axes, dy.shape[:-2])
                steps = (block.positions(axes) + SIDE - 1) // SIDE
                _transpose_gradients(
                    k, images[0], gradients.addresses[0], transposed, axes, block, sliding, steps
                )
                _pair_inputs(k, images[1], inputs.addresses, paired, axes, block, sliding, steps)
                for i, o, tap in k.grid((0, chunks[0], taps), 0, chunks[1] * chunks[0] * taps):
                    for later in k.branch(is_later.value > 0):
                        tile.load(sums[i, o, tap]) if later else tile.zero()
                    cells = paired[i, 0].shifted(offsets[tap].scalar())
                    for step in k.loop(steps, never_empty=True):
                        tile.multiply(transposed[o, step], SIDE, cells[step * ROWS], 2 * SIDE)
                    tile.store(sums[i, o, tap])
                is_later.value = 1
            _write_out(k, sums, dst[share, group, rows, :, columns], split.adds)


def _run(number: Value, length: Index, size: Index) -> slice:
    return slice(number * length, minimum((number + 1) * length, size))


def _load_pairs(
    image: View, addresses: View, cell: Index, half: Index, first: Index, count: Index
) -> list[Value]:
    """Two vectors whose lanes each pair a channel of `cell` with that of `cell + half`."""
    a, b = (
        addresses[at].follow(image.element)[first].load(count, lanes=SIDE).to(BF16)
        for at in (cell, cell + half)
    )
    for at in cell + ROWS, cell + half + ROWS:
        addresses[at].follow(image.element)[first].prefetch()
    orders = ([c + i // 2 + i % 2 * SIDE for i in range(SIDE)] for c in (0, ROWS))
    return [shuffle(a, order, b).bits_as(U32) for order in orders]


def _transpose_gradients(
    k: Kernel,
    dy: View,
    addresses: View,
    transposed: View,
    axes: Sequence[Axis],
    block: Block,
    sliding: Sliding,
    steps: Value,
) -> None:
    store_pixel_addresses(k, addresses, dy, axes, block, sliding.padding, steps * SIDE)
    words = k.local(2, ROWS, ROWS, element=U32)
    for step in k.loop(steps, never_empty=True):
        for c, count in k.vectors(dy.shape[-1], SIDE):
            for row in k.loop(ROWS):
                pairs = _load_pairs(dy, addresses, step * ROWS + row, steps * ROWS, c, count)
                for v, vector in enumerate(pairs):
                    words[v, row].store(vector)
            for half in k.loop(2):
                square = transpose([words[half, row].load() for row in range(ROWS)])
                for channel, vector in enumerate(square):
                    transposed[c // SIDE, step, half * ROWS + channel].of(U32).store(vector)


def _pair_inputs(
    k: Kernel,
    x: View,
    addresses: View,
    paired: View,
    axes: Sequence[Axis],
    block: Block,
    sliding: Sliding,
    steps: Value,
) -> None:
    for cell in k.loop(addresses.shape[0] * addresses.shape[1]):
        addresses.shifted(cell).store(sliding.padding.address)
    table = View(
        addresses.pointer, (1, *addresses.shape), (0, *addresses.strides), addresses.element
    )
    for row in staged_rows(k, x, table, axes, block, sliding):
        for cell in k.loop(row.cells, never_empty=True):
            at = row.left + cell * sliding.stride[-1]
            inside = row.is_inside & at.within(row.src.shape[0])
            row.dst[0, cell].store(sliding.address(row.src[at], inside))
    half, halo = steps * ROWS, sum(axis.halo * axis.pitch for axis in axes)
    for plane, cell in k.grid((0, half + halo), 0, addresses.shape[0] * (half + halo)):
        for c, count in k.vectors(x.shape[-1], SIDE):
            for v, vector in enumerate(_load_pairs(x, addresses[plane], cell, half, c, count)):
                paired[c // SIDE, plane, cell, v * SIDE].of(U32).store(vector)


def _write_out(k: Kernel, sums: View, dst: View, adds: Index) -> None:
    outputs, taps, depth = dst.shape
    for output, tap in k.grid((outputs, taps)):
        for c, count in k.vectors(depth):
            total = k.var(sums[c // SIDE, output // SIDE, tap, output % SIDE, c % SIDE].load())
            with k.when(adds > 0):
                total.value += dst[output, tap, c].load(count)
            dst[output, tap, c].store(total.value.to(F32), count)
