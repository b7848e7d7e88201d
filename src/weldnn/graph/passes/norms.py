"""Rewrites around training batch norms, which spare trips to memory and what is kept there."""

from dataclasses import replace

from weldnn.core.activation import Activation
from weldnn.core.norm import MASKED_ACTIVATIONS
from weldnn.graph.ir import Graph, Node, Value, make_node
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.conv_backward import WeightGradient
from weldnn.graph.ops.elementwise import Elementwise, function_of
from weldnn.graph.ops.norm.backward import Gate, NormSums
from weldnn.graph.ops.norm.exchange import Exchange
from weldnn.graph.ops.norm.forward import Normalize
from weldnn.graph.passes.rewrite import Rewriter, rewrite


def fuse_norm_epilogues(graph: Graph, disabled: frozenset[str] = frozenset()) -> Graph:
    """Merge into each norm the sum and the activation after it.

    Run this before differentiating, so that the gradient needs a mask and not the result.
    """
    norms: dict[Value, Node] = {}

    def rule(new: Rewriter, node: Node) -> Node:
        for value in node.operands:
            norm = norms.get(value)
            if merged := norm and new.original.uses[value] == 1 and _absorb(norm, node, disabled):
                outputs = (node.output, *merged.outputs[1:])
                node = replace(merged, outputs=outputs, fused=(*norm.fused, node.op.label))
                break
        if isinstance(node.op, Normalize):
            norms[node.output] = node
        elif isinstance(node.op, Exchange):
            norms.clear()  # past this, their gradients' exchanges would leave eager mode's order
        return node

    return rewrite(graph, rule, Normalize | Elementwise | Exchange)


def gate_while_summing(graph: Graph) -> Graph:
    """Let the sums of a norm's gradient do the work of the gate just before them."""

    def rule(new: Graph, sums: Node) -> Node | None:
        assert isinstance(sums.op, NormSums)
        gate = new.nodes[-1] if new.nodes and not sums.op.activation else None
        if not (gate and isinstance(gate.op, Gate) and sums.inputs[0] is gate.output):
            return None
        dy, mask = new.nodes.pop().inputs
        op, inputs = replace(sums.op, activation=gate.op.activation), (dy, *sums.inputs[1:], mask)
        return Node(op, inputs, (*sums.outputs, gate.output), sums.name, ("gate",))

    return rewrite(graph, rule, NormSums)


def recompute_norms(graph: Graph) -> Graph:
    """Normalize a weight gradient's input again, since the norm's own input is kept anyway.

    A residual sum is redone from the start of its chain, once for all the links.
    """
    inputs = {node.operands[1] for node in graph.nodes if isinstance(node.op, WeightGradient)}
    if not inputs:
        return graph
    kept = {*graph.outputs}
    for node in graph.nodes:
        if not isinstance(node.op, Conv | WeightGradient | Normalize):
            kept.update(node.operands)
    spare: dict[Value, Node] = {}  # results that need not be kept, with the norms that make them
    for node in graph.nodes:
        if isinstance(node.op, Normalize) and node.output not in kept:
            add = _addend(node)
            if add is None or add in spare or add in inputs:
                spare[node.output] = node
    again: dict[Value | None, Value] = {}

    def rule(new: Graph, node: Node) -> Node | None:
        x, chain = node.operands[1], []
        value: Value | None = x
        while value and value in spare and value not in again:
            chain.append(spare[value])
            value = _addend(chain[-1])
        for norm in reversed(chain):
            assert isinstance(norm.op, Normalize)
            op, add = replace(norm.op, leaves_mask=False), _addend(norm)
            again[norm.output] = new.add(op, *norm.inputs[:5], again.get(add, add), name=norm.name)
        return replace(node, inputs=(node.inputs[0], again[x])) if x in spare else None

    return rewrite(graph, rule, WeightGradient)


def _addend(norm: Node) -> Value | None:
    return (*norm.inputs, None)[5]


def _absorb(norm: Node, node: Node, disabled: frozenset[str]) -> Node | None:
    assert isinstance(norm.op, Normalize)
    if norm.op.activation:
        return None
    function, inputs = function_of(node), norm.inputs
    if isinstance(function, Activation) and function.name in MASKED_ACTIVATIONS:
        op = replace(norm.op, activation=function)
        return None if "fuse_activation" in disabled else make_node(op, *inputs, name=norm.name)
    if function != "add" or _addend(norm) or "fuse_add" in disabled:
        return None
    (other,) = (value for value in node.operands if value is not norm.output)
    fits = other.shape == norm.output.shape
    return make_node(norm.op, *inputs[:5], other, name=norm.name) if fits else None
