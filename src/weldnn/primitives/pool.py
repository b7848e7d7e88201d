"""Cuts pooling into work items."""

import math

import numpy as np

from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.kernels.pool import VECTORS, Counted, pool_windows
from weldnn.kernels.windows import Sliding
from weldnn.primitives.schedule import padding_run
from weldnn.runtime import Region, Step, scratch


def pool_steps(
    src: Region, dst: Region, window: Window, counted: Window | None, target: Target
) -> list[Step]:
    """Images are channels-last. Items go through them in order."""
    channels = dst.shape[-1]
    step = pool_windows(
        src,
        dst,
        Sliding.of(window, padding_run(channels, 0.0 if counted else -math.inf)),
        scratch((window.taps,), np.int64),
        counted and Counted(counted.before, counted.size),
        kernel_size=window.kernel,
        last_channels=channels % (VECTORS * target.lanes),
    )
    return [step.over(dst.size // channels, cycles=window.taps * (2 + channels / target.lanes))]
