"""Batch, group and layer normalization, over channels-first arrays."""

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array
from weldnn.core.norm import passing_range
from weldnn.reference.elementwise import activate


def statistics(x: Array) -> tuple[Array, Array]:
    """The mean and the biased variance of each channel."""
    x = np.asarray(x, np.float64)
    return x.mean(_other_axes(x)), x.var(_other_axes(x))


def group_average(vector: Array, size: int) -> Array:
    """Each entry replaced by the average of its group of `size` consecutive ones."""
    averages: Array = np.asarray(vector, np.float64).reshape(-1, size).mean(1)
    return averages.repeat(size)


def pixel_statistics(x: Array, epsilon: float) -> Array:
    """Two channels: the mean and the inverse deviation of each pixel's channels."""
    x = np.asarray(x, np.float64)
    with np.errstate(all="ignore"):
        return np.stack([x.mean(1), (x.var(1) + epsilon) ** -0.5], 1)


def standardized_pixels(x: Array, statistics: Array) -> Array:
    mean, inverse = np.split(np.asarray(statistics, np.float64), 2, 1)
    with np.errstate(all="ignore"):
        normal: Array = (x - mean) * inverse
    return normal


def layer_norm_data_gradient(dy: Array, x: Array, scale: Array | None, statistics: Array) -> Array:
    normal, scaled = standardized_pixels(x, statistics), np.asarray(dy, np.float64)
    scaled = scaled if scale is None else scaled * _per_channel(scale, x)
    drift, slope = (term.mean(1, keepdims=True) for term in (scaled, scaled * normal))
    dx: Array = (scaled - drift - normal * slope) * statistics[:, 1:]
    return dx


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
    y = (x - _per_channel(mean, x)) / np.sqrt(_per_channel(variance, x) + epsilon)
    if scale is not None:
        y *= _per_channel(scale, x)
    if shift is not None:
        y += _per_channel(shift, x)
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
    """The gradients of x, scale and shift. `dy` is that of any activation's input."""
    dy, normal = np.asarray(dy, np.float64), batch_norm(x, None, None, mean, variance, epsilon)
    dscale, dshift = (dy * normal).sum(_other_axes(x)), dy.sum(_other_axes(x))
    sums = None if global_statistics else (dscale, dshift)
    return data_gradient(dy, x, scale, mean, variance, epsilon, sums), dscale, dshift


def data_gradient(
    dy: Array,
    x: Array,
    scale: Array | None,
    mean: Array,
    variance: Array,
    epsilon: float,
    sums: tuple[Array, Array] | None,
) -> Array:
    """The gradient of x. `sums` are those of scale and shift, or None for constant statistics."""
    if sums is not None:
        dscale, dshift = (_per_channel(total, x) * x.shape[1] / max(x.size, 1) for total in sums)
        dy = dy - dshift - batch_norm(x, None, None, mean, variance, epsilon) * dscale
    dx: Array = dy / np.sqrt(_per_channel(variance, x) + epsilon)
    return dx if scale is None else dx * _per_channel(scale, x)


def activation_mask(x: Array, activation: Activation) -> Array:
    """A bit for each input of the activation, set where its slope is 1.

    Eight channels share a byte.
    """
    low, high = passing_range(activation)
    blocked = (x <= low) if high is None else (x <= low) | (x >= high)
    return np.packbits(~blocked, axis=1, bitorder="little")


def gate(dy: Array, mask: Array, activation: Activation) -> Array:
    """The gradient of the activation's input."""
    passes = np.unpackbits(mask, axis=1, count=dy.shape[1], bitorder="little")
    dy = np.asarray(dy, np.float64)
    otherwise = dy * activation.parameters[0] if activation.name == "leaky_relu" else 0.0
    return np.where(passes, dy, otherwise)


def _other_axes(x: Array) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def _per_channel(vector: Array, x: Array) -> Array:
    return np.asarray(vector, np.float64).reshape(-1, *(1,) * (x.ndim - 2))
