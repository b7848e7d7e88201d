"""Attention, spelled out for the pass that recognizes it."""

import math

import numpy as np
from onnx import TensorProto

from weldnn.core.activation import Activation
from weldnn.core.conv import broadcasts_to
from weldnn.core.dtype import BOOL, FLOAT32
from weldnn.core.errors import ModelError
from weldnn.core.expression import Apply, Expression, Operand
from weldnn.graph.ir import Value
from weldnn.graph.ops.matmul import MatMul
from weldnn.graph.ops.movement import Concat, Pad, Transpose
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.ops.sizes import Iota
from weldnn.graph.ops.softmax import Softmax
from weldnn.onnx.operators.registry import Converted, Scope, Typed, translates

_X = Operand(0)
_LOWEST = float(np.finfo(np.float32).min)
_SWAP = Transpose((0, 2, 1, 3))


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
    softmax_precision: int = TensorProto.FLOAT,
) -> list[Value]:
    has_joined_heads = len(q.shape) == 3
    q, k, v = _heads(g, q, q_num_heads), _heads(g, k, kv_num_heads), _heads(g, v, kv_num_heads)
    if bool(past_key) != bool(past_value):
        raise ModelError("past_key and past_value must come together")
    if past_key and past_value:
        k, v = g.add(Concat(2), past_key, k), g.add(Concat(2), past_value, v)
    (batch, heads, length, depth), (_, groups, keys, _) = q.shape, k.shape
    if not groups or heads % groups or k.shape[:3] != v.shape[:3] or k.shape[0] != batch:
        raise ModelError(f"Q {q.shape}, K {k.shape} and V {v.shape} differ in batch, heads or keys")
    shape = (batch, heads, length, keys)

    def times(a: Value, b: Value) -> Value:
        """The heads of `a` share those of `b` in groups."""
        a = g.reshape(a, (batch, groups, heads // groups, *a.shape[2:]))
        y = g.add(MatMul(), a, g.reshape(b, (batch, groups, 1, *b.shape[2:])))
        return g.reshape(y, (batch, heads, *y.shape[3:]))

    factor = g.number(max(int(depth), 1) ** -0.5 if scale is None else scale)
    raw = capped = g.apply("multiply", times(q, g.add(Transpose((0, 1, 3, 2)), k)), factor)
    if softcap > 0:
        bent = Apply(Activation("tanh"), (Apply("multiply", (_X, 1 / softcap)),))
        capped = g.formula(Apply("multiply", (bent, softcap)), raw)

    bias = _Bias(g)
    if attn_mask:
        bias.add_mask(attn_mask, shape)
    offset = g.number(past_key.shape[2] if past_key else 0)
    if nonpad_kv_seqlen:
        if nonpad_kv_seqlen.shape != (batch,):
            raise ModelError(f"nonpad_kv_seqlen must be {(batch,)}, got {nonpad_kv_seqlen.shape}")
        counts = g.reshape(nonpad_kv_seqlen, (batch, 1, 1, 1))
        bias.forbid("less_equal", counts, _positions(g, keys))
        offset = offset if past_key else g.apply("subtract", counts, g.number(length))

    def query_places(shift: int) -> Value:
        rows = g.reshape(_positions(g, length), (length, 1))
        return g.apply("add", rows, g.apply("add", offset, g.number(shift)))

    if is_causal and length == 1 and past_key and past_key.shape[2] > 0:
        is_causal = 0  # in ONNX Runtime a lone query after a past sees all the new keys
    if is_causal or right_window_size >= 0:
        bias.forbid(
            "less", query_places(0 if is_causal else right_window_size), _positions(g, keys)
        )
    if left_window_size >= 0:
        bias.forbid("less", _positions(g, keys), query_places(-left_window_size))

    biased = bias.added_to(capped)
    weights = g.add(Softmax(3), biased)
    y = bias.zeroing_masked_rows(times(weights, v))
    y = g.reshape(g.add(_SWAP, y), (batch, length, heads * v.shape[3])) if has_joined_heads else y
    return [
        y,
        k,
        v,
        [raw, capped, biased, bias.zeroing_masked_rows(weights)][qk_matmul_output_mode],
    ]


def _heads(g: Scope, x: Value, heads: int) -> Value:
    if len(x.shape) == 4:
        return x
    if len(x.shape) != 3 or heads < 1 or x.shape[2] % heads:
        raise ModelError(f"shape {x.shape} must have four axes, or three that hold {heads} heads")
    return g.add(_SWAP, g.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)))


def _positions(g: Scope, count: int) -> Value:
    return g.cast(g.add(Iota(count)), FLOAT32)


class _Bias:
    """What is added to the scores, as a formula, so that it never takes their room."""

    def __init__(self, g: Scope) -> None:
        self._g, self._operands = g, list[Value]()
        self._formula: Expression = 0.0

    def add_mask(self, mask: Value, scores: tuple[int, ...]) -> None:
        """One that is short of keys forbids the rest."""
        g, rest = self._g, (0,) * (len(mask.shape) - 1)
        if mask.dtype == BOOL:
            mask = g.formula(Apply("where", (_X, 0.0, -math.inf)), mask)
        mask = g.cast(mask, FLOAT32)
        if mask.shape and mask.shape[-1] < scores[-1]:
            mask = g.add(Pad((*rest, 0), (*rest, scores[-1] - mask.shape[-1]), -math.inf), mask)
        if not broadcasts_to(mask.shape, scores):
            raise ModelError(f"attn_mask must broadcast to shape {scores}, got {mask.shape}")
        self._formula = self._operand(mask)

    def forbid(self, test: str, a: Value, b: Value) -> None:
        is_forbidden = Apply(test, (self._operand(a), self._operand(b)))
        self._formula = Apply("where", (is_forbidden, -math.inf, self._formula))

    def added_to(self, scores: Value) -> Value:
        if not self._operands:
            return scores
        total = Apply("add", (Operand(len(self._operands)), self._formula))
        return self._g.formula(total, *self._operands, scores)

    def zeroing_masked_rows(self, x: Value) -> Value:
        if not (rank := max((len(value.shape) for value in self._operands), default=0)):
            return x
        peaks = self._g.add(Reduce("max", (rank - 1,), self._formula), *self._operands)
        is_masked = Apply("less_equal", (Operand(1), _LOWEST))  # ONNX Runtime's rule
        return self._g.formula(Apply("where", (is_masked, 0.0, _X)), x, peaks)

    def _operand(self, value: Value) -> Operand:
        self._operands.append(value)
        return Operand(len(self._operands) - 1)
