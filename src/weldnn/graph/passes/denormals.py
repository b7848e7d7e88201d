"""Lets convolutions flush denormals to zero, where that changes no output of the graph.

Trained networks have filters that decayed into that range, and some processors multiply such
numbers a hundred times more slowly. But denormals must be kept if they can reach an output, a
logarithm, a quotient or a comparison.
"""

from dataclasses import replace

from weldnn.core.functions import Trait, has_trait
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.ops.conv import ConvInputs, Convolution
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.movement import Movement
from weldnn.graph.ops.pool import Pool
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.ops.resample import Resize
from weldnn.graph.ops.sweep import SweepOp
from weldnn.graph.passes.rewrite import rewrite

_LEAST_BIAS = 2.0**-64  # beside it, a sum of denormals is lost in rounding


def permit_flushing(graph: Graph) -> Graph:
    observed = set(graph.outputs)  # the values whose denormals could change a result
    for node in reversed(graph.nodes):
        observed.update(_observed_operands(node, not observed.isdisjoint(node.outputs)))

    def rule(_: Graph, node: Node) -> Node | None:
        assert isinstance(node.op, Convolution)
        return (
            None if node.output in observed else replace(node, op=replace(node.op, may_flush=True))
        )

    return rewrite(graph, rule, Convolution)


def _observed_operands(node: Node, is_observed: bool) -> list[Value]:
    """The operands whose denormals must be kept. `is_observed` says that of the node's results."""
    op = node.op
    if isinstance(op, SweepOp) or (isinstance(op, Convolution) and _has_large_bias(node)):
        return []  # they vanish in the sum with an epsilon or a bias
    tolerates_flushing = isinstance(op, Convolution | Movement | Pool | Resize) or (
        isinstance(op, Elementwise | Reduce) and has_trait(op.expression, Trait.TOLERATES_FLUSHING)
    )
    return node.operands if is_observed or not tolerates_flushing else []


def _has_large_bias(node: Node) -> bool:
    bias = ConvInputs.of(node).bias
    return bias is not None and (bias.data is None or bool((abs(bias.data) > _LEAST_BIAS).all()))
