"""Rewrites a graph of ATen operators so that weldnn's segments run all that they can.

`framework/cutting.py` says where to cut.
"""

import operator
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

from torch import fx

from weldnn.core.arrays import Shape
from weldnn.core.errors import WeldnnError
from weldnn.framework.cutting import Cutter, Kind, NodeFacts, Piece, is_worth_a_turn
from weldnn.framework.segment import Segment
from weldnn.graph.ir import Graph
from weldnn.graph.lowering import channels_last
from weldnn.runtime.regions import strides_in_order
from weldnn.torch.aten import PRODUCTS, SYNC_NORM
from weldnn.torch.bridge import Bridge, Eager
from weldnn.torch.forms import Form, Open, Sizes
from weldnn.torch.options import Options
from weldnn.torch.report import Fallback, fallback, is_in_place, operator_name
from weldnn.torch.tracing import Trace, keeps_its_order
from weldnn.torch.translation import Translation, is_view, unmade, why_unsupported

_BIAS_POSITIONS = {"aten.convolution.default": 2, "aten.addmm.default": 0}


def partition(
    trace: Trace,
    sizes: Sizes,
    earlier: deque["Partition"],
    weights: Collection[int],
    options: Options,
) -> tuple[Callable[..., Any] | None, list[Fallback]]:
    """The graph with segments in it, or None if it would have none; and what PyTorch runs.

    One of the trace's `earlier` partitions serves if it can. `weights` are the inputs that seldom
    change.
    """
    for chosen in earlier.copy():
        if (graphs := chosen.graphs_if_unchanged(sizes)) is not None:
            break
    else:
        earlier.append(chosen := Partition(trace, sizes))
        graphs = [translation.graph for translation in chosen.translations(sizes)]
    return chosen.bound(graphs, sizes, weights, options) if graphs else None, chosen.fallbacks


class _Part(NamedTuple):
    """What becomes a segment."""

    piece: Piece[fx.Node]
    inputs: list[fx.Node]
    changeable: list[int]
    """The positions of the inputs that eager mode lets the caller overwrite before `backward`."""


class Partition:
    """A trace cut into segments. It serves all sizes at which weldnn can take the same nodes."""

    def __init__(self, trace: Trace, sizes: Sizes) -> None:
        graph, self._trace = trace.graph, trace
        operators = [node for node in graph.nodes if _is_operator(node)]
        verdicts = {node: why_unsupported(node, trace.active, sizes) for node in operators}
        reasons = {node: reason for node, reason in verdicts.items() if reason}
        *nodes, output = graph.nodes
        facts = {node: _facts(node, trace, is_known=node not in reasons) for node in nodes}
        cutter = Cutter(facts, output.all_input_nodes)
        rewriter = _Rewriter(trace, cutter.repeatable_views, sizes)
        for turn in cutter.turns():
            if rewriter.add_segments(turn.pieces):
                continue
            for node in turn.nodes:
                rewriter.copy(node)
                if turn.pieces:
                    reasons[node] = "it is not next to any layer that weldnn runs"
        rewriter.copy(output)
        self.fallbacks = [fallback(node, why) for node, why in reasons.items() if _computes(node)]
        self._forward = fx.GraphModule(trace.constants, rewriter.graph).forward
        self._parts, self._views = rewriter.parts, rewriter.views
        self._outside = {n: why for n, why in verdicts.items() if n not in rewriter.translated}

    def translations(self, sizes: Sizes) -> list[Translation]:
        return [_translate(part.piece, self._views, sizes) for part in self._parts]

    def graphs_if_unchanged(self, sizes: Sizes) -> list[Graph] | None:
        """The segments' graphs at these sizes, or None if the sizes call for another partition.

        Translating a segment checks its nodes, so only the nodes outside are tried one by one.
        No tensor has become empty: the trace's guards see to that.
        """
        active = self._trace.active
        if any(why_unsupported(node, active, sizes) != why for node, why in self._outside.items()):
            return None
        try:
            translations = self.translations(sizes)
            for translation in translations:
                translation.check(active)
        except WeldnnError:
            return None
        return [translation.graph for translation in translations]

    def bound(
        self, graphs: Sequence[Graph], sizes: Sizes, weights: Collection[int], options: Options
    ) -> Callable[..., Any]:
        """The function that runs the trace, with these graphs as its segments."""
        given = self._trace.graph.find_nodes(op="placeholder")
        steady = {given[i] for i in weights}
        bridges = []
        for graph, (piece, inputs, changeable) in zip(graphs, self._parts, strict=True):
            strides = [_strides(sizes.result(y), y in piece.passed_on) for y in piece.outputs]
            own = [i for i, node in enumerate(inputs) if node in steady]
            made = [i for i, node in enumerate(inputs) if node.op != "placeholder"]
            eager = cache(partial(_in_pytorch, inputs, piece.outputs, sizes))
            segment = Segment(graph, strides, own, changeable, options.disabled)
            bridges.append(Bridge(segment, made, strides, options.freeze, eager))
        return partial(self._forward, bridges, sizes.numbers)


