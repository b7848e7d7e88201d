"""The gradient rule of each operation: from its result's gradient to those of its inputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatch

from weldnn.core.errors import WeldnnError
from weldnn.core.expression import Expression, Operand, applied, multiply, subtract, where_positive
from weldnn.core.sizes.symbolic import Span, at_least
from weldnn.core.window import Window
from weldnn.graph.autodiff.derivatives import chain_rule, is_differentiable
from weldnn.graph.autodiff.tape import Tape
from weldnn.graph.ir import Node, Op, Value
from weldnn.graph.ops.conv import Conv, ConvInputs, ConvTranspose
from weldnn.graph.ops.conv_backward import BiasGradient, WeightGradient
from weldnn.graph.ops.elementwise import BatchNorm, Elementwise
from weldnn.graph.ops.indexing.addressed import Gather, Scatter
from weldnn.graph.ops.matmul import MatMul
from weldnn.graph.ops.movement import (
    Concat,
    Expand,
    Pad,
    Reshape,
    Slice,
    Transpose,
    broadcast_shape,
)
from weldnn.graph.ops.norm.backward import ActivationGradient, NormGradient, NormSums
from weldnn.graph.ops.norm.exchange import Exchange
from weldnn.graph.ops.norm.forward import Normalize
from weldnn.graph.ops.pool import Pool
from weldnn.graph.ops.pool_backward import MaxPoolWithChoices, PoolGradient
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.ops.resample import Resampling
from weldnn.graph.ops.resample_backward import ResampleGradient
from weldnn.graph.ops.sequence.attention import Attention, AttentionGradient
from weldnn.graph.ops.softmax import Softmax

Gradients = Sequence[Value | None]
_A, _B, _C = map(Operand, range(3))


class NoGradientError(WeldnnError):
    """An operation, or this form of it, has no rule."""


@singledispatch
def pull_back(op: Op, node: Node, dy: Value, tape: Tape) -> Gradients:
    """Add and return the inputs' gradients, in order. A rule may instead accumulate them itself."""
    raise NoGradientError(f"{op.label} has no gradient")


@pull_back.register
def _conv(op: Conv, node: Node, dy: Value, tape: Tape) -> Gradients:
    x, weight, _, _, gain, *_ = ConvInputs.of(node)
    if op.activation:
        raise NoGradientError("a convolution with an activation has no gradient")
    column = gain and tape.unsqueeze(gain, range(1, len(weight.shape)))
    scaled = tape.apply("multiply", weight, column) if column else weight
    adjoint = ConvTranspose(
        op.window, op.groups, restriction=op.restriction, precision=op.precision
    )
    dx = tape.add(adjoint, dy, scaled, None, tape.take(x))
    dscaled = tape.add(WeightGradient(op.window, op.groups, precision=op.precision), dy, x)
    dbias = tape.add(BiasGradient(), dy)
    if not (gain and column):
        return dx, dscaled, dbias, dy
    # A folded norm's gradient comes from the weights', so the unscaled result is never needed.
    axes = range(1, len(weight.shape))
    dgain = tape.reduce("sum", axes, dscaled, weight, of=multiply(_A, _B), keepdims=False)
    return dx, tape.apply("multiply", dscaled, column), dbias, dy, dgain


@pull_back.register
def _conv_transpose(op: ConvTranspose, node: Node, dy: Value, tape: Tape) -> Gradients:
    x, weight = node.operands[:2]
    window = _without_cropping(op.window)
    if op.activation or any(node.inputs[4:]) or window.output != x.shape[2:]:
        raise NoGradientError(f"this {op.label} has no gradient")
    adjoint = Conv(window, op.groups, restriction=op.restriction, precision=op.precision)
    dx = tape.add(adjoint, dy, weight)
    dweight = tape.add(WeightGradient(window, op.groups, precision=op.precision), x, dy)
    return dx, dweight, tape.add(BiasGradient(), dy), dy


def _without_cropping(window: Window) -> Window:
    return window._replace(after=tuple(at_least(cells, 0) for cells in window.after))


@pull_back.register
def _matmul(op: MatMul, node: Node, dy: Value, tape: Tape) -> Gradients:
    a, b = node.operands
    return tape.add(op, dy, tape.swap_axes(b)), tape.add(op, tape.swap_axes(a), dy)


@pull_back.register
def _normalize(op: Normalize, node: Node, dy: Value, tape: Tape) -> Gradients:
    """A batch's mean and variance get no gradient: what flows through them is part of x's."""
    x, scale, shift, mean, variance, *_ = node.inputs
    mean = node.outputs[-1] if op.by_pixel else mean
    summing = NormSums(op.epsilon, group_size=op.group_size, by_pixel=op.by_pixel)
    if op.masked:
        dy = tape.add(ActivationGradient(op.masked), dy, node.outputs[1])
    if op.activation and not op.masked:
        summing = replace(summing, activation=op.activation)
        *sums, dy = tape.outputs_of(summing, dy, x, mean, variance, scale, shift)
    else:
        sums = tape.outputs_of(summing, dy, x, mean, variance)
    dscale, dshift = sums
    source = mean and tape.graph.producer(mean)
    if source and isinstance(source.op, Exchange) and source.op.adjoint:
        sums = tape.outputs_of(source.op.adjoint, dscale, dshift, source.outputs[2])[:2]
    terms = [None, None] if op.frozen or op.by_pixel else sums
    addend = tape.take_through_transposes(node.operands[0])
    gradient = NormGradient(op.epsilon, group_size=op.group_size, by_pixel=op.by_pixel)
    dx = tape.add(gradient, dy, None if op.frozen else x, scale, mean, variance, *terms, addend)
    if not (op.frozen and scale and variance):
        return dx, dscale, dshift, None, None, dy
    gain = tape.formula(BatchNorm(op.epsilon).gain, scale, variance)
    slope = tape.apply("divide", scale, tape.apply("add", variance, op.epsilon))
    dmean, dvariance = tape.apply("multiply", gain, dshift), tape.apply("multiply", slope, dscale)
    return dx, dscale, dshift, tape.times(dmean, -1), tape.times(dvariance, -0.5), dy


