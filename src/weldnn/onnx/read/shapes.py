"""Completes the shapes that a file declares for its outputs, as ONNX Runtime does."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import FunctionProto, GraphProto, NodeProto, ValueInfoProto, helper

from weldnn.api.model.signature import TensorInfo
from weldnn.core.arrays import Shape
from weldnn.onnx.network import Network, Operation
from weldnn.onnx.read.nodes import opset_imports
from weldnn.onnx.read.tensors import declare, describe

_MOST_SHAPE_ELEMENTS = 64
"""A larger constant is no shape, so inference needs only its type and its sizes."""
_INVENTED_NAME = re.compile(r"unk__\d+")
_OWN_DOMAIN = "weldnn"


def inferred_outputs(network: Network, known_shapes: Mapping[str, Shape]) -> list[TensorInfo]:
    """Return the outputs with every size that follows from the inputs.

    `known_shapes` come from translating the network, which also finds sizes that it computes.
    """
    found = {info.name: info for info in network.outputs}
    if not all(info.is_fixed for info in found.values()):
        found |= {info.name: info for info in _by_schemas(network)}
    if not all(info.is_fixed or found[info.name].is_fixed for info in network.outputs):
        found |= {
            info.name: replace(info, shape=list(known_shapes[info.name]), has_rank=True)
            for info in network.outputs
            if info.name in known_shapes
        }
    return [_merged(info, found[info.name]) for info in network.outputs]


def _merged(declared: TensorInfo, inferred: TensorInfo) -> TensorInfo:
    """Merge shapes: a number beats a name, the declared name wins, and a conflict is None."""
    if not inferred.has_rank or declared.type.startswith(("seq", "optional", "map")):
        return declared
    if not declared.has_rank:
        return inferred
    if len(declared.shape) != len(inferred.shape):
        return replace(declared, shape=[], has_rank=False)
    shape: list[int | str | None] = []
    for sizes in zip(declared.shape, inferred.shape, strict=True):
        numbers = {size for size in sizes if isinstance(size, int)}
        shape.append(None if len(numbers) > 1 else min(numbers, default=sizes[0] or sizes[1]))
    return replace(declared, shape=shape)


def _by_schemas(network: Network) -> list[TensorInfo]:
    """The outputs as the onnx package infers them, from a copy of the model without weights."""
    inputs = [*network.inputs, *network.overridable]
    known = {size for info in inputs for size in info.shape}
    model = helper.make_model(GraphProto(), opset_imports=opset_imports(network.opsets))
    model.opset_import.add(domain=_OWN_DOMAIN, version=1)
    graph, functions = model.graph, list[FunctionProto]()
    for name in network.constants.keys() - {info.name for info in inputs}:
        if isinstance(array := network.constants[name], np.ndarray):
            if array.size <= _MOST_SHAPE_ELEMENTS and array.dtype.kind in "biuf":
                graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            else:
                inputs.append(TensorInfo(name, list(array.shape), dtype=array.dtype))
    for info in inputs:
        if info.dtype is not None:
            graph.input.append(
                declare(info.name, info.dtype, info.shape if info.has_rank else None)
            )
    graph.node.extend(
        _node(operation, network.opsets, functions) for operation in network.operations
    )
    graph.output.extend(ValueInfoProto(name=info.name) for info in network.outputs)
    model.functions.extend(functions)
    try:
        graph = onnx.shape_inference.infer_shapes(model).graph
    except Exception:  # noqa: BLE001  (if the model is at fault, a run reports it)
        return []

    def is_invented(size: int | str | None) -> bool:
        return isinstance(size, str) and size not in known and bool(_INVENTED_NAME.fullmatch(size))

    return [
        replace(info, shape=[None if is_invented(size) else size for size in info.shape])
        for info in map(describe, graph.output)
    ]


def _node(
    operation: Operation, opsets: dict[str, int], functions: list[FunctionProto]
) -> NodeProto:
    """An operation as a NodeProto. One of another opset is wrapped in a function of that opset."""
    outputs = [name for name in operation.outputs if name]
    if operation.branches:
        results = [ValueInfoProto(name=name) for name in outputs]
        otherwise, then = (
            GraphProto(node=[_node(inner, opsets, functions) for inner in branch], output=results)
            for branch in operation.branches
        )
        return helper.make_node(
            "If", operation.inputs, outputs, then_branch=then, else_branch=otherwise
        )
    node: NodeProto = NodeProto.FromString(operation.encoded)
    if operation.opset == opsets.get(operation.domain):
        return node
    name, own = str(len(functions)), opset_imports({operation.domain: operation.opset})
    functions.append(helper.make_function(_OWN_DOMAIN, name, operation.reads, outputs, [node], own))
    return helper.make_node(name, operation.reads, outputs, domain=_OWN_DOMAIN)
