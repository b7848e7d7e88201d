"""Chooses each node's schedule, once, for the later passes and for lowering."""

from dataclasses import replace

from weldnn.graph.ir import Graph, Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.graph.passes.rewrite import rewrite


def choose_schedules(graph: Graph, plan: Lowering) -> Graph:
    def rule(_: Graph, node: Node) -> Node | None:
        schedule = node.op.choose(plan, node) if isinstance(node.op, KernelOp) else None
        return replace(node, schedule=schedule) if schedule else None

    return rewrite(graph, rule)
