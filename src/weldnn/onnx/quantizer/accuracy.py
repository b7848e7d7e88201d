"""Chooses the tensors on which to measure a quantized model's error, and measures it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from weldnn.core.arrays import Array
from weldnn.core.dtype import FLOAT32
from weldnn.onnx.network import Dtypes
from weldnn.onnx.quantizer.layers import FloatModel, is_a
from weldnn.onnx.read.nodes import nested_nodes

_CHOOSING = {"NonMaxSuppression", "NonZero", "TopK", "ArgMax", "ArgMin", "Compress", "Unique"}
_LEAST_MASK = 500
_MASK_GAP = 10


class Measured(NamedTuple):
    tensors: set[str]
    """The outputs. One from a Concat or a choice, such as TopK, is replaced by its inputs."""
    after_choice: set[str]
    """The tensors that depend on a choice. They cannot be compared, since the choice may differ."""


def find_measured(float_model: FloatModel, dtypes: Dtypes) -> Measured:
    affected, chosen = set[str](), set[str]()
    for node in float_model.model.graph.node:
        if (reads := _reads(node)) & affected or reads & float_model.layer_sources:
            affected.update(node.output)
            if reads & chosen or any(part.op_type in _CHOOSING for part in nested_nodes([node])):
                chosen.update(node.output)
    outputs = [value.name for value in float_model.model.graph.output]
    pending, seen, measured = outputs.copy(), set(), set()
    while pending:
        if (name := pending.pop()) in seen or name not in affected:
            continue
        seen.add(name)
        is_integer = dtypes.get(name, FLOAT32).kind != "f"
        if name in chosen or is_integer or is_a(float_model.producers[name], "Concat"):
            pending += _reads(float_model.producers[name])
        else:
            measured.add(name)
    return Measured(measured or set(outputs), chosen)


def _reads(node: NodeProto) -> set[str]:
    """The tensors whose values a node or its subgraphs read."""
    readers = (part for part in nested_nodes([node]) if part.op_type not in {"Shape", "Size"})
    return {name for reader in readers for name in reader.input if name}


def error(found: Sequence[Mapping[str, Any]], expected: Sequence[Mapping[str, Any]]) -> float:
    """The largest relative error of any tensor: the norm of its differences over its own norm."""
    errors = [0.0]
    for name in expected[0]:
        ours, theirs = (floats_of([run[name] for run in side]) for side in (found, expected))
        if [y.shape for y in ours] != [y.shape for y in theirs]:
            return math.inf
        y, right = (np.concatenate([[], *side], axis=None) for side in (ours, theirs))
        for part in _groups(right):
            distance = np.nan_to_num(np.linalg.norm(y[part] - right[part]), nan=math.inf)
            errors.append(float(distance / (np.linalg.norm(right[part]) or 1)))
    return max(errors)


def _groups(values: Array) -> list[Array]:
    """Split the values into groups to measure apart. Masks such as -10,000 would hide errors."""
    finite, sizes = np.isfinite(values), abs(values)
    small = sizes < _LEAST_MASK
    large = finite & ~small
    has_gap = 0 < _MASK_GAP * sizes[small].max(initial=0) < sizes[large].min(initial=math.inf)
    return [small, large] if has_gap else [finite]


def floats_of(value: Any) -> list[Array]:
    """The arrays of floats in a tensor, a sequence or a map."""
    if isinstance(value, Mapping):
        value = [*value.values()]
    if isinstance(value, list):
        return [array for part in value for array in floats_of(part)]
    array = np.asarray(value)
    return [array] if array.dtype.kind == "f" else []
