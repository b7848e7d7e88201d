"""Changes a model as session options say, before it is read."""

import posixpath
from pathlib import Path

from onnx import GraphProto, ModelProto, TensorProto, TensorShapeProto, numpy_helper

from weldnn.core.arrays import Array
from weldnn.core.errors import ArgumentError, ModelError
from weldnn.onnx.file import ModelFile
from weldnn.onnx.network import blaming
from weldnn.onnx.options.overrides import Overrides
from weldnn.onnx.read.nodes import is_constant, nested_graphs
from weldnn.onnx.read.reader import parse_model
from weldnn.onnx.read.tensors import (
    element_type,
    external_fields,
    external_span,
    external_tensors,
    read_constant,
)


def parse_in_folder(source: object, folder: str) -> tuple[ModelProto, ModelFile | None]:
    """Like `parse_model`, but external data is looked for in `folder`, if one is given."""
    model, origin = parse_model(source)
    return model, ModelFile(Path(folder, "model.onnx"), model) if folder else origin


def edited(
    source: object, overrides: Overrides, folder: str
) -> tuple[ModelProto, ModelFile | None]:
    """Return a copy of the model with the overrides applied, and its `ModelFile` if it has one."""
    model, origin = parse_in_folder(source, folder)
    if model is source:
        model = ModelProto()
        model.CopyFrom(source)
    _replace_initializers(model.graph, overrides)
    if overrides.files:
        _embed_files(model, overrides.files)
    for dimension in input_dimensions(model.graph):
        _fix_size(dimension, overrides)
    return model, origin and ModelFile(origin.path, model)


def input_dimensions(graph: GraphProto) -> list[TensorShapeProto.Dimension]:
    return [dimension for value in graph.input for dimension in value.type.tensor_type.shape.dim]


def constant_tensors(graph: GraphProto) -> dict[str, TensorProto]:
    """A graph's dense initializers by name. Like ONNX Runtime, it counts Constant nodes too."""
    nodes = {node.output[0]: node.attribute[0].t for node in filter(is_constant, graph.node)}
    return {tensor.name: tensor for tensor in graph.initializer} | nodes


def _replace_initializers(outermost: GraphProto, overrides: Overrides) -> None:
    shapes = {name: tuple(tensor.dims) for name, tensor in constant_tensors(outermost).items()}
    for name, array in overrides.external_initializers.items():
        if name not in shapes:
            raise ModelError(f"the options give the initializer {name!r}, which the model lacks")
        if array.shape != shapes[name]:
            raise ModelError(
                f"initializer {name!r} has shape {shapes[name]}, and the options give {array.shape}"
            )
    arrays = overrides.external_initializers | overrides.initializers
    for graph in nested_graphs(outermost):
        for tensor in graph.initializer:
            if tensor.name in arrays:
                tensor.CopyFrom(_replacement(tensor.name, tensor.data_type, arrays[tensor.name]))
        for index, sparse in reversed(list(enumerate(graph.sparse_initializer))):
            if (name := sparse.values.name) in arrays:
                dense = _replacement(name, sparse.values.data_type, arrays[name])
                graph.initializer.add().CopyFrom(dense)
                del graph.sparse_initializer[index]
        for node in filter(is_constant, graph.node):
            if (name := node.output[0]) in arrays:
                value = node.attribute.pop()
                code = value.t.data_type or value.sparse_tensor.values.data_type
                code = code or numpy_helper.from_array(read_constant(value, None)).data_type
                replaced = node.attribute.add(name="value", type=value.TENSOR)
                replaced.t.CopyFrom(_replacement(name, code, arrays[name]))


def _replacement(name: str, type_code: int, array: Array) -> TensorProto:
    if array.dtype != (dtype := element_type(type_code)):
        raise ArgumentError(f"initializer {name!r} is {dtype}, and the options give {array.dtype}")
    return numpy_helper.from_array(array, name)


def _embed_files(model: ModelProto, files: dict[str, memoryview]) -> None:
    files = {posixpath.normpath(name): contents for name, contents in files.items()}
    for tensor in external_tensors(model):
        with blaming(f"tensor {tensor.name!r}"):
            location = external_fields(tensor)["location"]
            if (contents := files.get(posixpath.normpath(location))) is None:
                raise ModelError(f"its external data {location!r} is not among the options' files")
            offset, length = external_span(tensor, len(contents))
        tensor.raw_data = bytes(contents[offset : offset + length])
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _fix_size(dimension: TensorShapeProto.Dimension, overrides: Overrides) -> None:
    name, denotation = dimension.dim_param, dimension.denotation.lower()
    given = overrides.sizes_by_name.get(name), overrides.sizes_by_denotation.get(denotation)
    if sizes := {size for size in given if size is not None}:
        if dimension.HasField("dim_value") and dimension.dim_value >= 0:
            sizes.add(dimension.dim_value)
        if len(sizes) > 1:
            raise ArgumentError(
                f"the options give the axis {name or denotation!r} the sizes {sorted(sizes)}"
            )
        dimension.dim_value = sizes.pop()
