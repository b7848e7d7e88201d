"""Merges into each training batch norm the sum and the activation after it."""

from dataclasses import replace

from weldnn.core.activation import Activation
from weldnn.core.norm import MASKED_ACTIVATIONS
from weldnn.graph.ir import Graph, Node, Value, make_node
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.norm import Normalize
from weldnn.graph.passes.tidy import drop_unused


def fuse_norm_epilogues(graph: Graph, disabled: frozenset[str] = frozenset()) -> Graph:
    """Run this before differentiating, so that the gradient needs a mask and not the result."""
    uses, nodes = graph.use_counts(), []
    norms: dict[Value, Node] = {}
    for node in graph.nodes:
        for value in node.operands:
            norm = norms.get(value)
            if merged := norm and uses[value] == 1 and _absorb(norm, node, disabled):
                outputs = (node.output, *merged.outputs[1:])
                node = replace(merged, outputs=outputs, fused=(*norm.fused, node.op.label))
                break
        if isinstance(node.op, Normalize):
            norms[node.output] = node
        nodes.append(node)
    return drop_unused(graph.with_nodes(nodes))


def _absorb(norm: Node, node: Node, disabled: frozenset[str]) -> Node | None:
    assert isinstance(norm.op, Normalize)
    if norm.op.activation or not isinstance(node.op, Elementwise):
        return None
    function, inputs = node.op.function, (*norm.inputs, None)[:6]
    if isinstance(function, Activation) and function.name in MASKED_ACTIVATIONS:
        op = replace(norm.op, activation=function)
        return None if "fuse_activation" in disabled else make_node(op, *inputs, name=norm.name)
    if function != "add" or inputs[5] or "fuse_add" in disabled:
        return None
    (other,) = (value for value in node.operands if value is not norm.output)
    fits = other.shape == norm.output.shape
    return make_node(norm.op, *inputs[:5], other, name=norm.name) if fits else None
