"""Builds the graph of one stage: everything that kernels can compute from the tensors at hand."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from weldnn.core.errors import WeldnnError
from weldnn.graph.ir import Value, constant_value
from weldnn.onnx.fallback import Evaluator
from weldnn.onnx.network import Operation
from weldnn.onnx.operators.registry import TRANSLATIONS, Declined, Need, Scope
from weldnn.runtime.regions import FLOAT32


class _NotYet(Exception):
    """An operation needs the elements of a tensor that this stage has yet to compute."""


class Translator:
    """A tensor is `known` while planning, `given` when the stage starts, or computed by it."""

    def __init__(
        self,
        opset: int,
        evaluator: Evaluator,
        objections: Mapping[Operation, str],
        known: dict[str, Any],
        given: Mapping[str, Any],
    ) -> None:
        self.scope, self.known = Scope(opset), known
        self.values: dict[str, Value] = {}
        self.computed: dict[str, Value] = {}
        self.fallbacks: dict[Operation, str] = {}
        """What runs after the graph, each with the reason."""
        self.waiting: list[Operation] = []
        """What is left to later stages."""
        self._evaluator, self._objections, self._given = evaluator, objections, given
        self._after_graph: set[str] = set()
        self._later: set[str] = set()

    def translate(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            try:
                self._translate(operation)
            except Declined as reason:
                self.fallbacks[operation] = str(reason)
                self._after_graph.update(operation.outputs)
            except _NotYet:
                self.waiting.append(operation)
                self._later.update(operation.outputs)

    def _translate(self, operation: Operation) -> None:
        if not self._later.isdisjoint(operation.reads):
            raise _NotYet
        if all(name in self.known for name in operation.reads):
            self.known.update(self._evaluator.run(operation, self.known))
            return
        if operation in self._objections:
            raise Declined(self._objections[operation])
        if not self._after_graph.isdisjoint(operation.reads):
            raise _NotYet
        translation = TRANSLATIONS[operation.type]
        self.scope.operation = operation
        try:
            inputs = [
                self._input(name, translation.need(i)) if name else None
                for i, name in enumerate(operation.inputs)
            ]
            results = translation.function(self.scope, *inputs, **operation.attributes)
        except WeldnnError as error:
            raise operation.error(error) from None
        results = results if isinstance(results, list) else [results]
        if any(operation.outputs[len(results) :]):
            raise Declined("no kernel for its optional outputs")
        for name, result in zip(operation.outputs, results, strict=False):
            (self.computed if isinstance(result, Value) else self.known)[name] = result

    def _input(self, name: str, need: Need) -> Any:
        if need is Need.VALUE:
            return self.computed.get(name) or self.values.get(name) or self._new_value(name)
        if name in self.known:
            return self.known[name].ravel().tolist() if need is Need.NUMBERS else self.known[name]
        if need is Need.NUMBERS and name in self.computed:
            raise _NotYet
        raise Declined(f"no kernel where {name!r} varies")

    def _new_value(self, name: str) -> Value:
        array = self.known[name] if name in self.known else self._given[name]
        if not isinstance(array, np.ndarray) or array.dtype != FLOAT32:
            raise Declined(f"no kernel for {getattr(array, 'dtype', 'sequences')}")
        if name in self.known:
            value = constant_value(array, name)
        else:
            value = Value(array.shape, name)
            self.scope.graph.inputs.append(value)
        self.values[name] = value
        return value
