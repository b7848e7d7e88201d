"""Training batch norm with ReLU, forward plus backward, over ResNet-50's shapes.

`copies` is a time as a multiple of one plain copy of the tensor, with ordinary stores and on as
many threads.
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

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

# Channels and side of every batch norm's input in ResNet-50 v1.5.
SHAPES = [
    *[(64, 112), (64, 56), (256, 56), (128, 56), (128, 28), (512, 28)],
    *[(256, 28), (256, 14), (1024, 14), (512, 14), (512, 7), (2048, 7)],
]
SETTLING_STEPS = 12  # PyTorch's heap keeps growing into fresh pages for the first few
Shape = tuple[int, int, int, int]


def run(options: Options) -> Iterator[Row]:
    for layout in ("nchw", "nhwc"):
        speeds = []
        for channels, side in SHAPES:
            shape = (options.batch or 32, channels, side, side)
            finishes = options.race(
                [
                    Entrant("weldnn", partial(_weldnn, shape, layout)),
                    Entrant("torch", partial(_torch, shape, layout), TUNED_MALLOC),
                    Entrant("copy", partial(_copy, shape)),
                ]
            )
            copy = finishes.pop("copy").seconds
            for ours, theirs in zip(
                finishes["weldnn"].output, finishes["torch"].output, strict=True
            ):
                checked_error(f"{shape} in {layout}", ours, theirs, 5 * LAYER_TOLERANCE)
            cells = compare(finishes)
            speeds.append(cells["speed"])
            copies = {f"{name} copies": finish.seconds / copy for name, finish in finishes.items()}
            yield {"layout": layout, "shape": "x".join(map(str, shape)), **cells, **copies}
        yield {
            "layout": layout,
            "shape": "geometric mean",
            "speed": statistics.geometric_mean(speeds),
        }


def _inputs(shape: Shape, layout: str) -> tuple[np.ndarray, ...]:
    """x keeps away from its mean, so that the engines agree on which side of the ReLU it is."""
    rng, (n, c, h, w) = np.random.default_rng(0), shape
    order = (n, h, w, c) if layout == "nhwc" else shape
    x, dy = (rng.random(order, np.float32) - 0.5 for _ in range(2))
    x += np.sign(x)
    if layout == "nhwc":
        x, dy = x.transpose(0, 3, 1, 2), dy.transpose(0, 3, 1, 2)
    return x, dy, rng.random(c, np.float32) + 1, rng.random(c, np.float32) / 4


def _weldnn(shape: Shape, layout: str) -> Callable[[], Any]:
    x, dy, scale, shift = _inputs(shape, layout)

    def step() -> Any:
        r = weldnn.batch_norm(x, scale, shift, activation="relu")
        g = weldnn.batch_norm_backward(dy, x, scale, r.mean, r.variance, workspace=r.workspace)
        return r.y[-1], g.dx[-1], g.dscale, g.dshift

    return step


def _torch(shape: Shape, layout: str) -> Callable[[], Any]:
    import torch

    x, dy, scale, shift = (torch.from_numpy(a).clone() for a in _inputs(shape, layout))
    leaves = [tensor.requires_grad_() for tensor in (x, scale, shift)]

    def step() -> Any:
        y = torch.nn.functional.batch_norm(x, None, None, scale, shift, training=True).relu_()
        dx, dscale, dshift = torch.autograd.grad(y, leaves, dy)
        return [tensor.numpy() for tensor in (y.detach()[-1], dx[-1], dscale, dshift)]

    for _ in range(SETTLING_STEPS):
        step()
    return step


def _copy(shape: Shape) -> Callable[[], Any]:
    x, y = (weldnn.Tensor(np.ones(shape, np.float32)) for _ in range(2))
    copy = weldnn.Primitive(weldnn.ReorderDescriptor(x.descriptor, y.descriptor))
    return lambda: len(copy.execute(x=x, y=y))
