"""Rewrites a graph of ATen operators so that weldnn's segments run all that they can.

`framework/cutting.py` says where to cut.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

from torch import fx

from weldnn.core.arrays import Shape
from weldnn.core.sizes.symbolic import is_open
from weldnn.core.sizes.trace import SizeTrace, typical_size
from weldnn.framework.cutting import Cutter, Kind, NodeFacts, Piece, is_worth_a_turn
from weldnn.framework.segment import OpenGraph, Segment
from weldnn.graph.ir import Graph
from weldnn.graph.lowering import channels_last
from weldnn.runtime import Program
from weldnn.runtime.assembly import Draft, assemble
from weldnn.runtime.cache import PlanCache
from weldnn.runtime.plan import FORWARD
from weldnn.runtime.regions import strides_in_order
from weldnn.torch.aten import PRODUCTS, SYNC_NORM
from weldnn.torch.bridge import Bridge, Eager, Sized
from weldnn.torch.forms import Form, Open, Sizes
from weldnn.torch.options import Options
from weldnn.torch.report import fallback, is_in_place, operator_name
from weldnn.torch.symbols import Formulas
from weldnn.torch.tracing import Trace, keeps_its_order
from weldnn.torch.translation import Translation, is_view, unmade, why_unsupported

_MOST_PARTITIONS, _MOST_GUARD_BYTES = 64, 64 * 2**20
_BIAS_POSITIONS = {"aten.convolution.default": 2, "aten.addmm.default": 0}


class Partitions:
    """The partitions of one trace. With `formulas` it is general, and so are they."""

    def __init__(self, trace: Trace, formulas: Formulas | None = None) -> None:
        self._trace, self._formulas = trace, formulas
        self._guarded = PlanCache(_MOST_PARTITIONS, _MOST_GUARD_BYTES)

    def find(self, sizes: Sizes, weights: frozenset[int], options: Options) -> "Partition":
        """The one for these sizes. `weights` are the inputs that seldom change."""
        if not (formulas := self._formulas):
            return Partition(self._trace, sizes, weights, options)

        def make(_: object) -> _Guarded:
            guards = SizeTrace()
            with guards.narrow_symbols(sizes.symbols) as symbols:
                opening = _Opening(formulas, formulas.open_sizes(symbols))
                partition = Partition(self._trace, sizes, weights, options, opening)
                partition.pinned_by = [*guards.pinned_by]
                program = Program.load(assemble({FORWARD: Draft([], [])}, trace=guards))
            self._guarded.evict()
            return _Guarded(partition, program, program.nbytes)

        key = weights, *map(typical_size, sizes.symbols)
        return self._guarded.find_sized(key, sizes.symbols, make)[0].partition


class _Guarded(NamedTuple):
    partition: "Partition"
    program: Program
    """It has no steps, and only checks the guards that translating left."""
    nbytes: int


class _Opening(NamedTuple):
    formulas: Formulas
    sizes: Sizes
    """On symbols, whose trace records what the partition depends on."""


class _Part(NamedTuple):
    """What becomes a segment."""

    piece: Piece[fx.Node]
    inputs: list[fx.Node]
    changeable: list[int]
    """The positions of the inputs that eager mode lets the caller overwrite before `backward`."""
    graph: Graph


class Partition:
    """A trace cut into segments. It serves all sizes at which weldnn can take the same nodes."""

    pinned_by: Sequence[str] = ()
    """What keeps it from serving other sizes."""

    def __init__(
        self,
        trace: Trace,
        sizes: Sizes,
        weights: Collection[int],
        options: Options,
        opening: _Opening | None = None,
    ) -> None:
        graph, tried = trace.graph, opening.sizes if opening else sizes
        operators = [node for node in graph.nodes if _is_operator(node)]
        verdicts = {node: why_unsupported(node, trace.active, tried) for node in operators}
        reasons = {node: reason for node, reason in verdicts.items() if reason}
        *nodes, output = graph.nodes
        facts = {node: _facts(node, trace, is_known=node not in reasons) for node in nodes}
        cutter = Cutter(facts, output.all_input_nodes)
        rewriter = _Rewriter(trace, cutter.repeatable_views, tried)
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
        self._options, self._views = options, rewriter.views
        given = graph.find_nodes(op="placeholder")
        self._steady = {given[i] for i in weights}
        self._segments = [(part, self._segment(part, sizes, opening)) for part in rewriter.parts]

    def bound(self, sizes: Sizes) -> Callable[..., Any] | None:
        """The function that runs the trace at these sizes, or None if it has no segments."""
        bridges = []
        for (piece, inputs, *_), segment in self._segments:
            made = [i for i, node in enumerate(inputs) if node.op != "placeholder"]
            eager = cache(partial(_in_pytorch, inputs, piece.outputs, sizes))
            strides, sized = (
                _output_strides(piece, sizes),
                Sized(sizes.symbols, [*map(sizes.shape, inputs)]),
            )
            bridges.append(Bridge(segment, made, strides, self._options.freeze, eager, sized))
        return partial(self._forward, bridges, sizes.numbers) if bridges else None

    def _segment(self, part: _Part, sizes: Sizes, opening: _Opening | None) -> Segment:
        (piece, inputs, changeable, graph), open_graph = part, None
        if opening:
            if is_open([[x.shape for x in graph.inputs], [node.op for node in graph.nodes]]):
                build = partial(_graph_on_symbols, piece, self._views, opening.formulas)
                open_graph = OpenGraph(
                    build, [i for i, x in enumerate(graph.inputs) if is_open(x.shape)]
                )
            graph = _translate(piece, self._views, sizes).graph
        own = [i for i, node in enumerate(inputs) if node in self._steady]
        strides = _output_strides(piece, sizes)
        return Segment(graph, strides, own, changeable, self._options.disabled, open_graph)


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
        self.graph, self.parts = fx.Graph(), list[_Part]()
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
            self.parts.append(_Part(piece, translation.inputs, changeable, translation.graph))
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


def _graph_on_symbols(
    piece: Piece[fx.Node], views: set[fx.Node], formulas: Formulas, symbols: Sequence[int]
) -> Graph:
    return _translate(piece, views, formulas.open_sizes(symbols)).graph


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


def _output_strides(piece: Piece[fx.Node], sizes: Sizes) -> list[Shape]:
    return [_strides(sizes.result(y), y in piece.passed_on) for y in piece.outputs]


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
