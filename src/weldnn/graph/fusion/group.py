"""Several nodes that are lowered as one."""

from collections.abc import Sequence
from dataclasses import dataclass

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import DType
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.lowering import KernelOp


@dataclass(frozen=True, eq=False)
class Group(KernelOp):
    """An operation that computes a small graph, `members`."""

    members: Graph

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return [value.shape for value in self.members.outputs]

    def dtypes(self, *inputs: DType) -> Sequence[DType]:
        return [value.dtype for value in self.members.outputs]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        known = self.members.evaluate(*inputs)
        return [known[value] for value in self.members.outputs]

    def notes(self, node: Node) -> list[str]:
        return [note for member in self.members.nodes for note in member.notes]

    def as_node(self, name: str, fused: Sequence[str] | None = None) -> Node:
        """The node that replaces the members. By default, it lists all that was fused into them."""
        if fused is None:
            fused = [label for member in self.members.nodes for label in member.fused]
        return Node(self, tuple(self.members.inputs), tuple(self.members.outputs), name, (*fused,))


def subgraph(nodes: list[Node], outputs: list[Value]) -> Graph:
    """These nodes as a graph, whose inputs are all that they read from outside."""
    inner = {value for node in nodes for value in node.outputs}
    inputs = {value: None for node in nodes for value in node.operands if value not in inner}
    return Graph([*inputs], nodes, outputs)
