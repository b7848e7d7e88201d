"""Removes the nodes that need not run: the unused, and those of constants alone."""

from functools import partial

import numpy as np

from weldnn.core.arrays import Array
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.lowering import Lowering


def drop_unused(graph: Graph) -> Graph:
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.operands)
            kept.append(node)
    return graph.with_nodes(kept[::-1])


def fold_constants(graph: Graph, plan: Lowering) -> Graph:
    folded: dict[Value, Value] = {}
    kept = []
    for node in graph.nodes:
        if folded and not folded.keys().isdisjoint(node.inputs):
            inputs = tuple(value and folded.get(value, value) for value in node.inputs)
            node = Node(node.op, inputs, node.outputs, node.name, node.fused)
        if [value for value in node.inputs if value and value.data is None]:
            kept.append(node)
            continue
        arrays = [value.data if value else None for value in node.inputs]
        results = plan.derive(node.op, arrays, partial(_evaluate, node, arrays))
        for value, data in zip(node.outputs, results, strict=True):
            folded[value] = Value(value.shape, value.name, data, value.dtype)
    return Graph(graph.inputs, kept, [folded.get(value, value) for value in graph.outputs])


def _evaluate(node: Node, arrays: list[Array | None]) -> list[Array]:
    results = zip(node.op.evaluate(*arrays), node.outputs, strict=True)
    with np.errstate(over="ignore"):
        return [np.asarray(result, value.dtype) for result, value in results]
