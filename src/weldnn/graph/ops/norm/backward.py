"""The operations that make up the gradient of a batch, group, instance or layer norm."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import FLOAT32, DType
from weldnn.core.norm import has_mask
from weldnn.graph.ir import Node
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.sweep import SweepOp, SweepPart, SweepSteps, read_vectors
from weldnn.kernels.norm.backward import (
    gradient_coefficients_step,
    gradient_step,
    mask_step,
    sums_step,
)
from weldnn.kernels.norm.forward import ChannelVectors, coefficients_step
from weldnn.kernels.norm.groups import pool_sums_step
from weldnn.kernels.norm.sweep import Sweep
from weldnn.reference import norm
from weldnn.reference.elementwise import activation_gradient
from weldnn.runtime import Step, constant, temporary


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

    With an activation it first finds the gradient of that one's input, which is its last output.
    The further inputs are then the mask or, if the activation has none, the scale and the shift.
    """

    epsilon: float
    activation: Activation | None = None

    label, sums_pixels = "norm sums", True

    def shapes(self, dy: Shape, x: Shape, *others: Shape) -> Sequence[Shape]:
        self.check_shapes(x, vectors=others[self.by_pixel : 2], images=[dy])
        return [*[self.vector_shape(x)] * 2, x][: 3 if self.activation else 2]

    def dtypes(self, *inputs: DType) -> Sequence[DType]:
        return super().dtypes(*inputs[:4])

    def evaluate(self, dy: Array, x: Array, *others: Array) -> Sequence[Array]:
        x, mean, variance, epsilon = self.as_batch_norm(x, others[0], others[1], self.epsilon)
        rest = others[2:]
        if self.activation and has_mask(self.activation):
            dy = norm.gate(dy, rest[0], self.activation)
        elif self.activation:
            y = norm.batch_norm(x, rest[0], rest[1], mean, variance, epsilon)
            dy = activation_gradient(dy, y.reshape(dy.shape), self.activation)
        given = self.as_batch(dy)
        sums = norm.batch_norm_backward(given, x, None, mean, variance, epsilon, True)[1:]
        return [*sums, dy] if self.activation else sums

    def sweep(self, plan: Lowering, node: Node, whole: Sweep, parts: int) -> SweepSteps:
        statistics, epsilon = (node.operands[2], 0.0) if self.by_pixel else (None, self.epsilon)
        standard = [constant(np.full(whole.channels, n, FLOAT32)) for n in (0, 1) if statistics]
        mean, variance = standard or read_vectors(plan, node.inputs[2:4])
        dscale, dshift = (plan.write(value, [0]) for value in node.outputs[:2])
        sums, table, fill = whole.new_partials(2, parts), None, []
        if self.activation and not has_mask(self.activation):
            forward = ChannelVectors(mean, variance, *read_vectors(plan, node.inputs[4:]))
            table = whole.new_table()
            fill.append(coefficients_step(whole, None, forward, table, epsilon))

        def step(part: SweepPart) -> Step:
            dy, x = (part.images[value] for value in node.operands[:2])
            mask = None
            if has_mask(self.activation):
                mask = part.sweep.shaped_mask(part.images[node.operands[-1]])
            return sums_step(
                part.sweep,
                dy,
                x,
                mean,
                sums.spanned(0, part.sums),
                activation=self.activation,
                mask=mask,
                table=table,
                gated=part.images[node.outputs[2]] if self.activation else None,
                statistics=statistics and part.images[statistics],
                may_stream=part.streams,
            )

        vectors = ChannelVectors(mean, variance, dscale=dscale, dshift=dshift)
        merge = gradient_coefficients_step(whole, sums, vectors, None, epsilon)
        return SweepSteps(fill, step, [merge])


@dataclass(frozen=True)
class NormGradient(SweepOp):
    """The gradient of x. Inputs: dy, x, scale, mean, variance, dscale, dshift, an addend.

    Scale and the addend may be None. For frozen statistics, x, dscale and dshift are None. A layer
    norm needs neither of those two sums.
    """

    epsilon: float

    @property
    def label(self) -> str:
        return "layer norm gradient" if self.by_pixel else "norm gradient"

    def shapes(self, dy: Shape, x: Shape | None, *others: Shape | None) -> Sequence[Shape]:
        self.check_shapes(dy, vectors=others[: 1 if self.by_pixel else 5], images=[x, others[5]])
        return [dy]

    def evaluate(self, dy: Array, x: Any, *others: Any) -> Sequence[Array]:
        *vectors, addend = others
        if self.by_pixel:
            dx = norm.layer_norm_data_gradient(dy, x, *vectors[:2])
        else:
            dx = self._data_gradient(dy, x, *vectors)
        return [dx if addend is None else dx + addend]

    def _data_gradient(self, dy: Array, x: Array | None, *vectors: Any) -> Array:
        scale, mean, variance, dscale, dshift = vectors
        given = self.as_batch(dy)
        if self.group_size > 1:
            scale, inner = None, 1 if scale is None else scale
            given = given * np.reshape(inner, (-1, *(1,) * (dy.ndim - 2)))
            dscale, dshift = (norm.group_average(v * inner, self.group_size) for v in vectors[3:])
        x, sums = (given, None) if x is None else (self.as_batch(x), (dscale, dshift))
        dx = norm.data_gradient(given, x, scale, mean, variance, self.epsilon, sums)
        return dx.reshape(dy.shape)

    def sweep(self, plan: Lowering, node: Node, whole: Sweep, parts: int) -> SweepSteps:
        dy, x, addend, table = node.operands[0], node.inputs[1], node.inputs[7], whole.new_table()
        statistics = node.inputs[3] if self.by_pixel else None
        (scale,) = read_vectors(plan, node.inputs[2:3])

        def step(part: SweepPart) -> Step:
            return gradient_step(
                part.sweep,
                part.images[dy],
                x and part.images[x],
                part.images[node.output],
                part.images[statistics] if statistics else table,
                by_row=self.by_pixel,
                inner_scale=scale if self.by_pixel or self.group_size > 1 else None,
                addend=addend and part.images[addend],
                may_stream=part.streams,
            )

        if self.by_pixel:
            return SweepSteps([], step, [])
        mean, variance, *sums = read_vectors(plan, node.inputs[3:7])
        fill, vectors = [], ChannelVectors(mean, variance, scale, None, *sums)
        if self.group_size > 1:
            pooled = [temporary(mean.shape, FLOAT32) for _ in sums]
            fill.append(pool_sums_step(sums, scale, pooled, self.group_size))
            vectors = ChannelVectors(mean, variance, None, None, *pooled)
        fill.append(gradient_coefficients_step(whole, None, vectors, table, self.epsilon))
        return SweepSteps(fill, step, [])
