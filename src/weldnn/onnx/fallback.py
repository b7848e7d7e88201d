"""Runs single operations through `onnx.reference`: shape arithmetic, and what has no kernel."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from weldnn.onnx.network import Operation, blaming


class Evaluator:
    """Keeps each operation's implementation, since finding one costs far more than a small run."""

    def __init__(self, opsets: dict[str, int]) -> None:
        self._opsets = opsets
        self._implementations: dict[Operation, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Evaluator, (self._opsets,)

    def implementation(self, operation: Operation) -> Any:
        if operation not in self._implementations:
            from onnx.reference import ReferenceEvaluator  # slow to import, and often not needed

            with blaming(operation):
                node = onnx.NodeProto.FromString(operation.encoded)
                node.domain = operation.domain
                graph = onnx.GraphProto(node=[node])
                (found,) = ReferenceEvaluator(graph, opsets=self._opsets).rt_nodes_
            self._implementations[operation] = found
        return self._implementations[operation]

    def run(self, operation: Operation, tensors: Mapping[str, Any]) -> dict[str, Any]:
        implementation = self.implementation(operation)
        inputs = [tensors[name] if name else None for name in operation.inputs]
        with blaming(operation), np.errstate(all="ignore"):
            if implementation.need_context():
                context = {name: tensors[name] for name in operation.reads}
                results = implementation.run(*inputs, context=context)
            else:
                results = implementation.run(*inputs)
            outputs = operation.outputs
            return {name: results[i] for i, name in enumerate(outputs) if name}
