"""Batch normalization for training, in pieces that can each join a neighbour.

A mask is uint8, of shape (batch, channels / 8, *spatial).
"""

from collections.abc import Sequence
from dataclasses import dataclass

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import UINT8, DType
from weldnn.core.errors import ArgumentError
from weldnn.core.integers import ceil_div
from weldnn.core.norm import MASKED_ACTIVATIONS
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.norm.backward import Gate, NormGradient, NormSums
from weldnn.graph.ops.norm.exchange import Exchange
from weldnn.graph.ops.sweep import Lot, Sweeping, SweepOp, check_shapes, read_vectors
from weldnn.kernels.norm.forward import coefficients_step, moments_step, normalize_step
from weldnn.kernels.norm.sweep import Sweep
from weldnn.reference import norm
from weldnn.reference.elementwise import activate
from weldnn.runtime import Step


@dataclass(frozen=True)
class Statistics(SweepOp):
    """The mean and the biased variance of each channel."""

    def shapes(self, x: Shape) -> Sequence[Shape]:
        check_shapes(x)
        if 0 in (x[0], *x[2:]):
            raise ArgumentError(f"x must have a value in each channel, got shape {x}")
        return [x[1:2]] * 2

    def evaluate(self, x: Array) -> Sequence[Array]:
        return norm.statistics(x)

    def sweep(self, plan: Lowering, node: Node, whole: Sweep, parts: int) -> Sweeping:
        mean, variance = (plan.write(value, [0]) for value in node.outputs)
        moments = whole.new_partials(3, parts)

        def step(lot: Lot) -> Step:
            return moments_step(lot.sweep, lot.images[node.operands[0]], moments[lot.parts])

        table = whole.new_table()
        merge = coefficients_step(whole, moments, mean, variance, None, None, table, 1.0)
        return Sweeping([], step, [merge])


@dataclass(frozen=True)
class Normalize(SweepOp):
    """`activation(norm(x) + add)`. Inputs: x, scale, shift, mean, variance, add.

    Scale, shift and add may be None. With an activation, the second output is its mask.
    """

    epsilon: float
    activation: Activation | None = None
    frozen: bool = False
    """Whether the gradient takes mean and variance for constants, not for `Statistics` of x."""
    leaves_mask: bool = True

    @property
    def masked(self) -> Activation | None:
        return self.activation if self.leaves_mask else None

    def shapes(self, x: Shape, *others: Shape | None) -> Sequence[Shape]:
        check_shapes(x, vectors=others[:4], images=others[4:])
        if self.activation and self.activation.name not in MASKED_ACTIVATIONS:
            raise ArgumentError(f"{self.activation} leaves no mask")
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
        y = norm.batch_norm(x, scale, shift, mean, variance, self.epsilon, add)
        masks = [norm.activation_mask(y, self.masked)] if self.masked else []
        return [activate(y, self.activation), *masks]

    def sweep(self, plan: Lowering, node: Node, whole: Sweep, parts: int) -> Sweeping:
        x, add, table = node.operands[0], (*node.inputs, None)[5], whole.new_table()
        scale, shift, mean, variance = read_vectors(plan, node.inputs[1:5])

        def step(lot: Lot) -> Step:
            return normalize_step(
                lot.sweep,
                lot.images[x],
                lot.images[node.output],
                table,
                add=add and lot.images[add],
                activation=self.activation,
                mask=lot.sweep.shaped_mask(lot.images[node.outputs[1]]) if self.masked else None,
                may_stream=lot.streams,
            )

        fill = coefficients_step(whole, None, mean, variance, scale, shift, table, self.epsilon)
        return Sweeping([fill], step, [])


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
    if (
        (shared := mean and graph.producer(mean))
        and isinstance(shared.op, Exchange)
        and shared.op.adjoint
    ):
        graph.add(shared.op.adjoint, dscale, dshift, shared.outputs[2], name=name)
        sums = [*graph.nodes[-1].outputs[:2]]
    dx = graph.add(NormGradient(op.epsilon), dy, x, scale, mean, variance, *sums, name=name)
    return [dx, scale and dscale, shift and dshift, None, None, add and dy][: len(node.inputs)]
