"""Puts a model's own functions in the place of their calls."""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

from onnx import ModelProto, NodeProto

from weldnn.core.errors import ModelError
from weldnn.onnx.network import blaming
from weldnn.onnx.nodes import check_node_count, nested_nodes


def inline_functions(model: ModelProto) -> ModelProto:
    """Calls are counted first, since a few nested ones can stand for billions of nodes."""
    if not model.functions:
        return model
    from onnx.inliner import inline_local_functions

    calls = {(f.domain, f.name, f.overload): _calls(f.node) for f in model.functions}
    try:
        order = list(TopologicalSorter(calls).static_order())
    except CycleError as error:
        raise ModelError(f"the function {error.args[1][0][1]!r} calls itself") from None
    sizes: dict[tuple[str, str, str], int] = {}
    for function in order:
        sizes[function] = 1 + sum(sizes[callee] for callee in calls.get(function, ()))
    check_node_count(sum(sizes.get(callee, 1) for callee in _calls(model.graph.node)))
    with blaming("the model's functions"):
        return inline_local_functions(model)


def _calls(nodes: Iterable[NodeProto]) -> list[tuple[str, str, str]]:
    return [(node.domain, node.op_type, node.overload) for node in nested_nodes(nodes)]