@pull_back.register
def _attention(op: Attention, node: Node, dy: Value, tape: Tape) -> Gradients:
    if not op.keeps_totals:
        raise NoGradientError("this attention has no gradient")
    return tape.outputs_of(AttentionGradient(op.scale, op.formula), dy, *node.outputs, *node.inputs)


@pull_back.register
def _max_pool(op: MaxPoolWithChoices, node: Node, dy: Value, tape: Tape) -> Gradients:
    return [tape.add(PoolGradient(op.window), dy, node.outputs[1])]


@pull_back.register
def _average_pool(op: Pool, node: Node, dy: Value, tape: Tape) -> Gradients:
    return [tape.add(PoolGradient(op.window, op.counted), dy)]


@pull_back.register
def _elementwise(op: Elementwise, node: Node, dy: Value, tape: Tape) -> Gradients:
    _pull_formula(op.expression, node.operands, dy, node.output, tape)
    return ()


@pull_back.register
def _reduce(op: Reduce, node: Node, dy: Value, tape: Tape) -> Gradients:
    if op.function == "max" and op.expression == _A:
        # Equal maxima share the gradient.
        x, y, is_maximum = *node.operands, node.output, where_positive(subtract(_B, _A), 0.0, 1.0)
        count = tape.reduce("sum", op.axes, x, y, of=is_maximum)
        share = tape.apply("divide", dy, count)
        return [tape.formula(where_positive(subtract(_B, _A), 0.0, _C), x, y, share)]
    if op.function not in {"sum", "mean"}:
        raise NoGradientError(f"{op.label} has no gradient")
    shape = broadcast_shape(*(value.shape for value in node.operands))
    if op.function == "mean":
        dy = tape.apply("divide", dy, math.prod(shape[axis] for axis in op.axes))
    _pull_formula(op.expression, node.operands, tape.expand(dy, shape), None, tape)
    return ()


def _pull_formula(
    formula: Expression, operands: Sequence[Value], dy: Value, y: Value | None, tape: Tape
) -> None:
    """Accumulate the gradients of a formula's operands. Without `y`, it recomputes the result."""
    if not is_differentiable(formula):
        raise NoGradientError(f"{formula} has no gradient")
    count = len(operands)
    for position, term in chain_rule(formula, Operand(count), Operand(count + 1) if y else formula):
        tape.accumulate(operands[position], tape.pruned_formula(term, *operands, dy, y or dy))


@pull_back.register
def _softmax(op: Softmax, node: Node, dy: Value, tape: Tape) -> Gradients:
    y = node.output
    if op.log:
        total = tape.reduce("sum", [op.axis], dy)
        return [tape.pruned_formula(subtract(_A, multiply(applied("exp", _B), _C)), dy, y, total)]
    total = tape.reduce("sum", [op.axis], dy, y, of=multiply(_A, _B))
    return [tape.pruned_formula(multiply(_B, subtract(_A, _C)), dy, y, total)]


@pull_back.register
def _resample(op: Resampling, node: Node, dy: Value, tape: Tape) -> Gradients:
    return [tape.add(ResampleGradient(op, node.operands[0].shape), dy)]


@pull_back.register
def _reshape(op: Reshape, node: Node, dy: Value, tape: Tape) -> Gradients:
    return [tape.reshape(dy, node.operands[0].shape)]


@pull_back.register
def _transpose(op: Transpose, node: Node, dy: Value, tape: Tape) -> Gradients:
    return [tape.add(op.inverse, dy)]


@pull_back.register
def _expand(op: Expand, node: Node, dy: Value, tape: Tape) -> Gradients:
    return [dy]


@pull_back.register
def _slice(op: Slice, node: Node, dy: Value, tape: Tape) -> Gradients:
    shape = node.operands[0].shape
    kept = [Span.of(size, part) for size, part in zip(shape, op.key, strict=True)]
    if any(cells.step != 1 for cells in kept):
        raise NoGradientError("a slice with steps has no gradient")
    after = tuple(size - cells.stop for size, cells in zip(shape, kept, strict=True))
    tape.accumulate_part(node.operands[0], Pad(tuple(cells.start for cells in kept), after), dy)
    return ()


@pull_back.register
def _pad(op: Pad, node: Node, dy: Value, tape: Tape) -> Gradients:
    return [tape.add(Slice(tuple((s.start, s.stop, 1) for s in op.interior(dy.shape))), dy)]


@pull_back.register
def _concat(op: Concat, node: Node, dy: Value, tape: Tape) -> Gradients:
    return [tape.narrow(dy, op.axis, *span) for _, span in op.spans(node)]


class _UnfoldedExpand(Expand):
    """An `Expand` that stays a view. As a constant it would take the memory of its whole shape."""

    is_foldable = False


@pull_back.register
def _gather(op: Gather, node: Node, dy: Value, tape: Tape) -> Gradients:
    """A cell that several indices name gets the sum of their gradients."""
    x, indices = node.operands
    zeros = tape.add(_UnfoldedExpand(x.shape), tape.number(0, dy.dtype))
    return [tape.add(Scatter(op.addressing, "add"), tape.take(x) or zeros, indices, dy)]
