"""All that weldnn uses of Keras beyond its public interface."""

from collections.abc import Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.autocast_scope import AutocastScope
from keras.src.backend.common.masking import get_keras_mask
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.models.functional import Functional, unpack_singleton
from keras.src.ops.core import Cast

from weldnn.core.errors import WeldnnError

__all__ = ["AutocastScope", "Cast", "get_keras_mask", "in_symbolic_scope", "unpack_singleton"]

_OLDEST = 3, 16
"""Earlier releases pass `training` to layers by other rules."""

_WRAPPERS = (
    "_remat_mode",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)

if not _OLDEST <= tuple(map(int, keras.__version__.split(".")[:2])) < (_OLDEST[0] + 1, 0):
    raise WeldnnError(f"weldnn needs Keras 3.16 or a later Keras 3, not {keras.__version__}")


def training_now() -> Any:
    """The `training` that a layer would get, if it were called now without that argument."""
    context = global_state.get_global_attribute("current_call_ctx")
    return context and context.get_value("training")


def graph_model(layer: Any) -> Any:
    """The functional model that the layer's `call` runs, or None."""
    if type(layer).call is keras.Sequential.call:
        return layer._functional
    return layer if type(layer).call is Functional.call else None


def nodes_of(model: Any) -> Iterator[Any]:
    """Those of a functional model, in the order that Keras runs them."""
    for depth in sorted(model._nodes_by_depth, reverse=True):
        yield from (n for n in model._nodes_by_depth[depth] if n.operation and not n.is_input)


def standardized_inputs(model: Any, inputs: Any) -> list[Any]:
    """A flat list of tensors, in the types and ranks that a functional model declares."""
    return [*model._standardize_inputs(inputs)]


def structures_of(model: Any) -> tuple[Any, Any]:
    """A functional model's inputs and outputs, nested as the user gave them."""
    return model._inputs_struct, model._outputs_struct


def sublayers(layer: Any) -> list[Any]:
    return [*getattr(layer, "_layers", ())]


def stored_dtype(variable: Any) -> str:
    """A variable's own `dtype` attribute changes with the layer that is being called."""
    return str(variable._dtype)


def is_wrapped(operation: Any) -> bool:
    """Whether it is rematerialized, or has hooks as a module of PyTorch's."""
    return any(map(vars(operation).get, _WRAPPERS))


def settings_of(layer: Any) -> list[str]:
    """The names of the attributes that decide what a built-in layer or model computes."""
    held = {*vars(layer), *getattr(layer, "_modules", ())}  # PyTorch keeps layers apart
    if isinstance(layer, keras.Model):
        names = ["_functional", "activity_regularizer", "_dtype_policy"]
    else:
        names = [*(name for name in held if name[0] != "_"), "_dtype_policy", "_kernel"]
        if isinstance(layer, keras.layers.BatchNormalization):
            names.append("_trainable")
    return [name for name in names if name in held and name not in {"call", "training"}]


def bare_copy(layer: Any, **settings: Any) -> Any:
    """A layer with the same variables, whose call does nothing but compute."""
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer), _remat_mode=None, _losses=[], _loss_ids=set())
    vars(copy).update(activity_regularizer=None, **settings)
    vars(copy).pop("call", None)
    return copy


def logits_of(tensor: Any) -> Any:
    return tensor._keras_logits


def set_logits(tensor: Any, logits: Any) -> None:
    """On TensorFlow, Keras's cross-entropies take these in place of the probabilities."""
    tensor._keras_logits = logits
