"""`onnx.reference`, with repairs where it lacks an old operator or would answer wrongly."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from weldnn.core.errors import ModelError
from weldnn.onnx.growth import check_result
from weldnn.onnx.network import Operation
from weldnn.onnx.nodes import nested_nodes

_DEFAULT_ACTIVATIONS = {"LSTM": [b"sigmoid", b"tanh", b"tanh"], "GRU": [b"sigmoid", b"tanh"]}
_FIRST_OPSET_WITH_DEQUANTIZE = 19


class Implementation:
    def __init__(self, operation: Operation, opsets: dict[str, int]) -> None:
        node = NodeProto.FromString(operation.encoded)
        for inner in nested_nodes([node]):
            _check_recurrent(inner)
            if inner.op_type == "Scatter":
                inner.op_type = "ScatterElements"
        if node.op_type == "DequantizeLinear":  # its later forms only add features
            opsets = {"": max(opsets[""], _FIRST_OPSET_WITH_DEQUANTIZE)}
        self._operation = operation
        self._evaluator = ReferenceEvaluator(GraphProto(node=[node]), opsets, new_ops=[Loop])

    def run(self, outputs: list[str], tensors: Mapping[str, Any]) -> Any:
        operation = self._operation
        inputs = [tensors[name] if name else None for name in operation.inputs]
        check_result(operation, inputs)
        _check_lengths(operation, inputs)
        return self._evaluator.run(outputs, {name: tensors[name] for name in operation.reads})


def _check_recurrent(node: NodeProto) -> None:
    if defaults := _DEFAULT_ACTIVATIONS.get(node.op_type):
        for entry in node.attribute:
            names = [name.lower() for name in entry.strings]
            is_odd = entry.name == "activations" and names not in (defaults, 2 * defaults)
            if is_odd or entry.name == "clip" or (entry.name == "input_forget" and entry.i):
                raise ModelError(f"neither weldnn nor onnx.reference supports its {entry.name}")


def _check_lengths(operation: Operation, inputs: Sequence[Any]) -> None:
    if operation.type in {"LSTM", "GRU", "RNN"} and len(inputs) > 4 and inputs[4] is not None:
        steps = inputs[0].shape[operation.attributes.get("layout", 0)]
        if (inputs[4] != steps).any():
            raise ModelError(f"sequence_lens must all be {steps}, which onnx.reference assumes")


class Loop(OpRun):
    """The package's own joins scan outputs instead of stacking them, and needs a condition."""

    def need_context(self) -> bool:
        return True

    def _run(
        self,
        trips: Any = None,
        condition: Any = None,
        *carried: Any,
        body: Any,
        context: Any,
        **_: Any,
    ) -> tuple[Any, ...]:
        goes_on, state = np.array(True) if condition is None else condition, list(carried)
        scans: list[list[Any]] = [[] for _ in body.output_names[1 + len(carried) :]]
        for trip in count() if trips is None else range(trips.item()):
            if condition is not None and not goes_on:
                break
            inputs = zip(body.input_names, [np.array(trip), goes_on, *state], strict=True)
            goes_on, *results = body.run(None, context | dict(inputs))
            state = results[: len(carried)]
            for scan, result in zip(scans, results[len(carried) :], strict=True):
                scan.append(result)
        return (*state, *(np.stack(scan) if scan else np.empty(0, np.float32) for scan in scans))
