"""The walk that the passes share: it copies a graph node by node, and lets a rule replace each."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property
from types import UnionType

from weldnn.graph.ir import Graph, Node, Op, Value, make_node
from weldnn.graph.passes.dead_code import drop_unused

Values = tuple[Value, ...]
Rule = Callable[["Rewriter", Node], Node | Values | None]
Fold = Callable[[Node], Values | None]


def rewrite(
    graph: Graph, rule: Rule, only: type | UnionType = Op, fold: Fold | None = None
) -> Graph:
    """The graph after `rule` has been applied, in order, to each node of type `only`.

    The rule gets the new graph so far, to which it may add nodes, and one node. It returns:

    - None, to keep the node;
    - another node, which must write the same outputs;
    - or a value for each output, which later nodes then read in its place.

    Nodes that this leaves unused are removed. `fold` is offered each node that the rule adds, and
    may return its outputs as constants.
    """
    result = Rewriter(graph, rule, only, fold)
    for node in graph.nodes:
        if result.replacements or isinstance(node.op, only):
            result.visit(node)
        else:
            result.nodes.append(node)  # the same as a visit, but quicker
    if result.nodes == graph.nodes:
        return graph
    outputs = [result.replacements.get(value, value) for value in graph.outputs]
    return drop_unused(Graph(graph.inputs, result.nodes, outputs))


def contains(graph: Graph, kind: type | UnionType) -> bool:
    """Whether any node's operation is of this type."""
    return any(isinstance(node.op, kind) for node in graph.nodes)


class Dataflow:
    """Which nodes write and read each value of a finished graph. Each table is made on demand."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @cached_property
    def uses(self) -> Counter[Value]:
        return self._graph.use_counts()

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return self._graph.producers()

    @cached_property
    def readers(self) -> dict[Value, list[Node]]:
        readers = defaultdict(list)
        for node in self._graph.nodes:
            for value in node.operands:
                readers[value].append(node)
        return readers

    def fusable_producer(self, value: Value, uses: int = 1) -> Node | None:
        """The producer of a value that is read just `uses` times. Being an output counts."""
        return self.producers.get(value) if self.uses[value] == uses else None


class Rewriter(Graph):
    """The new graph, while `rewrite` builds it. `original` describes the old one."""

    def __init__(self, graph: Graph, rule: Rule, only: type | UnionType, fold: Fold | None) -> None:
        super().__init__(graph.inputs)
        self.original = Dataflow(graph)
        self.replacements: dict[Value, Value] = {}
        self._rule, self._only, self._fold = rule, only, fold

    def add(self, op: Op, *inputs: Value | None, name: str = "") -> Value:
        node = make_node(op, *inputs, name=name)
        if self._fold and (constants := self._fold(node)):
            return constants[0]
        self.nodes.append(node)
        return node.output

    def visit(self, node: Node) -> Values:
        """Append the node, or what the rule makes of it, and return what stands for its outputs."""
        if self.replacements and not self.replacements.keys().isdisjoint(node.inputs):
            inputs = tuple(value and self.replacements.get(value, value) for value in node.inputs)
            node = Node(node.op, inputs, node.outputs, node.name, node.fused, node.schedule)
        result = self._rule(self, node) if isinstance(node.op, self._only) else None
        if isinstance(result, tuple):
            self.replacements.update(zip(node.outputs, result, strict=True))
            return result
        self.nodes.append(result or node)
        return node.outputs
