"""Groups the convolutions and pools of training with the pointwise work around them.

Each group has one node with a window, its anchor. A pointwise node is held back until another node
needs its result, and then runs before that anchor. Pointwise nodes that need nothing new but the
anchor's result run after it, in the same group.
"""

from collections.abc import Iterable, Sequence

from weldnn.core.sizes.symbolic import same_shape, typical
from weldnn.graph.fusion.group import subgraph
from weldnn.graph.fusion.sliced import Sliced, image_to_weight_ratio
from weldnn.graph.fusion.slices import can_slice
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.banded import BandOp
from weldnn.graph.ops.conv import ConvTranspose
from weldnn.graph.ops.conv_backward import WeightGradient
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.norm.forward import Normalize
from weldnn.graph.ops.sweep import SweepOp, images_among
from weldnn.graph.passes.norms import is_layer_norm
from weldnn.graph.passes.rewrite import Dataflow, contains

_LEAST_IMAGE_TO_WEIGHT = 4  # since each image gets its own copy of the weight gradient
_MOST_RECOMPUTED = 5  # norms in one group, each of which takes two more images through L2


def form_sliced_groups(graph: Graph, plan: Lowering) -> Graph:
    norms = [node for node in graph.nodes if isinstance(node.op, Normalize)]
    if not contains(graph, WeightGradient) and all(map(is_layer_norm, norms)):  # inference
        return graph
    grouper = _Grouper(graph, plan)
    for node in graph.nodes:
        grouper.visit(node)
    return graph.with_nodes(grouper.nodes)


class _Grouper:
    """Visits the nodes in order, and collects them and their groups in `nodes`."""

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
        self._available = {value for value in self._readers if value.data is not None}
        self._waiting: set[Node] = set()

    def visit(self, node: Node) -> None:
        self._available.update(value for value in node.operands if value not in self._producers)
        if node in self._placed:
            return
        if self._may_wait(node) and self._results.isdisjoint(node.outputs):
            self._waiting.add(node)
        elif not self._place_group(node):
            self._place_each([*self._waiting_for(node.operands), node])

    def _place_group(self, anchor: Node) -> bool:
        """Append a group around this node, and return whether one could be formed."""
        op = anchor.op
        if not isinstance(op, BandOp) or isinstance(op, Elementwise) or 0 in anchor.output.shape:
            return False
        window, backward = op.band_window(anchor), op.flows_backward
        if not (window and self._is_large(anchor) and can_slice(window)):
            return False
        source, *others = anchor.operands
        self._place_each(self._waiting_for(others))
        leading = self._waiting_for([source])
        members = [*leading, *self._weight_gradient(anchor), anchor, *self._followers(anchor)]
        if len(members) == 1:
            return False
        made = [value for member in members for value in member.outputs]
        inside = set(members)
        outputs = [v for v in made if v in self._results or not inside.issuperset(self._readers[v])]
        # The anchor's shape comes first, since `explain` shows the first output.
        outputs.sort(key=lambda value: not same_shape(value.shape, anchor.output.shape))
        group = Sliced(subgraph(members, outputs), len(leading), window, backward)
        self.nodes.append(group.as_node(anchor.name))
        self._mark_placed(members)
        return True

    def _weight_gradient(self, anchor: Node) -> list[Node]:
        """If the anchor is a data gradient: the norms to recompute, then its weight gradient."""
        if not isinstance(anchor.op, ConvTranspose):
            return []
        op, dy = anchor.op, anchor.operands[0]
        gradient = WeightGradient(op.window, op.groups, precision=op.precision)
        node = self._weight_gradients.get((gradient, dy))
        if not node or node in self._placed or not node.schedule.runs_on_bands:
            return []
        if typical(image_to_weight_ratio(node)) < _LEAST_IMAGE_TO_WEIGHT:
            return []
        nodes, missing = [node], set(node.operands[1:]) - self._available
        while missing:
            norm = self._producers.get(missing.pop())
            if missing or not (norm and isinstance(norm.op, Normalize)):
                return []
            if len(nodes) > _MOST_RECOMPUTED:
                return []
            nodes, missing = [norm, *nodes], set(norm.operands) - self._available
        return nodes

    def _followers(self, anchor: Node) -> list[Node]:
        """The pointwise nodes that can run on the anchor's result as soon as a slice is there."""
        followers: dict[Node, None] = {}
        queue, fresh = [anchor.output], {anchor.output}
        for value in queue:
            for node in self._readers[value]:
                is_ready = all(v in self._available or v in fresh for v in node.operands)
                if is_ready and self._is_pointwise(node) and node not in followers:
                    followers[node] = None
                    queue += (images := images_among(node.outputs))
                    fresh.update(images)
        return list(followers)

    def _waiting_for(self, values: Iterable[Value]) -> list[Node]:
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
        self._mark_placed(nodes)

    def _mark_placed(self, nodes: Sequence[Node]) -> None:
        self._placed.update(nodes)
        self._waiting.difference_update(nodes)
        self._available.update(value for node in nodes for value in node.outputs)

    def _is_pointwise(self, node: Node) -> bool:
        shape = node.operands[0].shape if node.operands else ()
        if len(shape) < 3 or 0 in shape:
            return False
        if isinstance(node.op, Elementwise):
            is_thin = typical(shape[1]) < self._plan.target.lanes
            return not is_thin and all(same_shape(value.shape, shape) for value in node.operands)
        return isinstance(node.op, SweepOp)

    def _may_wait(self, node: Node) -> bool:
        """Whether it is pointwise and gives an image, unlike a sweep for statistics."""
        return self._is_pointwise(node) and len(node.output.shape) > 1

    def _is_large(self, anchor: Node) -> bool:
        """Whether its images overflow L2. Smaller ones stay in cache without a group."""
        nbytes = max(typical(value.nbytes) for value in (anchor.operands[0], anchor.output))
        return nbytes > 2 * self._plan.target.l2
