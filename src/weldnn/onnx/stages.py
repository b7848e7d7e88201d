"""Divides a network into stages: a graph of kernels, then what falls back, and so on to the end."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from weldnn.api.recipe import Recipe, Stage, Tensors
from weldnn.graph.ir import Graph
from weldnn.onnx.fallback import Evaluator
from weldnn.onnx.network import Network, Operation
from weldnn.onnx.operators.registry import TRANSLATIONS
from weldnn.onnx.reader import read_network
from weldnn.onnx.translator import Translator


def make_recipe(source: object, strict: bool) -> Recipe:
    network = read_network(source)
    return Recipe(network.inputs, network.outputs, Stager(network).first_stage)


class Stager:
    def __init__(self, network: Network) -> None:
        self._network, self._evaluator = network, Evaluator(network.opsets)
        self._outputs = [info.name for info in network.outputs]
        self._objections = {
            operation: reason
            for operation in network.operations
            if (reason := _objection(operation))
        }

    def first_stage(self, given: Mapping[str, Any]) -> tuple[Graph, Stage]:
        return self._stage(self._network.operations, self._network.constants, given)

    def _stage(
        self, operations: Sequence[Operation], known: Mapping[str, Any], given: Mapping[str, Any]
    ) -> tuple[Graph, Stage]:
        opset = self._network.opsets.get("", 0)
        translator = Translator(opset, self._evaluator, self._objections, dict(known), given)
        translator.translate(operations)
        graph, fallbacks, waiting = translator.scope.graph, translator.fallbacks, translator.waiting
        kept = dict.fromkeys([*self._outputs, *(name for op in waiting for name in op.reads)])
        read = kept | dict.fromkeys(name for operation in fallbacks for name in operation.reads)
        outputs = [name for name in read if name in translator.computed]
        graph.outputs = [translator.computed[name] for name in outputs]
        constants = {name: translator.known[name] for name in read if name in translator.known}
        return graph, Stage(
            [value.name for value in graph.inputs],
            outputs,
            partial(self._finish, list(fallbacks), constants, list(kept), not waiting),
            [f"fallback: {op} runs through onnx.reference: {why}" for op, why in fallbacks.items()],
            partial(self._stage, waiting, constants) if waiting else None,
        )

    def _finish(
        self,
        fallbacks: list[Operation],
        constants: Tensors,
        kept: list[str],
        is_last: bool,
        tensors: Tensors,
    ) -> Tensors:
        scope = constants | tensors
        for operation in fallbacks:
            tensors |= (results := self._evaluator.run(operation, scope))
            scope |= results
        if is_last:
            return {n: tensors[n] if n in tensors else deepcopy(constants[n]) for n in kept}
        return {name: tensors[name] for name in kept if name in tensors}


def _objection(operation: Operation) -> str | None:
    if operation.domain or operation.type not in TRANSLATIONS:
        return "no kernel for this operator"
    return TRANSLATIONS[operation.type].objection(operation)
