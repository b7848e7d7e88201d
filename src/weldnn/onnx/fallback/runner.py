"""Runs single operations outside the graph: loops, lists and optionals, and the fallback."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from weldnn.api.model.model import Model
from weldnn.core.concurrency.imports import import_whole
from weldnn.onnx.fallback.containers import CONTAINER_OPERATORS
from weldnn.onnx.fallback.repetition import REPEATERS, Repetition
from weldnn.onnx.network import Dtypes, Network, Operation, blaming
from weldnn.onnx.read.body import Body
from weldnn.onnx.read.nodes import GraphReader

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
                lines.append(f"fallback: {operation} runs in NumPy: {reason}")
        return lines

    def implementation(self, operation: Operation) -> Any:
        if operation not in self._implementations:
            # It is slow to import, and often not needed.
            import_whole("weldnn.onnx.fallback.implementation")
            from weldnn.onnx.fallback.implementation import Implementation

            with blaming(operation):
                self._implementations[operation] = Implementation(operation, self._as_function)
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

    def _as_function(self, graph: onnx.GraphProto) -> Callable[..., list[Any]]:
        """A subgraph of a fallback, all of whose nodes fall back too."""
        reader, runner = (
            GraphReader(self._opsets, onnx.IR_VERSION, None),
            FallbackRunner(self._opsets, {}),
        )
        operations = reader.read(graph, outer=())

        def run(operations: Sequence[Operation], tensors: dict[str, Any]) -> None:
            for operation in operations:
                if operation.branches:
                    run(operation.branches[bool(tensors[operation.inputs[0]])], tensors)
                else:
                    tensors |= runner.run(operation, tensors)

        def function(*inputs: Any) -> list[Any]:
            tensors = reader.constants | {
                v.name: x for v, x in zip(graph.input, inputs, strict=True)
            }
            run(operations, tensors)
            return [tensors[value.name] for value in graph.output]

        return function

    def _typed(self, name: str, result: Any) -> Any:
        """Some types follow only from the model's declarations, such as those of a map's values."""
        is_tensor = isinstance(result, np.ndarray | np.generic)
        return np.asarray(result, self._dtypes.get(name)) if is_tensor else result
