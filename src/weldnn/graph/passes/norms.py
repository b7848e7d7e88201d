"""Passes for the norms of training, which save memory traffic and stored tensors."""

from dataclasses import replace

from weldnn.core.activation import Activation
from weldnn.core.norm import has_mask
from weldnn.graph.ir import Graph, Node, Value, make_node
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.conv_backward import WeightGradient
from weldnn.graph.ops.elementwise import Elementwise, function_of
from weldnn.graph.ops.norm.backward import ActivationGradient, NormSums
from weldnn.graph.ops.norm.exchange import Exchange
from weldnn.graph.ops.norm.forward import Normalize
from weldnn.graph.ops.sweep import SweepOp
from weldnn.graph.passes.rewrite import Rewriter, rewrite
from weldnn.graph.passes.views import move_views


def fuse_norm_epilogues(graph: Graph, disabled: frozenset[str] = frozenset()) -> Graph:
    """Merge into each norm the sum and the activation after it.

    Run this before differentiating, so that the gradient needs at most a mask, and no result.
    """
    norms: dict[Value, Node] = {}
    if any(map(is_layer_norm, graph.nodes)):  # it stands between transposes
        graph = move_views(graph, toward=Normalize)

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
            norms.clear()  # moving a norm past it would reorder the backward pass's exchanges
        return node

    return rewrite(graph, rule, Normalize | Elementwise | Exchange)


def is_layer_norm(node: Node) -> bool:
    return isinstance(node.op, SweepOp) and node.op.by_pixel


def fuse_gradient_gates(graph: Graph) -> Graph:
    """Fuse each `ActivationGradient` into the `NormSums` that directly follows it."""

    def rule(new: Graph, sums: Node) -> Node | None:
        assert isinstance(sums.op, NormSums)
        gate = new.nodes[-1] if new.nodes and not sums.op.activation else None
        if not (gate and isinstance(gate.op, ActivationGradient) and sums.inputs[0] is gate.output):
            return None
        dy, mask = new.nodes.pop().inputs
        op, inputs = replace(sums.op, activation=gate.op.activation), (dy, *sums.inputs[1:], mask)
        return Node(op, inputs, (*sums.outputs, gate.output), sums.name, (gate.op.label,))

    return rewrite(graph, rule, NormSums)


def recompute_norms(graph: Graph) -> Graph:
    """Recompute a norm's result for the weight gradient that reads it, so that it is not stored.

    The norm's input is stored for its own gradient in any case. Norms that add each other's
    results, as in a residual network, are recomputed from the first on, each once.
    """
    inputs = {node.operands[1] for node in graph.nodes if isinstance(node.op, WeightGradient)}
    if not inputs:
        return graph
    kept = {*graph.outputs}
    for node in graph.nodes:
        if not isinstance(node.op, Conv | WeightGradient | Normalize):
            kept.update(node.operands)
    recomputable: dict[Value, Node] = {}  # each with the norm that makes it
    for node in graph.nodes:
        if isinstance(node.op, Normalize) and node.output not in kept:
            add = _addend(node)
            if add is None or add in recomputable or add in inputs:
                recomputable[node.output] = node
    recomputed: dict[Value | None, Value] = {}

    def rule(new: Graph, node: Node) -> Node | None:
        x, chain = node.operands[1], []
        value: Value | None = x
        while value and value in recomputable and value not in recomputed:
            chain.append(recomputable[value])
            value = _addend(chain[-1])
        for norm in reversed(chain):
            assert isinstance(norm.op, Normalize)
            op, add = replace(norm.op, leaves_mask=False), _addend(norm)
            recomputed[norm.output] = new.add(
                op, *norm.inputs[:5], recomputed.get(add, add), name=norm.name
            )
        return replace(node, inputs=(node.inputs[0], recomputed[x])) if x in recomputable else None

    return rewrite(graph, rule, WeightGradient)


def _addend(norm: Node) -> Value | None:
    """The residual that a `Normalize` adds to its result, if any."""
    return next(iter(norm.inputs[5:]), None)


def _absorb(norm: Node, node: Node, disabled: frozenset[str]) -> Node | None:
    """One node for `norm` and for `node`, which reads its result. None if they cannot be fused."""
    assert isinstance(norm.op, Normalize)
    if norm.op.activation:
        return None
    function, inputs = function_of(node), norm.inputs
    # Without a mask, the gradient computes the activation's input again, but does not add.
    if isinstance(function, Activation) and (has_mask(function) or not _addend(norm)):
        op = replace(norm.op, activation=function)
        return None if "fuse_activation" in disabled else make_node(op, *inputs, name=norm.name)
    if function != "add" or _addend(norm) or "fuse_add" in disabled:
        return None
    (other,) = (value for value in node.operands if value is not norm.output)
    fits = other.shape == norm.output.shape
    return make_node(norm.op, *inputs[:5], other, name=norm.name) if fits else None
