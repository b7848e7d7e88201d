"""Joins the pointwise work of training to the convolutions and pools beside it.

A pointwise node waits until another needs its result, and then leads that one's group. Whatever
can use the result of a window at once follows it in the same group.
"""

from collections.abc import Iterable, Sequence

from weldnn.graph.fusion.group import subgraph
from weldnn.graph.fusion.sliced import Sliced, image_to_weight
from weldnn.graph.fusion.slices import can_slice
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.banded import BandOp
from weldnn.graph.ops.conv import ConvTranspose
from weldnn.graph.ops.conv_backward import WeightGradient
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.norm.forward import Normalize
from weldnn.graph.ops.sweep import SweepOp, images_among
from weldnn.graph.passes.rewrite import Dataflow, contains

_LEAST_IMAGE_TO_WEIGHT = 4  # every image gets a weight gradient of its own
_MOST_RECOMPUTED = 5  # each takes two more images through L2


def form_sliced_groups(graph: Graph, plan: Lowering) -> Graph:
    if not contains(graph, SweepOp | WeightGradient):
        return graph
    order = _Order(graph, plan)
    for node in graph.nodes:
        order.visit(node)
    return graph.with_nodes(order.nodes)


class _Order:
    def __init__(self, graph: Graph, plan: Lowering) -> None:
        self.nodes: list[Node] = []
        self._plan, self._results, self._producers = plan, set(graph.outputs), graph.producers()
        self._readers = Dataflow(graph).readers
        self._weight_gradients = {
            (node.op, node.inputs[0]): node
            for node in reversed(graph.nodes)
            if isinstance(node.op, WeightGradient)
        }
        self._placed: set[Node] = set()
        # An input counts once it has been read: a gradient is not there during the forward pass.
        self._known = {value for value in self._readers if value.data is not None}
        self._waiting: set[Node] = set()

    def visit(self, node: Node) -> None:
        self._known.update(value for value in node.operands if value not in self._producers)
        if node in self._placed:
            return
        if self._is_map(node) and self._results.isdisjoint(node.outputs):
            self._waiting.add(node)
        elif not self._place_group(node):
            self._place_each([*self._needed(node.operands), node])

    def _place_group(self, core: Node) -> bool:
        op = core.op
        if not isinstance(op, BandOp) or isinstance(op, Elementwise) or 0 in core.output.shape:
            return False
        window, backward = op.band_window(core), op.flows_backward
        if not (window and can_slice(window) and self._is_large(core)):
            return False
        source, *others = core.operands
        self._place_each(self._needed(others))
        leading = self._needed([source])
        members = [*leading, *self._weight_gradient(core), core, *self._followers(core)]
        if len(members) == 1:
            return False
        made = [value for member in members for value in member.outputs]
        inside = set(members)
        outputs = [v for v in made if v in self._results or not inside.issuperset(self._readers[v])]
        outputs.sort(key=lambda value: value.shape != core.output.shape)  # the first is shown
        group = Sliced(subgraph(members, outputs), len(leading), window, backward)
        self.nodes.append(group.as_node(core.name))
        self._mark(members)
        return True

    def _weight_gradient(self, core: Node) -> list[Node]:
        """The one beside a data gradient, after any norms that recompute its input."""
        if not isinstance(core.op, ConvTranspose):
            return []
        op, dy = core.op, core.operands[0]
        twin = WeightGradient(op.window, op.groups, precision=op.precision)
        node = self._weight_gradients.get((twin, dy))
        if not node or node in self._placed or image_to_weight(node) < _LEAST_IMAGE_TO_WEIGHT:
            return []
        if not node.schedule.runs_on_bands:
            return []
        nodes, missing = [node], set(node.operands[1:]) - self._known
        while missing:
            norm = self._producers.get(missing.pop())
            if missing or not (norm and isinstance(norm.op, Normalize)):
                return []
            if len(nodes) > _MOST_RECOMPUTED:
                return []
            nodes, missing = [norm, *nodes], set(norm.operands) - self._known
        return nodes

    def _followers(self, core: Node) -> list[Node]:
        """The pointwise nodes that can run on the core's result as soon as a slice is there."""
        followers: dict[Node, None] = {}
        queue, fresh = [core.output], {core.output}
        for value in queue:
            for node in self._readers[value]:
                is_ready = all(v in self._known or v in fresh for v in node.operands)
                if is_ready and self._is_pointwise(node) and node not in followers:
                    followers[node] = None
                    queue += (images := images_among(node.outputs))
                    fresh.update(images)
        return list(followers)

    def _needed(self, values: Iterable[Value]) -> list[Node]:
        """The waiting nodes that these values come from, in an order that can be run."""
        needed: dict[Node, None] = {}
        stack = [(self._producers.get(value), False) for value in values]
        while stack:
            node, has_operands = stack.pop()
            if node and has_operands:
                needed[node] = None
            elif node and node in self._waiting and node not in needed:
                stack += [(node, True), *((self._producers.get(v), False) for v in node.operands)]
        return list(needed)

    def _place_each(self, nodes: Sequence[Node]) -> None:
        self.nodes += nodes
        self._mark(nodes)

    def _mark(self, nodes: Sequence[Node]) -> None:
        self._placed.update(nodes)
        self._waiting.difference_update(nodes)
        self._known.update(value for node in nodes for value in node.outputs)

    def _is_pointwise(self, node: Node) -> bool:
        shape = node.operands[0].shape if node.operands else ()
        if len(shape) < 3 or 0 in shape:
            return False
        if isinstance(node.op, Elementwise):
            is_thin = shape[1] < self._plan.target.lanes
            return not is_thin and all(value.shape == shape for value in node.operands)
        return isinstance(node.op, SweepOp)

    def _is_map(self, node: Node) -> bool:
        return self._is_pointwise(node) and len(node.output.shape) > 1

    def _is_large(self, core: Node) -> bool:
        """Smaller images stay in cache from one step to the next in any case."""
        return max(core.operands[0].nbytes, core.output.nbytes) > 2 * self._plan.target.l2
