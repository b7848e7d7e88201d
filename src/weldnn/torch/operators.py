"""ATen's operators in weldnn's. Each function takes a graph, and then the operator's arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Shape
from weldnn.core.errors import WeldnnError
from weldnn.core.expression import Apply, Operand
from weldnn.core.transposed import make_transposed_window
from weldnn.core.window import make_window
from weldnn.graph import compose
from weldnn.graph.ir import Graph, Value, constant_value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.conv_backward import ConvTranspose
from weldnn.graph.ops.elementwise import BatchNorm, Elementwise
from weldnn.graph.ops.matmul import MatMul
from weldnn.graph.ops.movement import Concat, Expand, Pad, Reshape, Transpose
from weldnn.graph.ops.norm import Normalize, Statistics
from weldnn.graph.ops.pool import make_pool
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.ops.resample import Extend, Resize
from weldnn.graph.ops.softmax import Softmax
from weldnn.graph.pullbacks import slice_along

Ints = Sequence[int]
_BLEND = Apply(
    "multiply_add", (Operand(0), Operand(1), Apply("multiply", (Operand(2), Operand(3))))
)


class UnsupportedError(WeldnnError):
    """This use of an operator is PyTorch's to run."""


def _require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"weldnn lacks {what}")


def _value(x: Value | float) -> Value:
    """Numbers are data and not code, so that they share kernels."""
    if isinstance(x, Value):
        return x
    with np.errstate(over="ignore"):
        return constant_value(np.array(x, np.float32))


def _apply(function: str | Activation, g: Graph, *operands: Value | float) -> Value:
    return g.add(Elementwise.of(function, len(operands)), *map(_value, operands))


def _activation(name: str, g: Graph, x: Value, *parameters: float) -> Value:
    return _apply(Activation(name, *parameters), g, x)


def _each(value: Ints | int, rank: int) -> Ints:
    """ATen lets one number stand for every axis."""
    values = [value] if isinstance(value, int) else [*value]
    return values * rank if len(values) == 1 else values


def _convolution(
    g: Graph,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
) -> Value:
    sizes = x.shape[2:], weight.shape[2:]
    geometry = [_each(entry, len(sizes[0])) for entry in (stride, padding, dilation, extra)]
    if transposed:
        window = make_transposed_window(*sizes, *geometry)
        return g.add(ConvTranspose(window, groups), x, weight, bias)
    return g.add(Conv(make_window(*sizes, *geometry[:3]), groups), x, weight, bias)


def _addmm(
    g: Graph, bias: Value | None, x: Value, w: Value, beta: int = 1, alpha: int = 1
) -> Value:
    _require(alpha == beta == 1, "alpha and beta")
    last = g.nodes[-1] if g.nodes else None
    is_turned = last and last.output is w and last.op == Transpose((1, 0))
    weight = last.operands[0] if last and is_turned else g.add(Transpose((1, 0)), w)
    if bias and bias.shape != weight.shape[:1]:
        return _apply("add", g, compose.dense(g, x, weight), bias)
    return compose.dense(g, x, weight, bias)


def _frozen_norm(
    g: Graph,
    x: Value,
    scale: Value | None,
    shift: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    epsilon: float,
) -> Sequence[Value | None]:
    scale = scale or constant_value(np.ones(mean.shape, np.float32))
    shift = shift or constant_value(np.zeros(mean.shape, np.float32))
    return g.add(BatchNorm(epsilon), x, scale, shift, mean, variance), None, None


def _batch_norm(
    g: Graph, x: Value, scale: Value, shift: Value, *rest: Any
) -> Sequence[Value | None]:
    """The running mean and variance, if there are any, come first in `rest`."""
    *running, training, momentum, epsilon = rest
    _require(training, "this form of a frozen batch norm")
    g.add(Statistics(), x)
    mean, variance = g.nodes[-1].outputs
    y = g.add(Normalize(epsilon), x, scale, shift, mean, variance)
    count = math.prod(x.shape) // x.shape[1]
    _require(count > 1, "statistics of one value")
    shares = (mean, momentum), (variance, momentum * count / (count - 1))
    updated = [
        g.add(Elementwise(_BLEND), new, _value(share), old, _value(1 - momentum))
        for old, (new, share) in zip(running, shares, strict=False)
    ]
    return y, None, None, *updated


