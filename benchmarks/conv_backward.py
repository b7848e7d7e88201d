"""Single layers' gradients in channels-last: weldnn.conv_backward against PyTorch's oneDNN."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import weldnn
from benchmarks.harness import (
    LAYER_TOLERANCE,
    TUNED_MALLOC,
    Entrant,
    Options,
    checked_error,
    compare,
)
from weldnn.cli.table import Row
from weldnn.core.conv import parse_conv

LAYERS = [
    "x={}x3x224x224 weight=64x3x7x7 stride=2 padding=3",
    "x={}x64x56x56 weight=64x64x3x3 padding=1",
    "x={}x256x14x14 weight=256x256x3x3 padding=1",
    "x={}x128x28x28 weight=256x128x3x3 stride=2 padding=1",
    "x={}x64x56x56 weight=256x64x1x1",
    "x={}x1024x14x14 weight=256x1024x1x1",
    "x={}x144x56x56 weight=144x1x3x3 padding=1 groups=144",
    "x={}x96x112x112 weight=96x1x3x3 stride=2 padding=1 groups=96",
]
GRADIENTS = ("dx", "dweight")


def run(options: Options) -> Iterator[Row]:
    for layer in LAYERS:
        words = layer.format(options.batch or 16)
        problem = parse_conv(f"conv {words}")
        for name in GRADIENTS[problem.in_channels == 3 :]:  # nobody wants an image's gradient
            finishes = options.race(
                [
                    Entrant("weldnn", partial(_weldnn, problem, name)),
                    Entrant("pytorch", partial(_pytorch, problem, name), TUNED_MALLOC),
                ]
            )
            expected = _pytorch(problem, name, np.float64)()
            checked_error("weldnn", finishes["weldnn"].output, expected, LAYER_TOLERANCE)
            checked_error("pytorch", finishes["pytorch"].output, expected)
            rate = problem.flops / finishes["weldnn"].seconds / 1e9
            yield {"layer": words, "gradient": name, "GFLOP/s": rate, **compare(finishes)}


def _arrays(problem, dtype=np.float32):
    """dy, x and the weight, each with its channels last in memory."""
    random = np.random.default_rng(0)
    shapes = problem.output_shape, problem.input_shape, problem.weight_shape
    return [random.standard_normal((n, h, w, c), np.float32).astype(dtype) for n, c, h, w in shapes]


def _weldnn(problem, name):
    (dy, x, weight), window = _arrays(problem), problem.window
    geometry = {"stride": window.stride, "padding": window.before, "groups": problem.groups}
    weight = weight.transpose(0, 3, 1, 2)
    call = partial(weldnn.conv_backward, dy, x, weight, channel_axis=-1, only=name, **geometry)
    return lambda: getattr(call(), name)


def _pytorch(problem, name, dtype=np.float32):
    import torch

    tensors = [torch.from_numpy(array).permute(0, 3, 1, 2) for array in _arrays(problem, dtype)]
    window, place = problem.window, GRADIENTS.index(name)
    geometry = window.stride, window.before, window.dilation, False, (0, 0), problem.groups
    wanted = [number == place for number in range(3)]

    def call():
        gradient = torch.ops.aten.convolution_backward(*tensors, None, *geometry, wanted)[place]
        return (gradient.permute(0, 2, 3, 1) if name == "dx" else gradient).numpy()

    return call
