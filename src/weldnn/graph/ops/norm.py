"""Batch normalization for training, in pieces that can each join a neighbour.

A mask is uint8, of shape (batch, *spatial, channels / 8).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, Shape
from weldnn.core.errors import ArgumentError
from weldnn.core.integers import ceil_div
from weldnn.core.norm import MASKED_ACTIVATIONS
from weldnn.graph.ir import Graph, Node, Op, Value
from weldnn.graph.lowering import Lowering
from weldnn.primitives.norm_steps import Sweep
from weldnn.reference import norm
from weldnn.reference.activation import activate
from weldnn.runtime import Region
from weldnn.runtime.regions import FLOAT32


@dataclass(frozen=True)
class Statistics(Op):
    """The mean and the biased variance of each channel."""

    def shapes(self, x: Shape) -> Sequence[Shape]:
        _check_shapes(x)
        if 0 in (x[0], *x[2:]):
            raise ArgumentError(f"x must have a value in each channel, got shape {x}")
        return [x[1:2]] * 2

    def evaluate(self, x: Array) -> Sequence[Array]:
        return norm.statistics(x)

    def lower(self, plan: Lowering, node: Node) -> None:
        (x,) = node.operands
        sweep = _sweep(plan, x)
        mean, variance = (plan.write(value, [0]) for value in node.outputs)
        moments = sweep.new_partials(3)
        steps = [
            sweep.moments_step(plan.read_image(x), moments),
            sweep.coefficients_step(moments, mean, variance, None, None, sweep.new_table(), 1.0),
        ]
        plan.emit(node, self.label, steps)


@dataclass(frozen=True)
class Normalize(Op):
    """`activation(norm(x) + add)`. Inputs: x, scale, shift, mean, variance, add.

    Scale, shift and add may be None. With an activation, the second output is its mask.
    """

    epsilon: float
    activation: Activation | None = None
    frozen: bool = False
    """Whether the gradient takes mean and variance for constants, not for `Statistics` of x."""

    def shapes(self, x: Shape, *others: Shape | None) -> Sequence[Shape]:
        _check_shapes(x, vectors=others[:4], images=others[4:])
        if self.activation and self.activation.name not in MASKED_ACTIVATIONS:
            raise ArgumentError(f"{self.activation} leaves no mask")
        return [x, (x[0], *x[2:], ceil_div(x[1], 8))] if self.activation else [x]

    def dtypes(self, outputs: int) -> Sequence[np.dtype[Any]]:
        return (FLOAT32, np.dtype(np.uint8))[:outputs]

    def evaluate(
        self,
        x: Array,
        scale: Array | None,
        shift: Array | None,
        mean: Array,
        variance: Array,
        add: Array | None = None,
    ) -> Sequence[Array]:
        y = norm.batch_norm(x, scale, shift, mean, variance, self.epsilon, add)
        if not self.activation:
            return [y]
        return [activate(y, self.activation), norm.activation_mask(y, self.activation)]

    def lower(self, plan: Lowering, node: Node) -> None:
        x, add = node.operands[0], (*node.inputs, None)[5]
        scale, shift, mean, variance = _vectors(plan, node.inputs[1:5])
        sweep = _sweep(plan, x)
        table, mask = sweep.new_table(), None
        if self.activation:
            rank = len(x.shape)
            mask = plan.write(node.outputs[1], range(rank), dense=True).reshape(*sweep.mask_shape)
        steps = [
            sweep.coefficients_step(None, mean, variance, scale, shift, table, self.epsilon),
            sweep.normalize_step(
                plan.read_image(x),
                plan.write_image(node.output),
                table,
                add=add and plan.read_image(add),
                activation=self.activation,
                mask=mask,
            ),
        ]
        plan.emit(node, self.label, steps)


@dataclass(frozen=True)
class Gate(Op):
    """The gradient of an activation's input. Inputs: dy and the mask."""

    activation: Activation

    def shapes(self, dy: Shape, mask: Shape) -> Sequence[Shape]:
        return [dy]

    def evaluate(self, dy: Array, mask: Array) -> Sequence[Array]:
        return [norm.gate(dy, mask, self.activation)]

    def lower(self, plan: Lowering, node: Node) -> None:
        dy, mask = node.operands
        sweep = _sweep(plan, dy)
        bits = plan.read_as(mask, range(len(mask.shape)), dense=True).reshape(*sweep.mask_shape)
        assert bits
        src, dst = plan.read_image(dy), plan.write_image(node.output)
        plan.emit(node, self.label, [sweep.mask_step(src, bits, dst, self.activation)])


