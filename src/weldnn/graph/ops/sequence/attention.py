"""Attention, in memory that is linear in the sequence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import FLOAT32, DType
from weldnn.core.errors import ArgumentError
from weldnn.core.expression import Expression, Operand
from weldnn.graph.ir import Node, Value
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.graph.ops.elementwise import aligned
from weldnn.graph.ops.matmul import MatMul
from weldnn.graph.ops.movement import broadcast_shape, order_like
from weldnn.graph.ops.softmax import Softmax
from weldnn.kernels.sequence.attention import Heads, attention_packings, attention_step
from weldnn.kernels.sequence.attention_gradient import Operands, attention_gradient_step
from weldnn.reference.elementwise import evaluate, result_type

SCORES = Operand(0)


@dataclass(frozen=True)
class Attention(KernelOp):
    """`softmax(formula(scale * queries @ keys, *masks)) @ values`. All but two axes broadcast."""

    scale: float = 1.0
    formula: Expression = SCORES
    zeroes_nan: bool = False
    """Whether weights that are NaN, as in a row that is all masked, become zero."""
    keeps_totals: bool = False
    """Whether a second output has each row's peak and inverse total, which the gradient needs.

    A row that is all masked then gives zeros. No input but a mask may broadcast, and the formula
    may only shift scores or mask them.
    """

    def dtypes(self, queries: DType, keys: DType, values: DType, *masks: DType) -> Sequence[DType]:
        return super().dtypes(queries, keys, values, result_type(self.formula, [FLOAT32, *masks]))

    def shapes(self, queries: Shape, keys: Shape, values: Shape, *masks: Shape) -> Sequence[Shape]:
        if 0 in keys[-2:]:
            raise ArgumentError(f"keys must not be empty, got shape {keys}")
        (y,) = MatMul().shapes(broadcast_shape(*MatMul().shapes(queries, keys), *masks), values)
        return [y, (*y[:-1], 2)] if self.keeps_totals else [y]

    def evaluate(
        self, queries: Array, keys: Array, values: Array, *masks: Array
    ) -> Sequence[Array]:
        scores = evaluate(self.formula, [MatMul().evaluate(queries, keys)[0] * self.scale, *masks])
        if self.keeps_totals:
            peak = np.fmax.reduce(scores, -1, keepdims=True, initial=np.finfo(FLOAT32).min)
            total = np.exp(scores - peak).sum(-1, keepdims=True)
            totals = np.concatenate([peak, 1 / np.where(total == 0, np.inf, total)], -1)
            return [_weights(scores, totals) @ values, totals]
        (weights,) = Softmax(scores.ndim - 1).evaluate(scores)
        return MatMul().evaluate(np.nan_to_num(weights) if self.zeroes_nan else weights, values)

    def lower(self, plan: Lowering, node: Node) -> None:
        (q, k, v, *masks), y = node.operands, node.output
        *batch, length, columns = y.shape
        queries = plan.read_rows(q).broadcast_to((*batch, length, q.shape[-1]))
        packings = attention_packings(k.shape, v.shape, plan.target)
        keys, values = (
            plan.pack(packing, side).broadcast_to((*batch, *packing.shape[-3:]))
            for packing, side in zip(packings, (k, v), strict=True)
        )
        scores, axes = (*batch, length, k.shape[-1]), tuple(range(len(y.shape)))
        regions = [aligned(plan, mask, scores, axes).broadcast_to(scores) for mask in masks]
        # Heads that lie side by side in the queries do so in the result, and join without a copy.
        model = plan.placements[y](axes) if y in plan.placements else queries
        dst = plan.write(y, sorted(order_like(model), key=lambda axis: axis == axes[-1]))
        totals = plan.write(node.outputs[1], axes) if self.keeps_totals else None
        heads = Heads(queries, keys, values, regions, dst, totals)
        step = attention_step(heads, self.scale, self.formula, self.zeroes_nan, plan.target)
        flops = 2 * dst.size // columns * k.shape[-1] * (q.shape[-1] + columns)
        plan.emit(node, self.label, [step.flushing_denormals()], flops=flops)


@dataclass(frozen=True)
class AttentionGradient(KernelOp):
    """The gradients of queries, keys and values. Inputs: dy, `Attention`'s outputs, its inputs."""

    scale: float
    formula: Expression

    label = "attention gradient"

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return inputs[3:6]

    def evaluate(self, dy: Array, y: Array, totals: Array, *inputs: Array) -> Sequence[Array]:
        queries, keys, values, *masks = (x.astype(np.float64) for x in inputs)
        weights = _weights(evaluate(self.formula, [queries @ keys * self.scale, *masks]), totals)
        dscores = weights * (dy @ values.mT - (dy * y).sum(-1, keepdims=True)) * self.scale
        return [dscores @ keys.mT, queries.mT @ dscores, weights.mT @ dy]

    def lower(self, plan: Lowering, node: Node) -> None:
        *rows, k, v = node.operands[:6]
        scores, axes = (*rows[0].shape[:-1], k.shape[-1]), tuple(range(len(k.shape)))
        k_t, v_t = (_transposed(plan, x) for x in (k, v))
        key_packing, k_t_packing = attention_packings(k.shape, k_t.shape, plan.target)
        value_packing, _ = attention_packings(v_t.shape, v.shape, plan.target)
        dy, y, totals, queries = map(plan.read_rows, rows)
        given = Operands(
            *(dy, y, totals, queries),
            plan.pack(key_packing, k),
            plan.pack(value_packing, v_t),
            plan.pack(k_t_packing, k_t),
            [aligned(plan, mask, scores, axes).broadcast_to(scores) for mask in node.operands[6:]],
        )
        # As in the forward pass, heads lie as they do in the queries.
        order = sorted(order_like(queries), key=lambda axis: axis == axes[-1])
        swapped = (*axes[:-2], axes[-1], axes[-2])
        dqueries, dkeys, dvalues = node.outputs
        results = [
            plan.write(dqueries, order),
            plan.write(dkeys, [swapped[axis] for axis in order]).transpose(*swapped),
            plan.write(dvalues, order),
        ]
        step = attention_gradient_step(given, results, self.scale, self.formula, plan.target)
        flops = 2 * math.prod(scores) * (3 * k.shape[-2] + 2 * v.shape[-1])
        plan.emit(node, self.label, [step.flushing_denormals()], flops=flops)


def _weights(scores: Array, totals: Array) -> Array:
    return np.asarray(np.exp(scores - totals[..., :1]) * totals[..., 1:])


def _transposed(plan: Lowering, x: Value) -> Value:
    transposed = Value((*x.shape[:-2], x.shape[-1], x.shape[-2]), x.dtype, x.name)
    plan.bind(transposed, plan.read(x).move_axis(-1, -2))
    return transposed
