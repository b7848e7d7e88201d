"""Finds the layers that can be quantized, in a copy of the model whose batch norms are folded."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper

from weldnn.core.arrays import Array
from weldnn.core.dtype import FLOAT32
from weldnn.onnx.network import blaming
from weldnn.onnx.read.nodes import label, nested_graphs, nested_nodes, standard_domain
from weldnn.onnx.read.reader import parse_model
from weldnn.onnx.read.tensors import embed_external_data, read_constant, read_tensor

_FIRST_OPSET, _FIRST_IR = 13, 7  # the first versions with a scale for each channel
_LARGEST_BIAS = 2.0**60  # a larger bias is a mask, and no scale fits it
_SELECTING = {
    *("Flatten", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}


@dataclass(frozen=True, eq=False)
class Layer:
    """A Conv, Gemm or MatMul with constant float32 weights."""

    node: NodeProto
    weight: Array
    bias: Array | None
    """None unless it is a constant with one number for each output."""
    sources: tuple[str, ...]
    """Its input, and those before it through max pools and movements. They can share a scale."""

    @property
    def name(self) -> str:
        return label(self.node)

    @property
    def output_axis(self) -> int:
        return int(self.node.op_type != "Conv" and not attribute(self.node, "transB", 0))

    @property
    def channel_axis(self) -> int:
        """The axis of its input that holds the channels."""
        return 1 if self.node.op_type == "Conv" else attribute(self.node, "transA", 0) - 1


class FloatModel:
    """The float32 model, with its constants kept apart so that variants are cheap to write."""

    def __init__(self, source: object) -> None:
        self.model, self.constants = _split_off_constants(source)
        self._fold_norms()
        self.producers = {name: node for node in self.model.graph.node for name in node.output}
        self.layers = [*filter(None, map(self._layer, self.model.graph.node))]
        self.layer_sources = {x for layer in self.layers for x in layer.sources}

    def assembled(self, nodes: list[NodeProto], more: dict[str, Array]) -> ModelProto:
        """A copy of the model with these nodes, and with the constants that they read."""
        model = ModelProto()
        model.CopyFrom(self.model)
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        constants, read = self.constants | more, _use_counts(model)
        tensors = (numpy_helper.from_array(x, n) for n, x in constants.items() if n in read)
        model.graph.initializer.extend(tensors)
        return model

    def _layer(self, node: NodeProto) -> Layer | None:
        if not any(is_a(node, kind) for kind in ("Conv", "Gemm", "MatMul")):
            return None
        x, weight, bias = node.input[0], *map(self.constants.get, [*node.input, ""][1:3])
        if weight is None or weight.dtype != FLOAT32 or x in self.constants:
            return None
        if not (
            weight.size
            and np.isfinite(weight).all()
            and (weight.ndim == 2 or node.op_type == "Conv")
        ):
            return None
        sources: tuple[str, ...] = (x,)
        while (earlier := self.producers.get(sources[-1])) and _only_selects(earlier):
            sources += (earlier.input[0],)
        layer = Layer(node, weight, None, sources)
        is_plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        is_vector = bias is not None and bias.shape == (weight.shape[layer.output_axis],)
        has_scale = bias is not None and (abs(bias) < _LARGEST_BIAS).all()
        return Layer(node, weight, bias, sources) if is_plain and is_vector and has_scale else layer

    def _fold_norms(self) -> None:
        nodes, uses = list(self.model.graph.node), _use_counts(self.model)
        convs, kept = {node.output[0]: node for node in nodes if is_a(node, "Conv")}, []
        for node in nodes:
            is_norm = is_a(node, "BatchNormalization") and not attribute(node, "training_mode", 0)
            conv = convs.get(node.input[0]) if is_norm and uses[node.input[0]] == 1 else None
            if not (conv and self._fold_norm(conv, node)):
                kept.append(node)
        del self.model.graph.node[:]
        self.model.graph.node.extend(kept)

    def _fold_norm(self, conv: NodeProto, norm: NodeProto) -> bool:
        names = [*norm.input[1:], *filter(None, conv.input[1:])]
        if not all(n in self.constants and self.constants[n].dtype == FLOAT32 for n in names):
            return False
        scale, shift, mean, variance, weight, *bias = (
            self.constants[n].astype(float) for n in names
        )
        gain = scale / np.sqrt(variance + attribute(norm, "epsilon", 1e-5))
        folded = (weight.T * gain).T, (sum(bias) - mean) * gain + shift
        conv.output[0] = result = norm.output[0]
        conv.input[1:] = f"{result} (folded weight)", f"{result} (folded bias)"
        self.constants |= {
            n: x.astype(FLOAT32) for n, x in zip(conv.input[1:], folded, strict=True)
        }
        return True


def is_a(node: NodeProto, kind: str) -> bool:
    return node.op_type == kind and not standard_domain(node.domain)


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def _only_selects(node: NodeProto) -> bool:
    is_nearest = is_a(node, "Resize") and attribute(node, "mode", b"nearest") == b"nearest"
    return is_nearest or (node.op_type in _SELECTING and not standard_domain(node.domain))


def _use_counts(model: ModelProto) -> Counter[str]:
    results = (value.name for graph in nested_graphs(model.graph) for value in graph.output)
    return Counter([*results, *(name for n in nested_nodes(model.graph.node) for name in n.input)])


def _split_off_constants(source: object) -> tuple[ModelProto, dict[str, Array]]:
    """Return the model in opset 13 or later without its constants, and those constants.

    Inputs with a default become constants, since weights that are fed cannot be quantized.
    """
    original, origin = parse_model(source)
    model = ModelProto()
    model.CopyFrom(original)
    embed_external_data(model, origin)
    model.ir_version = max(model.ir_version, _FIRST_IR)
    if any(e.version < _FIRST_OPSET for e in model.opset_import if not standard_domain(e.domain)):
        with blaming(f"quantizing needs opset {_FIRST_OPSET}, and converting the model failed"):
            model = onnx.version_converter.convert_version(model, _FIRST_OPSET)
    graph, nodes = model.graph, []
    constants = {tensor.name: read_tensor(tensor, None) for tensor in graph.initializer}
    for node in graph.node:
        if is_a(node, "Constant"):
            constants[node.output[0]] = read_constant(node.attribute[0], None)
        elif is_a(node, "Identity") and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        elif is_a(node, "Transpose") and node.input[0] in constants:
            axes = attribute(node, "perm", None)
            constants[node.output[0]] = constants[node.input[0]].transpose(axes)
        else:
            nodes.append(node)
    inputs = [value for value in graph.input if value.name not in constants]
    for field in "node", "input", "initializer", "value_info":
        graph.ClearField(field)
    graph.node.extend(nodes)
    graph.input.extend(inputs)
    return model, constants