@dataclass(frozen=True)
class NormSums(Op):
    """The gradients of scale and shift. Inputs: dy, x, mean, variance."""

    epsilon: float

    @property
    def label(self) -> str:
        return "norm sums"

    def shapes(self, dy: Shape, x: Shape, *vectors: Shape) -> Sequence[Shape]:
        _check_shapes(x, vectors=vectors, images=[dy])
        return [x[1:2]] * 2

    def evaluate(self, dy: Array, x: Array, mean: Array, variance: Array) -> Sequence[Array]:
        return norm.batch_norm_backward(dy, x, None, mean, variance, self.epsilon, True)[1:]

    def lower(self, plan: Lowering, node: Node) -> None:
        dy, x = node.operands[:2]
        mean, variance = _vectors(plan, node.inputs[2:])
        dscale, dshift = (plan.write(value, [0]) for value in node.outputs)
        sweep = _sweep(plan, x)
        sums = sweep.new_partials(2)
        steps = [
            sweep.sums_step(plan.read_image(dy), plan.read_image(x), mean, sums),
            sweep.gradient_coefficients_step(
                sums, mean, variance, None, dscale, dshift, None, self.epsilon
            ),
        ]
        plan.emit(node, self.label, steps)


@dataclass(frozen=True)
class NormGradient(Op):
    """The gradient of x. Inputs: dy, x, scale, mean, variance, dscale, dshift.

    Scale may be None. For frozen statistics, x, dscale and dshift are None.
    """

    epsilon: float

    @property
    def label(self) -> str:
        return "norm gradient"

    def shapes(self, dy: Shape, x: Shape | None, *vectors: Shape | None) -> Sequence[Shape]:
        _check_shapes(dy, vectors=vectors, images=[x])
        return [dy]

    def evaluate(self, dy: Array, x: Array | None, *vectors: Any) -> Sequence[Array]:
        scale, mean, variance, dscale, dshift = vectors
        x, sums = (dy, None) if x is None else (x, (dscale, dshift))
        return [norm.data_gradient(dy, x, scale, mean, variance, self.epsilon, sums)]

    def lower(self, plan: Lowering, node: Node) -> None:
        dy, x = node.operands[0], node.inputs[1]
        scale, mean, variance, dscale, dshift = _vectors(plan, node.inputs[2:])
        sweep = _sweep(plan, dy)
        table = sweep.new_table()
        steps = [
            sweep.gradient_coefficients_step(
                None, mean, variance, scale, dscale, dshift, table, self.epsilon
            ),
            sweep.gradient_step(
                plan.read_image(dy), x and plan.read_image(x), plan.write_image(node.output), table
            ),
        ]
        plan.emit(node, self.label, steps)


def add_norm_gradients(graph: Graph, node: Node, dy: Value) -> list[Value | None]:
    """Append the gradients of a `Normalize` node, and return one for each of its inputs.

    Mean and variance have none: what flows through them is part of the gradient of x.
    """
    op, name = node.op, node.name
    assert isinstance(op, Normalize)
    x, scale, shift, mean, variance, add = (*node.inputs, None)[:6]
    if op.activation:
        dy = graph.add(Gate(op.activation), dy, node.outputs[1], name=name)
    graph.add(NormSums(op.epsilon), dy, x, mean, variance, name=name)
    dscale, dshift = graph.nodes[-1].outputs
    x, *sums = (None, None, None) if op.frozen else (x, dscale, dshift)
    dx = graph.add(NormGradient(op.epsilon), dy, x, scale, mean, variance, *sums, name=name)
    return [dx, scale and dscale, shift and dshift, None, None, add and dy][: len(node.inputs)]


def _check_shapes(
    x: Shape, *, vectors: Sequence[Shape | None] = (), images: Sequence[Shape | None] = ()
) -> None:
    if len(x) < 2:
        raise ArgumentError(f"x must have a batch and a channel axis, got shape {x}")
    for shapes, expected in (vectors, x[1:2]), (images, x):
        if wrong := set(shapes) - {None, expected}:
            raise ArgumentError(f"beside x of shape {x}, expected {expected}, got {wrong.pop()}")


def _sweep(plan: Lowering, x: Value) -> Sweep:
    return Sweep.over_pixels(math.prod(x.shape) // x.shape[1], x.shape[1], plan.target)


def _vectors(plan: Lowering, values: Sequence[Value | None]) -> list[Any]:
    regions: list[Region | None] = [value and plan.read_as(value, [0]) for value in values]
    return regions
