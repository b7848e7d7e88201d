"""Matrix products and norms."""

import math

from onnx import TensorProto

from weldnn.core.conv import broadcasts_to
from weldnn.core.errors import ModelError
from weldnn.core.expression import Apply, Operand, call, substitute
from weldnn.graph import compose
from weldnn.graph.ir import Value
from weldnn.graph.ops.elementwise import BatchNorm
from weldnn.graph.ops.movement import Expand, Transpose
from weldnn.graph.ops.norm.forward import Normalize, Statistics
from weldnn.graph.ops.reduce import Reduce
from weldnn.onnx.operators.reductions import reduce_as
from weldnn.onnx.operators.registry import Ints, Scope, axes_of, axis_of, translates

_SQUARE = Apply("multiply", (Operand(0), Operand(0)))
_FIRST_OPSET_WITH_BATCHED_GEMM = 29
_FIRST_OPSET_WITH_GROUP_NORM_BY_CHANNEL = 21


@translates("MatMul")
def matmul(g: Scope, a: Value, b: Value) -> Value:
    return compose.matmul(g.graph, a, b)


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
        a = g.add(Transpose((*range(rank - 2), rank - 1, rank - 2)), a)
    if transB and 0 not in b.shape and compose.is_constant(g.graph, b):
        y = compose.dense(g.graph, a, b)
    else:
        y = matmul(g, a, g.add(Transpose((1, 0)), b) if transB else b)
    if c and not broadcasts_to(c.shape, y.shape):
        raise ModelError(f"C must broadcast to the product's shape {y.shape}, got {c.shape}")
    y = _times(g, y, alpha)
    return g.apply("add", y, _times(g, c, beta)) if c and beta else y


def _times(g: Scope, x: Value, factor: float) -> Value:
    return x if factor == 1 else g.apply("multiply", x, g.number(factor))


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
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    """In training mode the running statistics follow, the variance being the biased one."""
    if not training_mode and g.operation.used_outputs > 1:
        raise ModelError("only training_mode=1, from opset 14 on, gives the statistics")
    frozen = BatchNorm(epsilon)
    if len(x.shape) == 1:
        column = g.reshape(x, (*x.shape, 1))
        return [g.reshape(g.add(frozen, column, scale, shift, mean, variance), x.shape)]
    if not training_mode or 0 in x.shape:
        return [g.add(frozen, x, scale, shift, mean, variance), mean, variance]
    frozen.shapes(*(value.shape for value in (x, scale, shift, mean, variance)))
    g.add(Statistics(), x)
    statistics = g.graph.nodes[-1].outputs
    y = g.add(Normalize(epsilon), x, scale, shift, *statistics)
    pairs = zip((mean, variance), statistics, strict=True)
    return [y] + [
        g.apply("add", _times(g, old, momentum), _times(g, new, 1 - momentum)) for old, new in pairs
    ]


@translates("InstanceNormalization")
def instance_norm(
    g: Scope, x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5
) -> Value:
    return compose.group_norm(g.graph, x, math.prod(x.shape[1:2]) or 1, scale, shift, epsilon)


@translates("GroupNormalization", stash_type=[TensorProto.FLOAT])
def group_norm(
    g: Scope,
    x: Value,
    scale: Value,
    shift: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> Value:
    def by_channel(vector: Value) -> Value:
        """Opset 18 has one entry a group, although exporters wrote one a channel for it too."""
        if vector.shape != (num_groups,) or len(x.shape) < 2 or num_groups < 1:
            return vector
        column = g.reshape(vector, (num_groups, 1))
        spread = g.add(Expand((num_groups, x.shape[1] // num_groups)), column)
        return g.reshape(spread, [math.prod(spread.shape)])

    if g.opset < _FIRST_OPSET_WITH_GROUP_NORM_BY_CHANNEL:
        scale, shift = by_channel(scale), by_channel(shift)
    return compose.group_norm(g.graph, x, num_groups, scale, shift, epsilon)


@translates("LayerNormalization", stash_type=[TensorProto.FLOAT])
def layer_norm(
    g: Scope,
    x: Value,
    scale: Value,
    shift: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> list[Value]:
    """The mean and the inverse deviation follow."""
    axes = _axes_from(axis, x)
    y = compose.layer_norm(g.graph, x, axes[0], scale, shift, epsilon)
    if g.operation.used_outputs == 1:
        return [y]
    mean = g.add(Reduce("mean", axes), x)
    variance = g.add(Reduce("mean", axes, substitute(_SQUARE, [call("subtract", 2)])), x, mean)
    return [y, mean, g.formula(BatchNorm(epsilon).gain, g.number(1), variance)]


@translates("RMSNormalization", stash_type=[TensorProto.FLOAT])
def rms_norm(
    g: Scope,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> Value:
    squares = g.add(Reduce("mean", _axes_from(axis, x), _SQUARE), x)
    gain = g.formula(BatchNorm(epsilon).gain, g.number(1), squares)
    return g.apply("multiply", g.apply("multiply", x, gain), scale)


def _axes_from(first: int, x: Value) -> tuple[int, ...]:
    return tuple(range(axis_of(first, len(x.shape)), len(x.shape)))


@translates("MeanVarianceNormalization")
def mean_variance_norm(g: Scope, x: Value, *, axes: Ints = None) -> Value:
    chosen = tuple(sorted(axes_of(axes or [0, 2, 3], len(x.shape))))
    return compose.standardize(g.graph, x, chosen, 1e-18)  # ONNX adds 1e-9 to the deviation


@translates("LpNormalization", p=[1, 2])
def lp_norm(g: Scope, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    """A vector of zeros stays as it is."""
    norm = reduce_as(g, f"ReduceL{p}", x, (axis_of(axis, len(x.shape)),))
    return g.formula(Apply("where_positive", (Operand(1), call("divide", 2), 0.0)), x, norm)


@translates("LRN")
def local_response_norm(
    g: Scope, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return compose.local_response_norm(g.graph, x, size, alpha, beta, bias)
