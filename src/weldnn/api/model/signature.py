"""A model's inputs and outputs, and the check of what a caller feeds it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from weldnn.core.arrays import Array, as_array, as_float32, check_size
from weldnn.core.dtype import COMPUTED, FLOAT32, FLOAT64, bfloat16
from weldnn.core.errors import ArgumentError, ArgumentTypeError

_ELEMENT_TYPES = {
    **{dtype.name: dtype for dtype in (*COMPUTED, np.dtype(np.float16))},
    "float": FLOAT32,
    "double": FLOAT64,
    "string": np.dtype(object),
}


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model, with the fields of ONNX Runtime's `NodeArg`."""

    name: str
    shape: list[int | str | None]
    """A size that is left open is a name or None."""
    type: str = "tensor(float)"
    """It is empty for what a model passes to a loop's body unchecked."""
    dtype: np.dtype[Any] | None = FLOAT32
    """None for what is no tensor, such as a sequence."""
    has_rank: bool = True
    """Otherwise `shape` is empty, and says nothing."""

    @property
    def is_fixed(self) -> bool:
        return self.has_rank and all(isinstance(size, int) for size in self.shape)


@dataclass(frozen=True)
class Metadata:
    """What a file says about itself, with the fields of ONNX Runtime's `ModelMetadata`."""

    custom_metadata_map: dict[str, str] = field(default_factory=dict)
    """Exporters keep class names and alphabets here."""
    producer_name: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    graph_name: str = ""
    graph_description: str = ""


def conform(info: TensorInfo, value: object) -> Any:
    """`value` as an array of the declared type, once it is found to have the declared shape."""
    if not info.type:
        return value
    if info.dtype is None:
        return _conform_container(info, value)
    name = f"input {info.name!r}"
    array = as_float32(name, value) if info.dtype == FLOAT32 else _cast(name, value, info.dtype)
    if info.has_rank:
        if array.ndim != len(info.shape):
            raise ArgumentError(
                f"{name} must have {len(info.shape)} axes, as in {info.shape}, "
                f"got shape {array.shape}"
            )
        for due, size in zip(info.shape, array.shape, strict=True):
            if due != size and isinstance(due, int):
                raise ArgumentError(f"{name} must have shape {info.shape}, got {array.shape}")
    check_size(name, array.shape)
    return array


def _conform_container(info: TensorInfo, value: object) -> Any:
    """An optional is None or its element, and a sequence is a list. A map stays as it is."""
    kind, _, element = info.type.removesuffix(")").partition("(")
    if kind == "optional":
        return None if value is None else conform(replace(info, type=element), value)
    if kind == "seq":
        if not isinstance(value, list | tuple | np.ndarray):
            raise ArgumentTypeError(
                f"input {info.name!r} must be a list, got {type(value).__name__}"
            )
        return [conform(replace(info, type=element), item) for item in value]
    if kind == "tensor" and element == "bfloat16":
        return conform(replace(info, dtype=bfloat16()), value)
    if kind == "tensor" and element in _ELEMENT_TYPES:
        return conform(replace(info, dtype=_ELEMENT_TYPES[element]), value)
    return value


def _cast(name: str, value: object, dtype: np.dtype[Any]) -> Array:
    """Floats may be rounded. Any other type must hold the elements exactly."""
    if value is None:
        raise ArgumentTypeError(f"{name} is not optional, got None")
    if dtype.kind in "Oc" or (isinstance(value, np.ndarray) and value.dtype == dtype):
        return np.asarray(value, dtype)
    array = as_array(name, value)
    check_size(name, array.shape)
    if dtype.kind not in "biu":
        return array.astype(dtype)
    if (array.size and array.dtype.kind not in "biu") or (array.astype(dtype) != array).any():
        raise ArgumentTypeError(f"{name} must hold {dtype} values, got dtype {array.dtype}")
    return array.astype(dtype)
