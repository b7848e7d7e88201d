"""Rotary position embeddings, and attention whose heads share a cache of keys and values."""

from onnx import TensorProto

from weldnn.onnx.read.contrib.attention import join_heads, split_heads, token_places
from weldnn.onnx.read.contrib.writer import Writer, expands, require


@expands("RotaryEmbedding")
def rotary_embedding(
    w: Writer,
    x: str,
    positions: str,
    cos: str,
    sin: str,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> list[str]:
    """If `positions` is one number, it is the first token's, and the others follow it."""
    require("is_packed_batching", is_packed_batching, 0)
    require("scale", scale, 1.0)
    if rotary_embedding_dim:  # ONNX Runtime reads rows of this width, whatever the tables' shape
        cos, sin = (w("Reshape", t, [-1, rotary_embedding_dim // 2]) for t in (cos, sin))

    def of_heads(heads: str) -> str:
        (places,) = w.choose(
            w.has_rank(positions, 2),
            lambda: [positions],
            lambda: [w("Add", w("Reshape", positions, [1, 1]), token_places(w, heads))],
        )
        return _rotated(w, heads, places, cos, sin, interleaved)

    def of_tokens() -> list[str]:
        count = num_heads or w("Div", w.size(x, -1), w("Mul", w.size(cos, 1), 2))
        return [join_heads(w, of_heads(split_heads(w, x, count)))]

    return w.choose(w.has_rank(x, 4), lambda: [of_heads(x)], of_tokens)


def _rotated(w: Writer, heads: str, places: str, cos: str, sin: str, interleaved: int) -> str:
    """Rotate pairs of each head's first elements by the positions `places`: (batch, tokens)."""
    half, pair_axis = w.size(cos, 1), -1 if interleaved else -2
    width = w("Add", half, half)
    lengths = w("Concat", width, w("Sub", w.size(heads, 3), width), axis=0)
    turning, rest = w.several(2, "Split", heads, lengths, axis=3)
    pairs = w("Concat", [0, 0, 0], *((half, [2]) if interleaved else ([2], half)), axis=0)
    a, b = w.several(2, "Split", w("Reshape", turning, pairs), axis=pair_axis, num_outputs=2)
    cos, sin = (w("Unsqueeze", w("Gather", table, places), [1, pair_axis]) for table in (cos, sin))
    first = w("Sub", w("Mul", a, cos), w("Mul", b, sin))
    second = w("Add", w("Mul", b, cos), w("Mul", a, sin))
    turned = w("Reshape", w("Concat", first, second, axis=pair_axis), w("Shape", turning))
    return w("Concat", turned, rest, axis=3)


@expands("GroupQueryAttention")
def group_query_attention(
    w: Writer,
    query: str,
    key: str,
    value: str,
    past_key: str,
    past_value: str,
    last_places: str,
    total_length: str,
    cos: str = "",
    sin: str = "",
    positions: str = "",
    attention_bias: str = "",
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    causal: int = 1,
    qk_output: int = 0,
) -> list[str]:
    """Causal attention. Each sequence's new tokens end at its entry of `last_places` in the cache.

    A first prompt, which is as long as `total_length`, starts at 0 and may be padded at its end.
    """
    require("smooth_softmax", smooth_softmax, -1, 0)
    require("causal", causal, 1)
    require("qk_output", qk_output, 0)
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key:
        query, key, value = map(split_heads, [w] * 3, (query, key, value), counts)
    else:
        query, key, value = w.several(
            3, "Split", split_heads(w, query, sum(counts)), counts, axis=1
        )
    tokens = w.size(query, 2)
    total = w("Cast", w("Reshape", total_length, [1]), to=TensorProto.INT64)
    counts_so_far = w("Range", 1, w("Squeeze", w("Add", total, 1)), 1)
    ends = w("Gather", counts_so_far, w("Reshape", last_places, [-1, 1]))  # which checks the range
    is_first = w("Equal", tokens, total)
    starts = w("Where", is_first, 0, w("Sub", ends, tokens))
    own = w("Add", starts, token_places(w, query))
    if positions:  # of a first prompt's, ONNX Runtime reads only the very first
        counted = w("Add", w("Slice", positions, [0, 0], [1, 1]), own)
        positions = w("Where", is_first, counted, positions)
    if do_rotary:
        query, key = (
            _rotated(w, x, positions or own, cos, sin, rotary_interleaved) for x in (query, key)
        )
    key, value = (
        _cached(w, past, new, starts, total) if past else new
        for past, new in ((past_key, key), (past_value, value))
    )
    places, own = token_places(w, key), w("Unsqueeze", own, [1, 3])
    is_visible = w("LessOrEqual", places, w("Min", own, w("Unsqueeze", w("Sub", ends, 1), [2, 3])))
    if local_window_size >= 0:
        is_visible = w("And", is_visible, w("Greater", places, w("Sub", own, local_window_size)))
    mask = is_visible
    if attention_bias:
        lacking = w("Sub", w.size(key, 2), w.size(attention_bias, 3))
        bias = w("Pad", attention_bias, w("Concat", [0], lacking, axis=0), "", [3])
        mask = w("Where", is_visible, bias, w.number(-float("inf"), query))
    y = w("Attention", query, key, value, mask, scale=scale or None, softcap=softcap)
    return [join_heads(w, y), key, value]


def _cached(w: Writer, past: str, new: str, starts: str, total: str) -> str:
    """The cache, grown to `total` if need be: each sequence's past, its new tokens, then zeros."""
    capacity, tokens = w.size(past, 2), w.size(new, 2)
    places = w("Range", 0, w("Squeeze", w("Max", capacity, total)), 1)
    in_new = w("Min", w("Sub", places, starts), tokens)
    picks = w("Where", w("Less", places, starts), places, w("Add", in_new, capacity))
    shape = w("Concat", w("Shape", new, end=2), [1, 1], axis=0)
    rows = w("Concat", past, w("Pad", new, [0, 1], "", [2]), axis=2)
    return w("GatherND", rows, w("Expand", w("Unsqueeze", picks, [1, 3]), shape), batch_dims=2)
