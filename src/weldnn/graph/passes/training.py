"""The rewrites that come before differentiation, since they change what the gradients read."""

import math
from collections.abc import Container
from dataclasses import replace

from weldnn.core.sizes.symbolic import is_open
from weldnn.graph.compose import Composer
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.ops.conv import Conv, ConvInputs
from weldnn.graph.ops.elementwise import BatchNorm
from weldnn.graph.ops.norm.forward import Normalize
from weldnn.graph.passes.constants import Constants
from weldnn.graph.passes.dead_code import drop_unused
from weldnn.graph.passes.epilogues import fuse_epilogues
from weldnn.graph.passes.norms import fuse_norm_epilogues
from weldnn.graph.passes.rewrite import Values, rewrite

_MOST_ROWS, _LEAST_WEIGHTS = 64, 2**18


def fuse_norms(graph: Graph, disabled: frozenset[str]) -> Graph:
    """Sums and activations join their convolutions later, where no gradient reads in between."""
    unfused = disabled | {"fuse_add", "fuse_activation"}
    graph = fuse_epilogues(drop_unused(graph), unfused, Constants(), transposed=False)
    return fuse_norm_epilogues(rewrite(graph, _as_frozen_norm, BatchNorm), disabled)


def swap_dense_operands(graph: Graph, learning: Container[Value]) -> Graph:
    """Compute `(weight @ x.T).T` where a large weight that learns meets a few rows.

    A product packs its second operand, in each pass. This way that is `x`, and the weight is read
    where it lies, by the gradients too.
    """

    def rule(new: Graph, node: Node) -> Values | None:
        assert isinstance(node.op, Conv)
        x, weight, bias, *others = ConvInputs.of(node)
        is_plain = node.op == Conv(node.op.window) and not any(others)
        if not (is_plain and weight in learning and len(x.shape) == 2) or is_open(x.shape):
            return None
        has_few_rows = 0 < x.shape[0] <= min(_MOST_ROWS, weight.shape[0] // 4)
        if not has_few_rows or math.prod(weight.shape) < _LEAST_WEIGHTS:
            return None
        g = Composer(new, node.name)
        y = g.swap_axes(g.dense(weight, x))
        return (g.apply("add", y, bias) if bias else y,)

    return rewrite(graph, rule, Conv)


def _as_frozen_norm(_: Graph, node: Node) -> Node:
    assert isinstance(node.op, BatchNorm)
    return replace(node, op=Normalize(node.op.epsilon, frozen=True))
