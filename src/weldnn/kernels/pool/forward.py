"""Max and average pooling, channels-last."""

import math

from weldnn.core.dtype import lowest
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.jit import F64, Kernel, Type, View, constant
from weldnn.jit.functions import larger
from weldnn.kernels.common.pooling import (
    PoolAxis,
    cells_inside,
    each_cell,
    pool_axes,
    typical_cells,
)
from weldnn.kernels.common.windows import VECTORS
from weldnn.runtime import Region, Step, kernel

_MOST_TERMS_IN_FLOAT32 = 256  # a longer running sum could lose more than 2e-5


@kernel
def pool_windows(
    k: Kernel,
    src: View,
    dst: View,
    axes: tuple[PoolAxis, ...],
    counted: tuple[PoolAxis, ...] | None,
    *,
    dilation: tuple[int, ...],
    initial: float,
    in_float64: bool,
    last_channels: int,
) -> None:
    """An item is one output pixel: the average over `counted`, or without that the maximum."""
    lanes = k.lanes * 32 // src.element.computed.bits
    computed = F64 if in_float64 else src.element.computed
    for image, *position in k.work(*dst.shape[:-1]):
        cells = cells_inside(position, axes, dilation)
        if counted:
            counts = (c.length().to(computed) for c in cells_inside(position, counted, dilation))
            divisor = math.prod(counts, start=constant(1, computed))
        for first, channels in k.vectors(dst.shape[-1], VECTORS * lanes, rest=last_channels):
            assert isinstance(channels, int)
            starts = range(0, channels, lanes)
            totals = [k.var(constant(initial, computed).splat(lanes)) for _ in starts]
            for at in each_cell(k, cells):
                for total, c in zip(totals, starts, strict=True):
                    x = src[image, *at, first + c].load(channels - c, lanes=lanes).to(computed)
                    total.value = total.value + x if counted else larger(total.value, x)
            for total, c in zip(totals, starts, strict=True):
                result = total.value / divisor if counted else total.value
                dst[image, *position, first + c].store(result.to(dst.element), channels - c)


def pool_steps(
    src: Region, dst: Region, window: Window, counted: Window | None, target: Target
) -> list[Step]:
    """Images are channels-last. Items go through them in order."""
    channels = dst.shape[-1]
    lanes = target.lanes * 32 // Type.of(src.dtype).computed.bits
    step = pool_windows(
        src,
        dst,
        pool_axes(window),
        counted and pool_axes(counted),
        dilation=window.dilation,
        initial=0.0 if counted else lowest(src.dtype),
        in_float64=bool(counted) and window.taps > _MOST_TERMS_IN_FLOAT32,
        last_channels=channels % (VECTORS * lanes),
    )
    return [step.over(dst.size // channels, cycles=typical_cells(window) * (2 + channels / lanes))]
