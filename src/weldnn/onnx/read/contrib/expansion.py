"""Finds ONNX Runtime's own nodes in a graph, and puts their expansions in their place."""

import inspect
from collections.abc import Callable, Collection, Sequence
from itertools import count, zip_longest

import onnx
from onnx import GraphProto, NodeProto

from weldnn.core.errors import ModelError
from weldnn.onnx.network import blaming
from weldnn.onnx.read.contrib import (  # noqa: F401  (they register)
    attention,
    decoders,
    experimental,
    low_bit,
    norms,
    products,
    quantized,
)
from weldnn.onnx.read.contrib.writer import EXPANSIONS, OPSET, Declaration, Writer
from weldnn.onnx.read.nodes import (
    attribute_value,
    check_node_count,
    label,
    nested_graphs,
    nested_nodes,
    opset_of,
    standard_domain,
)

_Expansion = Callable[..., Sequence[str]]


def expand_contrib(graph: GraphProto, opsets: dict[str, int], *, may_change: bool) -> GraphProto:
    """The graph with those nodes expanded: in place if it `may_change`, which spares a copy."""
    if not any(_expansion(node, opsets) for node in nested_nodes(graph.node)):
        return graph
    if not may_change:
        graph, original = GraphProto(), graph
        graph.CopyFrom(original)
    opsets.setdefault("", OPSET)
    read = {name for node in nested_nodes(graph.node) for name in node.input}
    read |= {value.name for inner in nested_graphs(graph) for value in inner.output}
    numbers, declarations = count(), dict[str, Declaration]()
    for inner in nested_graphs(graph):
        declarations |= _declarations(inner)
        nodes: list[NodeProto] = []
        for node in inner.node:
            if expansion := _expansion(node, opsets):
                with blaming(f"node {label(node)!r} ({node.op_type})"):
                    writer = Writer(label(node), numbers, declarations)
                    nodes += _expanded(node, expansion, read, writer)
                check_node_count(len(nodes))
            else:
                nodes.append(node)
        del inner.node[:]
        inner.node.extend(nodes)
    return graph


def _declarations(graph: GraphProto) -> dict[str, Declaration]:
    inputs = {value.name: value.type.tensor_type for value in graph.input}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            constants |= {n: entry.t for n, entry in zip(node.output, node.attribute, strict=False)}
    declarations = {name: Declaration(x.elem_type, len(x.shape.dim)) for name, x in inputs.items()}
    return declarations | {n: Declaration(x.data_type, len(x.dims)) for n, x in constants.items()}


def _expansion(node: NodeProto, opsets: dict[str, int]) -> _Expansion | None:
    domain = standard_domain(node.domain)
    if (domain, node.op_type) not in EXPANSIONS:
        return None
    with blaming(f"node {label(node)!r}"):
        is_standard = onnx.defs.has(node.op_type, opset_of(node, opsets), domain)
    return None if is_standard else EXPANSIONS[domain, node.op_type]


def _expanded(
    node: NodeProto, expansion: _Expansion, read: Collection[str], writer: Writer
) -> list[NodeProto]:
    signature = inspect.signature(expansion)
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    is_variadic = inspect.Parameter.VAR_POSITIONAL in kinds
    most = (
        len(node.input) if is_variadic else kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD) - 1
    )
    for number, name in enumerate(node.input[most:], most):
        if name:
            raise ModelError(f"weldnn does not support its input {number}, {name!r}")
    attributes = {entry.name: attribute_value(entry) for entry in node.attribute}
    arguments = signature.bind(writer, *node.input[:most], **attributes)
    results = expansion(*arguments.args, **arguments.kwargs)
    for number, (name, result) in enumerate(zip_longest(node.output, results)):
        if name and name in read:
            if not result:
                raise ModelError(f"weldnn does not support its output {number}, {name!r}")
            writer.write("Identity", [result], [name])
    return writer.nodes
