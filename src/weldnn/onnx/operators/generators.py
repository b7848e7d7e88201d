"""Operators that make tensors from a shape: random numbers and identity matrices."""

import math
from weakref import WeakKeyDictionary

from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

from weldnn.core.arrays import Shape
from weldnn.core.dtype import COMPUTED, FLOAT32, FLOAT64, HALVES, DType
from weldnn.core.errors import ModelError
from weldnn.core.expression import Operand, applied, call, cast, multiply, multiply_add, subtract
from weldnn.core.random_stream import Stream
from weldnn.core.stored.derivations import recorded_stream
from weldnn.graph.ir import Value
from weldnn.graph.ops.indexing.along_axis import CumSum
from weldnn.graph.ops.random import Uniform
from weldnn.onnx.network import Operation
from weldnn.onnx.operators.registry import Converted, Declined, Scope, Shaped, Typed, translates
from weldnn.onnx.operators.selection import diagonals

_streams: WeakKeyDictionary[Operation, Stream] = WeakKeyDictionary()
_RADIUS = applied("sqrt", multiply(applied("log", subtract(1.0, Operand(0))), -2.0))
_COSINE = applied("cos", multiply(Operand(1), math.tau))


@translates("RandomUniform", "RandomUniformLike")
def random_uniform(
    g: Scope,
    like: Shaped | None = None,
    *,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    shape: Shape = (),
) -> Value:
    uniform = _uniform(g, like.shape if like is not None else shape, _dtype(dtype, like), seed)
    return g.formula(multiply_add(Operand(0), high - low, low), uniform)


@translates("RandomNormal", "RandomNormalLike")
def random_normal(
    g: Scope,
    like: Shaped | None = None,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    shape: Shape = (),
) -> Value:
    """Normal numbers from uniform ones, by the Box-Muller transform."""
    shape = like.shape if like is not None else shape
    pairs = _uniform(g, (2, math.prod(shape)), _dtype(dtype, like), seed)
    halves = [g.reshape(g.select(pairs, 0, i), shape) for i in range(2)]
    return g.formula(multiply_add(multiply(_RADIUS, _COSINE), scale, mean), *halves)


@translates("Bernoulli")
def bernoulli(g: Scope, p: Typed, *, dtype: int | None = None, seed: float | None = None) -> Value:
    return g.cast(g.apply("less", _uniform(g, p.shape, p.dtype, seed), p), _dtype(dtype, p))


@translates("Multinomial", dtype=[TensorProto.INT32, TensorProto.INT64])
def multinomial(
    g: Scope,
    logits: Converted,
    *,
    dtype: int = TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Value:
    """A sample counts the running sums of the classes' weights that a uniform draw reaches.

    As in ONNX Runtime, a class whose logit is not finite is never drawn.
    """
    if len(logits.shape) != 2 or logits.shape[1] < 1 or sample_size < 1:
        raise ModelError(
            f"it cannot draw {sample_size} samples from logits of shape {logits.shape}"
        )
    batch, classes = logits.shape
    is_finite = applied("less", call("abs", 1), math.inf)
    peaks = g.reduce("max", [1], logits, of=applied("where", is_finite, Operand(0), -math.inf))
    weight = applied("where", is_finite, applied("exp", call("subtract", 2)), 0.0)
    sums = g.add(CumSum(1), g.cast(g.formula(weight, logits, peaks), FLOAT64))
    sums = g.reshape(sums, (batch, 1, classes))
    totals = g.select(sums, 2, -1)
    draws = g.apply("multiply", _uniform(g, (batch, sample_size, 1), FLOAT64, seed), totals)
    is_reached = applied(cast(_dtype(dtype, None)), call("less_equal", 2))
    return g.reduce("sum", [2], sums, draws, of=is_reached, keepdims=False)


@translates("EyeLike")
def eye_like(g: Scope, like: Shaped, *, dtype: int | None = None, k: int = 0) -> Value:
    if len(like.shape) != 2:
        raise ModelError(f"the input must be a matrix, got shape {like.shape}")
    return g.cast(g.apply("equal", diagonals(g, *like.shape), k), _dtype(dtype, like))


def _uniform(g: Scope, shape: Shape, dtype: DType, seed: float | None) -> Value:
    if dtype not in {FLOAT32, FLOAT64}:
        raise ModelError(f"it draws floats, and not {dtype}")
    stream = recorded_stream(g.operation.outputs[0], seed) or Stream(seed)
    return g.add(Uniform(tuple(shape), dtype, _streams.setdefault(g.operation, stream)))


def _dtype(code: int | None, like: Value | None) -> DType:
    """The result's type, from the attribute or the input. A 16-bit float becomes float32."""
    dtype = tensor_dtype_to_np_dtype(code) if code else FLOAT32 if like is None else like.dtype
    if dtype not in COMPUTED and dtype not in HALVES:
        raise Declined(f"no kernel for {dtype}")
    return dtype if dtype in COMPUTED else FLOAT32
