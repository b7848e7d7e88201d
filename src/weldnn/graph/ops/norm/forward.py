"""Batch, group, instance and layer norm, as operations that can each be fused with a neighbour.

A mask has a bit for each element, which says whether the activation passes its gradient. It is
uint8, of shape (batch, channels / 8, *spatial).
"""

from collections.abc import Sequence
from dataclasses import dataclass

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import FLOAT32, UINT8, DType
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
from weldnn.kernels.norm.pixels import PixelNorm
from weldnn.kernels.norm.sweep import Sweep
from weldnn.reference import norm
from weldnn.reference.elementwise import activate
from weldnn.runtime import Region, Step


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
    A layer norm takes no mean and variance, and gives its statistics as its last output.
    """

    epsilon: float
    activation: Activation | None = None
    frozen: bool = False
    """Whether mean and variance are constants to the gradient, and not the `Statistics` of x."""
    leaves_mask: bool = True

    @property
    def label(self) -> str:
        return "layer norm" if self.by_pixel else "normalize"

    @property
    def masked(self) -> Activation | None:
        """The activation whose mask it writes, if any."""
        return self.activation if self.leaves_mask and has_mask(self.activation) else None

    def shapes(self, x: Shape, *others: Shape | None) -> Sequence[Shape]:
        self.check_shapes(x, vectors=others[:4], images=others[4:])
        channels = [ceil_div(x[1], 8)] * bool(self.masked) + [2] * self.by_pixel
        return [x, *((x[0], count, *x[2:]) for count in channels)]

    def dtypes(self, *inputs: DType | None) -> Sequence[DType]:
        return [*super().dtypes(*inputs), UINT8 if self.masked else FLOAT32, FLOAT32]

    def evaluate(
        self,
        x: Array,
        scale: Array | None,
        shift: Array | None,
        mean: Array,
        variance: Array,
        add: Array | None = None,
    ) -> Sequence[Array]:
        statistics = [norm.pixel_statistics(x, self.epsilon)] if self.by_pixel else []
        given = self.as_batch_norm(x, (*statistics, mean)[0], variance, self.epsilon)
        y = norm.batch_norm(given[0], scale, shift, *given[1:])
        y = y.reshape(x.shape) + (0 if add is None else add)
        masks = [norm.activation_mask(y, self.masked)] if self.masked else []
        return [activate(y, self.activation), *masks, *statistics]

    def sweep(self, plan: Lowering, node: Node, whole: Sweep, parts: int) -> SweepSteps:
        x, add, table = node.operands[0], (*node.inputs, None)[5], whole.new_table()
        scale, shift, mean, variance = read_vectors(plan, node.inputs[1:5])

        def step(part: SweepPart) -> Step:
            entries: Region | PixelNorm = table
            if self.by_pixel:
                statistics = part.sweep.by_row(part.images[node.outputs[-1]], 2)
                entries = PixelNorm(statistics, scale, shift, float(self.epsilon))
            return normalize_step(
                part.sweep,
                part.images[x],
                part.images[node.output],
                entries,
                add=add and part.images[add],
                activation=self.activation,
                mask=part.sweep.shaped_mask(part.images[node.outputs[1]]) if self.masked else None,
                may_stream=part.streams,
            )

        if self.by_pixel:
            return SweepSteps([], step, [])
        vectors = ChannelVectors(mean, variance, scale, shift)
        fill = coefficients_step(whole, None, vectors, table, self.epsilon)
        return SweepSteps([fill], step, [])
