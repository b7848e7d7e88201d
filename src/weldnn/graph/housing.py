"""Chooses where values had best be written, so that no later step need copy them."""

from collections.abc import Iterable
from functools import partial

from weldnn.core.arrays import Shape
from weldnn.graph.ir import Graph, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.movement import Concat, Reshape, Surround, Transpose
from weldnn.runtime import Region


def house_concatenated_inputs(graph: Graph, plan: Lowering) -> None:
    """Have each producer write straight into its slice of the concatenation that reads it.

    A formula, which can write rows with gaps between them, does the same for padding.
    """

    def home(whole: Value, axis: int, span: tuple[int, int], order: Shape) -> Region:
        return plan.shared_home(whole, order).narrow(axis, *span)

    def interior(padded: Value, op: Surround, order: Shape) -> Region:
        return plan.shared_home(padded, order)[op.interior(padded.shape)]

    formulas = {node.output for node in graph.nodes if isinstance(node.op, Elementwise)}
    for node in graph.nodes:
        if isinstance(node.op, Surround) and node.output not in graph.outputs:
            for x in formulas.intersection(node.operands):
                plan.homes.setdefault(x, partial(interior, node.output, node.op))
        if isinstance(node.op, Concat):
            for part, span in node.op.spans(node):
                plan.homes.setdefault(part, partial(home, node.output, node.op.axis, span))


def house_viewed_results(
    graph: Graph, plan: Lowering, results: Iterable[tuple[Value, Region]]
) -> None:
    """Where a result is a view of another value, have that one written into the result's place."""
    producers = graph.producers()
    for value, region in results:
        while (view := producers.get(value)) and isinstance(view.op, Reshape | Transpose):
            (value,), op = view.operands, view.op
            place = (
                region.transpose(*op.inverse.axes)
                if isinstance(op, Transpose)
                else region.reshape(*value.shape)
            )
            if place is None:
                break
            region = place
            plan.homes.setdefault(value, partial(lambda place, _: place, place))
