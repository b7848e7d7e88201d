"""Single calls: functions, layers, descriptors and `weldnn.tf`."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import weldnn
from benchmarks.fingerprint.cases.case import Case, noise
from benchmarks.fingerprint.targets import BFLOAT16
from weldnn.cli.profiling.limits import measure_limits

# The shapes of the images and of the weight, and the settings.
_CONVOLUTIONS = {
    "1×1": ((2, 64, 14, 14), (40, 64, 1, 1), {}),
    "3×3": ((4, 64, 28, 28), (64, 64, 3, 3), {"padding": 1}),
    "first layer": ((2, 3, 32, 32), (16, 3, 3, 3), {"stride": 2}),
    "depthwise": ((2, 32, 15, 15), (32, 1, 3, 3), {"stride": 2, "groups": 32}),
    "strided 3×3": ((4, 64, 56, 56), (64, 64, 3, 3), {"stride": 2, "padding": 1}),
    "strided 1×1": ((2, 16, 8, 8), (3, 16, 1, 1), {"stride": 2}),
    "large first layer": ((1, 3, 224, 224), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
    "dilated volume": ((1, 8, 6, 6, 6), (16, 4, 2, 2, 2), {"dilation": 2, "groups": 2}),
}


def cases() -> Iterator[Case]:
    for name, layer in _CONVOLUTIONS.items():
        yield Case(f"conv and conv_backward, {name}", partial(_conv_both_ways, *layer))
        run = partial(_conv_both_ways, *layer, precision="bfloat16")
        yield Case(f"conv and conv_backward in bfloat16, {name}", run, BFLOAT16)
    x, weight, bias = noise(2, 24, 9, 9), noise(24, 24, 3, 3), noise(24)
    last, filters = (np.ascontiguousarray(a) for a in (np.moveaxis(x, 1, -1), weight.T))
    fused = {"padding": 1, "activation": "relu"}
    blocked = weldnn.TensorDescriptor(x.shape, "nChw16c")
    calls = {
        "conv, channels-last": partial(weldnn.conv, last, weight, channel_axis=-1, **fused),
        "conv into a strided array": partial(
            weldnn.conv, x, weight, out=np.zeros((2, 24, 7, 14), np.float32)[..., ::2]
        ),
        "conv_transpose": partial(weldnn.conv_transpose, x, weight, bias, stride=2),
        "Conv": lambda: weldnn.Conv(weight, bias, **fused)(x, x),
        "Conv.backward": lambda: weldnn.Conv(weight, bias, **fused).backward(x, x),
        "tf.conv2d": partial(weldnn.tf.conv2d, last, filters, 1, "SAME", is_filter_const=True),
        "batch_norm, given statistics": partial(weldnn.batch_norm, x, bias, bias, bias, bias**2),
        "BatchNorm": partial(_norm_both_ways, x, 1),
        "BatchNorm, channels-last": partial(_norm_both_ways, last, -1),
        "ConvDescriptor": partial(_conv_primitives, blocked, weight.shape),
        "BatchNormDescriptor": partial(_norm_primitives, blocked),
        "ReorderDescriptor": lambda: _execute(
            weldnn.ReorderDescriptor(weldnn.TensorDescriptor(x.shape, "nChw8c"), blocked)
        ),
    }
    yield from (Case(name, run) for name, run in calls.items())
    yield Case("a few pixels", partial(weldnn.conv, noise(1, 64, 4, 4), noise(64, 64, 3, 3)))
    yield Case("the limits of `weldnn profile`", measure_limits, ["avx2"])


def _conv_both_ways(images, filters, settings, **options) -> None:
    x, weight = np.zeros(images, np.float32), noise(*filters)
    y = weldnn.conv(x, weight, noise(filters[0]), activation="relu", **settings, **options)
    weldnn.conv_backward(y, x, weight, **settings, **options)


def _norm_both_ways(x, channel_axis) -> None:
    layer = weldnn.BatchNorm(x.shape[channel_axis], activation="relu", channel_axis=channel_axis)
    layer.backward(layer(x))


def _conv_primitives(data, weight) -> None:
    for kind in ("forward_inference", "backward"):
        _execute(weldnn.ConvDescriptor(kind, data, weight, bias=True))


def _norm_primitives(data) -> None:
    flags = weldnn.BatchNormFlags
    for fusion in (flags.RELU, flags.ADD_RELU):
        settings = {"flags": flags.SCALE | flags.SHIFT | fusion}
        _execute(forward := weldnn.BatchNormDescriptor("forward_training", data, **settings))
        _execute(weldnn.BatchNormDescriptor("backward", data, data, hint=forward, **settings))


def _execute(descriptor) -> None:
    def ones(form):
        storage = np.ones(form.storage_shape, form.dtype)
        return weldnn.Tensor.wrap(storage, form) if form.ndims > 1 else storage

    arguments = {name: ones(descriptor.tensor(name)) for name in descriptor.inputs}
    weldnn.Primitive(descriptor).execute(**arguments)
