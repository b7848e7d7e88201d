"""Batch, group, layer and other norms."""

from typing import Any

from keras import layers

from weldnn.graph.compose import SQUARE, axis_of
from weldnn.graph.ir import Value
from weldnn.keras.translators.translator import (
    Translator,
    Translators,
    UnsupportedError,
    require,
)

_LEAST_SQUARED_LENGTH = 1e-24


def _scale_and_shift(t: Translator, layer: Any) -> tuple[Any, Any]:
    gamma, beta = layer.gamma if layer.scale else None, layer.beta if layer.center else None
    return t.variable(gamma), t.variable(beta)


def _batch_norm(t: Translator, layer: Any, x: Value) -> Value:
    """Keras's moving variance follows the biased one. A frozen layer uses it in training too."""
    moving = layer.moving_mean, layer.moving_variance
    (scale, shift), (mean, variance) = _scale_and_shift(t, layer), map(t.variable, moving)
    epsilon, momentum = float(layer.epsilon), layer.momentum

    def normalize(image: Value) -> Value:
        if not (t.training and layer.trainable):
            return t.frozen_norm(image, scale, shift, mean, variance, epsilon)
        if layer.synchronized:
            raise UnsupportedError("it shares its statistics with other replicas")
        require(not layer.renorm, "batch renormalization")
        require(isinstance(momentum, float | int), "a momentum that is no plain number")
        y, *batch = t.training_norm(image, scale, shift, epsilon)
        for variable, old, new in zip(moving, (mean, variance), batch, strict=True):
            t.assign(variable, t.moving_average(old, new, momentum, 1 - momentum))
        return y

    return t.on_channels(x, layer.axis, normalize)


def _group_norm(t: Translator, layer: Any, x: Value) -> Value:
    require(layer.axis == -1 or layer.axis > 0, "this axis of a group norm")
    settings = layer.groups, *_scale_and_shift(t, layer), float(layer.epsilon)
    return t.on_channels(x, layer.axis, lambda image: t.group_norm(image, *settings))


def _first_of_last_axes(x: Value, axes: Any) -> int:
    found = sorted(axis_of(axis, len(x.shape)) for axis in axes)
    require(found == [*range(found[0], len(x.shape))], "this norm over other axes than the last")
    return found[0]


def _layer_norm(t: Translator, layer: Any, x: Value) -> Value:
    require(not layer.rms_scaling, "rms_scaling")
    settings = t.variable(layer.gamma), t.variable(layer.beta), float(layer.epsilon)
    plain = t.keras_order(x)
    if len(layer.axis) == 1:
        y = t.layer_norm(t.move_axis(plain, layer.axis[0], -1), -1, *settings)
        return t.graph_order(t.move_axis(y, -1, layer.axis[0]))
    return t.graph_order(t.layer_norm(plain, _first_of_last_axes(x, layer.axis), *settings))


def _rms_norm(t: Translator, layer: Any, x: Value) -> Value:
    first, scale = _first_of_last_axes(x, layer.axis), t.variable(layer.scale)
    return t.graph_order(t.rms_norm(t.keras_order(x), first, scale, float(layer.epsilon)))


def _unit_norm(t: Translator, layer: Any, x: Value) -> Value:
    axes = [layer.axis] if isinstance(layer.axis, int) else layer.axis
    squares = t.reduce("sum", [t.axis(x, axis) for axis in axes], x, of=SQUARE)
    return t.apply("divide", x, t.apply("sqrt", t.apply("maximum", squares, _LEAST_SQUARED_LENGTH)))


TRANSLATORS: Translators = {
    layers.BatchNormalization: _batch_norm,
    layers.GroupNormalization: _group_norm,
    layers.LayerNormalization: _layer_norm,
    layers.RMSNormalization: _rms_norm,
    layers.UnitNormalization: _unit_norm,
}
