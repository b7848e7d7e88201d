"""Activations: as functions, as layers and as operations."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import activations, layers
from keras.src.activations import activations as activation_operations
from keras.src.ops import nn

from weldnn.core.activation import Activation
from weldnn.graph.ir import Value
from weldnn.keras.translators.translator import Translator, Translators, require

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_Function = Callable[[Translator, Value], Value]


def _named(name: str, *parameters: float) -> _Function:
    return lambda t, x: t.apply(Activation(name, *parameters), x)


def _relu(t: Translator, layer: Any, x: Value) -> Value:
    slope, highest = float(layer.negative_slope), layer.max_value
    require(not layer.threshold, "a ReLU with a threshold")
    if slope:
        x = _named("leaky_relu", slope)(t, x)
        return x if highest is None else t.clip(x, -math.inf, float(highest))
    return _named("relu")(t, x) if highest is None else t.clip(x, 0, float(highest))


def _sigmoid(t: Translator, x: Value) -> Value:
    y = _named("sigmoid")(t, x)
    t.logits[y] = x
    return y


def _softmax(t: Translator, x: Value, axis: Any = -1, *, log: bool = False) -> Value:
    axes = [*axis] if isinstance(axis, list | tuple) else [axis]
    require(len(axes) == 1 and axis is not None, "a softmax over several axes")
    y = t.softmax(x, t.axis(x, axes[0]), log)
    if not log:
        t.logits[y] = x
    return y


def _mish(t: Translator, x: Value) -> Value:
    return t.apply("multiply", x, _named("tanh")(t, t.apply("softplus", x)))


_FUNCTIONS: dict[str, _Function] = {
    "linear": lambda t, x: x,
    **{name: _named(name) for name in ("relu", "relu6", "elu", "gelu", "silu", "tanh")},
    "leaky_relu": _named("leaky_relu", 0.2),
    "hard_sigmoid": _named("hard_sigmoid"),
    "hard_silu": _named("hard_swish"),
    "selu": lambda t, x: t.times(_named("elu", _SELU_ALPHA)(t, x), _SELU_SCALE),
    "softplus": lambda t, x: t.apply("softplus", x),
    "exponential": lambda t, x: t.apply("exp", x),
    "mish": _mish,
    "sigmoid": _sigmoid,
    "softmax": _softmax,
    "log_softmax": partial(_softmax, log=True),
}
_BY_FUNCTION = {id(getattr(activations, name)): own for name, own in _FUNCTIONS.items()}


def is_known(activation: Any) -> bool:
    """Whether a layer's `activation` is None, or one of Keras's functions that weldnn has."""
    return activation is None or id(activation) in _BY_FUNCTION


def activate(t: Translator, layer: Any, x: Value) -> Value:
    """Apply a layer's `activation`."""
    require(is_known(layer.activation), "this activation")
    return x if layer.activation is None else _BY_FUNCTION[id(layer.activation)](t, x)


def _operation(name: str) -> Callable[..., Value]:
    return lambda t, _, x: _FUNCTIONS[name](t, x)


def _leaky_relu(t: Translator, layer: Any, x: Value) -> Value:
    return _named("leaky_relu", float(layer.negative_slope))(t, x)


_OPERATIONS = {
    nn.Relu: "relu",
    nn.Relu6: "relu6",
    nn.Silu: "silu",
    nn.Selu: "selu",
    nn.Sigmoid: "sigmoid",
    nn.Softplus: "softplus",
    nn.HardSigmoid: "hard_sigmoid",
    nn.HardSilu: "hard_silu",
    keras.src.ops.numpy.Tanh: "tanh",
    activation_operations.Mish: "mish",
}
TRANSLATORS: Translators = {
    layers.Activation: activate,
    layers.PReLU: lambda t, layer, x: t.apply("prelu", *t.broadcast(x, layer.alpha)),
    **dict.fromkeys([layers.ReLU, activation_operations.ReLU], _relu),
    **dict.fromkeys([layers.LeakyReLU, nn.LeakyRelu], _leaky_relu),
    **dict.fromkeys([layers.ELU, nn.Elu], lambda t, op, x: _named("elu", float(op.alpha))(t, x)),
    **dict.fromkeys([layers.Softmax, nn.Softmax], lambda t, op, x: _softmax(t, x, op.axis)),
    nn.LogSoftmax: lambda t, op, x: _softmax(t, x, op.axis, log=True),
    nn.Gelu: lambda t, op, x: _named("gelu_tanh" if op.approximate else "gelu")(t, x),
    **{kind: _operation(name) for kind, name in _OPERATIONS.items()},
}
