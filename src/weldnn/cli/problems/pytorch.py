"""Problems as PyTorch runs them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from weldnn.cli.problems import Replay
from weldnn.cli.problems.conv import ConvReplay
from weldnn.cli.problems.norm import NormReplay
from weldnn.core.activation import Activation
from weldnn.core.arrays import Array
from weldnn.core.layout import Layout

_Call = Callable[[], Sequence[torch.Tensor]]

_ACTIVATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "relu": torch.relu_,
    "relu6": partial(functional.relu6, inplace=True),
    "leaky_relu": functional.leaky_relu_,
    "elu": functional.elu_,
    "clip": torch.clamp_,
    "sigmoid": torch.sigmoid_,
    "silu": partial(functional.silu, inplace=True),
    "hard_sigmoid": lambda x, slope, offset: x.mul_(slope).add_(offset).clamp_(0, 1),
    "hard_swish": partial(functional.hardswish, inplace=True),
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "tanh": torch.tanh_,
}


def prepare(replay: Replay, threads: int) -> Callable[[], list[Array]]:
    torch.set_num_threads(threads)
    call = _conv(replay) if isinstance(replay, ConvReplay) else _norm(replay)
    return lambda: [tensor.detach().numpy() for tensor in call()]


def _conv(replay: ConvReplay) -> _Call:
    problem, window = replay.problem, replay.problem.window
    given = {name: torch.from_numpy(array) for name, array in replay.images().items()}
    given |= {name: _channels_last(array) for name, array in replay.parameters().items()}
    x, bias, add = given["x"], given.get("bias"), given.get("add")
    weight = given.get("weight", _channels_last(np.zeros(problem.weight_shape, np.float32)))
    # PyTorch pads both sides alike, so what is left over is a step of its own.
    shared = [max(min(pair), 0) for pair in zip(window.before, window.after, strict=True)]
    sides = zip(window.before, window.after, shared, strict=True)
    rest = [side - both for *pair, both in [*sides][::-1] for side in pair]
    geometry = window.stride, shared, window.dilation

    def padded(image: torch.Tensor, sign: int = 1) -> torch.Tensor:
        return functional.pad(image, [sign * side for side in rest]) if any(rest) else image

    def forward() -> torch.Tensor:
        return torch.convolution(padded(x), weight, bias, *geometry, False, [0], problem.groups)

    def transposed() -> torch.Tensor:
        axes = zip(
            window.size, window.before, window.after, window.reach, window.stride, strict=True
        )
        tail = [(n + before + after - reach) % step for n, before, after, reach, step in axes]
        y = padded(torch.convolution(x, weight, None, *geometry, True, tail, problem.groups), -1)
        return y if bias is None else y.add_(bias.view(-1, *[1] * window.rank))

    def weight_gradient() -> Sequence[torch.Tensor]:
        wanted = [False, True, False]
        return [
            torch.ops.aten.convolution_backward(
                given["dy"], padded(x), weight, None, *geometry, False, [0], problem.groups, wanted
            )[1]
        ]

    if replay.kind == "conv_backward_weight":
        return weight_gradient if window.rank else lambda: [given["dy"].T @ x]
    if window.rank:
        layer = forward if replay.kind == "conv" else transposed
    else:
        layer = partial(functional.linear, x, weight if replay.kind == "conv" else weight.T, bias)
    return lambda: [_epilogue(layer(), add, problem.activation)]


def _norm(replay: NormReplay) -> _Call:
    problem = replay.problem
    load = torch.tensor if problem.layout is Layout.CHANNELS_FIRST else _channels_last
    x, scale, shift, mean, variance, add = (
        None if array is None else load(array) for array in replay.operands()
    )
    assert x is not None
    scale = torch.ones(problem.shape[1]) if scale is None else scale
    shift = torch.zeros(problem.shape[1]) if shift is None else shift
    leaves = [tensor.requires_grad_(problem.backward) for tensor in (x, scale, shift)]

    def forward() -> Sequence[torch.Tensor]:
        y = functional.batch_norm(x, mean, variance, scale, shift, mean is None, 0, problem.epsilon)
        return [_epilogue(y, add, problem.activation)]

    if problem.backward:
        return partial(torch.autograd.grad, forward(), leaves, load(replay.dy()), retain_graph=True)
    return forward


def _epilogue(
    y: torch.Tensor, add: torch.Tensor | None, activation: Activation | None
) -> torch.Tensor:
    y = y if add is None else y.add_(add)
    return _ACTIVATIONS[activation.name](y, *activation.parameters) if activation else y


def _channels_last(array: Array) -> torch.Tensor:
    tensor = torch.tensor(array)
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if array.ndim > 2 else tensor
