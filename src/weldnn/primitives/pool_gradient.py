"""Cuts the training side of pooling into work items. Images are channels-last."""

import math

import numpy as np

from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.kernels.pool import VECTORS
from weldnn.kernels.pool_gradient import Axis, gather_pool_gradient, pool_with_choices
from weldnn.kernels.windows import Sliding
from weldnn.primitives.schedule import padding_run
from weldnn.runtime import Region, Step, constant, scratch


def choosing_pool_step(
    src: Region, dst: Region, choices: Region, window: Window, target: Target
) -> Step:
    channels = dst.shape[-1]
    step = pool_with_choices(
        src,
        dst,
        choices,
        Sliding.of(window, padding_run(1)),
        scratch((window.taps, 2), np.int64),
        kernel_size=window.kernel,
        last_channels=channels % (VECTORS * target.lanes),
    )
    return step.over(dst.size // channels, cycles=window.taps * (3 + 2 * channels / target.lanes))


def pool_gradient_step(
    dy: Region, chosen: Region | Window, dx: Region, window: Window, target: Target
) -> Step:
    """`chosen` is a max pool's choices, or the window whose real cells an average counts."""
    channels, is_average = dx.shape[-1], isinstance(chosen, Window)
    step = gather_pool_gradient(
        dy,
        None if is_average else chosen,
        _counts(chosen) if isinstance(chosen, Window) else (),
        dx,
        window.before,
        scratch((window.taps, 3), np.int64),
        axes=tuple(map(Axis, window.kernel, window.stride, window.dilation)),
        last_channels=channels % (VECTORS * target.lanes),
    )
    covering = math.prod(map(min, map(ceil_div, window.kernel, window.stride), window.output))
    return step.over(dx.size // channels, cycles=covering * (8 + 2 * channels / target.lanes))


def _counts(window: Window) -> list[Region]:
    """For each axis, how many of each window's taps lie on real cells."""
    counts = []
    for size, taps, stride, dilation, before, _, windows in zip(
        *window, window.output, strict=True
    ):
        starts = np.arange(windows, dtype=np.int64) * stride - before
        first, end = (np.clip(-((starts - edge) // dilation), 0, taps) for edge in (0, size))
        counts.append(constant(end - first))
    return counts
