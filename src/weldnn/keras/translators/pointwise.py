"""Merges, arithmetic, reductions, rescaling, and the layers that draw random numbers."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import keras
import numpy as np
from keras import layers
from keras.src.applications.convnext import LayerScale, StochasticDepth
from keras.src.applications.inception_resnet_v2 import CustomScaleLayer
from keras.src.ops import numpy as operations

from weldnn.graph.ir import Value
from weldnn.keras.private import Cast
from weldnn.keras.translators.translator import (
    Translator,
    Translators,
    UnsupportedError,
    each_rank,
    require,
)

RANDOM_LAYERS = (
    *each_rank("SpatialDropout{}D"),
    layers.Dropout,
    layers.AlphaDropout,
    layers.GaussianDropout,
    layers.GaussianNoise,
    StochasticDepth,
)
"""They do nothing in inference."""


def _function(name: str, t: Translator, _: Any, *operands: Any) -> Value:
    return t.apply(name, *t.broadcast(*operands))


def _merge(name: str, t: Translator, _: Any, parts: Sequence[Value]) -> Value:
    """Keras gives a part of lower rank its missing axes after the batch."""
    rank = max(len(x.shape) for x in parts)
    full = [t.unsqueeze(t.keras_order(x), range(1, 1 + rank - len(x.shape))) for x in parts]
    return reduce(partial(t.apply, name), map(t.graph_order, full))


def _average(t: Translator, layer: Any, parts: Sequence[Value]) -> Value:
    return t.apply("divide", _merge("add", t, layer, parts), len(parts))


def _reduce(function: str, t: Translator, operation: Any, x: Value) -> Value:
    require(getattr(operation, "initial", None) is None, "an initial value")
    given = range(len(x.shape)) if operation.axis is None else np.ravel(operation.axis).tolist()
    require(given, "a reduction over no axes")
    y = t.keras_order(t.reduce(function, [t.axis(x, axis) for axis in given], x))
    return t.graph_order(y if operation.keepdims else t.squeeze(y, given))


def _rescale(t: Translator, layer: Any, x: Value) -> Value:
    scale = layer.scale
    if (rank := np.ndim(scale)) and keras.config.image_data_format() == "channels_first":
        scale = np.reshape(scale, np.shape(scale) + (1,) * (3 - rank))
    x, scale, offset = t.broadcast(x, scale, layer.offset)
    return t.apply("add", t.apply("multiply", x, scale), offset)


def _standardize(t: Translator, layer: Any, x: Value) -> Value:
    require(layer.mean is not None, "a Normalization that has no statistics yet")
    x, mean, variance = t.broadcast(x, layer.mean, layer.variance)
    deviation = t.apply("maximum", t.apply("sqrt", variance), keras.config.epsilon())
    if layer.invert:
        return t.apply("add", t.apply("multiply", x, deviation), mean)
    return t.apply("divide", t.apply("subtract", x, mean), deviation)


def _scaled_residual(t: Translator, layer: Any, parts: Sequence[Value]) -> Value:
    return t.apply("add", parts[0], t.times(parts[1], layer.scale))


def _identity(t: Translator, _: Any, x: Any) -> Value:
    require(isinstance(x, Value), "this layer on several tensors")
    return x  # type: ignore[no-any-return]


def _random(t: Translator, layer: Any, x: Value) -> Value:
    if t.training:
        raise UnsupportedError("its random numbers have to be Keras's own")
    return x


_FUNCTIONS = {
    **{name: name.lower() for name in ("Add", "Subtract", "Multiply", "Divide", "Negative")},
    **{name: name.lower() for name in ("Maximum", "Minimum", "Sqrt", "Exp", "Log", "Abs")},
    "TrueDivide": "divide",
    "Absolute": "abs",
}
_MERGES = "Add", "Subtract", "Multiply", "Maximum", "Minimum"
TRANSLATORS: Translators = {
    **{getattr(operations, name): partial(_function, ours) for name, ours in _FUNCTIONS.items()},
    **{getattr(layers, name): partial(_merge, name.lower()) for name in _MERGES},
    **{
        getattr(operations, name): partial(_reduce, name.lower()) for name in ("Mean", "Sum", "Max")
    },
    **dict.fromkeys(RANDOM_LAYERS, _random),
    **dict.fromkeys([layers.Identity, Cast], _identity),
    operations.Square: lambda t, _, x: t.apply("multiply", x, x),
    layers.Average: _average,
    layers.Rescaling: _rescale,
    layers.Normalization: _standardize,
    LayerScale: lambda t, layer, x: _function("multiply", t, layer, x, layer.gamma),
    CustomScaleLayer: _scaled_residual,
}
