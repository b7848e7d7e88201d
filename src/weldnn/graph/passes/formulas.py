"""Turns what is left of pointwise work into as few passes over memory as possible."""

from dataclasses import replace

from weldnn.core.expression import Expression, Operand, interpret, substitute
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.ops.elementwise import NORMALIZE, BatchNorm, Elementwise, per_channel

_MOST_TERMS = 24  # bounds both the registers that a formula needs and its compile time


def spell_out_norms(graph: Graph) -> Graph:
    result = graph.with_nodes([])
    for node in graph.nodes:
        if isinstance(node.op, BatchNorm):
            x, scale, shift, mean, variance = node.operands
            gain = result.add(Elementwise(node.op.gain), scale, variance)
            vectors = [per_channel(result, vector, len(x.shape)) for vector in (mean, gain, shift)]
            op, fused = Elementwise(NORMALIZE), (node.op.label,)
            node = replace(node, op=op, inputs=(x, *vectors), fused=fused)
        result.nodes.append(node)
    return result


def merge_formulas(graph: Graph) -> Graph:
    """Inline each formula into its only reader, unless broadcasting would repeat its work."""
    uses, nodes = graph.use_counts(), []
    formulas: dict[Value, Node] = {}
    for node in graph.nodes:
        if isinstance(node.op, Elementwise):
            for value in node.operands:
                if value in formulas and uses[value] == 1 and value.shape == node.output.shape:
                    node = _inlined(formulas[value], node)
            formulas[node.output] = node
        nodes.append(node)
    return graph.with_nodes(nodes)


def _inlined(inner: Node, outer: Node) -> Node:
    assert isinstance(inner.op, Elementwise)
    assert isinstance(outer.op, Elementwise)
    values = [v for v in dict.fromkeys(inner.operands + outer.operands) if v is not inner.output]
    terms: dict[Value, Expression] = {value: Operand(i) for i, value in enumerate(values)}
    terms[inner.output] = substitute(inner.op.expression, [terms[v] for v in inner.operands])
    merged = substitute(outer.op.expression, [terms[v] for v in outer.operands])
    if interpret(merged, [1] * len(values), lambda _: 1, lambda _, *n: 1 + sum(n)) > _MOST_TERMS:
        return outer
    return replace(
        outer, op=Elementwise(merged), inputs=tuple(values), fused=(*inner.fused, *outer.fused)
    )
