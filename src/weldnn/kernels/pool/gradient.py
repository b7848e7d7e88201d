"""Max pooling that records each maximum's tap, and pooling's gradients, all channels-last."""

import math
from collections.abc import Sequence

import numpy as np

from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import at_most, typical
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.jit import F32, I32, Kernel, Value, View, select
from weldnn.jit.values import as_value
from weldnn.kernels.common.pooling import (
    Cells,
    PoolAxis,
    cells_inside,
    each_cell,
    pool_axes,
    typical_cells,
)
from weldnn.kernels.common.windows import VECTORS, Axis, covering_windows, vector_runs
from weldnn.runtime import Region, Step, kernel, scratch

CELL, TAP, CHOICES = range(3)  # the columns of a table
DIVISOR = CHOICES


@kernel
def pool_with_choices(
    k: Kernel,
    src: View,
    dst: View,
    choices: View,
    axes: tuple[PoolAxis, ...],
    *,
    kernel_size: tuple[int, ...],
    dilation: tuple[int, ...],
    last_channels: int,
) -> None:
    """An item is one output pixel. It takes its last NaN, or else its first maximum."""

    def tap_number(cells: Sequence[Cells], at: Sequence[Value]) -> Value:
        number = as_value(0)
        for axis, coordinate, taps in zip(cells, at, kernel_size, strict=True):
            number = number * taps + axis.tap(coordinate)
        return number.to(I32)

    for image, *position in k.work(*dst.shape[:-1]):
        cells = cells_inside(position, axes, dilation)
        first_tap = tap_number(cells, [axis.start for axis in cells])
        for axis in cells:
            first_tap = select(axis.start < axis.stop, first_tap, 0)
        for pieces in vector_runs(k, dst.shape[-1], last_channels):
            maxima = [k.var(as_value(-math.inf).splat(k.lanes)) for _ in pieces]
            chosen = [k.var(first_tap.splat(k.lanes)) for _ in pieces]
            for at in each_cell(k, cells):
                cell, number = src[image, *at], tap_number(cells, at)
                for (c, count), best, choice in zip(pieces, maxima, chosen, strict=True):
                    x = cell[c].load(count).widened()
                    wins = (x > best.value) | x.is_nan()
                    best.value = select(wins, x, best.value)
                    choice.value = select(wins, number, choice.value)
            for (c, count), best, choice in zip(pieces, maxima, chosen, strict=True):
                dst[image, *position, c].store(best.value.to(dst.element), count)
                choices[image, *position, c].store(choice.value.to(choices.element), count)


@kernel
def gather_pool_gradient(
    k: Kernel,
    dy: View,
    choices: View | None,
    counted: tuple[PoolAxis, ...] | None,
    dx: View,
    before: tuple[Value, ...],
    table: View,
    *,
    axes: tuple[Axis, ...],
    last_channels: int,
) -> None:
    """An item is one input pixel, which sums over the windows that cover it.

    Without `choices` the pool is an average, whose divisor is the number of `counted` cells.
    """
    table = table.with_rows_of(3)
    for image, *position in k.work(*dx.shape[:-1]):
        found, padded = k.var(0), [at + b for at, b in zip(position, before, strict=True)]
        for window, tap in covering_windows(k, padded, dy.shape[1:-1], axes):
            entry = table[found.value]
            entry[CELL].store(dy[image, *window].address)
            if choices:
                entry[TAP].store(tap)
                entry[CHOICES].store(choices[image, *window].address)
            elif counted:
                cells = cells_inside(window, counted, [axis.dilation for axis in axes])
                entry[DIVISOR].store(math.prod(map(Cells.length, cells), start=as_value(1)))
            found.value += 1
        for pieces in vector_runs(k, dx.shape[-1], last_channels):
            totals = [k.var(k.zeros(F32)) for _ in pieces]
            for number in k.loop(found.value):
                entry = table[number]
                for (c, count), total in zip(pieces, totals, strict=True):
                    gradient = entry[CELL].follow(dy.element)[c].load(count).widened()
                    if choices:
                        taken = entry[CHOICES].follow(choices.element)[c].load(count)
                        is_own = taken.to(I32).equals(entry[TAP].scalar().to(I32))
                        total.value += select(is_own, gradient, 0.0)
                    else:
                        total.value += gradient * (1.0 / entry[DIVISOR].scalar().to(F32))
            for (c, count), total in zip(pieces, totals, strict=True):
                dx[image, *position, c].store(total.value.to(dx.element), count)


def choosing_pool_step(
    src: Region, dst: Region, choices: Region, window: Window, target: Target
) -> Step:
    channels = dst.shape[-1]
    step = pool_with_choices(
        src,
        dst,
        choices,
        pool_axes(window),
        kernel_size=window.kernel,
        dilation=window.dilation,
        last_channels=channels % (VECTORS * target.lanes),
    )
    cycles = typical_cells(window) * (3 + 2 * channels / target.lanes)
    return step.over(dst.size // channels, cycles=cycles)


def pool_gradient_step(
    dy: Region, chosen: Region | Window, dx: Region, window: Window, target: Target
) -> Step:
    """`chosen` is a max pool's choices, or the window whose real cells an average counts."""
    channels, is_average = dx.shape[-1], isinstance(chosen, Window)
    step = gather_pool_gradient(
        dy,
        None if is_average else chosen,
        pool_axes(chosen) if isinstance(chosen, Window) else None,
        dx,
        window.before,
        scratch((math.prod(map(at_most, window.kernel, dy.shape[1:-1])), 3), np.int64),
        axes=tuple(map(Axis, window.kernel, window.stride, window.dilation)),
        last_channels=channels % (VECTORS * target.lanes),
    )
    overlaps = map(ceil_div, window.kernel, window.stride)
    windows = math.prod(map(min, overlaps, map(typical, window.output)))
    return step.over(dx.size // channels, cycles=windows * (8 + 2 * channels / target.lanes))
