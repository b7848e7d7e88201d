"""Quantized numbers. Their roundings decide integers, so these compute in float32."""

from typing import Any

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.dtype import FLOAT32
from weldnn.core.epilogue import Epilogue, Requantization
from weldnn.core.functions import nearest_within, prelu
from weldnn.reference.elementwise import activate


def requantize(sums: Array, epilogue: Epilogue[Array]) -> Array:
    """`sums` are (batch, channels, *spatial). With bounds, the result is whole numbers."""
    bias, add, activation, offset, gain, numbers, slope = epilogue.with_vectors(
        lambda vector: vector.reshape(-1, *(1,) * (sums.ndim - 2))
    )
    y: Any = (sums if offset is None else sums + offset).astype(np.int32)
    if gain is None:
        return np.asarray(y)
    numbers = numbers or Requantization()
    y = y.astype(FLOAT32) * gain.astype(FLOAT32)
    if bias is not None:
        y = y + bias.astype(FLOAT32)
    if numbers.inner_bounds:
        y = _scaled(nearest_within(y, *numbers.inner_bounds), numbers.inner_scale)
    if add is not None:
        y = y + _scaled(add.astype(FLOAT32) - (numbers.add_zero or 0), numbers.add_scale)
    y = activate(y, activation) if slope is None else prelu(y, slope)
    y = _scaled(y, numbers.scale)
    return nearest_within(y, *numbers.bounds) + (numbers.zero or 0) if numbers.bounds else y


def _scaled(x: Array, factor: float | None) -> Array:
    return np.asarray(x.astype(FLOAT32) * np.float32(1 if factor is None else factor))
