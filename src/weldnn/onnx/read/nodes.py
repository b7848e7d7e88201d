"""Reads the nodes of a graph, each checked against its operator's schema."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import count
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto

from weldnn.core.errors import ModelError
from weldnn.onnx.file import ModelFile
from weldnn.onnx.network import Operation, blaming
from weldnn.onnx.operators.registry import TRANSLATIONS
from weldnn.onnx.read.order import in_order
from weldnn.onnx.read.tensors import embed_external_data, read_constant, read_sparse, read_tensor

MAX_NODES = 100_000
MAX_NESTING = 32
"""The deepest nesting of subgraphs, which is also the most that protocol buffers can parse."""
OLDEST_OPSET = 7
OWN_OPSET = "weldnn.opset"
"""The metadata key that holds a node's opset, if that is not the model's."""
_PLAIN = {AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS}


class GraphReader:
    def __init__(self, opsets: dict[str, int], ir_version: int, origin: ModelFile | None) -> None:
        self.constants: dict[str, Any] = {}
        self._opsets, self._origin, self._branch_numbers = opsets, origin, count()
        self._context = onnx.checker.C.CheckerContext()
        with blaming("the model's versions"):
            self._context.ir_version, self._context.opset_imports = ir_version, opsets

    def read(self, graph: GraphProto, outer: Collection[str]) -> list[Operation]:
        """Return a graph's operations in order. `outer` names the outer tensors in scope."""
        check_node_count(len(graph.node))
        for name in _own_names(graph):
            if not isinstance(name, str):
                raise ModelError(f"the name {name!r} is not UTF-8 text")
        constants = {t.name: read_tensor(t, self._origin) for t in graph.initializer}
        constants |= {t.values.name: read_sparse(t, self._origin) for t in graph.sparse_initializer}
        operations = []
        for node in graph.node:
            if is_constant(node):
                constants[node.output[0]] = read_constant(node.attribute[0], self._origin)
            else:
                operations.append(self.operation(node))
        self.constants |= constants
        given = {*outer, *constants, *(value.name for value in graph.input)}
        return in_order(operations, given, [value.name for value in graph.output])

    def operation(self, node: NodeProto) -> Operation:
        name, domain = label(node), standard_domain(node.domain)
        self._check_operator(node)
        reads = tuple(dict.fromkeys(_reads(node)))
        inputs, outputs = tuple(node.input), tuple(node.output)
        opset = opset_of(node, self._opsets)
        operation = Operation(name, node.op_type, domain, opset, inputs, outputs, {}, reads, b"")
        with blaming(operation):
            if operation.type == "If":
                operation.branches = self._branches(node, reads)
                return operation
            node = self._self_contained(node)
            # The checker does not know the outer tensors that subgraphs read.
            if operation.type in TRANSLATIONS or not _subgraphs(node):
                self._context.opset_imports = self._opsets | {domain: _checked_opset(operation)}
                onnx.checker.check_node(node, self._context)
            operation.attributes = {entry.name: attribute_value(entry) for entry in node.attribute}
            operation.encoded = node.SerializeToString()
        return operation

    def _check_operator(self, outermost: NodeProto) -> None:
        for node in nested_nodes([outermost]):
            kind, domain = node.op_type, standard_domain(node.domain)
            with blaming(f"node {label(node)!r}"):
                version = opset_of(node, self._opsets)
                if not onnx.defs.has(str(kind), version, str(domain)):
                    place = f"domain {domain!r}" if domain else f"opset {version}"
                    raise ModelError(f"unknown operator {kind!r} in {place}")
                is_old = not domain and version < OLDEST_OPSET
                if is_old and onnx.defs.get_schema(kind, OLDEST_OPSET).since_version > version:
                    raise ModelError(
                        f"{kind} of opset {version} is too old; convert the model to opset "
                        f"{OLDEST_OPSET} or later with onnx.version_converter"
                    )

    def _branches(self, node: NodeProto, outer: Collection[str]) -> tuple[list[Operation], ...]:
        graphs = {attribute.name: attribute.g for attribute in node.attribute}
        branches = []
        for key in ("else_branch", "then_branch"):
            graph = GraphProto()
            graph.CopyFrom(graphs.get(key, GraphProto()))
            if graph.input or len(graph.output) != len(node.output) or not any(node.input[:1]):
                raise ModelError(f"it needs a condition, and a {key} with its outputs")
            suffix = f" in branch {next(self._branch_numbers)}"
            renamed = {name: name + suffix for name in _own_names(graph) if name}
            rename(graph, lambda name: renamed.get(name, name))  # noqa: B023
            for value, name in zip(graph.output, node.output, strict=True):
                if name:
                    graph.node.add(op_type="Identity", input=[value.name], output=[name])
                    value.name = name
            branches.append(self.read(graph, outer))
        return tuple(branches)

    def _self_contained(self, original: NodeProto) -> NodeProto:
        """A copy without external data, which the onnx package would look for in other places."""
        node = NodeProto()
        node.CopyFrom(original)
        node.name, node.domain = label(node), standard_domain(node.domain)
        embed_external_data(node, self._origin)
        for inner in nested_nodes([node]):
            for entry in inner.attribute:
                if entry.graphs or entry.ref_attr_name:
                    raise ModelError(f"attribute {entry.name!r} has no value that can be used")
        return node


