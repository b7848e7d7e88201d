"""TensorFlow's tensors and string attributes, read and checked."""

from collections.abc import Collection

from weldnn.core.arrays import Array, Shape, as_float32, check_shape
from weldnn.core.errors import ArgumentError


def as_choice(name: str, value: object, choices: Collection[str]) -> str:
    """A graph holds its attributes as bytes."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(text, str) or text not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    return text


def as_image(name: str, value: object, data_format: str) -> Array:
    array = as_float32(name, value)
    if array.ndim != len(data_format):
        raise ArgumentError(f"{name} must have the axes {data_format}, got shape {array.shape}")
    return array


def as_shaped(name: str, value: object, shape: Shape) -> Array:
    array = as_float32(name, value)
    check_shape(name, array, shape)
    return array
