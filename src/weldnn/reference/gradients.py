"""The gradients of convolution, pooling and resampling, over channels-first arrays."""

from collections.abc import Callable, Sequence

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, Shape
from weldnn.core.sampling import Taps
from weldnn.core.window import Window
from weldnn.reference.conv import apply_epilogue, by_tap, taps


def scatter_taps(window: Window, leading: Shape, contribution: Callable[[Shape], Array]) -> Array:
    """The transpose of `taps`: each input cell sums the contributions of the taps that meet it."""
    total = np.zeros((*leading, *window.size))
    for tap in np.ndindex(*window.kernel):
        axes = zip(tap, window.dilation, window.stride, window.before, window.output, strict=True)
        cells = [t * d + np.arange(n) * s - b for t, d, s, b, n in axes]
        real = [(at >= 0) & (at < size) for at, size in zip(cells, window.size, strict=True)]
        targets = np.ix_(*(at[inside] for at, inside in zip(cells, real, strict=True)))
        total[:, :, *targets] += contribution(tap)[:, :, *np.ix_(*real)]
    return total


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None,
    window: Window,
    groups: int = 1,
    add: Array | None = None,
    activation: Activation | None = None,
) -> Array:
    """The transposed convolution. With dy as `x` and no epilogue, it is `conv`'s data gradient."""
    leading, cells = (len(x), weight.shape[1] * groups), _by_group(x, groups)

    def contribution(tap: Shape) -> Array:
        filters = by_tap(weight)[tap].reshape(groups, -1, weight.shape[1])
        return np.reshape(filters.swapaxes(1, 2) @ cells, (*leading, *window.output))

    with np.errstate(invalid="ignore"):
        return apply_epilogue(scatter_taps(window, leading, contribution), bias, add, activation)


def conv_weight_gradient(dy: Array, x: Array, window: Window, groups: int = 1) -> Array:
    gradient = np.zeros((dy.shape[1], x.shape[1] // groups, *window.kernel))
    with np.errstate(invalid="ignore"):
        for tap, cells in taps(x, window):
            products = _by_group(dy, groups) @ _by_group(cells, groups).swapaxes(2, 3)
            by_tap(gradient)[tap] = products.sum(axis=0).reshape(gradient.shape[:2])
    return gradient


def bias_gradient(dy: Array) -> Array:
    return np.asarray(dy.sum(axis=(0, *range(2, dy.ndim)), dtype=np.float64))


def max_pool_choices(x: Array, window: Window) -> Array:
    """The number of the tap that each window takes: its last NaN, or else its first maximum."""
    values = np.array([cells for _, cells in taps(x, window, fill=-np.inf)])
    real = np.array([cells for _, cells in taps(np.ones_like(x), window)]) > 0
    first_maximum = np.argmax(real & (values == values.max(axis=0)), axis=0)
    last_nan = window.taps - 1 - np.argmax(np.isnan(values[::-1]), axis=0)
    return np.asarray(np.where(np.isnan(values).any(axis=0), last_nan, first_maximum))


def max_pool_gradient(dy: Array, choices: Array, window: Window) -> Array:
    def contribution(tap: Shape) -> Array:
        return np.where(choices == np.ravel_multi_index(tap, window.kernel), dy, 0)

    return scatter_taps(window, dy.shape[:2], contribution)


def average_pool_gradient(dy: Array, window: Window, counted: Window) -> Array:
    counts = sum(cells for _, cells in taps(np.ones((1, 1, *counted.size)), counted))
    shares = dy / np.maximum(counts, 1)
    return scatter_taps(window, dy.shape[:2], lambda _: shares)


def resample_gradient(dy: Array, shape: Shape, axes: Sequence[Taps | None]) -> Array:
    """The transpose of `resample`, for an input of this shape."""
    for axis, table in enumerate(axes):
        if table:
            shares = np.moveaxis(dy, axis, -1)[..., None].astype(np.float64)
            shares = shares if table.weights is None else shares * table.weights
            total = np.zeros((shape[axis], *shares.shape[:-2]))
            np.add.at(total, table.indices, np.moveaxis(shares, (-2, -1), (0, 1)))
            dy = np.moveaxis(total, 0, axis)
    return dy


def _by_group(images: Array, groups: int) -> Array:
    """The images in float64, as [image, group, channel, pixel]."""
    batch, channels, *size = images.shape
    return images.astype(np.float64).reshape(batch, groups, channels // groups, int(np.prod(size)))
