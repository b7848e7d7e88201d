"""Runs single operations through `onnx.reference`: shape arithmetic, and what has no kernel."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from weldnn.onnx.growth import check_result
from weldnn.onnx.network import Dtypes, Operation, blaming


class Evaluator:
    """Keeps each operation's implementation, since finding one costs far more than a small run."""

    def __init__(self, opsets: dict[str, int], dtypes: Dtypes) -> None:
        self._opsets, self._dtypes = opsets, dtypes
        self._implementations: dict[Operation, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Evaluator, (self._opsets, self._dtypes)

    def implementation(self, operation: Operation) -> Any:
        if operation not in self._implementations:
            from onnx.reference import ReferenceEvaluator  # slow to import, and often not needed

            with blaming(operation):
                graph = onnx.GraphProto(node=[onnx.NodeProto.FromString(operation.encoded)])
                self._implementations[operation] = ReferenceEvaluator(graph, opsets=self._opsets)
        return self._implementations[operation]

    def run(self, operation: Operation, tensors: Mapping[str, Any]) -> dict[str, Any]:
        implementation = self.implementation(operation)
        names = [name for name in operation.outputs[: operation.used_outputs] if name]
        with blaming(operation), np.errstate(all="ignore"):
            check_result(operation, [tensors[name] if name else None for name in operation.inputs])
            results = implementation.run(names, {name: tensors[name] for name in operation.reads})
            return {n: self._typed(n, result) for n, result in zip(names, results, strict=True)}

    def _typed(self, name: str, result: Any) -> Any:
        """Some implementations let NumPy widen their results."""
        is_tensor = isinstance(result, np.ndarray | np.generic)
        return np.asarray(result, self._dtypes.get(name)) if is_tensor else result