def check_node_count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise ModelError(f"the model has {nodes:,} nodes, past the limit of {MAX_NODES:,}")


def standard_domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opset_imports(opsets: dict[str, int]) -> list[onnx.OperatorSetIdProto]:
    return [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]


def is_constant(node: NodeProto) -> bool:
    return node.op_type == "Constant" and len(node.output) == len(node.attribute) == 1


def initializers(graph: GraphProto) -> list[TensorProto]:
    """A graph's dense initializers, and the values of its sparse ones, which bear their names."""
    return [*graph.initializer, *(tensor.values for tensor in graph.sparse_initializer)]


def opset_of(node: NodeProto, opsets: dict[str, int]) -> int:
    own = [int(entry.value) for entry in node.metadata_props if entry.key == OWN_OPSET]
    return own[0] if own else opsets.get(standard_domain(node.domain), 0)


def _checked_opset(operation: Operation) -> int:
    """The opset to check against. The checker refuses deprecated forms, which files still have."""
    if onnx.defs.get_schema(operation.type, operation.opset, operation.domain).deprecated:
        return onnx.defs.get_schema(operation.type, operation.domain).since_version
    return operation.opset


def nested_graphs(*outermost: GraphProto) -> Iterator[GraphProto]:
    """These graphs and all their subgraphs, breadth first. The caller may edit each in turn."""
    level = list(outermost)
    for _ in range(MAX_NESTING + 1):
        yield from level
        level = [inner for graph in level for node in graph.node for inner in _subgraphs(node)]
        if not level:
            return
    raise ModelError(f"the model nests subgraphs past the limit of {MAX_NESTING}")


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in nested_graphs(*_subgraphs(node)):
            yield from graph.node


def label(node: NodeProto) -> str:
    """A node's name, or else its first output's. One that is not UTF-8 arrives as bytes."""
    name: str | bytes = node.name or next(iter(node.output), "")
    return name.decode(errors="replace") if isinstance(name, bytes) else name


def attribute_value(attribute: AttributeProto) -> Any:
    """An attribute's numbers or text. None for tensors and graphs, which only fallbacks read."""
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == AttributeProto.STRINGS:
        return [entry.decode(errors="replace") for entry in attribute.strings]
    return onnx.helper.get_attribute_value(attribute) if attribute.type in _PLAIN else None


def _subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _own_names(graph: GraphProto) -> set[str]:
    named = *graph.input, *initializers(graph)
    return {value.name for value in named} | {name for node in graph.node for name in node.output}


def _reads(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in _subgraphs(node):
        yield from outer_names(graph)


def outer_names(graph: GraphProto) -> list[str]:
    """The names of the outer tensors that a subgraph reads."""
    read, own = [name for node in graph.node for name in _reads(node)], _own_names(graph)
    return [name for name in read + [value.name for value in graph.output] if name not in own]


def rename(outermost: GraphProto, new_name: Callable[[str], str]) -> None:
    for graph in nested_graphs(outermost):
        for value in (*graph.input, *initializers(graph), *graph.output):
            value.name = new_name(value.name)
        for node in graph.node:
            for field in (node.input, node.output):
                field[:] = [*map(new_name, field)]
