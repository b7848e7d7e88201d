"""Attention, spelled out for the pass that recognizes it."""

import math

import numpy as np
from onnx import TensorProto

from weldnn.core.activation import Activation
from weldnn.core.arrays import Shape
from weldnn.core.conv import broadcasts_to
from weldnn.core.errors import ModelError
from weldnn.core.expression import Operand, applied, multiply
from weldnn.graph.compose import ScoreMask
from weldnn.graph.ir import Value
from weldnn.graph.ops.matmul import MatMul
from weldnn.onnx.operators.registry import Converted, Scope, Typed, translates

_X = Operand(0)
_LOWEST = float(np.finfo(np.float32).min)


@translates("Attention", qk_matmul_output_mode=range(4), softmax_precision=[TensorProto.FLOAT])
def attention(
    g: Scope,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Typed | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Converted | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
) -> list[Value]:
    has_joined_heads = len(q.shape) == 3
    q = _split_heads(g, q, q_num_heads)
    k, v = (_split_heads(g, x, kv_num_heads) for x in (k, v))
    if bool(past_key) != bool(past_value):
        raise ModelError("past_key and past_value must come together")
    if past_key and past_value:
        k, v = g.concat(2, past_key, k), g.concat(2, past_value, v)
    (batch, heads, length, depth), (_, groups, keys, _) = q.shape, k.shape
    if not groups or heads % groups or k.shape[:3] != v.shape[:3] or k.shape[0] != batch:
        raise ModelError(f"Q {q.shape}, K {k.shape} and V {v.shape} differ in batch, heads or keys")
    shape = (batch, heads, length, keys)

    def times(a: Value, b: Value) -> Value:
        """The heads of `a` share those of `b` in groups."""
        a = g.reshape(a, (batch, groups, heads // groups, *a.shape[2:]))
        y = g.add(MatMul(), a, g.reshape(b, (batch, groups, 1, *b.shape[2:])))
        return g.reshape(y, (batch, heads, *y.shape[3:]))

    factor = max(int(depth), 1) ** -0.5 if scale is None else scale
    raw = capped = g.apply("multiply", times(q, g.swap_axes(k)), factor)
    if softcap > 0:
        bent = applied(Activation("tanh"), multiply(_X, 1 / softcap))
        capped = g.formula(multiply(bent, softcap), raw)

    mask = ScoreMask()
    if attn_mask:
        mask.add(_for_all_keys(g, attn_mask, shape))
    offset = g.number(past_key.shape[2] if past_key else 0)
    if nonpad_kv_seqlen:
        if nonpad_kv_seqlen.shape != (batch,):
            raise ModelError(f"nonpad_kv_seqlen must be {(batch,)}, got {nonpad_kv_seqlen.shape}")
        counts = g.reshape(nonpad_kv_seqlen, (batch, 1, 1, 1))
        mask.forbid("less_equal", counts, g.token_places(k))
        offset = offset if past_key else g.apply("subtract", counts, length)

    def query_places(shift: int) -> Value:
        return g.apply("add", g.token_places(q, 1), g.apply("add", offset, shift))

    if is_causal and length == 1 and past_key and past_key.shape[2] > 0:
        is_causal = 0  # in ONNX Runtime a lone query after a past sees all the new keys
    if is_causal or right_window_size >= 0:
        last_seen = query_places(0 if is_causal else right_window_size)
        mask.forbid("less", last_seen, g.token_places(k))
    if left_window_size >= 0:
        mask.forbid("less", g.token_places(k), query_places(-left_window_size))

    biased = g.formula(mask.added_to_scores, *mask.operands, capped) if mask.operands else capped
    weights = g.softmax(biased)
    y = _zero_masked_rows(g, mask, times(weights, v))
    if has_joined_heads:
        y = g.flatten(g.swap_axes(y, 1, 2), 2)
    stages = raw, capped, biased, _zero_masked_rows(g, mask, weights)
    return [y, k, v, stages[qk_matmul_output_mode]]


def _split_heads(g: Scope, x: Value, heads: int) -> Value:
    """`x` as (batch, heads, tokens, depth)."""
    if len(x.shape) == 4:
        return x
    if len(x.shape) != 3 or heads < 1 or x.shape[2] % heads:
        raise ModelError(f"shape {x.shape} must have four axes, or three that hold {heads} heads")
    return g.swap_axes(g.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def _for_all_keys(g: Scope, mask: Value, scores: Shape) -> Value:
    """What `attn_mask` adds to the scores. If it covers too few keys, the others are masked."""
    mask, rest = g.additive_mask(mask), (0,) * (len(mask.shape) - 1)
    if mask.shape and mask.shape[-1] < scores[-1]:
        mask = g.pad(mask, (*rest, 0), (*rest, scores[-1] - mask.shape[-1]), fill=-math.inf)
    if not broadcasts_to(mask.shape, scores):
        raise ModelError(f"attn_mask must broadcast to shape {scores}, got {mask.shape}")
    return mask


def _zero_masked_rows(g: Scope, mask: ScoreMask, x: Value) -> Value:
    """`x` with zeros for each query whose keys are all masked, as in ONNX Runtime."""
    if not any(value.shape for value in mask.operands):
        return x
    peaks = g.reduce("max", [-1], *mask.operands, of=mask.formula)
    is_masked = applied("less_equal", Operand(1), _LOWEST)
    return g.formula(applied("where", is_masked, 0.0, _X), x, peaks)
