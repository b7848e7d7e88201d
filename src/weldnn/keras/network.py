"""A model or a layer as a flat list of calls. Nested functional models are spelled out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
from keras import KerasTensor, tree

from weldnn.keras import private
from weldnn.keras.translators import TRANSLATORS, activations

Known = dict[int, Any]
"""Maps the `id` of a symbolic tensor to its value: a real tensor, or a value in a graph."""


@dataclass(eq=False)
class Call:
    """One call of a layer, an operation or a function, on symbolic tensors."""

    operation: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    outputs: list[KerasTensor]

    @cached_property
    def inputs(self) -> list[KerasTensor]:
        return [x for x in tree.flatten((self.args, self.kwargs)) if isinstance(x, KerasTensor)]

    @property
    def name(self) -> str:
        return str(getattr(self.operation, "name", None) or getattr(self.operation, "__name__", ""))

    def apply(self, function: Callable[..., Any], known: Known, **extra: Any) -> None:
        """Call `function` with what is known for the arguments, and note its results."""
        args, kwargs = _substituted((self.args, self.kwargs), known)
        results = tree.flatten(function(*args, **kwargs | extra))
        known.update(zip(map(id, self.outputs), results, strict=False))


class Network:
    """Calls in the order that Keras runs them.

    Their symbolic tensors are new ones, since one nested model may be called in several places.
    """

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs, self.outputs = [*map(_new_tensor, inputs)], list[KerasTensor]()
        self.calls: list[Call] = []
        self.known_layers: list[Any] = []
        """The layers and models whose settings decide what the calls are."""
        self.called_layers: list[Any] = []
        """All layers and nested models that Keras would call, whether weldnn knows them or not."""

    @classmethod
    def of_model(cls, model: Any) -> "Network":
        """The network of a functional model, or of a sequential one that is built."""
        network = cls(private.graph_model(model).inputs)
        network.outputs = network._add_model(model, network.inputs)
        return network

    @classmethod
    def of_layer(cls, layer: Any, x: KerasTensor) -> "Network":
        """The network of a known layer's `call`, without what Keras does around that."""
        network = cls([x])
        network.known_layers.append(layer)
        network.called_layers.append(layer)
        y = layer.compute_output_spec(x)
        network.outputs = network._add_known_layer(private.bare_copy(layer), network.inputs, [y])
        return network

    def _add_model(self, model: Any, inputs: Sequence[KerasTensor]) -> list[KerasTensor]:
        self.known_layers.append(model)
        graph, known = private.graph_model(model), Known()
        for declared, x in zip(graph.inputs, inputs, strict=True):
            if x.dtype != declared.dtype:
                cast = private.Cast(declared.dtype, name="cast")
                (x,) = self._add(cast, [x], {}, [declared])
            known[id(declared)] = x
        for node in private.nodes_of(graph):
            args, kwargs = _substituted((node.arguments.args, node.arguments.kwargs), known)
            kwargs = {name: x for name, x in kwargs.items() if name != "mask" or x is not None}
            outputs = self._add_node(node.operation, args, kwargs, node.outputs)
            known.update(zip(map(id, node.outputs), outputs, strict=True))
        return [known[id(y)] for y in graph.outputs]

    def _add_node(self, operation: Any, args: Any, kwargs: Any, outputs: Any) -> list[KerasTensor]:
        if not isinstance(operation, keras.Layer):
            return self._add(operation, args, kwargs, outputs)
        self.called_layers.append(operation)
        if not kwargs and is_bare(operation):
            if _can_be_spelled_out(operation, args):
                return self._add_model(operation, tree.flatten(args))
            if type(operation) in TRANSLATORS:
                self.known_layers.append(operation)
                return self._add_known_layer(operation, args, outputs)
        return self._add(operation, args, kwargs, outputs)

    def _add_known_layer(self, layer: Any, args: Any, outputs: Any) -> list[KerasTensor]:
        """An activation that is a layer, or the user's function, becomes a call of its own."""
        activation = getattr(layer, "activation", None)
        if activations.is_known(activation) or isinstance(layer, keras.layers.Activation):
            return self._add(layer, args, {}, outputs)
        linear = self._add(private.bare_copy(layer, activation=None), args, {}, outputs)
        return self._add_node(activation, linear, {}, outputs)

    def _add(self, operation: Any, args: Any, kwargs: Any, outputs: Any) -> list[KerasTensor]:
        self.calls.append(Call(operation, args, kwargs, [*map(_new_tensor, outputs)]))
        return self.calls[-1].outputs


def is_bare(operation: Any) -> bool:
    """Whether calling it does just what its class's `call` says."""
    own_call = vars(operation).get("call")
    is_replaced = own_call is not None and not hasattr(own_call, "accelerator")
    has_regularizer = getattr(operation, "activity_regularizer", None) is not None
    return not (is_replaced or has_regularizer or private.is_wrapped(operation))


def _can_be_spelled_out(layer: Any, args: Sequence[Any]) -> bool:
    """Whether it is a model that gets just the inputs that it declares, in their order."""
    if len(args) != 1 or (graph := private.graph_model(layer)) is None:
        return False
    forms = [
        (isinstance(inputs, dict) and sorted(inputs), [*map(_rank, tree.flatten(inputs))])
        for inputs in (args[0], private.structures_of(graph)[0])
    ]
    return forms[0] == forms[1]


def _rank(x: Any) -> int | None:
    return len(x.shape) if isinstance(x, KerasTensor) else None


def _new_tensor(like: Any) -> KerasTensor:
    return KerasTensor(like.shape, like.dtype, name="tensor")


def _substituted(structure: Any, known: Known) -> Any:
    return tree.map_structure(
        lambda x: known[id(x)] if isinstance(x, KerasTensor) else x, structure
    )
