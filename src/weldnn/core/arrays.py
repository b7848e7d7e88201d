"""The one place where a caller's array becomes a float32 NumPy array."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weldnn.core.errors import ArgumentError, ArgumentTypeError

Array = NDArray[Any]
Shape = tuple[int, ...]

MAX_ELEMENTS = 2**34
"""The most elements in any one tensor: 64 GiB of float32."""

_FLOAT32 = np.dtype(np.float32)


def as_array(name: str, value: object) -> Array:
    """View `value` as a NumPy array of real numbers, without a copy where it has DLPack."""
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            array = np.from_dlpack(value)
        else:
            array = np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(
            f"{name} must be a CPU array, but this {type(value).__name__} cannot be read: {error}"
        ) from error
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        found = f"dtype {array.dtype}" if array.ndim else type(value).__name__
        raise ArgumentTypeError(f"{name} must be an array of real numbers, got {found}")
    return array


def as_float32(name: str, value: object) -> Array:
    """`value` as an aligned, native float32 array. One that already is keeps its strides."""
    if type(value) is np.ndarray and value.dtype == _FLOAT32 and value.flags.aligned:
        return value
    array = as_array(name, _plain_values(value))
    check_size(name, array.shape)
    return np.require(array, _FLOAT32, "A")


def _plain_values(value: Any) -> Any:
    """Resolve what DLPack refuses or ignores in a tensor: autograd, a lazy negation, bfloat16."""
    if hasattr(value, "resolve_neg"):  # PyTorch
        tensor = value.detach().resolve_neg()
        return tensor.float() if tensor.is_floating_point() else tensor
    is_bfloat16 = getattr(getattr(value, "dtype", None), "name", None) == "bfloat16"
    return np.asarray(value) if is_bfloat16 else value


def check_shape(name: str, array: Array, expected: Sequence[int]) -> None:
    if array.shape != tuple(expected):
        raise ArgumentError(f"{name} must have shape {tuple(expected)}, got {array.shape}")


def check_size(name: str, shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise ArgumentError(
            f"{name} would have shape {tuple(shape)}, past the limit of {MAX_ELEMENTS:,} elements"
        )


def check_output(name: str, out: object) -> Array:
    """`out` as an array that a result can be written into, in place."""
    if not hasattr(out, "__dlpack__"):
        raise ArgumentTypeError(f"{name} must be a float32 array, got {type(out).__name__}")
    array = as_array(name, out)
    if array.dtype != _FLOAT32:
        raise ArgumentTypeError(f"{name} must have dtype float32, got {array.dtype}")
    if not (array.flags.writeable and array.flags.aligned):
        raise ArgumentError(f"{name} must be writeable and aligned, got an array that is not")
    if array.size and any(n > 1 and not s for n, s in zip(array.shape, array.strides, strict=True)):
        raise ArgumentError(f"{name} must not repeat elements, got strides {array.strides}")
    return array
