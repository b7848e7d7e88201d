"""Max and average pooling, over channels-first arrays, one axis after the other."""

import math
from collections.abc import Iterator

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.window import Window, cell_counts


def cells_along(window: Window, axis: int) -> Iterator[tuple[Array, Array]]:
    """Yield each window's first cell inside the image, then its second, and so on.

    Each comes as coordinates along `axis`, and as a mask of the windows that have such a cell,
    which broadcasts against images. Padding is never visited, however wide it is.
    """
    size, _, stride, dilation, before, _ = (field[axis] for field in window)
    origins = np.arange(window.output[axis]) * stride - before
    at = np.where(origins < 0, origins % dilation, origins)
    stops = np.minimum(origins + window.reach[axis], size)
    while (exists := at < stops).any():
        yield np.where(exists, at, 0), exists.reshape(-1, *(1,) * (window.rank - 1 - axis))
        at = at + dilation


def _reduce(function: np.ufunc, identity: float, x: Array, window: Window) -> Array:
    for axis, count in enumerate(window.output):
        total = np.full((*x.shape[: 2 + axis], count, *x.shape[3 + axis :]), identity)
        for at, exists in cells_along(window, axis):
            function(total, x.take(at, 2 + axis), out=total, where=exists)
        x = total
    return x


def max_pool(x: Array, window: Window) -> Array:
    return _reduce(np.maximum, -np.inf, np.asarray(x, np.float64), window)


def average_pool(x: Array, window: Window, counted: Window) -> Array:
    """Each window's sum, over the number of its cells that are no padding in `counted`."""
    with np.errstate(invalid="ignore"):
        sums = _reduce(np.add, 0.0, np.asarray(x, np.float64), window)
        return np.asarray(sums / math.prod(np.ix_(*cell_counts(counted)), start=1.0))