def _is_operator(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target is not operator.getitem


def _computes(node: fx.Node) -> bool:
    return node.target is not operator.getitem and not getattr(node.target, "is_view", False)


def _facts(node: fx.Node, trace: Trace, *, is_known: bool) -> NodeFacts[fx.Node]:
    if not is_known:
        kind = Kind.UNKNOWN
    elif is_view(node):
        kind = Kind.VIEW
    else:
        kind = Kind.KNOWN if _is_operator(node) else Kind.PASSIVE
    return NodeFacts(kind, node.all_input_nodes, node in trace.active, _sequences(node, is_known))


def _sequences(node: fx.Node, is_known: bool) -> list[str]:
    """The sequences in which a node keeps its place."""
    if operator_name(node) == SYNC_NORM:
        return ["collectives"]
    # Attention counts as random, but weldnn takes it only without its dropout.
    if is_known or not keeps_its_order(node):
        return []
    return (
        ["draws"] if getattr(node.target, "namespace", "") == "aten" else ["draws", "collectives"]
    )


class _Rewriter:
    """Builds the graph in which PyTorch calls the segments, which it takes first with the sizes."""

    def __init__(self, trace: Trace, views: set[fx.Node], sizes: Sizes) -> None:
        self.graph, self.parts, self.translated = fx.Graph(), list[_Part](), set[fx.Node]()
        self.views, self._trace, self._sizes = views, trace, sizes
        self._segments, self._numbers = map(self.graph.placeholder, ("segments", "sizes"))
        self._copies: dict[fx.Node, fx.Node] = {}

    def copy(self, node: fx.Node) -> fx.Node:
        for missing in unmade(node, self._copies):
            _copy_into(self.graph, missing, self._copies, self._look_up)
        return self._copies[node]

    def add_segments(self, pieces: Sequence[Piece[fx.Node]]) -> bool:
        """Returns False, and adds nothing, if PyTorch had better run them."""
        translations = [_translate(piece, self.views, self._sizes) for piece in pieces]
        if not is_worth_a_turn(translation.graph for translation in translations):
            return False
        for piece, translation in zip(pieces, translations, strict=True):
            segment = self._item(self._segments, len(self.parts))
            call = self.graph.call_method("run", (segment, *map(self.copy, translation.inputs)))
            self._copies |= {node: self._item(call, i) for i, node in enumerate(piece.outputs)}
            changeable = _changeable_inputs(translation, self._trace)
            self.parts.append(_Part(piece, translation.inputs, changeable))
            self.translated.update(translation.nodes)
        return True

    def _look_up(self, x: Any) -> Any:
        return self._item(self._numbers, x.position) if isinstance(x, Open) else x

    def _item(self, sequence: fx.Node, position: int) -> fx.Node:
        return self.graph.call_function(operator.getitem, (sequence, position))


def _translate(piece: Piece[fx.Node], views: set[fx.Node], sizes: Sizes) -> Translation:
    translation = Translation(sizes, views)
    for node in piece.nodes:
        translation.add(node)
    translation.give(piece.outputs)
    return translation


def _changeable_inputs(translation: Translation, trace: Trace) -> list[int]:
    """The positions of the inputs that the caller can reach, and that must be saved as copies.

    A plan's backward part may recompute any value from the inputs, where eager mode has kept the
    value itself. It never recomputes a product, though. So an input needs no copy if only products
    use it, and their gradients read it in eager mode too. That autograd saves it is not enough:
    pools and pads save operands that they never read.
    """
    inside = set(translation.nodes)

    def is_only_a_factor(x: fx.Node) -> bool:
        return all(
            is_only_a_factor(user)
            if getattr(user.target, "is_view", False)
            else _gradient_reads_factor(user, x, trace.active)
            for user in inside.intersection(x.users)
        )

    inputs = enumerate(translation.inputs)
    return [i for i, x in inputs if x in trace.exposed and not is_only_a_factor(x)]


def _gradient_reads_factor(node: fx.Node, x: fx.Node, active: Collection[fx.Node]) -> bool:
    """Whether the node is a product in which `x` meets another factor that needs a gradient."""
    if (name := operator_name(node)) not in PRODUCTS:
        return False
    operands = [*node.args, *node.kwargs.values()]
    if name in _BIAS_POSITIONS and operands.pop(_BIAS_POSITIONS[name]) is x:
        return False
    operands.remove(x)
    return any(isinstance(other, fx.Node) and other in active for other in operands)


def _strides(x: Form, is_passed_on: bool) -> Shape:
    """A result's strides: eager mode's, or channels-last if only other segments read it."""
    if is_passed_on and len(x.shape) >= 4 and x.is_contiguous:
        return strides_in_order(x.shape, channels_last(len(x.shape)))
    return x.strides or ()


def _copy_into(
    graph: fx.Graph, node: fx.Node, copies: dict[fx.Node, fx.Node], fill: Callable[[Any], Any]
) -> None:
    """Copy a node whose inputs are in `copies`. `fill` replaces each argument that is open."""
    copy = copies[node] = graph.node_copy(node, copies.__getitem__)
    copy.meta.clear()
    with graph.inserting_before(copy):
        copy.args, copy.kwargs = fx.node.map_aggregate((copy.args, copy.kwargs), fill)
        if is_in_place(node.target):
            copy.update_arg(0, graph.call_method("clone", copy.args[:1]))


def _in_pytorch(inputs: Sequence[fx.Node], outputs: Sequence[fx.Node], sizes: Sizes) -> Eager:
    """A segment's nodes as a function that PyTorch runs, for gradients of gradients."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
    for node in inputs:
        if sizes.result(node).is_contiguous:  # a segment may have passed it on in channels-last
            copies[node] = graph.call_method("contiguous", (copies[node],))
    for node in chain.from_iterable(unmade(output, copies) for output in outputs):
        _copy_into(graph, node, copies, sizes.fill)
    graph.output([copies[node] for node in outputs])
    computing = [node for node in copies if node not in inputs and _computes(node)]
    reason = "a gradient with create_graph=True computes it again"
    return Eager(fx.GraphModule({}, graph).forward, [fallback(node, reason) for node in computing])
