"""Divides a graph of ATen operators between weldnn and PyTorch, which take turns.

Each node runs in the earliest turn that its inputs allow. Views belong to no turn: each side makes
those that it reads, so a view that the caller gets is a true view.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from weldnn.graph.ir import Graph
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from weldnn.torch.options import Options
from weldnn.torch.report import Fallback, fallback
from weldnn.torch.segment import Segment
from weldnn.torch.tracing import INTERPOLATE
from weldnn.torch.translation import Translation, is_view, why_unsupported

aten = torch.ops.aten
_MOVEMENTS = Concat | Expand | Pad | Reshape | Slice | Transpose


def partition(
    module: fx.GraphModule, weights: Collection[int], wanted: Collection[int], options: Options
) -> tuple[Callable[..., Any] | None, list[Fallback]]:
    """The graph with segments in it, or None if it would have none; and what PyTorch runs.

    `weights` are the inputs that seldom change, and `wanted` those that require gradients.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    reasons = dict(_reasons(module.graph, {inputs[i] for i in wanted}))
    views = {node for node in module.graph.nodes if is_view(node) and node not in reasons}
    rewriter = _Rewriter(module, views)
    for turn, nodes in sorted(_turns(module.graph, reasons, views).items()):
        if turn % 2 and not rewriter.add_segment(nodes, {inputs[i] for i in weights}, options):
            reasons |= dict.fromkeys(nodes, "it is not next to any layer that weldnn runs")
        for node in nodes:
            if node in reasons or not turn % 2:
                rewriter.copy(node)
    rewriter.copy(module.graph.output_node())
    fallbacks = [fallback(node, why) for node, why in reasons.items() if _computes(node)]
    compiled = fx.GraphModule(rewriter.attributes, rewriter.graph).forward
    return compiled if rewriter.segments else None, fallbacks


def _computes(node: fx.Node) -> bool:
    return node.target is not operator.getitem and not getattr(node.target, "is_view", False)


def _reasons(graph: fx.Graph, active: set[fx.Node]) -> Iterator[tuple[fx.Node, str]]:
    for node in graph.nodes:
        if not active.isdisjoint(node.all_input_nodes):
            active.add(node)
        is_operator = node.op == "call_function" and node.target is not operator.getitem
        if is_operator and (reason := why_unsupported(node, active)):
            yield node, reason


def _turns(
    graph: fx.Graph, theirs: Collection[fx.Node], views: Collection[fx.Node]
) -> dict[int, list[fx.Node]]:
    """PyTorch has the even turns."""
    turn_of: dict[fx.Node, int] = {}
    turns = defaultdict(list)
    last_ordered = 0
    for node in graph.nodes:
        turn = max((turn_of[source] for source in node.all_input_nodes), default=0)
        if node in theirs:
            turn += turn % 2
            if _keeps_its_order(node):
                turn = last_ordered = max(turn, last_ordered)
        elif node.op == "call_function" and not (node in views or node.target is operator.getitem):
            turn |= 1
        turn_of[node] = turn
        if node not in views and node.op != "output":
            turns[turn].append(node)
    return turns


def _keeps_its_order(node: fx.Node) -> bool:
    """Random draws must be eager mode's, and other libraries' operators may talk to processes."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random or getattr(node.target, "namespace", None) != "aten"


class _Rewriter:
    """Builds the graph in which PyTorch calls the segments."""

    def __init__(self, module: fx.GraphModule, views: Collection[fx.Node]) -> None:
        self.graph, self.segments = fx.Graph(), 0
        self.attributes = {
            node.target: getattr(module, node.target)
            for node in module.graph.find_nodes(op="get_attr")
        }
        self._views = views
        self._copies: dict[fx.Node, fx.Node] = {}

    def copy(self, node: fx.Node) -> fx.Node:
        if node not in self._copies:
            copy = self._copies[node] = self.graph.node_copy(node, self.copy)
            copy.meta.clear()
            copy.target = _RUNNABLE.get(node.target, node.target)
        return self._copies[node]

    def add_segment(self, nodes: list[fx.Node], weights: set[fx.Node], options: Options) -> bool:
        """False if it is pointwise work alone, which does not pay for the change of threads."""
        translation, inside = Translation(self._views), set(nodes)
        for node in nodes:
            translation.add(node)
        outputs = [node for node in nodes if self._is_read_outside(node, inside)]
        translation.graph.outputs += map(translation.value, outputs)
        if not _has_layer(translation.graph):
            return False
        steady = [i for i, node in enumerate(translation.inputs) if node in weights]
        made = [i for i, node in enumerate(translation.inputs) if node.op != "placeholder"]
        strides = [node.meta["val"].stride() for node in outputs]
        name = f"weldnn_segment_{self.segments}"
        self.attributes[name] = Segment(translation.graph, steady, made, strides, options)
        self.segments += 1
        call = self.graph.call_module(name, tuple(map(self.copy, translation.inputs)))
        for i, node in enumerate(outputs):
            self._copies[node] = self.graph.call_function(operator.getitem, (call, i))
        return True

    def _is_read_outside(self, node: fx.Node, inside: set[fx.Node]) -> bool:
        return any(
            self._is_read_outside(user, inside) if user in self._views else user not in inside
            for user in node.users
        )


def _has_layer(graph: Graph) -> bool:
    return any(not isinstance(node.op, Elementwise | _MOVEMENTS) for node in graph.nodes)


def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return x.clone().copy_(source)


# Autograd knows nothing of the operators on the left.
_RUNNABLE: dict[Any, Any] = {INTERPOLATE: torch.nn.functional.interpolate, aten.copy.default: _copy}
