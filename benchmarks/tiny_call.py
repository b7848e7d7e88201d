"""What one call costs when there is next to nothing to compute: weldnn.Conv against Conv2d."""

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

# Channels, image side and filter side.
CASES = [(1, 4, 1), (3, 8, 3), (16, 8, 3)]


def run(options: Options) -> Iterator[Row]:
    random = np.random.default_rng(0)
    for channels, side, kernel in CASES:
        shapes = (1, channels, side, side), (channels, channels, kernel, kernel), (channels,)
        arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
        finishes = options.race(
            [
                Entrant("weldnn", partial(_weldnn, *arrays)),
                Entrant("pytorch", partial(_pytorch, *arrays), TUNED_MALLOC),
            ]
        )
        expected = _pytorch(*(array.astype(np.float64) for array in arrays))()
        for engine, finish in finishes.items():
            checked_error(engine, finish.output, expected.numpy(), LAYER_TOLERANCE)
        yield {
            "input": "x".join(map(str, shapes[0])),
            "filter": f"{kernel}x{kernel}",
            **{f"{engine} µs": finish.seconds * 1e6 for engine, finish in finishes.items()},
            "speed": compare(finishes)["speed"],
        }


def _weldnn(x, weight, bias):
    return partial(weldnn.Conv(weight, bias, padding="same"), x)


def _pytorch(x, weight, bias):
    import torch

    outputs, inputs, kernel, _ = weight.shape
    conv = torch.nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
    conv.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)}, assign=True)
    return partial(conv.requires_grad_(False), torch.tensor(x))
