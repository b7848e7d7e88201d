"""Which tensors show what quantizing has cost, and how far they are from float32's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from weldnn.core.arrays import Array
from weldnn.core.dtype import FLOAT32
from weldnn.onnx.network import Dtypes
from weldnn.onnx.quantizer.layers import Prepared, is_a
from weldnn.onnx.read.nodes import nested_nodes

_CHOOSING = {"NonMaxSuppression", "NonZero", "TopK", "ArgMax", "ArgMin", "Compress", "Unique"}
_LEAST_MASK = 500
_MASK_GAP = 10


class Judged(NamedTuple):
    tensors: set[str]
    """The outputs, or what leads to those that join unlike things or choose, as among boxes."""
    after_choice: set[str]
    """These hold other items as soon as the choice differs, so nothing can be told from them."""


def find_judged(prepared: Prepared, dtypes: Dtypes) -> Judged:
    affected, chosen = set[str](), set[str]()
    for node in prepared.model.graph.node:
        if (reads := _reads(node)) & affected or reads & prepared.roundable:
            affected.update(node.output)
            if reads & chosen or any(part.op_type in _CHOOSING for part in nested_nodes([node])):
                chosen.update(node.output)
    outputs = [value.name for value in prepared.model.graph.output]
    pending, seen, measured = outputs.copy(), set(), set()
    while pending:
        if (name := pending.pop()) in seen or name not in affected:
            continue
        seen.add(name)
        is_whole = dtypes.get(name, FLOAT32).kind != "f"
        if name in chosen or is_whole or is_a(prepared.producers[name], "Concat"):
            pending += _reads(prepared.producers[name])
        else:
            measured.add(name)
    return Judged(measured or set(outputs), chosen)


def _reads(node: NodeProto) -> set[str]:
    """The tensors on whose values it depends, in its bodies too."""
    readers = (part for part in nested_nodes([node]) if part.op_type not in {"Shape", "Size"})
    return {name for reader in readers for name in reader.input if name}


def error(found: Sequence[Mapping[str, Any]], expected: Sequence[Mapping[str, Any]]) -> float:
    """That of the worst tensor: the norm of its differences, over the norm of its values."""
    errors = [0.0]
    for name in expected[0]:
        ours, theirs = (floats_of([run[name] for run in side]) for side in (found, expected))
        if [y.shape for y in ours] != [y.shape for y in theirs]:
            return math.inf
        y, right = (np.concatenate([[], *side], axis=None) for side in (ours, theirs))
        for part in _masks_apart(right):
            distance = np.nan_to_num(np.linalg.norm(y[part] - right[part]), nan=math.inf)
            errors.append(float(distance / (np.linalg.norm(right[part]) or 1)))
    return max(errors)


def _masks_apart(values: Array) -> list[Array]:
    """Which values to judge together. Masked ones, such as -10,000, would drown the others."""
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
