"""Convolutions, dense layers, pools and upsampling."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from weldnn.core.window import Padding
from weldnn.graph.compose.layers import MOST_SPATIAL_AXES
from weldnn.graph.ir import Value
from weldnn.keras.translators.activations import activate
from weldnn.keras.translators.translator import (
    Translator,
    Translators,
    channel_axis,
    each_rank,
    require,
)

_OnImage = Callable[[Translator, Any, Value], Value]


def _on_image(function: _OnImage, t: Translator, layer: Any, x: Value) -> Value:
    y = t.on_channels(x, channel_axis(layer), partial(function, t, layer))
    return activate(t, layer, y) if hasattr(layer, "activation") else y


def _kernel(t: Translator, layer: Any) -> Value:
    require(not getattr(layer, "lora_enabled", False), "low-rank adaptation")
    require(layer.quantization_mode is None, "Keras's quantized layers")
    return t.variable(layer.kernel)  # type: ignore[no-any-return]


def _bias(t: Translator, layer: Any) -> Value | None:
    return t.variable(layer.bias) if layer.use_bias else None


def _filters(t: Translator, kernel: Value) -> Value:
    """From (*taps, a, b) to (b, a, *taps)."""
    taps = len(kernel.shape) - 2
    return t.transpose(kernel, (taps + 1, taps, *range(taps)))


def _conv(t: Translator, layer: Any, x: Value) -> Value:
    padding: Padding = layer.padding
    if padding == "causal":
        padding = [(layer.dilation_rate[0] * (layer.kernel_size[0] - 1), 0)]
    weights = _filters(t, _kernel(t, layer)), _bias(t, layer)
    return t.conv(x, *weights, layer.strides, padding, layer.dilation_rate, layer.groups)


def _depthwise(t: Translator, layer: Any, x: Value, kernel: Value, bias: Value | None) -> Value:
    *taps, channels, multiplier = kernel.shape
    filters = _filters(t, t.reshape(kernel, (*taps, 1, channels * multiplier)))
    return t.conv(x, filters, bias, layer.strides, layer.padding, layer.dilation_rate, channels)


def _depthwise_conv(t: Translator, layer: Any, x: Value) -> Value:
    return _depthwise(t, layer, x, _kernel(t, layer), _bias(t, layer))


def _separable_conv(t: Translator, layer: Any, x: Value) -> Value:
    y = _depthwise(t, layer, x, t.variable(layer.depthwise_kernel), None)
    return t.conv(y, _filters(t, t.variable(layer.pointwise_kernel)), _bias(t, layer))


def _conv_transpose(t: Translator, layer: Any, x: Value) -> Value:
    extras = layer.output_padding or [None] * layer.rank
    axes = zip(layer.kernel_size, layer.strides, layer.dilation_rate, extras, strict=True)
    crops = [_crops(layer.padding, (k - 1) * d + 1, stride, extra) for k, stride, d, extra in axes]
    padding = [(before, max(after, 0)) for before, after in crops]
    weights = _filters(t, _kernel(t, layer)), _bias(t, layer)
    added = [max(-after, 0) for _, after in crops]
    return t.conv_transpose(x, *weights, layer.strides, padding, layer.dilation_rate, added)


def _crops(padding: str, reach: int, stride: int, extra: int | None) -> tuple[int, int]:
    """The cells that Keras drops from each end of a transposed convolution. It may add some."""
    if padding == "valid":
        return 0, -(max(stride - reach, 0) if extra is None else extra)
    total = reach - stride if extra is None else reach // 2 * 2 - extra
    before = max(total, 0) // 2
    return before, total - before


def _dense(t: Translator, layer: Any, x: Value) -> Value:
    """On the pixels of an image it is a convolution, which fuses with its neighbours."""
    weight, bias = t.swap_axes(_kernel(t, layer)), t.variable(layer.bias)
    if 1 <= (rank := len(x.shape) - 2) <= MOST_SPATIAL_AXES:
        filters = t.unsqueeze(weight, range(2, 2 + rank))
        y = t.on_channels(x, -1, lambda image: t.conv(image, filters, bias))
    else:
        y = t.graph_order(t.dense(t.keras_order(x), weight, bias))
    return activate(t, layer, y)


def _pool(t: Translator, layer: Any, x: Value) -> Value:
    is_average = layer.pool_mode == "average"
    return t.pool(x, layer.pool_size, layer.strides, layer.padding, average=is_average)


def _global_pool(function: str, t: Translator, layer: Any, x: Value) -> Value:
    image, spatial = t.move_axis(t.keras_order(x), channel_axis(layer), 1), range(2, len(x.shape))
    y = t.reduce(function, spatial, image, keepdims=layer.keepdims)
    return t.graph_order(t.move_axis(y, 1, channel_axis(layer)))


def _upsample(t: Translator, layer: Any, x: Value) -> Value:
    factors = [layer.size] if isinstance(layer.size, int) else layer.size
    size = [n * factor for n, factor in zip(x.shape[2:], factors, strict=True)]
    interpolation = getattr(layer, "interpolation", "nearest")
    require(interpolation in {"nearest", "bilinear"}, f"{interpolation} upsampling")
    mode = ("nearest", "asymmetric") if interpolation == "nearest" else ("linear", "half_pixel")
    return t.resize(x, size, *mode, [*map(float, factors)])


_ON_IMAGES: list[tuple[list[type], _OnImage]] = [
    (each_rank("Conv{}D"), _conv),
    (each_rank("Conv{}DTranspose"), _conv_transpose),
    (each_rank("DepthwiseConv{}D", (1, 2)), _depthwise_conv),
    (each_rank("SeparableConv{}D", (1, 2)), _separable_conv),
    (each_rank("MaxPooling{}D") + each_rank("AveragePooling{}D"), _pool),
    (each_rank("UpSampling{}D"), _upsample),
]
TRANSLATORS: Translators = {
    **{kind: partial(_on_image, function) for kinds, function in _ON_IMAGES for kind in kinds},
    **dict.fromkeys(each_rank("GlobalAveragePooling{}D"), partial(_global_pool, "mean")),
    **dict.fromkeys(each_rank("GlobalMaxPooling{}D"), partial(_global_pool, "max")),
    keras.layers.Dense: _dense,
}