def _max_pool(
    rank: int,
    g: Graph,
    x: Value,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> Sequence[Value | None]:
    geometry = (_each(entry, rank) for entry in (kernel, stride or kernel, padding, dilation))
    window = make_window(_image_size(x, rank), *geometry)
    return g.add(make_pool(window, average=False, ceil_mode=ceil_mode), x), None


def _average_pool(
    rank: int,
    g: Graph,
    x: Value,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    _require(divisor_override is None, "divisor_override")
    geometry = (_each(entry, rank) for entry in (kernel, stride or kernel, padding))
    window = make_window(_image_size(x, rank), *geometry)
    pool = make_pool(window, average=True, ceil_mode=ceil_mode, count_padding=count_include_pad)
    return g.add(pool, x)


def _adaptive_pool(g: Graph, x: Value, size: Ints) -> Value:
    kernel, rests = zip(*map(divmod, _image_size(x, len(size)), size), strict=True)
    _require(not any(rests), "windows of unequal sizes")
    return _average_pool(len(size), g, x, kernel)


def _image_size(x: Value, rank: int) -> Ints:
    _require(len(x.shape) == rank + 2, "pooling without a batch axis")
    return x.shape[2:]


def _interpolate(
    g: Graph,
    x: Value,
    size: Ints | None,
    factors: Sequence[float] | None,
    mode: str,
    align_corners: bool | None,
    recompute: bool | None,
    antialias: bool,
) -> Value:
    _require(not antialias and mode in _RESIZE_MODES, "this kind of resizing")
    kind, coordinates = _RESIZE_MODES[mode]
    sizes = size or [int(n * factor) for n, factor in zip(x.shape[2:], factors or (), strict=True)]
    scales = (1.0, 1.0, *factors) if factors and not (recompute or align_corners) else None
    # PyTorch's kernels differ on whether such a size overrides its factor.
    axes = zip(x.shape[2:], sizes, scales[2:] if scales else (), strict=False)
    rounded = any(new in {n, 2 * n} and new != n * factor for n, new, factor in axes)
    _require(not rounded, "factors that round to 1 or 2")
    coordinates = "align_corners" if align_corners else coordinates
    return g.add(Resize((*x.shape[:2], *sizes), kind, coordinates, scales=scales), x)


_RESIZE_MODES = {
    "nearest": ("nearest", "pytorch_nearest"),
    "nearest-exact": ("nearest", "pytorch_nearest_exact"),
    "bicubic": ("cubic", "half_pixel"),
    **dict.fromkeys(["linear", "bilinear", "trilinear"], ("linear", "half_pixel")),
}


def _reduce(
    function: str, g: Graph, x: Value, dim: Ints | None = None, keepdim: bool = False, **_: Any
) -> Value:
    _require(x.shape, "reductions of one number")
    axes = tuple(sorted(axis % len(x.shape) for axis in dim or range(len(x.shape))))
    y = g.add(Reduce(function, axes), x)
    return y if keepdim else _view(g, y, [n for i, n in enumerate(x.shape) if i not in axes])


def _softmax(log: bool, g: Graph, x: Value, dim: int, half_to_float: bool) -> Value:
    _require(x.shape, "the softmax of one number")
    return g.add(Softmax(dim % len(x.shape), log), x)


def _sum(function: str, g: Graph, a: Value, b: Value | float, alpha: float = 1) -> Value:
    return _apply(function, g, a, b if alpha == 1 else _apply("multiply", g, b, alpha))


def _elu(g: Graph, x: Value, alpha: float = 1.0, scale: float = 1, input_scale: float = 1) -> Value:
    _require(scale == input_scale == 1, "scaled ELUs")
    return _activation("elu", g, x, alpha)


def _hardtanh(g: Graph, x: Value, low: float = -1.0, high: float = 1.0) -> Value:
    is_relu6 = (low, high) == (0, 6)
    return _activation("relu6", g, x) if is_relu6 else _activation("clip", g, x, low, high)


def _clamp(g: Graph, x: Value, min: float | None = None, max: float | None = None) -> Value:
    return _hardtanh(g, x, -math.inf if min is None else min, math.inf if max is None else max)


def _view(g: Graph, x: Value, shape: Ints) -> Value:
    rest = math.prod(x.shape) // abs(math.prod(shape))
    return g.add(Reshape(tuple(rest if n == -1 else n for n in shape)), x)


def _squeeze(g: Graph, x: Value, dim: Ints | int | None = None) -> Value:
    rank = max(len(x.shape), 1)
    axes = range(rank) if dim is None else {axis % rank for axis in _each(dim, 1)}
    return _view(g, x, [n for i, n in enumerate(x.shape) if n > 1 or i not in axes])


def _unsqueeze(g: Graph, x: Value, dim: int) -> Value:
    axis = dim % (len(x.shape) + 1)
    return _view(g, x, [*x.shape[:axis], 1, *x.shape[axis:]])


def _permute(g: Graph, x: Value, dims: Ints) -> Value:
    return g.add(Transpose(tuple(axis % len(dims) for axis in dims)), x)


def _transpose(g: Graph, x: Value, first: int = 0, second: int = -1) -> Value:
    axes = [*range(len(x.shape))]
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return _permute(g, x, axes)


def _expand(g: Graph, x: Value, shape: Ints, implicit: bool = False) -> Value:
    sizes = (x.shape[i - len(shape)] if n == -1 else n for i, n in enumerate(shape))
    return g.add(Expand(tuple(sizes)), x)


def _slice(
    g: Graph,
    x: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    return g.add(slice_along(dim % len(x.shape), len(x.shape), start, end, step), x)


def _select(g: Graph, x: Value, dim: int, index: int) -> Value:
    return _squeeze(g, _slice(g, x, dim, index, index + 1 or None), dim)


def _pad(g: Graph, x: Value, pad: Ints, value: float = 0.0) -> Value:
    return g.add(Pad(*_sides(x, pad), float(value)), x)


def _extend(mode: str, g: Graph, x: Value, pad: Ints) -> Value:
    return g.add(Extend(*_sides(x, pad), mode), x)


def _sides(x: Value, pad: Ints) -> tuple[Shape, Shape]:
    cells = [*pad, *[0] * (2 * len(x.shape) - len(pad))]  # pairs, from the last axis
    return tuple(cells[-2::-2]), tuple(cells[::-2])


_ACTIVATIONS = {
    **{name: name for name in ("relu", "sigmoid", "tanh", "silu", "leaky_relu")},
    "hardsigmoid": "hard_sigmoid",
    "hardswish": "hard_swish",
}
_FUNCTIONS = {
    **{f"{name}.default": name for name in ("abs", "sqrt", "exp", "log", "maximum", "minimum")},
    "neg.default": "negative",
    "mul.Tensor": "multiply",
    "div.Tensor": "divide",
    "mul.Scalar": "multiply",
    "div.Scalar": "divide",
    "_prelu_kernel.default": "prelu",
}
_ATEN: dict[str, Callable[..., Any]] = {
    **{f"{name}.default": partial(_activation, ours) for name, ours in _ACTIVATIONS.items()},
    **{name: partial(_apply, ours) for name, ours in _FUNCTIONS.items()},
    "convolution.default": _convolution,
    "addmm.default": _addmm,
    "bmm.default": lambda g, a, b: g.add(MatMul(), a, b),
    "mm.default": lambda g, x, w: _addmm(g, None, x, w),
    "_native_batch_norm_legit_no_training.default": _frozen_norm,
    "_native_batch_norm_legit_functional.default": _batch_norm,
    "_native_batch_norm_legit.no_stats": _batch_norm,
    **{f"max_pool{n}d_with_indices.default": partial(_max_pool, n) for n in (2, 3)},
    **{f"avg_pool{n}d.default": partial(_average_pool, n) for n in (2, 3)},
    **{f"_adaptive_avg_pool{n}d.default": _adaptive_pool for n in (2, 3)},
    **dict.fromkeys(["mean.dim", "mean.default"], partial(_reduce, "mean")),
    **dict.fromkeys(["sum.dim_IntList", "sum.default"], partial(_reduce, "sum")),
    "amax.default": partial(_reduce, "max"),
    "_softmax.default": partial(_softmax, False),
    "_log_softmax.default": partial(_softmax, True),
    "add.Tensor": partial(_sum, "add"),
    "sub.Tensor": partial(_sum, "subtract"),
    "rsub.Scalar": lambda g, x, y, alpha=1: _sum("subtract", g, y, x, alpha),
    "reciprocal.default": lambda g, x: _apply("divide", g, 1.0, x),
    "rsqrt.default": lambda g, x: _apply("divide", g, 1.0, _apply("sqrt", g, x)),
    "elu.default": _elu,
    "gelu.default": lambda g, x, approximate="none": _activation(
        "gelu" if approximate == "none" else "gelu_tanh", g, x
    ),
    "hardtanh.default": _hardtanh,
    "clamp.default": _clamp,
    "clone.default": lambda g, x, memory_format=None: x,
    "alias.default": lambda g, x: x,
    **dict.fromkeys(["view.default", "_unsafe_view.default"], _view),
    **dict.fromkeys(["squeeze.default", "squeeze.dim", "squeeze.dims"], _squeeze),
    "unsqueeze.default": _unsqueeze,
    "permute.default": _permute,
    **dict.fromkeys(["t.default", "transpose.int"], _transpose),
    "expand.default": _expand,
    "slice.Tensor": _slice,
    "select.int": _select,
    "cat.default": lambda g, parts, dim=0: g.add(Concat(dim % len(parts[0].shape)), *parts),
    "constant_pad_nd.default": _pad,
    **{f"reflection_pad{n}d.default": partial(_extend, "reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d.default": partial(_extend, "edge") for n in (1, 2, 3)},
    "pixel_shuffle.default": partial(compose.depth_to_space, mode="CRD"),
    "pixel_unshuffle.default": partial(compose.space_to_depth, mode="CRD"),
}
TRANSLATORS = {f"aten.{name}": translate for name, translate in _ATEN.items()}
TRANSLATORS["weldnn.interpolate.default"] = _interpolate
