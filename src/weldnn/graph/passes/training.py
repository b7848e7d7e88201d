"""The fusions that come before differentiation, since they change what the gradients read."""

from dataclasses import replace

from weldnn.graph.ir import Graph, Node
from weldnn.graph.ops.elementwise import BatchNorm
from weldnn.graph.ops.norm.forward import Normalize
from weldnn.graph.passes.constants import Constants
from weldnn.graph.passes.dead_code import drop_unused
from weldnn.graph.passes.epilogues import fuse_epilogues
from weldnn.graph.passes.norms import fuse_norm_epilogues
from weldnn.graph.passes.rewrite import rewrite


def fuse_norms(graph: Graph, disabled: frozenset[str]) -> Graph:
    """Sums and activations join their convolutions later, where no gradient reads in between."""
    unfused = disabled | {"fuse_add", "fuse_activation"}
    graph = fuse_epilogues(drop_unused(graph), unfused, Constants(), transposed=False)
    return fuse_norm_epilogues(rewrite(graph, _as_frozen_norm, BatchNorm), disabled)


def _as_frozen_norm(_: Graph, node: Node) -> Node:
    assert isinstance(node.op, BatchNorm)
    return replace(node, op=Normalize(node.op.epsilon, frozen=True))
