"""ONNX Runtime's attention, as the nodes that exporters write, which the passes recognize."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from weldnn.core.errors import ModelError
from weldnn.onnx.read.contrib.quantized import matmul_to_float
from weldnn.onnx.read.contrib.writer import Writer, expands, require

_LOWEST = float(np.finfo(np.float32).min)


@expands("Attention")
def attention(
    w: Writer,
    x: str,
    weights: str,
    bias: str = "",
    mask: str = "",
    past: str = "",
    attention_bias: str = "",
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    **attributes: Any,
) -> list[str]:
    def thirds(merged: str) -> list[str]:
        if qkv_hidden_sizes:
            return w.several(3, "Split", merged, qkv_hidden_sizes, axis=-1)
        return w.several(3, "Split", merged, axis=-1, num_outputs=3)

    projections = [
        w.add(w("MatMul", x, weight), shift)
        for weight, shift in zip(thirds(weights), thirds(bias) if bias else [""] * 3, strict=True)
    ]
    return _self_attention(w, projections, mask, past, attention_bias, **attributes)


@expands("QAttention")
def quantized_attention(
    w: Writer,
    x: str,
    weights: str,
    bias: str,
    x_scale: str,
    weight_scale: str,
    mask: str = "",
    x_zero: str = "",
    weight_zero: str = "",
    past: str = "",
    **attributes: Any,
) -> list[str]:
    """Only the projections multiply integers."""
    (merged,) = matmul_to_float(w, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    projections = w.several(3, "Split", merged, axis=-1, num_outputs=3)
    return _self_attention(w, projections, mask, past, "", **attributes)


def _self_attention(
    w: Writer,
    projections: Sequence[str],
    mask: str,
    past: str,
    bias: str,
    *,
    num_heads: int,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> list[str]:
    """The result, and the keys stacked on the values, as they are in `past`."""
    require("do_rotary", do_rotary, 0)
    require("past_present_share_buffer", past_present_share_buffer, 0)
    query, key, value = (split_heads(w, x, num_heads) for x in projections)
    pasts = [past and w("Gather", past, index) for index in range(2)]
    y, *present, _ = _attend(w, query, key, value, mask, bias, pasts, **options)
    return [y, w("Concat", *(w("Unsqueeze", part, [0]) for part in present), axis=0)]


@expands("MultiHeadAttention")
def multi_head_attention(
    w: Writer,
    query: str,
    key: str = "",
    value: str = "",
    bias: str = "",
    mask: str = "",
    attention_bias: str = "",
    past_key: str = "",
    past_value: str = "",
    *,
    num_heads: int,
    **options: Any,
) -> list[str]:
    if not (key and value):
        raise ModelError("weldnn does not support a query, key and value that are packed together")
    width = w.size(query, -1)
    twice = w("Add", width, width)
    ranges = ([0], width), (width, twice), (twice, [np.iinfo(np.int64).max])

    def biased_heads(x: str, third: int) -> str:
        return split_heads(w, w.add(x, bias and w("Slice", bias, *ranges[third])), num_heads)

    # Keys and values that are already split into heads come from a cache, and have their bias.
    keys, values = w.choose(
        w.has_rank(key, 4),
        lambda: [key, value],
        lambda: [biased_heads(key, 1), biased_heads(value, 2)],
    )
    queries, pasts = biased_heads(query, 0), [past_key, past_value]
    return _attend(w, queries, keys, values, mask, attention_bias, pasts, **options)


def split_heads(w: Writer, x: str, heads: int | str) -> str:
    """From (batch, tokens, hidden) to (batch, heads, tokens, depth)."""
    if isinstance(heads, int) and heads < 1:
        raise ModelError(f"num_heads must be at least 1, got {heads}")
    count = heads if isinstance(heads, str) else [heads]
    shape = w("Concat", [0, 0], count, w("Div", w.size(x, -1), count), axis=0)
    return w("Transpose", w("Reshape", x, shape), perm=[0, 2, 1, 3])


def join_heads(w: Writer, heads: str) -> str:
    shape = w("Concat", [0, 0], w("Mul", w.size(heads, 1), w.size(heads, 3)), axis=0)
    return w("Reshape", w("Transpose", heads, perm=[0, 2, 1, 3]), shape)


def _attend(
    w: Writer,
    query: str,
    key: str,
    value: str,
    mask: str,
    bias: str,
    pasts: Sequence[str],
    *,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> list[str]:
    """The result, the keys and values with the past ones before them, and the masked scores."""
    key, value = (
        w("Concat", past, new, axis=2) if past else new
        for past, new in zip(pasts, (key, value), strict=True)
    )
    if scale:
        factor = w.number(scale, query)
    else:
        depth = w("Cast", w("Squeeze", w.size(query, -1)), to=TensorProto.FLOAT)
        factor = w("CastLike", w("Reciprocal", w("Sqrt", depth)), query)
    scores = w("Mul", w("MatMul", query, w("Transpose", key, perm=[0, 1, 3, 2])), factor)
    places, zero = token_places(w, key), w.number(0, query)
    is_visible = mask and _visible(w, mask, query, places)
    penalties = mask and w("Where", is_visible, zero, w.number(mask_filter_value, query))
    if unidirectional:
        rows = w("Unsqueeze", token_places(w, query), [1])
        own = w.add(rows, pasts[0] and w.size(pasts[0], 2))
        # In ONNX Runtime the last query sees every key, even if there are more keys than queries.
        own = w("Where", w("Equal", rows, w("Sub", w.size(query, 2), 1)), w.size(key, 2), own)
        is_earlier = w("LessOrEqual", places, own)
        penalties = w("Where", is_earlier, penalties or zero, w.number(_LOWEST, query))
    scores = w.add(scores, w.add(penalties, bias) if penalties else bias)
    return [join_heads(w, w("MatMul", w("Softmax", scores), value)), key, value, scores]


def token_places(w: Writer, heads: str) -> str:
    return w("Range", 0, w("Squeeze", w.size(heads, 2)), 1)


def _visible(w: Writer, mask: str, query: str, places: str) -> str:
    """Bools that broadcast to the scores, from ones and zeros or from bounds for each sequence."""
    batch = w.size(query, 0)

    def from_ones() -> list[str]:
        missing = w("Range", 1, w("Sub", 5, w.rank(mask)), 1)
        return [w("Greater", w("Unsqueeze", mask, missing), np.int32(0))]

    def column(bounds: str) -> str:
        return w("Cast", w("Unsqueeze", bounds, [1, 2, 3]), to=TensorProto.INT64)

    def from_ends() -> list[str]:
        return [w("Less", places, column(w("Slice", mask, [0], batch)))]

    def from_ends_and_starts() -> list[str]:
        ends, starts = map(column, w.several(2, "Split", mask, w("Concat", batch, batch, axis=0)))
        return [w("And", w("Less", places, ends), w("GreaterOrEqual", places, starts))]

    def from_bounds() -> list[str]:
        """The ends may be followed by 2 × batch + 2 offsets, which only GPUs need."""
        lengths = batch, w("Add", w("Mul", batch, 3), 2)
        has_only_ends = w("Or", *(w("Equal", w.size(mask, 0), length) for length in lengths))
        return w.choose(has_only_ends, from_ends, from_ends_and_starts)

    return w.choose(w.has_rank(mask, 1), from_bounds, from_ones)[0]
