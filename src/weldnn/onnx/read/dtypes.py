"""Infers element types from the operators' schemas. Some tensors' types stay unknown."""

import re
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx

from weldnn.api.model.signature import TensorInfo
from weldnn.core.errors import ModelError
from weldnn.onnx.network import Dtypes, Network, Operation, blaming, with_branches
from weldnn.onnx.read.tensors import describe, element_type

_WITH_DTYPE = {
    *("Bernoulli", "EyeLike"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}
_LIKE_FIRST_INPUT = {
    *("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceErase", "SplitToSequence"),
    *("DictVectorizer", "Optional", "OptionalGetElement"),
}


class _Parameter(NamedTuple):
    """An input or output in an operator's schema."""

    variable: str
    """Its type variable, which others of the same type share. Empty if it constrains nothing."""
    allowed: frozenset[np.dtype[Any]]


def infer_dtypes(network: Network) -> Dtypes:
    """Raises ModelError for an input of a type that its operator does not take."""
    dtypes = {n: x.dtype for n, x in network.constants.items() if isinstance(x, np.ndarray)}
    for info in (*network.inputs, *network.overridable):
        dtype = declared_dtype(info)
        if dtype is not None and dtypes.setdefault(info.name, dtype) != dtype:
            raise ModelError(f"input {info.name!r} is {dtype}, but its default is not")
    for operation in with_branches(network.operations):
        with blaming(operation):
            found = output_dtypes(operation, dtypes)
        named = zip(operation.outputs, found, strict=False)
        dtypes |= {name: dtype for name, dtype in named if name and dtype is not None}
    return dtypes


def declared_dtype(info: TensorInfo) -> np.dtype[Any] | None:
    """The declared element type of a tensor, or of the tensors in a list, optional or map."""
    if info.dtype is not None:
        return info.dtype
    found = re.fullmatch(r"(?:optional\(|seq\(|map\(\w+,)+(tensor\(\w+\))\)+", info.type)
    return _dtypes_by_name().get(found[1]) if found else None


def body_of(operation: Operation) -> onnx.GraphProto:
    node = onnx.NodeProto.FromString(operation.encoded)
    return next((entry.g for entry in node.attribute if entry.name == "body"), onnx.GraphProto())


def output_dtypes(operation: Operation, dtypes: Dtypes) -> list[np.dtype[Any] | None]:
    """For each output, its type or None. `dtypes` has those of the inputs, as far as known."""
    if operation.branches:
        return []
    if "body" in operation.attributes:  # the first output of a Loop's body is its condition
        declared = body_of(operation).output[operation.type == "Loop" :]
        return [declared_dtype(describe(value)) for value in declared]
    if operation.type in _LIKE_FIRST_INPUT:
        return [dtypes.get(name) for name in operation.inputs[:1]]
    if operation.type == "SequenceInsert":
        return [dtypes.get(operation.inputs[1])]
    if operation.type in {"BitCast", "Cast"}:
        return [element_type(operation.attributes["to"])]
    if operation.type in {"QuantizeLinear", "DequantizeLinear"}:
        if code := operation.attributes.get("output_dtype"):
            return [element_type(code)]
        if operation.type == "DequantizeLinear":
            return [dtypes.get(operation.inputs[1])]
        if not any(operation.inputs[2:]):
            return [np.dtype(np.uint8)]
    if operation.type in {"BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"}:
        return [element_type(operation.attributes.get("output_datatype", onnx.TensorProto.FLOAT))]
    if operation.type == "Multinomial":
        return [element_type(operation.attributes.get("dtype", onnx.TensorProto.INT32))]
    if operation.type in _WITH_DTYPE:
        like = dtypes.get(operation.inputs[0]) if operation.inputs else np.dtype(np.float32)
        return [element_type(code) if (code := operation.attributes.get("dtype")) else like]
    inputs, outputs = _parameters(operation.type, operation.opset, operation.domain)
    bound: Dtypes = {}
    for name, formal in _paired(operation.inputs, inputs):
        if name in dtypes and formal.variable:
            dtype = dtypes[name]
            if dtype not in formal.allowed:
                raise ModelError(f"it does not take {dtype} for {name!r}")
            if bound.setdefault(formal.variable, dtype) != dtype:
                raise ModelError(f"{name!r} must be {bound[formal.variable]} too, but is {dtype}")
    if operation.type == "LinearAttention" and "T" in bound:  # without a past, its state is a T
        bound.setdefault("S", bound["T"])
    if operation.type == "LayerNormalization":  # the type of its statistics
        bound["U"] = element_type(operation.attributes.get("stash_type", onnx.TensorProto.FLOAT))
    return [
        next(iter(formal.allowed)) if len(formal.allowed) == 1 else bound.get(formal.variable)
        for _, formal in _paired(operation.outputs, outputs)
    ]


def _paired(names: tuple[str, ...], parameters: list[_Parameter]) -> list[tuple[str, _Parameter]]:
    """Pair each tensor's name with its parameter. The last parameter may be variadic."""
    return list(zip(names, parameters + parameters[-1:] * len(names), strict=False))


@cache
def _parameters(kind: str, opset: int, domain: str) -> tuple[list[_Parameter], list[_Parameter]]:
    def parameter(formal: Any) -> _Parameter:
        allowed = frozenset(_dtypes_by_name()[t] for t in formal.types if t in _dtypes_by_name())
        is_plain = formal.is_homogeneous and (len(allowed) > 1 or len(formal.types) == len(allowed))
        return _Parameter(formal.type_str, allowed) if is_plain else _Parameter("", frozenset())

    schema = onnx.defs.get_schema(kind, opset, domain)
    return [*map(parameter, schema.inputs)], [*map(parameter, schema.outputs)]


@cache
def _dtypes_by_name() -> Dtypes:
    codes = onnx.TensorProto.DataType.items()
    return {f"tensor({name.lower()})": element_type(code) for name, code in codes if code}
