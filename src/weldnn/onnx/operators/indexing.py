"""Operators that read or write the cells that a tensor of indices names."""

import math

import numpy as np

from weldnn.core.dtype import BOOL, INT64
from weldnn.core.errors import ModelError
from weldnn.core.expression import Expression, Operand, add, call, divide, multiply, subtract
from weldnn.graph.compose import axis_of
from weldnn.graph.ir import Value
from weldnn.graph.ops.indexing.addressed import Addressing, Gather, Scatter
from weldnn.onnx.operators.registry import Ints, Scope, Typed, translates

_REDUCTIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_X, _N, _QUOTIENT = Operand(0), Operand(1), call("divide", 2)
_REMAINDER = subtract(_X, multiply(_QUOTIENT, _N))
_SMALL_FLOOR_QUOTIENT = subtract(divide(add(_X, multiply(_N, _N)), _N), _N)
"""x / n rounded down, for x from -n² up. Integer division itself rounds toward zero."""


@translates("Gather")
def gather(g: Scope, x: Typed, indices: Typed, *, axis: int = 0) -> Value:
    return g.gather(x, indices, axis)


@translates("GatherElements")
def gather_elements(g: Scope, x: Typed, indices: Typed, *, axis: int = 0) -> Value:
    return g.add(Gather(_by_element(x, indices, axis)), x, g.unsqueeze(indices, [-1]))


@translates("GatherND")
def gather_nd(g: Scope, x: Typed, indices: Typed, *, batch_dims: int = 0) -> Value:
    return g.add(Gather(_by_tuple(x, indices, batch_dims, shortest=1)), x, indices)


@translates("Scatter", "ScatterElements", reduction=[*_REDUCTIONS, "mean"])
def scatter_elements(
    g: Scope, x: Typed, indices: Typed, updates: Typed, *, axis: int = 0, reduction: str = "none"
) -> Value:
    addressing = _by_element(x, indices, axis)
    return _scatter(g, addressing, reduction, x, g.unsqueeze(indices, [-1]), updates)


@translates("ScatterND", reduction=[*_REDUCTIONS, "mean"])
def scatter_nd(
    g: Scope, x: Typed, indices: Typed, updates: Typed, *, reduction: str = "none"
) -> Value:
    return _scatter(g, _by_tuple(x, indices, 0, shortest=0), reduction, x, indices, updates)


@translates("MaxUnpool")
def max_unpool(
    g: Scope,
    x: Typed,
    indices: Typed,
    output_shape: Ints = None,
    *,
    kernel_shape: list[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    rank = len(kernel_shape)
    pads, strides = pads or [0] * 2 * rank, strides or [1] * rank
    if (len(x.shape), len(pads), len(strides)) != (rank + 2, 2 * rank, rank):
        raise ModelError(
            f"kernel_shape {kernel_shape}, pads {pads} and strides {strides} must fit "
            f"the input {x.shape}"
        )
    axes = zip(x.shape[2:], strides, kernel_shape, pads, pads[rank:], strict=False)
    shape = output_shape or [*x.shape[:2], *((n - 1) * s + k - b - a for n, s, k, b, a in axes)]
    if indices.shape != x.shape or len(shape) != len(x.shape) or min(shape) < 0:
        raise ModelError(
            f"the input {x.shape} and its indices {indices.shape} cannot fill shape {shape}"
        )
    op = Scatter(Addressing((0,), (None,) * len(shape), wraps=False))
    zeros = g.full([math.prod(shape)], 0, x.dtype)
    return g.reshape(g.add(op, zeros, g.unsqueeze(indices, [-1]), x), shape)


def _by_element(x: Value, indices: Value, axis: int) -> Addressing:
    """The addressing of GatherElements: each index replaces one coordinate of its own cell."""
    rank = len(x.shape)
    axis = axis_of(axis, rank)
    if len(indices.shape) != rank:
        raise ModelError(f"the indices {indices.shape} must have the rank of the data {x.shape}")
    return Addressing((axis,), tuple(None if a == axis else a for a in range(rank)))


def _by_tuple(x: Value, indices: Value, batch: int, *, shortest: int) -> Addressing:
    """The addressing of GatherND: the last axis of the indices holds coordinates."""
    rank, free = len(x.shape), len(indices.shape) - 1 - batch
    if (
        min(batch, free) < 0
        or not shortest <= indices.shape[-1] <= rank - batch
        or indices.shape[:batch] != x.shape[:batch]
    ):
        raise ModelError(
            f"the indices {indices.shape} do not fit the data {x.shape} with {batch} batch axes"
        )
    end = batch + indices.shape[-1]
    return Addressing(tuple(range(batch, end)), (*range(batch), *[None] * free, *range(end, rank)))


def _scatter(
    g: Scope, addressing: Addressing, reduction: str, x: Value, indices: Value, updates: Value
) -> Value:
    if reduction != "mean":
        if x.dtype == BOOL:
            reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
        return g.add(Scatter(addressing, _REDUCTIONS[reduction]), x, indices, updates)
    summing = Scatter(addressing, "add")
    counts = g.add(summing, g.full(x.shape, 1, INT64), indices, g.full(updates.shape, 1, INT64))
    wide = np.dtype(f"{x.dtype.kind}8")
    counts, terms = g.cast(counts, wide), [g.cast(x, wide), g.cast(updates, wide)]
    divisors = counts, g.add(Gather(addressing), counts, indices)

    def total(part: Expression) -> Value:
        own, others = (g.formula(part, *pair) for pair in zip(terms, divisors, strict=True))
        return g.add(summing, own, indices, others)

    # Terms are divided first, so that no sum overflows. Integers then add up their remainders.
    mean = total(_QUOTIENT)
    if wide.kind != "f":
        mean = g.apply("add", mean, g.formula(_SMALL_FLOOR_QUOTIENT, total(_REMAINDER), counts))
    return g.cast(mean, x.dtype)
