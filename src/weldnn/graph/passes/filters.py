"""Keeps convolutions off Winograd's large tiles and bfloat16, where their filters need that."""

from dataclasses import replace

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.dtype import FLOAT32
from weldnn.core.filters import Restriction, judge_filters
from weldnn.graph.ir import Graph, Node
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.conv import Convolution, ConvTranspose
from weldnn.graph.passes.rewrite import rewrite


def restrict_algorithms(graph: Graph, plan: Lowering) -> Graph:
    """Restrict convolutions by their constant weights, each judged once for all plans."""

    def rule(_: Graph, node: Node) -> Node | None:
        if not may_be_inexact(node) or (weight := node.operands[1].data) is None:
            return None
        key = judge_filters, _transposed_groups(node)
        (words,) = plan.derive(key, [weight], lambda: [np.array(judge(node, weight) or ())])
        return restricted(node, Restriction(*words.tolist())) if words.size else None

    return rewrite(graph, rule, Convolution)


def may_be_inexact(node: Node) -> bool:
    """Whether it is a convolution that could run in bfloat16, or by Winograd in floats."""
    if not isinstance(node.op, Convolution) or node.operands[1].dtype != FLOAT32:
        return False
    is_depthwise = node.op.groups == node.operands[0].shape[1] > 1
    return node.op.window.taps > 1 and (not is_depthwise or node.op.precision != FLOAT32)


def judge(node: Node, weight: Array) -> Restriction | None:
    """The restriction that this weight puts on the convolution, if any."""
    return judge_filters(weight, _transposed_groups(node))


def restricted(node: Node, restriction: Restriction) -> Node:
    """The convolution in float32 and under the restriction, whose reason `explain` shows."""
    assert isinstance(node.op, Convolution)
    op = replace(node.op, restriction=restriction, precision=FLOAT32)
    return replace(node, op=op, fused=(*node.fused, restriction.reason))


def _transposed_groups(node: Node) -> int:
    """The number of groups of a transposed convolution, or 0 for a forward one."""
    return node.op.groups if isinstance(node.op, ConvTranspose) else 0
