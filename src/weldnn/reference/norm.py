"""Batch normalization, over channels-first arrays."""

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array
from weldnn.reference.activation import activate


def statistics(x: Array) -> tuple[Array, Array]:
    """The mean and the biased variance of each channel."""
    x = np.asarray(x, np.float64)
    return x.mean(_other_axes(x)), x.var(_other_axes(x))


def batch_norm(
    x: Array,
    scale: Array | None,
    shift: Array | None,
    mean: Array,
    variance: Array,
    epsilon: float,
    add: Array | None = None,
    activation: Activation | None = None,
) -> Array:
    y = (x - _spread(mean, x)) / np.sqrt(_spread(variance, x) + epsilon)
    if scale is not None:
        y *= _spread(scale, x)
    if shift is not None:
        y += _spread(shift, x)
    return activate(y if add is None else y + add, activation)


def batch_norm_backward(
    dy: Array,
    x: Array,
    scale: Array | None,
    mean: Array,
    variance: Array,
    epsilon: float,
    global_statistics: bool = False,
) -> tuple[Array, Array, Array]:
    """The gradients of x, scale and shift. `dy` is the one behind any activation."""
    dy, normal = np.asarray(dy, np.float64), batch_norm(x, None, None, mean, variance, epsilon)
    dscale, dshift = (dy * normal).sum(_other_axes(x)), dy.sum(_other_axes(x))
    if not global_statistics:
        dy = dy - (_spread(dshift, x) + normal * _spread(dscale, x)) / (x.size // x.shape[1])
    dx = dy / np.sqrt(_spread(variance, x) + epsilon)
    return dx if scale is None else dx * _spread(scale, x), dscale, dshift


def _other_axes(x: Array) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def _spread(vector: Array, x: Array) -> Array:
    return np.asarray(vector, np.float64).reshape(-1, *(1,) * (x.ndim - 2))
