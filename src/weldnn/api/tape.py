"""A record of the calls that built a graph, which builds it again for inputs of other sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from weldnn.core.arrays import Shape
from weldnn.graph.ir import Graph, Value


class Call(NamedTuple):
    layer: Callable[..., Value]
    """It takes a graph and then the arguments, and adds nodes."""
    arguments: tuple[Any, ...]
    name: str

    def apply(self, graph: Graph, values: dict[Value, Value]) -> Value:
        """With `values` standing in for those among the arguments."""
        first = len(graph.nodes)
        arguments = [values.get(a, a) if isinstance(a, Value) else a for a in self.arguments]
        result = self.layer(graph, *arguments)
        for node in graph.nodes[first:]:
            node.name = node.output.name = self.name
        return result


@dataclass(frozen=True)
class Tape:
    inputs: Sequence[Value]
    calls: Sequence[tuple[Call, Value]]
    """Each with the result that it first gave."""
    outputs: Sequence[Value]

    def build(self, *shapes: Shape) -> Graph:
        values = {x: Value(shape, x.name) for x, shape in zip(self.inputs, shapes, strict=True)}
        graph = Graph(list(values.values()))
        for call, result in self.calls:
            values[result] = call.apply(graph, values)
        graph.outputs = [values.get(value, value) for value in self.outputs]
        return graph


def needed_calls(
    calls: Sequence[tuple[Call, Value]], outputs: Sequence[Value]
) -> list[tuple[Call, Value]]:
    needed, kept = set(outputs), []
    for call, result in reversed(calls):
        if result in needed:
            needed.update(a for a in call.arguments if isinstance(a, Value))
            kept.append((call, result))
    return kept[::-1]
