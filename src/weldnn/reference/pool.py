"""Max and average pooling, over channels-first arrays."""

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.window import Window
from weldnn.reference.conv import taps


def max_pool(x: Array, window: Window) -> Array:
    return np.asarray(np.max([cells for _, cells in taps(x, window, fill=-np.inf)], axis=0))


def average_pool(x: Array, window: Window, counted: Window) -> Array:
    """Each window's sum, over the number of its cells that are no padding in `counted`."""
    sums = sum(cells for _, cells in taps(x, window))
    counts = sum(cells for _, cells in taps(np.ones((1, 1, *counted.size)), counted))
    with np.errstate(invalid="ignore"):
        return np.asarray(sums / counts)
