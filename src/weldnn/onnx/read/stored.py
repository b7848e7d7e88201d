"""A network as the plain data that a pickle holds.

A node is its encoded NodeProto. An If is (name, inputs, outputs, nodes of each branch).
"""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import onnx

from weldnn.api.model.signature import Metadata, TensorInfo
from weldnn.core.stored.state import State
from weldnn.onnx.network import Network, Operation
from weldnn.onnx.read.nodes import GraphReader
from weldnn.onnx.read.order import in_order

_SIGNATURE = ("inputs", "outputs", "overridable")


def network_state(network: Network) -> State:
    def node(operation: Operation) -> Any:
        if not operation.branches:
            return operation.encoded
        branches = [[*map(node, branch)] for branch in operation.branches]
        return operation.name, operation.inputs, operation.outputs, branches

    return {
        "opsets": network.opsets,
        "nodes": [*map(node, network.operations)],
        "constants": network.constants,
        "metadata": asdict(network.metadata),
        **{part: [*map(asdict, getattr(network, part))] for part in _SIGNATURE},
    }


def restore_network(
    opsets: dict[str, int], nodes: list[Any], constants: State, metadata: State, **signature: Any
) -> Network:
    reader = GraphReader(opsets, onnx.IR_VERSION, None)

    def operation(node: Any) -> Operation:
        if isinstance(node, bytes):
            return reader.operation(onnx.NodeProto.FromString(node))
        name, inputs, outputs, bodies = node
        branches = tuple(ordered(body, filter(None, outputs)) for body in bodies)
        reads = dict.fromkeys([*inputs, *(n for branch in branches for n in _free_names(branch))])
        return Operation(
            name, "If", "", opsets[""], inputs, outputs, {}, tuple(reads), b"", branches
        )

    def ordered(body: list[Any], results: Iterable[str]) -> list[Operation]:
        operations = [*map(operation, body)]
        written = {name for operation in operations for name in operation.outputs}
        return in_order(
            operations, set(_free_names(operations)), [n for n in results if n in written]
        )

    inputs, outputs, overridable = ([TensorInfo(**i) for i in signature[p]] for p in _SIGNATURE)
    operations = ordered(nodes, [info.name for info in outputs])
    return Network(
        opsets, operations, constants, inputs, outputs, overridable, Metadata(**metadata)
    )


def _free_names(operations: list[Operation]) -> list[str]:
    """The tensors that the operations read and none of them writes."""
    written = {name for operation in operations for name in operation.outputs}
    return [name for operation in operations for name in operation.reads if name not in written]
