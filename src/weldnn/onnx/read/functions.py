"""Inlines the functions that a model defines."""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from itertools import count

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

from weldnn.core.errors import ModelError
from weldnn.onnx.network import blaming
from weldnn.onnx.read.nodes import (
    OWN_OPSET,
    check_node_count,
    nested_graphs,
    nested_nodes,
    rename,
    standard_domain,
)

_Key = tuple[str, str, str]


def inline_functions(model: ModelProto, opsets: dict[str, int]) -> GraphProto:
    """Return the graph with every call inlined.

    onnx's own inliner drops default attributes, and skips functions of older opsets.
    """
    if not model.functions:
        return model.graph
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    _check_size(model.graph, functions)
    whole, numbers = GraphProto(), count()
    whole.CopyFrom(model.graph)
    with blaming("the model's functions"):
        for graph in nested_graphs(whole):  # it also visits the subgraphs that inlining adds
            pending, nodes = [*reversed(graph.node)], []
            while pending:
                node = pending.pop()
                check_node_count(number := next(numbers))  # an attribute may bring more calls
                if function := functions.get(_callee(node)):
                    pending += reversed(_body(function, node, f" in call {number}", opsets))
                else:
                    nodes.append(node)
            del graph.node[:]
            graph.node.extend(nodes)
    return whole


def _body(
    function: FunctionProto, call: NodeProto, suffix: str, opsets: dict[str, int]
) -> list[NodeProto]:
    """A function's nodes for one call. Its local tensors get `suffix` added to their names."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise ModelError(f"a call of {function.name!r} has more inputs or outputs than it")
    body = GraphProto(node=function.node)
    names = dict.fromkeys(["", *function.input], "") | dict(
        zip(function.input, call.input, strict=False)
    )
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and names.setdefault(formal, actual) != actual:  # an input, or returned twice
            names[f"{actual} as a copy"] = actual
            body.node.add(op_type="Identity", input=[formal], output=[f"{actual} as a copy"])
    rename(body, lambda name: names.get(name, name + suffix))
    versions = {standard_domain(entry.domain): entry.version for entry in function.opset_import}
    given = {entry.name: entry for entry in (*function.attribute_proto, *call.attribute)}
    for node in list(nested_nodes(body.node)):
        domain = standard_domain(node.domain)
        if domain in versions and versions[domain] != opsets[domain]:
            node.metadata_props.add(key=OWN_OPSET, value=str(versions[domain]))
        for index, entry in reversed(list(enumerate(node.attribute))):
            if entry.ref_attr_name in given:
                name = entry.name
                entry.CopyFrom(given[entry.ref_attr_name])
                entry.name = name
            elif entry.ref_attr_name:
                del node.attribute[index]
    return list(body.node)


def _check_size(graph: GraphProto, functions: dict[_Key, FunctionProto]) -> None:
    """Refuse recursion, and too many nodes: a few nested calls can expand to billions."""
    calls = {key: _calls(function.node) for key, function in functions.items()}
    try:
        order = list(TopologicalSorter(calls).static_order())
    except CycleError as error:
        raise ModelError(f"the function {error.args[1][0][1]!r} calls itself") from None
    sizes: dict[_Key, int] = {}
    for function in order:
        sizes[function] = 1 + sum(sizes[callee] for callee in calls.get(function, ()))
    check_node_count(sum(sizes.get(callee, 1) for callee in _calls(graph.node)))


def _callee(node: NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _calls(nodes: Iterable[NodeProto]) -> list[_Key]:
    return [*map(_callee, nested_nodes(nodes))]
