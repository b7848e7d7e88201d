"""Runs single operations outside the graph: loops, lists and optionals, and the fallback."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from weldnn.api.model.model import Model
from weldnn.core.concurrency.imports import import_whole
from weldnn.onnx.fallback.containers import CONTAINER_OPERATORS
from weldnn.onnx.fallback.loops import LOOP_OPERATORS, LoopRunner
from weldnn.onnx.network import Dtypes, Network, Operation, blaming
from weldnn.onnx.read.body import Body
from weldnn.onnx.read.nodes import GraphReader

ALWAYS_IN_PYTHON = frozenset({*LOOP_OPERATORS, *CONTAINER_OPERATORS})
"""Loops and the operators on lists. They always run in Python, so they cause no warning."""


class FallbackRunner:
    """Runs operations outside the graph. Implementations are slow to make, so it keeps them."""

    def __init__(self, opsets: dict[str, int], dtypes: Dtypes) -> None:
        self._opsets, self._dtypes = opsets, dtypes
        self._implementations: dict[Operation, Any] = {}
        self._body_fallbacks: dict[Operation, list[str]] = {}

    def prepare(
        self,
        operation: Operation,
        constants: Mapping[str, Any],
        load: Callable[[Network], tuple[Model, list[str]]],
    ) -> None:
        """Make an operation's implementation now, so that its errors come at load.

        `load` returns the model of a loop's body, and a line for each fallback in it.
        """
        if operation.type in CONTAINER_OPERATORS:
            return
        if operation.type not in LOOP_OPERATORS:
            self.implementation(operation)
            return
        with blaming(operation):
            body = Body(operation, self._opsets, self._dtypes, constants)
            model, self._body_fallbacks[operation] = load(body.network)
            self._implementations[operation] = LoopRunner(operation, body, model)

    def describe(self, fallbacks: Mapping[Operation, str]) -> list[str]:
        lines = []
        for operation, reason in fallbacks.items():
            if operation in self._body_fallbacks:
                lines.append(f"loop: {operation} runs its body as a model, once for each trip")
                lines += (f"  {line}" for line in self._body_fallbacks[operation])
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
        """Turn a subgraph that is a fallback's attribute into a function that runs in NumPy."""
        reader = GraphReader(self._opsets, onnx.IR_VERSION, None)
        runner = FallbackRunner(self._opsets, {})
        operations, names = reader.read(graph, outer=()), [value.name for value in graph.input]

        def run(operations: Sequence[Operation], tensors: dict[str, Any]) -> None:
            for operation in operations:
                if operation.branches:
                    run(operation.branches[bool(tensors[operation.inputs[0]])], tensors)
                else:
                    tensors |= runner.run(operation, tensors)

        def function(*inputs: Any) -> list[Any]:
            tensors = reader.constants | dict(zip(names, inputs, strict=True))
            run(operations, tensors)
            return [tensors[value.name] for value in graph.output]

        return function

    def _typed(self, name: str, result: Any) -> Any:
        """Cast a result to its declared type, which the inputs may not imply, as a map's do not."""
        is_tensor = isinstance(result, np.ndarray | np.generic)
        return np.asarray(result, self._dtypes.get(name)) if is_tensor else result
