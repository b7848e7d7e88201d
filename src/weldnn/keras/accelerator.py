"""Replaces the `call` of a model, and of the layers within that Keras still has to call.

The classes and the variables stay as they are, so all else in Keras sees the user's own model.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import keras
from keras import KerasTensor, tree

from weldnn.core.errors import ArgumentTypeError
from weldnn.framework.exporting import is_exporting
from weldnn.keras import private
from weldnn.keras.backends import backend
from weldnn.keras.network import Call, Known, Network
from weldnn.keras.segment import is_plain, plain_keras
from weldnn.keras.translators import TRANSLATORS
from weldnn.keras.translators.translator import channel_axis
from weldnn.keras.turns import POINTWISE_ALONE, Piece, Turns

_Model = TypeVar("_Model")
_MOST_CUTS = 12
_COMPILED_STEPS = "train_function", "test_function", "predict_function"


def accelerate(model: _Model) -> _Model:
    """Have a Keras model, or a layer, run on weldnn from now on. Returns the same object."""
    if not isinstance(model, keras.Layer):
        raise ArgumentTypeError(f"model must be a Keras 3 model, got {type(model).__name__}")
    backend()
    _adopt(model)
    for name in _COMPILED_STEPS if isinstance(model, keras.Model) else ():
        setattr(model, name, None)  # they were traced without weldnn
    return model


def accelerator_of(layer: Any) -> "Accelerator | None":
    return getattr(getattr(layer, "call", None), "accelerator", None)


def _adopt(layer: Any) -> None:
    """Give a layer an accelerator, unless it has one."""
    if not isinstance(layer, keras.Layer) or accelerator_of(layer):
        return
    accelerator = Accelerator(layer)

    @functools.wraps(layer.call)
    def call(*args: Any, **kwargs: Any) -> Any:
        return accelerator.call(args, kwargs)

    hidden = getattr(backend(), "hidden_from_compilers", lambda function: function)(call)
    hidden.accelerator = accelerator
    vars(layer)["call"] = hidden


class Accelerator:
    """Runs one model or layer: as turns of its network, or else by its own `call`."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._own_call = layer, layer.call
        self._has_own_call = "call" in vars(layer)
        self._cuts: list[tuple[Hashable, Turns]] = []
        self.refusals: dict[str, None] = {}
        """Why Keras ran some of its calls, where only a run could tell."""

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if is_plain.get() or private.in_symbolic_scope() or is_exporting():
            with plain_keras():
                return self._own_call(*args, **kwargs)
        if self._is_ordinary(args, kwargs):
            if graph := private.graph_model(self._layer):
                return self._call_model(graph, *args)
            if type(self._layer) in TRANSLATORS and keras.ops.is_tensor(args[0]):
                return self._call_layer(args[0], kwargs)
        for layer in private.sublayers(self._layer):
            _adopt(layer)
        return self._own_call(*args, **kwargs)

    @property
    def latest_network(self) -> Network | None:
        return self._cuts[0][1].network if self._cuts else None

    def _is_ordinary(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the call has one argument, no mask, and the `training` of the calls around it."""
        training = private.training_now()
        if len(args) != 1 or self._has_own_call or kwargs.keys() - {"training", "mask"}:
            return False
        has_mask = any(mask is not None for mask in tree.flatten(kwargs.get("mask")))
        is_inherited = kwargs.get("training", training) is training
        return is_inherited and not has_mask and not keras.ops.is_tensor(training)

    def _call_model(self, graph: Any, inputs: Any) -> Any:
        training = bool(private.training_now())
        turns = self._turns(None, training, lambda: Network.of_model(self._layer))
        outputs = self._run(turns, private.standardized_inputs(graph, inputs))
        structure = private.structures_of(graph)[1]
        return private.unpack_singleton(tree.pack_sequence_as(structure, outputs))

    def _call_layer(self, x: Any, kwargs: dict[str, Any]) -> Any:
        if reason := backend().why_not([x]):
            self.refusals[reason] = None
            return self._own_call(x, **kwargs)
        shape, dtype = (
            (None, *x.shape[1:])[: len(x.shape)],
            keras.backend.standardize_dtype(x.dtype),
        )
        channels = shape[channel_axis(self._layer) :][:1]
        form, training = (len(shape), channels, dtype), bool(private.training_now())
        turns = self._turns(form, training, lambda: self._layer_network(shape, dtype))
        first = turns.order[0]
        segment = first.segment(training) if isinstance(first, Piece) else POINTWISE_ALONE
        if isinstance(segment, str):
            return self._own_call(x, **kwargs)
        if reason := segment.why_not([x]):
            self.refusals[reason] = None
            return self._own_call(x, **kwargs)
        return self._run(turns, [x])[0]

    def _layer_network(self, shape: Any, dtype: str) -> Network:
        return Network.of_layer(self._layer, KerasTensor(shape, dtype, name="tensor"))

    def _turns(self, form: Hashable, training: bool, make: Callable[[], Network]) -> Turns:
        """The turns for inputs of this form, and for the layers' present settings.

        Earlier ones are kept, since a GAN may freeze and thaw its layers at each step.
        """
        for known, turns in self._cuts:
            if (known, turns.training) == (form, training) and turns.is_current():
                return turns
        turns = Turns(make(), training)
        self._cuts = [(form, turns), *self._cuts[: _MOST_CUTS - 1]]
        return turns

    def _run(self, turns: Turns, inputs: Sequence[Any]) -> list[Any]:
        known = dict(zip(map(id, turns.network.inputs), inputs, strict=True))
        for turn in turns.order:
            if isinstance(turn, Call):
                _run_in_keras(turn, known)
                continue
            segment = turn.segment(private.training_now())
            if reason := segment if isinstance(segment, str) else segment.run(known):
                if reason != POINTWISE_ALONE:
                    self.refusals[reason] = None
                for call in turn.calls:
                    _run_in_keras(call, known)
        return [known[id(y)] for y in turns.network.outputs]


def _run_in_keras(call: Call, known: Known) -> None:
    """Have Keras make the call. The layer may still use weldnn within its own `call`."""
    _adopt(call.operation)
    call.apply(call.operation, known)
