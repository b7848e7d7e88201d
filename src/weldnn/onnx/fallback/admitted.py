"""The forms of operators that may run through `onnx.reference`, which gets many others wrong.

The tests read this table. They compare each version, type and attribute in it with ONNX Runtime,
and fail on any that they have no example of.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, NodeProto

from weldnn.core.arrays import Array
from weldnn.core.concurrency.imports import import_whole
from weldnn.core.dtype import FLOAT32, FLOATS, HALVES, INT32, INT64, INTEGERS, UINT8, DType
from weldnn.core.errors import ModelError
from weldnn.onnx.fallback.stand_ins import with_stand_ins
from weldnn.onnx.network import Operation
from weldnn.onnx.read.tensors import element_type


class Forms(NamedTuple):
    """The forms of one operator that may go through `onnx.reference`."""

    versions: Collection[int]
    """The `since_version` of each schema."""
    types: frozenset[DType]
    """The element types that its inputs may have."""
    attributes: Mapping[str, Collection[Any] | None] = {}
    """Each with the values that it may take, or None for any value."""


def _types(*names: str) -> frozenset[DType]:
    return frozenset(element_type(onnx.TensorProto.DataType.Value(name)) for name in names)


_REAL, _NARROW_REAL, _INDICES = FLOATS | HALVES, HALVES | {FLOAT32}, frozenset({INT32, INT64})
_ORDINARY = _REAL | INTEGERS | _types("BOOL", "COMPLEX64", "COMPLEX128", "STRING")
_TINY = _types(
    *("FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT8E8M0"),
    *("FLOAT4E2M1", "INT4", "UINT4"),
)
_FLAG = (0, 1)
_WINDOW = {"output_datatype": None, "periodic": _FLAG}
_PACKING = dict.fromkeys(("axis", "bits", "group_size", "radix"))
_GGUF_FORMATS = """q1_0 q2_0 q4_0 q4_1 q5_0 q5_1 q8_0 q8_1 q2_k q3_k q4_k q5_k q6_k q8_k tq1_0 tq2_0
    iq1_m iq1_s iq2_s iq2_xs iq2_xxs iq3_s iq3_xxs iq4_nl iq4_xs mxfp4 nvfp4"""

ADMITTED: dict[str, Forms] = {
    "BlackmanWindow": Forms([17], _INDICES, _WINDOW),
    "CausalConvWithState": Forms(
        [27, 29], _NARROW_REAL, {"activation": ("none", "silu", "swish"), "dilation": None}
    ),
    "CenterCropPad": Forms([18], _ORDINARY, {"axes": None}),
    "CumProd": Forms(
        [26],
        _REAL | _INDICES | _types("UINT32", "UINT64"),
        {"exclusive": _FLAG, "reverse": _FLAG},
    ),
    "DequantizePacked": Forms(
        [29],
        frozenset({UINT8}),
        {
            "format": [f"gguf:{name}" for name in _GGUF_FORMATS.split()],
            "output_dtype": None,
            "shape": None,
        },
    ),
    "Det": Forms([11, 22], _REAL),
    "Expm1": Forms([29], _REAL),
    "GeGLU": Forms([29], _REAL, {"approximate": ("none", "tanh")}),
    "GroupedMatMul": Forms([29], _REAL | _INDICES, {"transB": None}),
    "HammingWindow": Forms([17, 29], _INDICES, _WINDOW | {"alpha": None, "beta": None}),
    "HannWindow": Forms([17], _INDICES, _WINDOW),
    "LinearAttention": Forms(
        [27, 29],
        _NARROW_REAL,
        {"update_rule": ("delta", "gated", "gated_delta", "linear")}
        | dict.fromkeys(("chunk_size", "kv_num_heads", "q_num_heads", "scale", "v_num_heads")),
    ),
    "Log1p": Forms([29], _REAL),
    "LogCumSumExp": Forms([29], _REAL, {"axis": None}),
    "MelWeightMatrix": Forms([17], _REAL | _INDICES, {"output_datatype": None}),
    "Pack": Forms([29], frozenset({UINT8}), _PACKING | {"output_type": (2, 12)}),
    "ReverseSequence": Forms([10, 28], _ORDINARY, {"batch_axis": _FLAG, "time_axis": _FLAG}),
    "RotaryEmbedding": Forms(
        [23],
        _NARROW_REAL | {INT64},
        {"interleaved": _FLAG, "num_heads": None, "rotary_embedding_dim": None},
    ),
    "SwiGLU": Forms([28], _REAL, {"alpha": None}),
    "TensorScatter": Forms([24], _ORDINARY | _TINY, {"axis": None, "mode": ("circular", "linear")}),
    "Unique": Forms([11, 28], _ORDINARY, {"axis": None, "sorted": _FLAG}),
    "Unpack": Forms([29], _types("UINT8", "UINT32", "INT64"), _PACKING),
}

_UNTESTED = "has no kernel, and onnx.reference is not tested on it"


class Reference:
    """One node through `onnx.reference`. It refuses any form that is not in the table."""

    def __init__(self, operation: Operation) -> None:
        self._operation, self._forms = operation, ADMITTED[operation.type]
        schema = onnx.defs.get_schema(operation.type, operation.opset, operation.domain)
        if schema.since_version not in self._forms.versions:
            raise ModelError(f"its form of opset {schema.since_version} {_UNTESTED}")
        for name, value in operation.attributes.items():
            allowed = self._forms.attributes.get(name, ())
            if allowed is not None and value not in allowed:
                raise ModelError(f"{name}={value!r} {_UNTESTED}")
        # Rename the tensors, since the evaluator mishandles empty and repeated names.
        node = NodeProto.FromString(operation.encoded)
        node.input[:] = [name and f"input {i}" for i, name in enumerate(operation.inputs)]
        node.output[:] = [f"output {i}" for i in range(len(operation.outputs))]
        self._inputs, self._outputs = [*node.input], [*node.output]
        evaluator = import_whole("onnx.reference").ReferenceEvaluator  # it is slow to import
        self._evaluator = evaluator(GraphProto(node=[node]), {"": operation.opset})

    def __call__(self, *inputs: Array | None) -> list[Array]:
        for x in inputs:
            if x is not None and x.dtype not in self._forms.types:
                raise ModelError(f"{x.dtype} {_UNTESTED}")
        return with_stand_ins(self._operation, self._evaluate, *inputs)

    def _evaluate(self, *inputs: Array | None) -> list[Array]:
        feeds = {name: x for name, x in zip(self._inputs, inputs, strict=True) if name}
        return [*map(np.asarray, self._evaluator.run(self._outputs, feeds))]
