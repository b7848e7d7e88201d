"""`onnx.reference`, with fixes where it lacks an old operator or would answer wrongly."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import GraphProto, NodeProto
from onnx.helper import make_attribute
from onnx.reference import ReferenceEvaluator

from weldnn.core.errors import ModelError
from weldnn.onnx.fallback.reference_fixes import reference_fixes
from weldnn.onnx.network import Operation
from weldnn.onnx.read.nodes import nested_nodes
from weldnn.onnx.size_guard import check_result

_DEFAULT_ACTIVATIONS = {
    "LSTM": [b"sigmoid", b"tanh", b"tanh"],
    "GRU": [b"sigmoid", b"tanh"],
    "RNN": [b"tanh"],
}
_FIRST_OPSET_WITH_DEQUANTIZE = 19
_FIRST_OPSET_WITH_CENTRED_ROIS = 16


class Implementation:
    def __init__(self, operation: Operation, opsets: dict[str, int]) -> None:
        node = NodeProto.FromString(operation.encoded)
        opsets = opsets | {operation.domain: operation.opset}
        opset = opsets.get("", 0)
        for inner in nested_nodes([node]):
            _check_recurrent(inner)
            _modernize(inner, opset)
        if node.op_type == "DequantizeLinear":  # its later forms only add features
            opsets = {"": max(opset, _FIRST_OPSET_WITH_DEQUANTIZE)}
        self._operation = operation
        self._evaluator = ReferenceEvaluator(
            GraphProto(node=[node]), opsets, new_ops=reference_fixes(opset)
        )

    def run(self, tensors: Mapping[str, Any]) -> Any:
        operation = self._operation
        inputs = [tensors[name] if name else None for name in operation.inputs]
        check_result(operation, inputs)
        _check_lengths(operation, inputs)
        if operation.type == "STFT" and tensors[operation.inputs[0]].ndim != 3:
            raise ModelError("it has no kernel, and onnx.reference needs a signal of three axes")
        outputs = list(operation.outputs[: operation.used_outputs])
        return self._evaluator.run(outputs, {name: tensors[name] for name in operation.reads})


def _modernize(node: NodeProto, opset: int) -> None:
    """The package knows only the newest form of these."""
    if node.op_type == "Scatter":
        node.op_type = "ScatterElements"
    if node.op_type == "RoiAlign" and opset < _FIRST_OPSET_WITH_CENTRED_ROIS:
        node.attribute.append(make_attribute("coordinate_transformation_mode", "output_half_pixel"))


def _check_recurrent(node: NodeProto) -> None:
    if defaults := _DEFAULT_ACTIVATIONS.get(node.op_type):
        for entry in node.attribute:
            names = [name.lower() for name in entry.strings]
            is_odd = entry.name == "activations" and names not in (defaults, 2 * defaults)
            if is_odd or entry.name == "clip" or (entry.name == "input_forget" and entry.i):
                raise ModelError(f"it has no kernel, and onnx.reference ignores its {entry.name}")


def _check_lengths(operation: Operation, inputs: Sequence[Any]) -> None:
    if operation.type in _DEFAULT_ACTIVATIONS and len(inputs) > 4 and inputs[4] is not None:
        steps = inputs[0].shape[operation.attributes.get("layout", 0)]
        if (inputs[4] != steps).any():
            raise ModelError(f"sequence_lens must all be {steps}, which onnx.reference assumes")
