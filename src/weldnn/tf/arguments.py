"""TensorFlow's tensors and string attributes, read and checked."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from weldnn.core.arrays import Array, Shape, as_float32, check_shape
from weldnn.core.concurrency.imports import import_whole
from weldnn.core.errors import ArgumentError


def is_tensor(value: object) -> bool:
    """Whether it is a tensor or a variable of TensorFlow's, or of Keras's on that back end."""
    if type(value) is np.ndarray or not (tensorflow := sys.modules.get("tensorflow")):
        return False
    return tensorflow.is_tensor(value) or hasattr(value, "__tf_tensor__")


def has_tensors(given: Mapping[str, object]) -> bool:
    return "tensorflow" in sys.modules and any(map(is_tensor, given.values()))


def operators() -> Any:
    """The module that runs on such tensors. It imports TensorFlow."""
    return import_whole("weldnn.tf.operators")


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
