"""Matrix products and norms."""

import math

from onnx import TensorProto

from weldnn.core.conv import broadcasts_to
from weldnn.core.errors import ModelError
from weldnn.core.expression import Operand, call, where_positive
from weldnn.graph.compose import axes_from, axes_of
from weldnn.graph.ir import Value
from weldnn.graph.ops.elementwise import BatchNorm
from weldnn.onnx.operators.reductions import reduce_as
from weldnn.onnx.operators.registry import Ints, Scope, Typed, translates

_FIRST_OPSET_WITH_BATCHED_GEMM = 29
_FIRST_OPSET_WITH_GROUP_NORM_BY_CHANNEL = 21


@translates("MatMul")
def matmul(g: Scope, a: Value, b: Value) -> Value:
    return g.matmul(a, b)


@translates("Einsum")
def einsum(g: Scope, *operands: Typed, equation: str) -> Value:
    return g.einsum(equation, *operands)


@translates("Gemm")
def gemm(
    g: Scope,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    rank = len(a.shape)
    if len(b.shape) != 2 or (rank != 2 and g.opset < _FIRST_OPSET_WITH_BATCHED_GEMM):
        raise ModelError(f"A and B must be matrices, got shapes {a.shape} and {b.shape}")
    if transA and rank > 1:
        a = g.swap_axes(a)
    if transB and 0 not in b.shape and g.is_constant(b):
        y = g.dense(a, b)
    else:
        y = g.matmul(a, g.swap_axes(b) if transB else b)
    if c and not broadcasts_to(c.shape, y.shape):
        raise ModelError(f"C must broadcast to the product's shape {y.shape}, got {c.shape}")
    y = g.times(y, alpha)
    return g.apply("add", y, g.times(c, beta)) if c and beta else y


@translates("BatchNormalization", spatial=[1])
def batch_norm(
    g: Scope,
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Value]:
    """In training mode it also gives the new running mean and biased variance."""
    if not training_mode and g.operation.used_outputs > 1:
        raise ModelError("only training_mode=1, from opset 14 on, gives the statistics")
    vectors = scale, shift, mean, variance
    if len(x.shape) == 1:
        return [g.squeeze(g.frozen_norm(g.unsqueeze(x, [1]), *vectors, epsilon), [1])]
    if not training_mode or 0 in x.shape:
        return [g.frozen_norm(x, *vectors, epsilon), mean, variance]
    BatchNorm(epsilon).infer(x, *vectors)  # checks the shapes of the running statistics too
    y, *statistics = g.training_norm(x, scale, shift, epsilon)
    pairs = zip((mean, variance), statistics, strict=True)
    return [y, *(g.moving_average(old, new, momentum, 1 - momentum) for old, new in pairs)]


@translates("InstanceNormalization")
def instance_norm(
    g: Scope, x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5
) -> Value:
    return g.group_norm(x, math.prod(x.shape[1:2]) or 1, scale, shift, epsilon)


@translates("GroupNormalization", stash_type=[TensorProto.FLOAT])
def group_norm(
    g: Scope, x: Value, scale: Value, shift: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    def by_channel(vector: Value) -> Value:
        """Opset 18 has one entry a group, although exporters wrote one a channel for it too."""
        if vector.shape != (num_groups,) or len(x.shape) < 2 or num_groups < 1:
            return vector
        return g.repeat(vector, 0, x.shape[1] // num_groups)

    if g.opset < _FIRST_OPSET_WITH_GROUP_NORM_BY_CHANNEL:
        scale, shift = by_channel(scale), by_channel(shift)
    return g.group_norm(x, num_groups, scale, shift, epsilon)


@translates("LayerNormalization", stash_type=[TensorProto.FLOAT])
def layer_norm(
    g: Scope,
    x: Value,
    scale: Value,
    shift: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> list[Value]:
    """Its further outputs are the mean and the inverse standard deviation."""
    y = g.layer_norm(x, axis, scale, shift, epsilon)
    if g.operation.used_outputs == 1:
        return [y]
    mean, variance = g.moments(x, axes_from(axis, x))
    return [y, mean, g.inverse_deviation(variance, epsilon)]


@translates("RMSNormalization", stash_type=[TensorProto.FLOAT])
def rms_norm(g: Scope, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5) -> Value:
    return g.rms_norm(x, axis, scale, epsilon)


@translates("MeanVarianceNormalization")
def mean_variance_norm(g: Scope, x: Value, *, axes: Ints = None) -> Value:
    chosen = axes_of(axes or [0, 2, 3], len(x.shape))
    return g.standardize(x, chosen, 1e-18)  # ONNX adds 1e-9 to the deviation


@translates("LpNormalization", p=[1, 2])
def lp_norm(g: Scope, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    """A vector of zeros stays as it is."""
    norm = reduce_as(g, f"ReduceL{p}", x, [axis])
    return g.formula(where_positive(Operand(1), call("divide", 2), 0.0), x, norm)


@translates("LRN")
def local_response_norm(
    g: Scope, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return g.local_response_norm(x, size, alpha, beta, bias)
