"""Convolutions, dense layers, norms, pooling and resizing."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from weldnn.core.expression import Apply, Expression, Operand
from weldnn.core.transposed import make_transposed_window
from weldnn.core.window import make_window
from weldnn.graph import compose
from weldnn.graph.ir import Graph, Value, constant_value
from weldnn.graph.ops.conv import Conv, ConvTranspose
from weldnn.graph.ops.elementwise import BatchNorm, Elementwise
from weldnn.graph.ops.matmul import MatMul
from weldnn.graph.ops.movement import Transpose
from weldnn.graph.ops.norm.forward import Normalize, Statistics
from weldnn.graph.ops.pool import make_pool
from weldnn.graph.ops.resample import Resize
from weldnn.graph.ops.sequence.attention import SCORES, Attention
from weldnn.torch.aten.arguments import Ints, Translators, apply, as_value, each, require

_BLEND = Apply(
    "multiply_add", (Operand(0), Operand(1), Apply("multiply", (Operand(2), Operand(3))))
)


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
    geometry = [each(entry, len(sizes[0])) for entry in (stride, padding, dilation, extra)]
    if transposed:
        window = make_transposed_window(*sizes, *geometry)
        return g.add(ConvTranspose(window, groups), x, weight, bias)
    return g.add(Conv(make_window(*sizes, *geometry[:3]), groups), x, weight, bias)


def _addmm(
    g: Graph, bias: Value | None, x: Value, w: Value, beta: int = 1, alpha: int = 1
) -> Value:
    require(alpha == beta == 1, "alpha and beta")
    last = g.nodes[-1] if g.nodes else None
    is_turned = last and last.output is w and last.op == Transpose((1, 0))
    weight = last.operands[0] if last and is_turned else g.add(Transpose((1, 0)), w)
    if bias and bias.shape != weight.shape[:1]:
        return apply("add", g, compose.dense(g, x, weight), bias)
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
    require(training, "this form of a frozen batch norm")
    g.add(Statistics(), x)
    mean, variance = g.nodes[-1].outputs
    y = g.add(Normalize(epsilon), x, scale, shift, mean, variance)
    count = math.prod(x.shape) // x.shape[1]
    require(count > 1, "statistics of one value")
    shares = (mean, momentum), (variance, momentum * count / (count - 1))
    updated = [
        g.add(Elementwise(_BLEND), new, as_value(share), old, as_value(1 - momentum))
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
    geometry = (each(entry, rank) for entry in (kernel, stride or kernel, padding, dilation))
    window = make_window(_image_size(x, rank), *geometry, may_overhang=True)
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
    require(divisor_override is None, "divisor_override")
    geometry = (each(entry, rank) for entry in (kernel, stride or kernel, padding))
    window = make_window(_image_size(x, rank), *geometry, may_overhang=True)
    pool = make_pool(window, average=True, ceil_mode=ceil_mode, count_padding=count_include_pad)
    return g.add(pool, x)


def _adaptive_pool(g: Graph, x: Value, size: Ints) -> Value:
    kernel, rests = zip(*map(divmod, _image_size(x, len(size)), size), strict=True)
    require(not any(rests), "windows of unequal sizes")
    return _average_pool(len(size), g, x, kernel)


def _image_size(x: Value, rank: int) -> Ints:
    require(len(x.shape) == rank + 2, "pooling without a batch axis")
    return x.shape[2:]


def _resize(kind: str, coordinates: str, g: Graph, x: Value, sizes: Ints, *factors: Any) -> Value:
    scales = (1.0, 1.0, *factors) if any(factors) else None
    require(not scales or (all(factors) and len(factors) == len(sizes)), "factors for some axes")
    # PyTorch's kernels differ on whether such a size overrides its factor.
    axes = zip(x.shape[2:], sizes, factors if scales else (), strict=False)
    rounded = any(new in {n, 2 * n} and new != n * factor for n, new, factor in axes)
    require(not rounded, "factors that round to 1 or 2")
    return g.add(Resize((*x.shape[:2], *sizes), kind, coordinates, scales=scales), x)


def _interpolate(
    kind: str, g: Graph, x: Value, sizes: Ints, align_corners: bool, *factors: Any
) -> Value:
    if align_corners:
        return _resize(kind, "align_corners", g, x, sizes)
    return _resize(kind, "half_pixel", g, x, sizes, *factors)


def _group_norm(
    g: Graph, x: Value, scale: Value, shift: Value, *rest: Any
) -> Sequence[Value | None]:
    *_, groups, epsilon = rest
    return compose.group_norm(g, x, groups, scale, shift, epsilon), None, None


def _layer_norm(g: Graph, x: Value, shape: Ints, *rest: Any) -> Sequence[Value | None]:
    return compose.layer_norm(g, x, len(x.shape) - len(shape), *rest), None, None


def _attention(
    g: Graph,
    queries: Value,
    keys: Value,
    values: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> Sequence[Value | None]:
    require(not dropout_p, "dropout inside attention")
    require(queries.shape[:2] == keys.shape[:2] == values.shape[:2], "heads that share their keys")
    masks = [attn_mask] if attn_mask else []
    formula: Expression = Apply("add", (SCORES, Operand(1))) if attn_mask else SCORES
    if is_causal:
        is_later = Apply("less", (Operand(len(masks) + 1), Operand(len(masks) + 2)))
        formula = Apply("where", (is_later, -math.inf, formula))
        rows, columns = (np.arange(x.shape[2], dtype=np.float32) for x in (queries, keys))
        masks += constant_value(rows[:, None]), constant_value(columns)
    op = Attention(
        queries.shape[-1] ** -0.5 if scale is None else scale, formula, keeps_totals=True
    )
    return g.add(op, queries, g.add(Transpose((0, 1, 3, 2)), keys), values, *masks), None


PRODUCTS = "convolution", "addmm", "mm", "bmm", "_scaled_dot_product_flash_attention_for_cpu"
_NEAREST = {
    "upsample_nearest": "pytorch_nearest",
    "_upsample_nearest_exact": "pytorch_nearest_exact",
}
_SMOOTH = {"bicubic2d": "cubic"} | dict.fromkeys(
    ["linear1d", "bilinear2d", "trilinear3d"], "linear"
)
TRANSLATORS: Translators = {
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
    **{
        f"{name}{n}d.default": partial(_resize, "nearest", coordinates)
        for name, coordinates in _NEAREST.items()
        for n in (1, 2, 3)
    },
    **{f"upsample_{name}.default": partial(_interpolate, kind) for name, kind in _SMOOTH.items()},
    "native_group_norm.default": _group_norm,
    "native_layer_norm.default": _layer_norm,
    "_scaled_dot_product_flash_attention_for_cpu.default": _attention,
}
