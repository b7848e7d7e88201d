"""Batch, group and instance norm, as operations that can each be fused with a neighbour.

A mask has a bit for each element, which says whether the activation passes its gradient. It is
uint8, of shape (batch, channels / 8, *spatial).
"""

from collections.abc import Sequence
from dataclasses import dataclass

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import UINT8, DType
from weldnn.core.errors import ArgumentError
from weldnn.core.integers import ceil_div
from weldnn.core.norm import has_mask
from weldnn.graph.ir import Node
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.sweep import SweepOp, SweepPart, SweepSteps, read_vectors
from weldnn.kernels.norm.forward import (
    ChannelVectors,
    coefficients_step,
    moments_step,
    normalize_step,
)
from weldnn.kernels.norm.groups import pool_moments_step
from weldnn.kernels.norm.sweep import Sweep
from weldnn.reference import norm
from weldnn.reference.elementwise import activate
from weldnn.runtime import Step


@dataclass(frozen=True)
class Statistics(SweepOp):
    """The mean and the biased variance of each channel, or of the group that it is in."""

    def shapes(self, x: Shape) -> Sequence[Shape]:
        self.check_shapes(x)
        if 0 in (x[0], *x[2:]):
            raise ArgumentError(f"x must have a value in each channel, got shape {x}")
        return [self.vector_shape(x)] * 2

    def evaluate(self, x: Array) -> Sequence[Array]:
        mean, variance = norm.statistics(self.as_batch(x))
        if self.group_size < 2:
            return mean, variance
        center = norm.group_average(mean, self.group_size)
        return center, norm.group_average(variance + (mean - center) ** 2, self.group_size)

    def sweep(self, plan: Lowering, node: Node, whole: Sweep, parts: int) -> SweepSteps:
        mean, variance = (plan.write(value, [0]) for value in node.outputs)
        moments = whole.new_partials(3, parts)

        def step(part: SweepPart) -> Step:
            return moments_step(
                part.sweep, part.images[node.operands[0]], moments.spanned(0, part.sums)
            )

        table = whole.new_table()
        merges = [coefficients_step(whole, moments, ChannelVectors(mean, variance), table, 1.0)]
        if self.group_size > 1:
            merges.append(pool_moments_step(mean, variance, self.group_size))
        return SweepSteps([], step, merges)


@dataclass(frozen=True)
class Normalize(SweepOp):
    """`activation(norm(x) + add)`. Inputs: x, scale, shift, mean, variance, add.

    Scale, shift and add may be None. The second output is the mask, if the activation has one.
    """

    epsilon: float
    activation: Activation | None = None
    frozen: bool = False
    """Whether mean and variance are constants to the gradient, and not the `Statistics` of x."""
    leaves_mask: bool = True

    @property
    def masked(self) -> Activation | None:
        """The activation whose mask it writes, if any."""
        return self.activation if self.leaves_mask and has_mask(self.activation) else None

    def shapes(self, x: Shape, *others: Shape | None) -> Sequence[Shape]:
        self.check_shapes(x, vectors=others[:4], images=others[4:])
        return [x, (x[0], ceil_div(x[1], 8), *x[2:])] if self.masked else [x]

    def dtypes(self, *inputs: DType | None) -> Sequence[DType]:
        return [*super().dtypes(*inputs), UINT8]

    def evaluate(
        self,
        x: Array,
        scale: Array | None,
        shift: Array | None,
        mean: Array,
        variance: Array,
        add: Array | None = None,
    ) -> Sequence[Array]:
        y = norm.batch_norm(self.as_batch(x), scale, shift, mean, variance, self.epsilon)
        y = y.reshape(x.shape) + (0 if add is None else add)
        masks = [norm.activation_mask(y, self.masked)] if self.masked else []
        return [activate(y, self.activation), *masks]

    def sweep(self, plan: Lowering, node: Node, whole: Sweep, parts: int) -> SweepSteps:
        x, add, table = node.operands[0], (*node.inputs, None)[5], whole.new_table()
        scale, shift, mean, variance = read_vectors(plan, node.inputs[1:5])

        def step(part: SweepPart) -> Step:
            return normalize_step(
                part.sweep,
                part.images[x],
                part.images[node.output],
                table,
                add=add and part.images[add],
                activation=self.activation,
                mask=part.sweep.shaped_mask(part.images[node.outputs[1]]) if self.masked else None,
                may_stream=part.streams,
            )

        vectors = ChannelVectors(mean, variance, scale, shift)
        fill = coefficients_step(whole, None, vectors, table, self.epsilon)
        return SweepSteps([fill], step, [])
