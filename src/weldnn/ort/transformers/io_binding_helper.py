"""Converts between the names of ONNX Runtime's types and those of NumPy and PyTorch."""

from typing import Any

import numpy as np

from weldnn.core.concurrency.imports import import_whole
from weldnn.ort.session import InferenceSession
from weldnn.ort.value import dtype_of, type_code


class TypeHelper:
    """Converts types. An `ort_type` is a name such as "tensor(float)"."""

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_among(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_among(ort_session.get_outputs(), name)

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        infos = *ort_session.get_inputs(), *ort_session.get_outputs()
        return {info.name: type_code(info.type) for info in infos}

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return type_code(ort_type)

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return dtype_of(type_code(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(dtype_of(type_code(ort_type)))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        name = np.dtype(numpy_type).name
        if (found := getattr(import_whole("torch"), name, None)) is None:
            raise ValueError(f"PyTorch has no type {name}")
        return found

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return np.dtype(str(torch_type).removeprefix("torch.")).type


def _type_among(infos: list[Any], name: str) -> str:
    types: dict[str, str] = {info.name: info.type for info in infos}
    if name not in types:
        raise ValueError(f"{name!r} is not among {list(types)}")
    return types[name]
