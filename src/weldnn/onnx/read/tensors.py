"""ONNX's tensors as arrays, and its declarations as TensorInfo."""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, SparseTensorProto, TensorProto, TypeProto, ValueInfoProto

from weldnn.api.model.signature import TensorInfo
from weldnn.core.arrays import Array, Shape, check_size
from weldnn.core.errors import ModelError
from weldnn.core.stored.derivations import InFile, from_sizes, in_file, in_file_as_varints
from weldnn.onnx.file import ModelFile, data_path
from weldnn.onnx.network import blaming
from weldnn.onnx.size_guard import guard_size

OWN_CONSTANT = "weldnn.constant"
"""The name of a tensor that an operator's expansion has written, and that holds no weights."""


def read_tensor(tensor: TensorProto, origin: ModelFile | None) -> Array:
    """A tensor as an array. External data is looked for beside `origin`, the model's file."""
    with blaming(f"tensor {tensor.name!r}"):
        shape, dtype = _checked_shape(tensor.dims), element_type(tensor.data_type)
        if tensor.data_location == TensorProto.EXTERNAL:
            return _read_external(tensor, shape, dtype, origin)
        try:
            array = onnx.numpy_helper.to_array(tensor)
        except ValueError:
            raise ModelError(f"its data is missing or does not fill the shape {shape}") from None
        if tensor.name == OWN_CONSTANT:
            return from_sizes(array)
        if not (tensor.int32_data or tensor.int64_data):
            return in_file(array)
        field = TensorProto(int32_data=tensor.int32_data, int64_data=tensor.int64_data)
        encoded = field.SerializeToString()  # a tag, the length as a varint, and the elements
        start = next(i for i in count(1) if encoded[i] < 128) + 1
        return in_file_as_varints(array, encoded[start:])


def embed_external_data(
    message: onnx.ModelProto | onnx.NodeProto, origin: ModelFile | None
) -> None:
    """Read every external tensor of a model or a node into the message itself."""
    for tensor in external_tensors(message):
        tensor.CopyFrom(onnx.numpy_helper.from_array(read_tensor(tensor, origin), tensor.name))


def read_sparse(tensor: SparseTensorProto, origin: ModelFile | None) -> Array:
    values, indices = read_tensor(tensor.values, origin), read_tensor(tensor.indices, origin)
    with blaming(f"sparse tensor {tensor.values.name!r}"):
        guard_size(tensor.dims)
        dense = np.zeros(_checked_shape(tensor.dims), values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.flat[flat] = values
    return dense


def read_constant(attribute: AttributeProto, origin: ModelFile | None) -> Array:
    """The value of a Constant node."""
    if attribute.type == AttributeProto.TENSOR:
        return read_tensor(attribute.t, origin)
    if attribute.type == AttributeProto.SPARSE_TENSOR:
        return read_sparse(attribute.sparse_tensor, origin)
    with blaming(f"a Constant's attribute {attribute.name!r}"):
        value = np.array(onnx.helper.get_attribute_value(attribute))
        kind = attribute.name.removeprefix("value_").removesuffix("s")
        if kind == "string":
            return np.char.decode(value).astype(object)
        return value.astype({"float": np.float32, "int": np.int64}[kind])


def element_type(code: int) -> np.dtype[Any]:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise ModelError(f"unknown element type {code}") from None


def declare(name: str, dtype: np.dtype[Any], shape: Sequence[Any] | None) -> ValueInfoProto:
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return onnx.helper.make_tensor_value_info(name, code, shape)


def describe(value: ValueInfoProto) -> TensorInfo:
    with blaming(f"the declaration of {value.name!r}"):
        tensor = value.type.tensor_type
        if not tensor.elem_type:
            return TensorInfo(value.name, [], _type_name(value.type), None, has_rank=False)
        # Exporters write an open size as a name, as nothing or as -1.
        shape: list[int | str | None] = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
            for d in tensor.shape.dim
        ]
        dtype = element_type(tensor.elem_type)
        return TensorInfo(
            value.name, shape, _type_name(value.type), dtype, tensor.HasField("shape")
        )


def _type_name(declared: TypeProto) -> str:
    def element(code: int) -> str:
        return str(TensorProto.DataType.Name(code)).lower()

    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(declared.optional_type.elem_type)})"
        case "map_type":
            pair = declared.map_type
            return f"map({element(pair.key_type)},{_type_name(pair.value_type)})"
    return f"tensor({element(declared.tensor_type.elem_type)})"


def _checked_shape(dims: Any) -> Shape:
    shape = tuple(dims)
    if min(shape, default=0) < 0:
        raise ModelError(f"its shape {shape} has a negative size")
    check_size("it", shape)
    return shape


def external_tensors(outermost: onnx.ModelProto | onnx.NodeProto) -> Iterator[TensorProto]:
    """Every tensor whose data is in another file, at any depth, whether it is used or not."""
    pending: list[Any] = [outermost]
    while pending:
        if isinstance(message := pending.pop(), TensorProto):
            if message.data_location == TensorProto.EXTERNAL:
                yield message
            continue
        for field, value in message.ListFields():
            if field.message_type:
                pending += [value] if hasattr(value, "ListFields") else value


def external_fields(tensor: TensorProto) -> dict[str, str]:
    """Where a tensor's external data is: its location, and perhaps an offset and a length."""
    return {"location": ""} | {entry.key: entry.value for entry in tensor.external_data}


def external_files(model: onnx.ModelProto, origin: ModelFile | None) -> set[Path]:
    """The files that a model's external tensors name, whether they exist or not."""
    locations = {external_fields(tensor)["location"] for tensor in external_tensors(model)}
    return {origin.path.parent / location for location in locations} if origin else set()


def external_span(tensor: TensorProto, file_bytes: int) -> tuple[int, int]:
    """The offset and the length of a tensor's data, in an external file of that size."""
    fields, itemsize = external_fields(tensor), element_type(tensor.data_type).itemsize
    location, offset = fields["location"], int(fields.get("offset", 0))
    length = int(fields.get("length", math.prod(tensor.dims) * itemsize))
    if min(offset, length) < 0 or offset + length > file_bytes:
        raise ModelError(f"its external data {location!r} lacks {length:,} bytes at {offset:,}")
    return offset, length


def external_path(tensor: TensorProto, origin: ModelFile | None) -> Path:
    """The file with a tensor's external data. It must exist, in the model's folder."""
    location = external_fields(tensor)["location"]
    if origin is None:
        raise ModelError(f"its data is in the file {location!r}, so load the model by its path")
    return data_path(origin.path, location)


def _read_external(
    tensor: TensorProto, shape: Shape, dtype: np.dtype[Any], origin: ModelFile | None
) -> Array:
    location, place = external_fields(tensor)["location"], None
    if origin and origin.snapshots and location:
        contents = origin.snapshots[location].contents
        offset, length = external_span(tensor, len(contents))
        data, place = np.frombuffer(contents, np.uint8, length, offset), InFile(location, offset)
    else:
        path = external_path(tensor, origin)
        offset, length = external_span(tensor, path.stat().st_size)
        data = np.fromfile(path, np.uint8, length, offset=offset)
    if dtype.kind in "biuf" and length == math.prod(shape) * dtype.itemsize:
        return in_file(data.view(dtype).reshape(shape), place)
    packed = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data.tobytes())
    return onnx.numpy_helper.to_array(packed)
