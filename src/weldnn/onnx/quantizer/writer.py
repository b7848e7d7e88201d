"""Writes a model in which some layers read dequantized bytes."""

from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper

from weldnn.core.arrays import Array
from weldnn.core.dtype import FLOAT32, INT8, INT32
from weldnn.onnx.quantizer.calibration import Calibration, Range
from weldnn.onnx.quantizer.layers import FloatModel, Layer, attribute

_MOST_BIAS_STEPS = 2**22
_LEAST_SCALE = 2.0**-60


def write_qdq(
    float_model: FloatModel,
    calibration: Calibration,
    after_choice: set[str],
    chosen: Collection[Layer],
) -> ModelProto:
    """Return the model with the `chosen` layers quantized.

    Every reader of a rounded tensor takes the rounded one, so that few are stored twice. The
    exceptions are layers that stay in float32, and nodes that read a tensor in `after_choice`.
    """
    writer = _Writer({*float_model.producers, *float_model.constants})
    layers = {layer.node.output[0]: layer for layer in float_model.layers}
    sources = {layer.sources[0]: calibration.sources[layer] for layer in chosen}
    ranges = {name: calibration.ranges[name] for name in sources.values()}
    ranges |= {x: ranges[source] for x, source in sources.items()}
    for original in float_model.model.graph.node:
        node, layer = NodeProto(), layers.get(next(iter(original.output), ""))
        node.CopyFrom(original)
        if layer in chosen if layer else after_choice.isdisjoint(node.input):
            node.input[:] = [writer.rounded(x, ranges[x]) if x in ranges else x for x in node.input]
        if layer and layer in chosen:
            scale = ranges[layer.sources[0]].scale
            parameters = writer.parameters(layer, scale, calibration.means.get(layer))
            node.input[1 : 1 + len(parameters)] = parameters
        writer.nodes.append(node)
    return float_model.assembled(writer.nodes, writer.constants)


class _Writer:
    def __init__(self, taken: Collection[str]) -> None:
        self._taken = taken
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, Array] = {}

    def rounded(self, x: str, bounds: Range) -> str:
        if self._name(x, "scale") not in self.constants:
            coding = self._constants(x, scale=bounds.scale, zero=bounds.zero)
            codes = self._node("QuantizeLinear", [x, *coding], self._name(x, "codes"))
            self._node("DequantizeLinear", [codes, *coding], self._name(x, "rounded"))
        return self._name(x, "rounded")

    def parameters(self, layer: Layer, input_scale: np.float32, means: Array | None) -> list[str]:
        """Add a layer's int8 weights, scaled by output, and its int32 bias. Returns their names."""
        axis, bias, name = layer.output_axis, layer.bias, layer.node.output[0]
        filters = np.moveaxis(layer.weight, axis, 0)
        rows = filters.reshape(len(filters), -1)
        scale = np.maximum(abs(rows).max(axis=1) / 127, _LEAST_SCALE)
        if bias is not None:  # widen the scale until the bias fits
            scale = np.maximum(scale, abs(bias) / input_scale / _MOST_BIAS_STEPS)
        codes = np.rint(rows / scale[:, None])
        weight = np.moveaxis(codes.reshape(filters.shape), 0, axis).astype(INT8)
        names = [self._dequantized(f"{name} weight", weight, scale, axis)]
        if bias is not None:
            if means is not None:
                bias = bias - _mean_error(layer, codes * scale[:, None] - rows, means)
            step = scale * input_scale
            steps = np.rint(bias / step).astype(INT32)
            names.append(self._dequantized(f"{name} bias", steps, step, 0))
        return names

    def _dequantized(self, name: str, codes: Array, scale: Array, axis: int) -> str:
        zero = np.zeros(scale.shape, codes.dtype)
        inputs = self._constants(name, codes=codes, scale=scale.astype(FLOAT32), zero=zero)
        return self._node("DequantizeLinear", inputs, self._name(name, "rounded"), axis=axis)

    def _constants(self, owner: str, **arrays: Any) -> list[str]:
        named = {self._name(owner, role): np.asarray(array) for role, array in arrays.items()}
        self.constants |= named
        return [*named]

    def _name(self, owner: str, role: str) -> str:
        name = f"{owner} ({role})"
        while name in self._taken:  # as in a file that is partly quantized
            name += "'"
        return name

    def _node(self, kind: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [output], output, **attributes))
        return output


def _mean_error(layer: Layer, errors: Array, means: Array) -> Array:
    """What the weights' rounding adds to each output on average.

    After Nagel et al., "Data-Free Quantization Through Weight Equalization and Bias
    Correction" (2019).
    """
    groups = attribute(layer.node, "group", 1)
    by_channel = errors.reshape(groups, len(errors) // groups, len(means) // groups, -1).sum(-1)
    return np.asarray(by_channel @ means.reshape(groups, -1, 1)).ravel()
