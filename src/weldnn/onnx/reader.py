"""Reads a file into a Network, and refuses one that is damaged."""

import os
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto

from weldnn.core.errors import ArgumentTypeError, ModelError
from weldnn.onnx.network import Network, Operation, blaming
from weldnn.onnx.tensors import describe, read_constant, read_sparse, read_tensor

MAX_FILE_BYTES = 2**31 - 1
"""Protocol buffers' own limit. External data has none."""
MAX_NODES = 100_000
_FIRST_IR_WITH_OVERRIDES = 4


def read_network(source: object) -> Network:
    model, folder = _parse(source)
    opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
    newest = onnx.defs.onnx_opset_version()
    if not 1 <= opsets.get("", 1) <= newest:
        raise ModelError(
            f"the model has opset {opsets['']}, and onnx {onnx.__version__} knows 1 to {newest}"
        )
    graph = model.graph
    constants, operations = _Reader(opsets, model.ir_version, folder).read(graph)
    inputs = [describe(value) for value in graph.input if value.name not in constants]
    overridable = [describe(value) for value in graph.input if value.name in constants]
    outputs = [describe(value) for value in graph.output]
    given = {*constants, *(info.name for info in inputs)}
    operations = _in_order(operations, given, [info.name for info in outputs])
    if model.ir_version < _FIRST_IR_WITH_OVERRIDES:
        overridable = []
    return Network(opsets, operations, constants, inputs, outputs, overridable)


def _parse(source: Any) -> tuple[ModelProto, Path | None]:
    """The model, and the folder that its external data may be in."""
    subject, folder = "the model", None
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        subject, folder = repr(str(path)), path.absolute().parent
        _check_length(subject, path.stat().st_size)
        source = path.read_bytes()
    elif hasattr(source, "read"):
        source = source.read()
    if isinstance(source, bytes | bytearray | memoryview):
        _check_length(subject, len(source))
        try:
            source = ModelProto.FromString(bytes(source))
        except DecodeError:
            raise ModelError(f"{subject} is not an ONNX file, or is truncated") from None
    if not isinstance(source, ModelProto):
        raise ArgumentTypeError(
            f"model must be a path, bytes or an onnx.ModelProto, got {type(source).__name__}"
        )
    if not (source.graph.output and source.opset_import):
        lacking = "opset" if source.graph.output else "graph with outputs"
        raise ModelError(f"{subject} is not an ONNX file, or is truncated: it has no {lacking}")
    return source, folder


def _check_length(subject: str, length: int) -> None:
    if length > MAX_FILE_BYTES:
        raise ModelError(f"{subject} has {length:,} bytes, past the limit of {MAX_FILE_BYTES:,}")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class _Reader:
    def __init__(self, opsets: dict[str, int], ir_version: int, folder: Path | None) -> None:
        self._opsets, self._folder = opsets, folder
        self._context = onnx.checker.C.CheckerContext()
        with blaming("the model's versions"):
            self._context.ir_version, self._context.opset_imports = ir_version, opsets

    def read(self, graph: GraphProto) -> tuple[dict[str, Any], list[Operation]]:
        if len(graph.node) > MAX_NODES:
            raise ModelError(
                f"the model has {len(graph.node):,} nodes, past the limit of {MAX_NODES:,}"
            )
        constants = {t.name: read_tensor(t, self._folder) for t in graph.initializer}
        constants |= {t.values.name: read_sparse(t, self._folder) for t in graph.sparse_initializer}
        operations = []
        for node in graph.node:
            if node.op_type == "Constant" and len(node.output) == len(node.attribute) == 1:
                constants[node.output[0]] = read_constant(node.attribute[0], self._folder)
            else:
                operations.append(self._operation(node))
        return constants, operations

    def _operation(self, node: NodeProto) -> Operation:
        name, domain = node.name or next(iter(node.output), ""), _domain(node.domain)
        subject = f"node {name!r} ({node.op_type})"
        with blaming(subject):
            version = self._opsets.get(domain, 0)
            if not onnx.defs.has(node.op_type, version, domain):
                place = f"domain {domain!r}" if domain else f"ONNX opset {version}"
                raise ModelError(f"unknown operator {node.op_type!r} in {place}")
            if not any(_subgraphs(node)):
                onnx.checker.check_node(node, self._context)
            attributes = {entry.name: self._attribute(entry) for entry in node.attribute}
        inputs, outputs = tuple(node.input), tuple(node.output)
        reads = tuple(dict.fromkeys(_reads(node)))
        encoded = node.SerializeToString()
        return Operation(name, node.op_type, domain, inputs, outputs, attributes, reads, encoded)

    def _attribute(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.TENSOR:
                return read_tensor(attribute.t, self._folder)
            case AttributeProto.INT | AttributeProto.INTS:
                return onnx.helper.get_attribute_value(attribute)
            case AttributeProto.FLOAT | AttributeProto.FLOATS:
                return onnx.helper.get_attribute_value(attribute)
        return None  # of use to fallbacks alone, which read the encoded node


def _subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def _reads(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in _subgraphs(node):
        own = {value.name for values in (graph.input, graph.initializer) for value in values}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in _reads(inner)]
        yield from (name for name in read + [v.name for v in graph.output] if name not in own)


def _in_order(operations: list[Operation], given: set[str], outputs: list[str]) -> list[Operation]:
    """The operations that the outputs need, in the file's order if that can be run."""
    producers: dict[str, Operation] = {}
    for operation in operations:
        for name in filter(None, operation.outputs):
            if name in producers or name in given:
                raise ModelError(f"{operation} writes {name!r}, which already has a value")
            producers[name] = operation
    sources: dict[Operation, list[Operation]] = {}
    wanted: list[tuple[object, str]] = [("the model's output", name) for name in outputs]
    while wanted:
        reader, name = wanted.pop()
        if name not in producers and name not in given:
            raise ModelError(f"{reader} needs {name!r}, which is no input, weight or node's output")
        if (producer := producers.get(name)) and producer not in sources:
            sources[producer] = [producers[read] for read in producer.reads if read in producers]
            wanted += [(producer, read) for read in producer.reads]
    place = {operation: i for i, operation in enumerate(operations)}
    if all(place[source] < place[reader] for reader in sources for source in sources[reader]):
        return sorted(sources, key=place.__getitem__)
    try:
        return list(TopologicalSorter(sources).static_order())
    except CycleError as error:
        raise ModelError(f"the graph has a cycle through {error.args[1][0]}") from None
