"""Buffer placement: chooses where values had best be written, so that no step copies them."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter, methodcaller

from weldnn.core.arrays import Shape
from weldnn.graph.fusion.chain import Chain
from weldnn.graph.fusion.winograd_group import WinogradGroup
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.conv import Conv, ConvInputs, Convolution
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.movement import Concat, PadOp, Reshape, Transpose
from weldnn.graph.ops.pool import Pool
from weldnn.runtime import Region


@dataclass(frozen=True)
class _PartOf:
    """The placement of a value that lies within another's."""

    plan: Lowering
    whole: Value
    cut: Callable[[Region], Region]

    def __call__(self, order: Shape) -> Region:
        plan, wholes = self.plan, [self.whole]
        while isinstance(placement := plan.placements.get(wholes[-1]), _PartOf):
            if plan.has_place(wholes[-1]):
                break
            wholes.append(placement.whole)
        # The outermost comes first, or each would recurse into the next.
        places = [plan.shared_place(whole, order) for whole in reversed(wholes)]
        return self.cut(places[-1])


def place_concatenated_inputs(graph: Graph, plan: Lowering) -> None:
    """Have each producer write straight into its slice of the concatenation that reads it.

    A formula, which can write rows with gaps between them, does the same for padding.
    """
    formulas = {node.output for node in graph.nodes if isinstance(node.op, Elementwise)}
    for node in graph.nodes:
        if isinstance(node.op, PadOp) and node.output not in graph.outputs:
            for x in formulas.intersection(node.operands):
                interior = itemgetter(node.op.interior(node.output.shape))
                plan.placements.setdefault(x, _PartOf(plan, node.output, interior))
        if isinstance(node.op, Concat):
            for part, span in node.op.spans(node):
                narrow = methodcaller("narrow", node.op.axis, *span)
                plan.placements.setdefault(part, _PartOf(plan, node.output, narrow))


def place_sums_on_addends(graph: Graph, plan: Lowering, prepared: Iterable[Value]) -> None:
    """Have a convolution overwrite its addend where nothing reads that later, to spare the cache.

    The addend must have a buffer of its own, of which no view is left, and must not be `prepared`.
    """
    last_readers = {value: node for node in graph.nodes for value in node.operands}
    viewed = {v for node in graph.nodes if not _makes_own_buffer(node) for v in node.operands}
    producers, taken = graph.producers(), {*graph.outputs, *plan.placements, *prepared}
    for node in graph.nodes:
        links = node.op.members.nodes if isinstance(node.op, Chain) else [node]
        add = ConvInputs.of(links[-1]).add if isinstance(links[-1].op, Conv) else None
        if not add or add in taken or add in viewed or last_readers[add] is not node:
            continue
        is_alike = add.shape == node.output.shape and add.dtype == node.output.dtype
        is_read_once = sum(link.operands.count(add) for link in links) == 1
        if is_alike and is_read_once and add in producers and _makes_own_buffer(producers[add]):
            plan.placements.setdefault(node.output, partial(_place_of, plan, add))


def _makes_own_buffer(node: Node) -> bool:
    return isinstance(node.op, Convolution | Chain | Pool | WinogradGroup)


def _place_of(plan: Lowering, value: Value, _: Shape) -> Region:
    return plan.read(value)


def place_viewed_results(
    graph: Graph,
    plan: Lowering,
    results: Iterable[tuple[Value, Region]],
    kept: Container[Value] = (),
) -> None:
    """Where a result is a view of another value, have that one written into the result's place.

    Values that are `kept` stay in the arena.
    """
    producers = graph.producers()
    for value, region in results:
        while (view := producers.get(value)) and isinstance(view.op, Reshape | Transpose):
            (value,), op = view.operands, view.op
            place = (
                region.transpose(*op.inverse.axes)
                if isinstance(op, Transpose)
                else region.reshape(*value.shape)
            )
            if place is None or value in kept:
                break
            region = place
            plan.placements.setdefault(value, partial(lambda place, _: place, place))
