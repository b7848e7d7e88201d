"""Convolutions, dense layers, norms, pooling and resizing."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from weldnn.core.sizes.symbolic import is_open, known
from weldnn.graph.compose import Composer
from weldnn.graph.ir import Value
from weldnn.graph.ops.matmul import MatMul
from weldnn.graph.ops.movement import Transpose
from weldnn.torch.aten.arguments import Ints, Translators, per_axis, require

Results = Sequence[Value | None]
"""An operator's results. None stands for a side result that weldnn does not compute."""


def _convolution(
    g: Composer,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    stride, padding, dilation, output_padding = (
        per_axis(entry, len(x.shape) - 2) for entry in (stride, padding, dilation, output_padding)
    )
    if transposed:
        return g.conv_transpose(x, weight, bias, stride, padding, dilation, output_padding, groups)
    return g.conv(x, weight, bias, stride, padding, dilation, groups)


def _addmm(
    g: Composer, bias: Value | None, x: Value, w: Value, beta: int = 1, alpha: int = 1
) -> Value:
    require(alpha == beta == 1, "alpha and beta")
    last = g.graph.nodes[-1] if g.graph.nodes else None
    is_transposed = last and last.output is w and last.op == Transpose((1, 0))
    weight = last.operands[0] if last and is_transposed else g.swap_axes(w)
    if bias and bias.shape != weight.shape[:1]:
        return g.apply("add", g.dense(x, weight), bias)
    return g.dense(x, weight, bias)


def _frozen_norm(g: Composer, x: Value, *rest: Any) -> Results:
    scale, shift, mean, variance, _momentum, epsilon = rest
    return g.frozen_norm(x, scale, shift, mean, variance, epsilon), None, None


def _batch_norm(g: Composer, x: Value, scale: Value, shift: Value, *rest: Any) -> Results:
    """Training batch norm. `rest` starts with the running mean and variance, if there are any."""
    *running, training, momentum, epsilon = rest
    require(training, "this form of a frozen batch norm")
    y, mean, variance = g.training_norm(x, scale, shift, epsilon)
    count = math.prod(x.shape) // x.shape[1]
    require(count > 1, "statistics of one value")
    shares = (mean, momentum), (variance, g.unbiasing(momentum, count))
    updated = [
        g.moving_average(old, new, 1 - momentum, share)
        for old, (new, share) in zip(running, shares, strict=False)
    ]
    return y, None, None, *updated


def _max_pool(
    rank: int,
    g: Composer,
    x: Value,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> Results:
    geometry = _pool_geometry(x, rank, kernel, stride or kernel, padding, dilation)
    return g.pool(x, *geometry, average=False, ceil_mode=ceil_mode), None


def _average_pool(
    rank: int,
    g: Composer,
    x: Value,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    require(divisor_override is None, "divisor_override")
    geometry = _pool_geometry(x, rank, kernel, stride or kernel, padding)
    return g.pool(x, *geometry, average=True, ceil_mode=ceil_mode, count_padding=count_include_pad)


def _adaptive_pool(g: Composer, x: Value, size: Ints) -> Value:
    kernel, rests = zip(*map(divmod, x.shape[-len(size) :], size), strict=True)
    if is_open([kernel, rests]):  # a pool's window is compiled in, but a mean's axes may be open
        axes = range(len(x.shape) - len(size), len(x.shape))
        reduced = [axis for axis, n in zip(axes, kernel, strict=True) if known(n) != 1]
        is_mean = all(known(size[axis - len(x.shape)]) == 1 for axis in reduced)
        require(is_mean and not is_open(rests), "windows that change with the image's size")
        return g.reduce("mean", reduced, x)
    require(not any(rests), "windows of unequal sizes")
    return _average_pool(len(size), g, x, kernel)


def _pool_geometry(x: Value, rank: int, *entries: Ints) -> list[Ints]:
    require(len(x.shape) == rank + 2, "pooling without a batch axis")
    return [per_axis(entry, rank) for entry in entries]


def _resize(
    kind: str, coordinates: str, g: Composer, x: Value, sizes: Ints, *factors: Any
) -> Value:
    factors = factors if any(factors) else ()
    require(all(factors) and len(factors) in {0, len(sizes)}, "factors for some axes")
    # PyTorch's kernels differ on whether such a size overrides its factor.
    axes = zip(x.shape[2:], sizes, factors, strict=False)
    rounded = any(new in (n, 2 * n) and new != n * _plain(factor) for n, new, factor in axes)
    require(not rounded, "factors that round to 1 or 2")
    return g.resize(x, sizes, kind, coordinates, factors)


def _plain(factor: float) -> float:
    """A whole factor as an int, whose product with an open size pins nothing."""
    return int(factor) if factor == int(factor) else factor


def _interpolate(
    kind: str, g: Composer, x: Value, sizes: Ints, align_corners: bool, *factors: Any
) -> Value:
    if align_corners:
        return _resize(kind, "align_corners", g, x, sizes)
    return _resize(kind, "half_pixel", g, x, sizes, *factors)


def _group_norm(g: Composer, x: Value, scale: Value, shift: Value, *rest: Any) -> Results:
    *_, groups, epsilon = rest
    return g.group_norm(x, groups, scale, shift, epsilon), None, None


def _layer_norm(g: Composer, x: Value, shape: Ints, *rest: Any) -> Results:
    return g.layer_norm(x, -len(shape), *rest), None, None


def _attention(
    g: Composer,
    queries: Value,
    keys: Value,
    values: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> Results:
    require(not dropout_p, "dropout inside attention")
    require(queries.shape[:2] == keys.shape[:2] == values.shape[:2], "heads that share their keys")
    return g.attention(queries, keys, values, attn_mask, scale, is_causal), None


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
