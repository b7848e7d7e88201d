"""Quantized numbers. Their roundings decide integers, so these compute in float32."""

from typing import Any

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.dtype import FLOAT32, INT8, INT16, INT32, UINT8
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


def centred(codes: Array, zero: Array) -> Array:
    """The codes less their zero point: in int8 if they fit, or else in int16."""
    if codes.dtype == INT8 and not zero.any():
        return codes
    wide: Array = np.subtract(codes, zero, dtype=INT16, casting="unsafe")
    fits = wide.min(initial=0) >= -128 and wide.max(initial=0) <= 127
    return wide.astype(INT8) if fits else wide


def filter_sums(weight: Array) -> Array:
    return np.asarray(weight.sum(tuple(range(1, weight.ndim)), INT32))


def bias_in_steps(bias: Array, gain: Array) -> Array:
    """`bias / gain` as whole numbers. NaN where it is not whole, up to float32's rounding."""
    with np.errstate(all="ignore"):
        steps = bias.astype(np.float64) / gain
        return np.where(abs(np.rint(steps) - steps) <= abs(steps) * 2**-22, np.rint(steps), np.nan)


def joined_offset(steps: Array, offset: Array | int = 0) -> Array:
    return np.asarray(steps.astype(INT32) + offset)


def table_entries(results: Array, low: int) -> Array:
    """A function's codes as the bytes of a table, counted from the lowest code."""
    return np.asarray(results.astype(int) - low).astype(UINT8)


def _scaled(x: Array, factor: float | None) -> Array:
    return np.asarray(x.astype(FLOAT32) * np.float32(1 if factor is None else factor))
