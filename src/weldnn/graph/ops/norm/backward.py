"""The operations that make up a training batch norm's gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import DType
from weldnn.graph.ir import Node
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.sweep import SweepOp, SweepPart, SweepSteps, check_shapes, read_vectors
from weldnn.kernels.norm.backward import (
    gradient_coefficients_step,
    gradient_step,
    mask_step,
    sums_step,
)
from weldnn.kernels.norm.forward import ChannelVectors
from weldnn.kernels.norm.sweep import Sweep
from weldnn.reference import norm
from weldnn.runtime import Step


@dataclass(frozen=True)
class ActivationGradient(SweepOp):
    """The gradient of an activation's input. Inputs: dy and the mask."""

    activation: Activation

    label = "activation gradient"

    def shapes(self, dy: Shape, mask: Shape) -> Sequence[Shape]:
        return [dy]

    def dtypes(self, dy: DType, mask: DType) -> Sequence[DType]:
        return super().dtypes(dy)

    def evaluate(self, dy: Array, mask: Array) -> Sequence[Array]:
        return [norm.gate(dy, mask, self.activation)]

    def sweep(self, plan: Lowering, node: Node, whole: Sweep, parts: int) -> SweepSteps:
        def step(part: SweepPart) -> Step:
            dy, mask, dx = (part.images[value] for value in (*node.operands, node.output))
            return mask_step(part.sweep, dy, part.sweep.shaped_mask(mask), dx, self.activation)

        return SweepSteps([], step, [])


@dataclass(frozen=True)
class NormSums(SweepOp):
    """The gradients of scale and shift. Inputs: dy, x, mean, variance.

    With an activation it first applies `ActivationGradient`, whose mask and result come last.
    """

    epsilon: float
    activation: Activation | None = None

    label = "norm sums"

    def shapes(self, dy: Shape, x: Shape, *others: Shape) -> Sequence[Shape]:
        check_shapes(x, vectors=others[:2], images=[dy])
        return [x[1:2], x[1:2], x][: 3 if self.activation else 2]

    def dtypes(self, *inputs: DType) -> Sequence[DType]:
        return super().dtypes(*inputs[:4])

    def evaluate(self, dy: Array, x: Array, *others: Array) -> Sequence[Array]:
        mean, variance = others[:2]
        dy = norm.gate(dy, others[2], self.activation) if self.activation else dy
        sums = norm.batch_norm_backward(dy, x, None, mean, variance, self.epsilon, True)[1:]
        return [*sums, dy] if self.activation else sums

    def sweep(self, plan: Lowering, node: Node, whole: Sweep, parts: int) -> SweepSteps:
        mean, variance = read_vectors(plan, node.inputs[2:4])
        dscale, dshift = (plan.write(value, [0]) for value in node.outputs[:2])
        sums = whole.new_partials(2, parts)

        def step(part: SweepPart) -> Step:
            dy, x = (part.images[value] for value in node.operands[:2])
            mask = gated = None
            if self.activation:
                mask = part.sweep.shaped_mask(part.images[node.operands[4]])
                gated = part.images[node.outputs[2]]
            return sums_step(
                part.sweep,
                dy,
                x,
                mean,
                sums.spanned(0, part.sums),
                activation=self.activation,
                mask=mask,
                gated=gated,
                may_stream=part.streams,
            )

        vectors = ChannelVectors(mean, variance, dscale=dscale, dshift=dshift)
        merge = gradient_coefficients_step(whole, sums, vectors, None, self.epsilon)
        return SweepSteps([], step, [merge])


@dataclass(frozen=True)
class NormGradient(SweepOp):
    """The gradient of x. Inputs: dy, x, scale, mean, variance, dscale, dshift.

    Scale may be None. For frozen statistics, x, dscale and dshift are None.
    """

    epsilon: float

    label = "norm gradient"

    def shapes(self, dy: Shape, x: Shape | None, *vectors: Shape | None) -> Sequence[Shape]:
        check_shapes(dy, vectors=vectors, images=[x])
        return [dy]

    def evaluate(self, dy: Array, x: Array | None, *vectors: Any) -> Sequence[Array]:
        scale, mean, variance, dscale, dshift = vectors
        x, sums = (dy, None) if x is None else (x, (dscale, dshift))
        return [norm.data_gradient(dy, x, scale, mean, variance, self.epsilon, sums)]

    def sweep(self, plan: Lowering, node: Node, whole: Sweep, parts: int) -> SweepSteps:
        dy, x, table = node.operands[0], node.inputs[1], whole.new_table()
        scale, mean, variance, dscale, dshift = read_vectors(plan, node.inputs[2:])

        def step(part: SweepPart) -> Step:
            images = part.images[dy], x and part.images[x], part.images[node.output]
            return gradient_step(part.sweep, *images, table, may_stream=part.streams)

        vectors = ChannelVectors(mean, variance, scale, dscale=dscale, dshift=dshift)
        fill = gradient_coefficients_step(whole, None, vectors, table, self.epsilon)
        return SweepSteps([fill], step, [])
