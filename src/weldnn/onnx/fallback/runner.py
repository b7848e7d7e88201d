"""Runs single operations outside the graph: loops over their bodies, and `onnx.reference`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from weldnn.api.model.model import Model
from weldnn.core.concurrency.imports import import_whole
from weldnn.onnx.fallback.containers import CONTAINER_OPERATORS
from weldnn.onnx.fallback.repetition import REPEATERS, Repetition
from weldnn.onnx.network import Dtypes, Network, Operation, blaming
from weldnn.onnx.read.body import Body

WITHOUT_FALLBACK = frozenset({*REPEATERS, *CONTAINER_OPERATORS})
"""Operators that run between graphs by their nature, so no warning names them."""


class FallbackRunner:
    """Keeps each operation's implementation, since finding one costs far more than a small run."""

    def __init__(self, opsets: dict[str, int], dtypes: Dtypes) -> None:
        self._opsets, self._dtypes = opsets, dtypes
        self._implementations: dict[Operation, Any] = {}
        self._within: dict[Operation, list[str]] = {}

    def prepare(
        self,
        operation: Operation,
        constants: Mapping[str, Any],
        load: Callable[[Network], tuple[Model, list[str]]],
    ) -> None:
        """Find its flaws before a run. `load` makes a body's model, and describes its fallbacks."""
        if operation.type in CONTAINER_OPERATORS:
            return
        if operation.type not in REPEATERS:
            self.implementation(operation)
            return
        with blaming(operation):
            body = Body(operation, self._opsets, self._dtypes, constants)
            model, self._within[operation] = load(body.network)
            self._implementations[operation] = Repetition(operation, body, model)

    def describe(self, fallbacks: Mapping[Operation, str]) -> list[str]:
        lines = []
        for operation, reason in fallbacks.items():
            if operation in self._within:
                lines.append(f"loop: {operation} runs its body as a model, once for each trip")
                lines += (f"  {line}" for line in self._within[operation])
            elif operation.type in CONTAINER_OPERATORS:
                lines.append(f"list: {operation} runs in Python, between the kernels")
            else:
                lines.append(f"fallback: {operation} runs through onnx.reference: {reason}")
        return lines

    def implementation(self, operation: Operation) -> Any:
        if operation not in self._implementations:
            # It is slow to import, and often not needed.
            import_whole("weldnn.onnx.fallback.implementation")
            from weldnn.onnx.fallback.implementation import Implementation

            with blaming(operation):
                self._implementations[operation] = Implementation(operation, self._opsets)
        return self._implementations[operation]

    def run(self, operation: Operation, tensors: Mapping[str, Any]) -> dict[str, Any]:
        if function := CONTAINER_OPERATORS.get(operation.type):
            inputs = [tensors[name] if name else None for name in operation.inputs]
            with blaming(operation):
                return {operation.outputs[0]: function(*inputs, **operation.attributes)}
        implementation = self.implementation(operation)
        with blaming(operation), np.errstate(all="ignore"):
            named = zip(operation.outputs, implementation.run(tensors), strict=False)
            return {name: self._typed(name, result) for name, result in named if name}

    def _typed(self, name: str, result: Any) -> Any:
        """Some implementations let NumPy widen their results."""
        is_tensor = isinstance(result, np.ndarray | np.generic)
        return np.asarray(result, self._dtypes.get(name)) if is_tensor else result
