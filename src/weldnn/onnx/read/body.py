"""Reads the body of a Loop, Scan or SequenceMap as a network of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from weldnn.api.model.signature import Metadata, TensorInfo
from weldnn.core.dtype import DType
from weldnn.onnx.network import Dtypes, Network, Operation
from weldnn.onnx.read.dtypes import body_of, declared_dtype
from weldnn.onnx.read.nodes import GraphReader, opset_imports, outer_names
from weldnn.onnx.read.tensors import declare, describe

_MOST_SHAPE_ELEMENTS = 16


class Body:
    """A loop's body as a `Network`.

    The outer tensors that it reads follow its own inputs. Those that are constants become inputs
    with a default, so that they are packed only once.
    """

    def __init__(
        self, operation: Operation, opsets: dict[str, int], dtypes: Dtypes, known: Mapping[str, Any]
    ) -> None:
        self._operation = operation
        graph, reader = body_of(self._operation), GraphReader(opsets, onnx.IR_VERSION, None)
        self.outer = list(dict.fromkeys(outer_names(graph)))
        operations = reader.read(graph, self.outer)
        self.inputs = [describe(v) for v in graph.input if v.name not in reader.constants]
        self.outputs = [*map(describe, graph.output)]
        self.defaults = {name: known[name] for name in self.outer if name in known}
        # Shapes may change from trip to trip, whatever the body declares.
        own = [
            _unchecked(info.name, declared_dtype(info))
            if info.dtype is None
            else replace(info, shape=[], has_rank=False)
            for info in self.inputs
        ]
        outer = [_unchecked(name, dtypes.get(name)) for name in self.outer]
        self.network = Network(
            opsets,
            operations,
            reader.constants | self.defaults,
            own + [info for info in outer if info.name not in self.defaults],
            self.outputs,
            [info for info in outer if info.name in self.defaults],
            Metadata(),
        )

    def infer_outputs(self, inputs: Sequence[Any], tensors: Mapping[str, Any]) -> list[TensorInfo]:
        """Infer the outputs' shapes for these inputs, without a run, which might fail on them."""
        if all(info.has_rank for info in self.outputs):
            return self.outputs
        graph = body_of(self._operation)
        given = {info.name: x for info, x in zip(self.inputs, inputs, strict=True)}
        del graph.input[:]
        for name, x in (given | {name: tensors[name] for name in self.outer}).items():
            if isinstance(x, np.ndarray):
                graph.input.append(declare(name, x.dtype, x.shape))
                if name not in given and x.size <= _MOST_SHAPE_ELEMENTS:
                    graph.initializer.append(onnx.numpy_helper.from_array(x, name))
        model = helper.make_model(graph, opset_imports=opset_imports(self.network.opsets))
        return [*map(describe, onnx.shape_inference.infer_shapes(model).graph.output)]


def _unchecked(name: str, dtype: DType | None) -> TensorInfo:
    """An input that is not checked, since checking a list on each trip would be quadratic."""
    return TensorInfo(name, [], "", dtype, has_rank=False)
