"""ONNX Runtime's handle on a tensor, which here is a NumPy array."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.concurrency.imports import import_whole
from weldnn.ort.capi.onnxruntime_pybind11_state import InvalidArgument

_ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}
_PACKED = "int2", "uint2", "int4", "uint4", "float4"  # several to a byte in ONNX, and one here


class OrtValue:
    """A tensor that shares memory with the array that it was made from."""

    def __init__(self, array: Any) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        check_device(device_type)
        return cls(np.zeros(shape, dtype_of(element_type)))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        """The array's bits, taken as elements of that type."""
        dtype = dtype_of(onnx_element_type)
        if dtype.itemsize != data.itemsize or dtype.name.startswith(_PACKED):
            raise InvalidArgument(f"an array of {data.dtype} cannot hold the bits of {dtype}")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        return cls(np.from_dlpack(data))

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def numpy(self) -> Any:
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        name = self._array.dtype.name
        return f"tensor({_ONNX_NAMES.get(name, name.replace('_', ''))})"

    def element_type(self) -> int:
        return type_code(self.data_type())

    def tensor_size_in_bytes(self) -> int:
        return int(self._array.nbytes)

    def data_ptr(self) -> int:
        return int(self._array.ctypes.data)

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._array, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def has_value(self) -> bool:
        return self._array is not None

    def update_inplace(self, data: "Array | OrtValue") -> None:
        overwrite("the OrtValue", self._array, np.asarray(data))


def overwrite(name: str, target: Array, source: Array) -> None:
    if (target.shape, target.dtype) != (source.shape, source.dtype):
        raise InvalidArgument(
            f"{name} is {target.dtype} of shape {target.shape}, "
            f"and cannot take {source.dtype} of shape {source.shape}"
        )
    target[...] = source


def check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise InvalidArgument(f"device_type must be 'cpu', got {device_type!r}")


def type_code(type_name: str) -> int:
    """ONNX's number for a type such as "tensor(float)"."""
    name = type_name.removeprefix("tensor(").removesuffix(")").upper()
    return int(import_whole("onnx").TensorProto.DataType.Value(name))


def dtype_of(element_type: Any) -> np.dtype[Any]:
    """The dtype for a NumPy type, or for ONNX's number for one."""
    import_whole("weldnn.onnx.read.tensors")
    from weldnn.onnx.read import tensors  # which imports the onnx package

    is_number = isinstance(element_type, int)
    return tensors.element_type(element_type) if is_number else np.dtype(element_type)
