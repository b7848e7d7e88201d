"""Marks the convolutions of a training step whose weights are being learnt."""

from dataclasses import replace

from weldnn.core.arrays import Shape
from weldnn.core.sizes.symbolic import typical
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.ops.conv import ConvInputs, Convolution
from weldnn.graph.ops.conv_backward import WeightGradient
from weldnn.graph.passes.rewrite import rewrite


def mark_learning(graph: Graph) -> Graph:
    """Set `learns` where a weight has the shape of a weight gradient, its only link to one."""
    learnt = {_shape(node.output) for node in graph.nodes if isinstance(node.op, WeightGradient)}

    def rule(_: Graph, node: Node) -> Node | None:
        assert isinstance(node.op, Convolution)
        weight = ConvInputs.of(node).weight
        learns = weight.data is None and _shape(weight) in learnt
        return replace(node, op=replace(node.op, learns=True)) if learns else None

    return rewrite(graph, rule, Convolution) if learnt else graph


def _shape(weight: Value) -> Shape:
    return tuple(map(typical, weight.shape))
