"""Single calls on NumPy arrays, from tiny to large, against `torch.nn.functional`.

`--networks` keeps the rows whose text has one of its words, such as `batch_norm,groups`.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import weldnn
from benchmarks.harness import LAYER_TOLERANCE, TUNED_MALLOC, Entrant, Options, checked_error
from weldnn import tf
from weldnn.cli.race import median_seconds, started, wait_until_idle
from weldnn.cli.table import Row

Shape = tuple[int, ...]
_SHARE_OF_ROUNDS, _SHARE_OF_TURN = 1 / 3, 1 / 4  # there are many rows, and most calls are short


class Case(NamedTuple):
    call: str
    x: Shape
    """(batch, channels, *spatial), however it lies."""
    weight: Shape = ()
    geometry: Mapping[str, int] = {}
    is_last: bool = False
    """Whether the images are channels-last, for both engines."""

    @property
    def cells(self) -> dict[str, str]:
        x, weight = ("x".join(map(str, shape)) for shape in (self.x, self.weight))
        geometry = "".join(f" {name}={value}" for name, value in self.geometry.items())
        return {"call": self.call, "input": x + " last" * self.is_last, "weight": weight + geometry}


def _conv(call: str, x: Shape, outputs: int, side: int, last: bool = False, **more: int) -> Case:
    """Odd filters are padded to keep the size."""
    groups, kernel = more.get("groups", 1), (side,) * (len(x) - 2)
    pair = (x[1], outputs // groups) if call == "conv_transpose" else (outputs, x[1] // groups)
    padding = {"padding": (side - 1) // 2 * more.get("dilation", 1)} if side > 2 else {}
    return Case(call, x, (*pair, *kernel), padding | more, last)


LAST = True
CASES = [
    _conv("conv", (1, 1, 4, 4), 1, 1),
    _conv("conv", (1, 3, 8, 8), 8, 3),
    _conv("conv", (1, 16, 8, 8), 16, 3, LAST),
    _conv("conv", (1, 32, 16, 16), 32, 3),
    _conv("conv", (1, 3, 224, 224), 64, 7, stride=2),
    _conv("conv", (8, 64, 56, 56), 64, 3),
    _conv("conv", (8, 64, 56, 56), 64, 3, LAST),
    _conv("conv", (1, 512, 7, 7), 512, 3),
    _conv("conv", (1, 512, 2, 2), 512, 3),
    _conv("conv", (1, 64, 32, 32), 64, 3, dilation=2),
    _conv("conv", (1, 256, 56, 56), 64, 1),
    _conv("conv", (1, 256, 56, 56), 64, 1, LAST),
    _conv("conv", (1, 1024, 7, 7), 2048, 1),
    _conv("conv", (1, 2048, 1, 1), 1000, 1),
    _conv("conv", (4, 960, 1, 1), 240, 1),
    _conv("conv", (1, 32, 112, 112), 32, 3, groups=32),
    _conv("conv", (1, 32, 112, 112), 32, 3, LAST, groups=32),
    _conv("conv", (8, 144, 56, 56), 144, 3, stride=2, groups=144),
    _conv("conv", (1, 384, 14, 14), 384, 7, groups=384),
    _conv("conv", (1, 3, 256, 256), 3, 11, groups=3),
    _conv("conv", (1, 3, 256, 256), 3, 11, LAST, groups=3),
    _conv("conv", (1, 1, 512, 512), 1, 5),
    _conv("conv", (1, 128, 28, 28), 128, 3, groups=32),
    _conv("conv", (1, 4, 32), 4, 3),
    _conv("conv", (1, 1, 16000), 64, 10, stride=5),
    _conv("conv", (4, 128, 1000), 128, 5),
    _conv("conv", (1, 256, 500), 256, 31, groups=256),
    _conv("conv", (1, 2, 4, 4, 4), 4, 3),
    _conv("conv", (1, 32, 16, 32, 32), 32, 3),
    _conv("conv_transpose", (1, 4, 4, 4), 4, 2, stride=2),
    _conv("conv_transpose", (1, 128, 28, 28), 64, 4, stride=2),
    _conv("conv_transpose", (1, 64, 64, 64), 3, 4, LAST, stride=2),
    _conv("conv_transpose", (1, 256, 100), 128, 16, stride=8),
    _conv("conv_backward", (1, 3, 8, 8), 8, 3),
    _conv("conv_backward", (8, 64, 28, 28), 64, 3),
    _conv("conv_backward", (8, 256, 14, 14), 512, 1, LAST),
    _conv("conv_backward", (8, 96, 28, 28), 96, 3, groups=96),
    _conv("conv_backward", (4, 32, 200), 32, 5),
    _conv("Conv", (1, 1, 4, 4), 1, 1),
    _conv("Conv", (1, 16, 8, 8), 16, 3),
    _conv("Conv", (1, 2048, 1, 1), 1000, 1),
    _conv("Conv", (1, 128, 28, 28), 128, 3, LAST),
    _conv("tf.fused_conv2d", (1, 3, 8, 8), 8, 3, LAST),
    _conv("tf.fused_conv2d", (1, 64, 28, 28), 64, 3, LAST),
    _conv("tf.fused_conv2d", (1, 1280, 1, 1), 1000, 1, LAST),
    Case("batch_norm", (2, 4, 4, 4)),
    Case("batch_norm", (64, 256)),
    Case("batch_norm", (16, 64, 56, 56)),
    Case("batch_norm", (16, 256, 14, 14), is_last=True),
    Case("batch_norm frozen", (2, 4, 4, 4)),
    Case("batch_norm frozen", (1, 64, 56, 56)),
    Case("batch_norm frozen", (1, 512, 7, 7)),
    Case("batch_norm frozen", (16, 64, 56, 56), is_last=True),
    Case("batch_norm_backward", (2, 4, 4, 4)),
    Case("batch_norm_backward", (16, 64, 28, 28)),
    Case("BatchNorm", (2, 4, 4, 4)),
    Case("BatchNorm frozen", (2, 4, 4, 4)),
    Case("BatchNorm frozen", (8, 64, 28, 28)),
    Case("tf.fused_batch_norm", (2, 4, 4, 4), is_last=True),
    Case("tf.fused_batch_norm frozen", (8, 64, 28, 28), is_last=True),
]


def run(options: Options) -> Iterator[Row]:
    entrants = [Entrant("weldnn", _weldnn), Entrant("pytorch", _pytorch, TUNED_MALLOC)]
    words, speeds = options.networks or [""], []
    with started(options.applied_to(entrants), _enter) as (processes, _):
        for case in CASES:
            if not any(word in " ".join(case.cells.values()) for word in words):
                continue
            found, expected = (p.submit(_begin, case).result() for p in processes.values())
            for ours, theirs in zip(found, expected, strict=True):
                checked_error(str(case.cells), ours, theirs, 2 * LAYER_TOLERANCE)  # both round
            turn = options.turn * _SHARE_OF_TURN
            rounds = [
                [process.submit(_take_turn, turn).result() for process in processes.values()]
                for _ in range(math.ceil(options.rounds * _SHARE_OF_ROUNDS))
            ]
            ours, theirs = np.median(rounds, axis=0).tolist()
            speeds.append(theirs / ours)
            times = {"weldnn µs": ours * 1e6, "pytorch µs": theirs * 1e6}
            yield {**case.cells, **times, "speed": speeds[-1]}
    if speeds:
        yield {"call": "geometric mean", "speed": statistics.geometric_mean(speeds)}


_engine: Callable[..., Callable[[], Any]]  # in an engine's process: `_weldnn` or `_pytorch`
_call: Callable[[], Any]


def _enter(engine: Any) -> None:
    global _engine
    _engine = engine


def _begin(case: Case) -> list[np.ndarray]:
    """Make this the case that is timed, and return its results with their channels first."""
    global _call
    _call = _engine(case, *_arrays(case))
    results = _call()
    is_gradient = "backward" in case.call
    several = results[: 3 if is_gradient else 1] if isinstance(results, tuple) else [results]
    first, *others = map(np.asarray, several)
    wait_until_idle()
    return [np.moveaxis(first, -1, 1) if case.is_last and _engine is _weldnn else first, *others]


def _take_turn(duration: float) -> float:
    seconds = median_seconds(_call, duration)
    wait_until_idle()
    return seconds


def _arrays(case: Case) -> list[np.ndarray]:
    """x, dy, and a weight and a bias, or else scale, shift, mean and variance."""
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    x, y = normal(case.x), case.x
    if case.weight:
        groups = case.geometry.get("groups", 1)
        outputs = case.weight[1] * groups if case.call == "conv_transpose" else case.weight[0]
        parameters = [normal(case.weight), normal(outputs)]
        y = (y[0], outputs, *y[2:])  # the gradients' cases keep the size
    else:
        axes = (0, *range(2, x.ndim))
        parameters = [normal(y[1]), normal(y[1]), x.mean(axes), x.var(axes)]
    images = [np.moveaxis(a, 1, -1).copy() if case.is_last else a for a in (x, normal(y))]
    return images + parameters


def _weldnn(case: Case, x: Any, dy: Any, weight: Any, bias: Any, *statistics: Any) -> Any:
    name, is_frozen = case.call.split()[0], "frozen" in case.call
    options = {**case.geometry, "channel_axis": -1 if case.is_last else 1}
    given = statistics if is_frozen else ()
    match name:
        case "conv" | "conv_transpose" | "batch_norm":
            return partial(getattr(weldnn, name), x, weight, bias, *given, **options)
        case "conv_backward":
            return partial(weldnn.conv_backward, dy, x, weight, **options)
        case "batch_norm_backward":
            return partial(weldnn.batch_norm_backward, dy, x, weight, *statistics, **options)
        case "Conv":
            return partial(weldnn.Conv(weight, bias, **options), x)
        case "BatchNorm":
            layer = weldnn.BatchNorm(len(weight), **options)
            layer.scale, layer.shift = weight, bias
            layer.moving_mean, layer.moving_variance = statistics
            return partial(layer, x, not is_frozen)
        case "tf.fused_conv2d":
            filters = weight.transpose(2, 3, 1, 0).copy()
            return partial(tf.fused_conv2d, x, filters, [bias], [1, 1, 1, 1], "SAME", ["BiasAdd"])
    settings = {"epsilon": 1e-5, "is_training": not is_frozen}
    return partial(tf.fused_batch_norm, x, weight, bias, *given, **settings)


def _pytorch(case: Case, *arrays: Any) -> Any:
    """The layers race modules, and gradients race the operators that autograd would call."""
    import torch
    from torch.nn import functional

    torch.set_grad_enabled(False)
    x, dy, weight, bias, *statistics = (torch.from_numpy(array).clone() for array in arrays)
    name, trains, rank = case.call.split()[0], "frozen" not in case.call, x.ndim - 2
    if case.is_last:
        x, dy = x.movedim(-1, 1), dy.movedim(-1, 1)
        weight = weight.movedim(1, -1).contiguous().movedim(-1, 1) if case.weight else weight
    match name:
        case "conv" | "conv_transpose" | "tf.fused_conv2d":
            function = getattr(functional, f"{'conv' if '.' in name else name}{rank}d")
            return partial(function, x, weight, bias, **case.geometry)
        case "conv_backward":
            ones, padding = [1] * rank, [case.geometry.get("padding", 0)] * rank
            geometry = ones, padding, ones, False, [0] * rank, case.geometry.get("groups", 1)
            backward = torch.ops.aten.convolution_backward.default
            return partial(backward, dy, x, weight, bias.shape, *geometry, [True] * 3)
        case "batch_norm_backward":
            saved = statistics[0], (statistics[1] + 1e-5).rsqrt()
            backward = torch.ops.aten.native_batch_norm_backward.default
            return partial(backward, dy, x, weight, None, None, *saved, True, 1e-5, [True] * 3)
        case "Conv":
            module = torch.nn.Conv2d(case.x[1], len(weight), case.weight[2:], **case.geometry)
        case "BatchNorm":
            module = torch.nn.BatchNorm2d(len(weight)).train(trains)
            module.running_mean, module.running_var = statistics
        case _:
            given = [None, None] if trains else statistics
            return partial(functional.batch_norm, x, *given, weight, bias, trains)
    module.weight.data, module.bias.data = weight, bias
    return partial(module, x)
