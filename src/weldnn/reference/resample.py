"""Resizing, extending and gathering: each output cell is a weighted sum of a few input cells."""

from collections.abc import Sequence

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.sampling import Taps


def resample(x: Array, axes: Sequence[Taps | None]) -> Array:
    for axis, taps in enumerate(axes):
        if taps:
            cells = np.moveaxis(x, axis, -1)[..., taps.indices]
            with np.errstate(invalid="ignore"):
                blend = cells[..., 0] if taps.weights is None else (cells * taps.weights).sum(-1)
            x = np.moveaxis(blend, -1, axis)
    return x
