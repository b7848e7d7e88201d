"""Convolution, over channels-first arrays."""

from collections.abc import Iterator

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, Shape
from weldnn.core.window import Window
from weldnn.reference.elementwise import activate


def taps(x: Array, window: Window, fill: float = 0.0) -> Iterator[tuple[Shape, Array]]:
    """Yield each kernel position, with the input that it multiplies at every output cell."""
    sides = [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)]
    padded = np.pad(np.asarray(x, np.float64), sides, constant_values=fill)
    for tap in np.ndindex(*window.kernel):
        axes = zip(tap, window.dilation, window.stride, window.output, strict=True)
        yield tap, padded[:, :, *(slice(t * d, t * d + n * s, s) for t, d, s, n in axes)]


def conv(
    x: Array,
    weight: Array,
    bias: Array | None,
    window: Window,
    groups: int = 1,
    add: Array | None = None,
    activation: Activation | None = None,
    fill: float = 0.0,
) -> Array:
    """`activation(x ⋆ weight + bias + add)`, where ⋆ is cross-correlation within each group."""
    batch, (outputs, inputs), pixels = len(x), weight.shape[:2], int(np.prod(window.output))
    y = np.zeros((batch, groups, outputs // groups, pixels))
    with np.errstate(invalid="ignore"):
        for tap, cells in taps(x, window, fill):
            filters = by_tap(weight)[tap].reshape(groups, outputs // groups, inputs)
            y += filters.astype(np.float64) @ cells.reshape(batch, groups, inputs, pixels)
    return apply_epilogue(y.reshape(batch, outputs, *window.output), bias, add, activation)


def apply_epilogue(
    sums: Array, bias: Array | None, add: Array | None, activation: Activation | None
) -> Array:
    with np.errstate(invalid="ignore"):
        if bias is not None:
            sums = sums + bias.reshape(-1, *(1,) * (sums.ndim - 2))
        return activate(sums if add is None else sums + add, activation)


def by_tap(weight: Array) -> Array:
    """A view of the weight as [*kernel, out, in]."""
    return np.moveaxis(weight, (0, 1), (-2, -1))
