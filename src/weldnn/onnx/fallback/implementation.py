"""Chooses how the fallback computes a node."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto

from weldnn.core.arrays import Array
from weldnn.core.errors import ModelError
from weldnn.onnx.fallback.admitted import ADMITTED, Reference
from weldnn.onnx.fallback.definition import Definition
from weldnn.onnx.fallback.ml import ML_OPERATORS
from weldnn.onnx.fallback.own import OWN_OPERATORS
from weldnn.onnx.fallback.stand_ins import with_stand_ins
from weldnn.onnx.network import Operation
from weldnn.onnx.operators.registry import TRANSLATIONS
from weldnn.onnx.read.dtypes import output_dtypes
from weldnn.onnx.read.nodes import attribute_value
from weldnn.onnx.read.tensors import read_tensor
from weldnn.onnx.size_guard import check_result

Compute = Callable[..., Array | Sequence[Any]]
"""Takes a node's inputs, with None for those left out, and returns its output or outputs."""

Subgraph = Callable[[GraphProto], Compute]


class Implementation:
    """Computes one node by a NumPy function of weldnn's, a `Definition` or `onnx.reference`."""

    def __init__(self, operation: Operation, subgraph: Subgraph) -> None:
        """Raises `ModelError` if none applies. `subgraph` turns a graph into a function."""
        self._operation = operation
        self._compute: Compute
        if own := (OWN_OPERATORS | ML_OPERATORS).get(operation.type):
            attributes = _attributes(operation, subgraph)
            is_class = isinstance(own, type)
            self._compute = own(**attributes) if is_class else partial(own, **attributes)
        elif operation.type == "BatchNormalization" and operation.attributes.get("spatial") == 0:
            spatial = replace(operation, attributes=operation.attributes | {"spatial": 1})
            self._compute = partial(_norm_of_each_cell, Definition(spatial))
        elif operation.type in TRANSLATIONS:
            self._compute = partial(with_stand_ins, operation, Definition(operation))
        elif operation.type in ADMITTED:
            self._compute = Reference(operation)
        else:
            raise ModelError("it has no kernel and no fallback")

    def run(self, tensors: Mapping[str, Any]) -> list[Any]:
        operation = self._operation
        given = {name: tensors[name] for name in operation.inputs if name}
        for name, tensor in given.items():
            if not isinstance(tensor, np.ndarray) and operation.type != "DictVectorizer":
                what = "an empty optional" if tensor is None else "a list or a map"
                raise ModelError(f"{name!r} must be a tensor, but is {what}")
        dtypes = {name: x.dtype for name, x in given.items() if isinstance(x, np.ndarray)}
        expected = output_dtypes(operation, dtypes)  # which checks the inputs' types
        inputs = [given.get(name) for name in operation.inputs]
        check_result(operation, inputs)
        results = self._compute(*inputs)
        listed = results if isinstance(results, list | tuple) else [results]
        return [np.asarray(y, dtype) for y, dtype in zip(listed, expected, strict=False)]


def _attributes(operation: Operation, subgraph: Subgraph) -> dict[str, Any]:
    """A node's attributes with the schema's defaults. Tensors are arrays, and graphs functions."""

    def value(entry: AttributeProto) -> Any:
        if entry.type == AttributeProto.TENSOR:
            return read_tensor(entry.t, None)
        return subgraph(entry.g) if entry.type == AttributeProto.GRAPH else attribute_value(entry)

    schema = onnx.defs.get_schema(operation.type, operation.opset, operation.domain)
    defaults = (a.default_value for a in schema.attributes.values() if a.default_value.type)
    given = NodeProto.FromString(operation.encoded).attribute
    return {entry.name: value(entry) for entry in (*defaults, *given)}


def _norm_of_each_cell(norm: Definition, x: Array, *statistics: Array) -> Array:
    """With `spatial=0`, each cell of an image is a channel of its own."""
    rows = x.reshape(len(x), statistics[0].size)
    return norm(rows, *(vector.ravel() for vector in statistics))[0].reshape(x.shape)
