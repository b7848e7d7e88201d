"""Elementwise formulas, and inference batch norm, which becomes one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, Shape
from weldnn.core.conv import broadcasts_to
from weldnn.core.dtype import DType
from weldnn.core.errors import ArgumentError
from weldnn.core.expression import (
    Apply,
    Expression,
    Operand,
    add,
    applied,
    call,
    divide,
    multiply_add,
    subtract,
)
from weldnn.core.sizes.symbolic import known, same_shape, typical
from weldnn.core.window import Window, make_window
from weldnn.graph.ir import Graph, Node, Op, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.banded import Band, Banding, BandOp, Work
from weldnn.graph.ops.movement import Expand, Reshape, broadcast_shape, order_like
from weldnn.kernels.pointwise.elementwise import elementwise_steps
from weldnn.reference.elementwise import evaluate, result_type
from weldnn.runtime import Region, Step
from weldnn.runtime.regions import Storage


@dataclass(frozen=True)
class Elementwise(BandOp):
    """A formula of its inputs, which broadcast as in NumPy."""

    expression: Expression

    @staticmethod
    def of(function: str | Activation, arity: int = 1) -> "Elementwise":
        """One function, applied to `arity` inputs."""
        return Elementwise(call(function, arity))

    @property
    def function(self) -> str | Activation | None:
        """The one function that this applies to its operands in order, if it is that simple."""
        formula = self.expression
        if isinstance(formula, Apply) and formula == call(formula.function, len(formula.arguments)):
            return formula.function
        return None

    @property
    def label(self) -> str:
        return str(self.function or self.expression)

    def shapes(self, *operands: Shape) -> Sequence[Shape]:
        return [broadcast_shape(*operands)]

    def dtypes(self, *operands: DType) -> Sequence[DType]:
        return [result_type(self.expression, operands)]

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        return [evaluate(self.expression, operands)]

    def lower(self, plan: Lowering, node: Node) -> None:
        shape = node.output.shape
        order = leading_order(plan, node.operands, shape)
        placement = plan.placements[node.output](order) if node.output in plan.placements else None
        if placement and shape and placement.transpose(*order).has_adjacent_last_axis:
            plan.bind(node.output, dst := placement)  # even if its rows have gaps
        else:
            dst = plan.write(node.output, order)
        operands = [aligned(plan, value, shape, order) for value in node.operands]
        steps = elementwise_steps(self.expression, operands, dst)
        plan.emit(node, f"elementwise {self.label}", steps, flops=dst.size)

    def main_input(self, node: Node) -> Value:
        return max(
            node.operands, key=lambda value: (value.data is None, typical(math.prod(value.shape)))
        )

    def band_window(self, node: Node) -> Window | None:
        shape = node.output.shape
        is_image = (
            len(shape) > 2 and 0 not in shape and same_shape(self.main_input(node).shape, shape)
        )
        return make_window(shape[2:], 1) if is_image else None

    def work(self, plan: Lowering, node: Node, banding: Banding | None = None) -> Work:
        def steps(band: Band) -> list[Step]:
            operands, dst = [*map(band.source, node.operands)], band.result(node.output)
            return elementwise_steps(self.expression, operands, dst, rounds=band.rounds)

        name, flops = f"elementwise {self.label}", math.prod(node.output.shape)
        return Work(name, steps, flops, reads=attrgetter("has_adjacent_last_axis"))


def function_of(node: Node) -> str | Activation | None:
    """`Elementwise.function`, or None for a node of another kind."""
    return node.op.function if isinstance(node.op, Elementwise) else None


def leading_order(plan: Lowering, operands: Sequence[Value], shape: Shape) -> Shape:
    """The memory order for a result: that of the largest operand that is not a constant.

    In a tie, a tensor of the plan wins over one of the caller's arrays.
    """
    regions = [plan.read(value) for value in operands if value.data is None]
    if not regions:
        return tuple(range(len(shape)))
    lead = max(
        regions,
        key=lambda region: (typical(region.size), region.buffer.storage is Storage.TEMPORARY),
    )
    order = order_like(lead.broadcast_to(shape))
    return tuple(sorted(order, key=lambda axis: known(shape[axis]) != 1))


def aligned(plan: Lowering, value: Value, shape: Shape, order: Shape) -> Region:
    """The operand's region, transposed to `order` if vector loads would otherwise gather."""
    skipped = len(shape) - len(value.shape)
    if value.data is None and (
        not shape or known(plan.read(value).broadcast_to(shape).strides[order[-1]]) in {0, 1}
    ):
        return plan.read(value)
    return plan.read_as(value, [axis - skipped for axis in order if axis >= skipped])


@dataclass(frozen=True)
class BatchNorm(Op):
    """Normalizes with given statistics. Inputs: x, scale, shift, mean, variance."""

    epsilon: float

    @property
    def label(self) -> str:
        return "batch norm"

    def shapes(self, x: Shape, *vectors: Shape) -> Sequence[Shape]:
        if len(x) < 2:
            raise ArgumentError(f"x must have a batch and a channel axis, got shape {x}")
        for name, shape in zip(("scale", "shift", "mean", "variance"), vectors, strict=True):
            if shape != (x[1],):
                raise ArgumentError(f"{name} must have shape {(x[1],)}, got {shape}")
        return [x]

    def evaluate(self, x: Array, *vectors: Array) -> Sequence[Array]:
        scale, shift, mean, variance = (v.reshape(-1, *(1,) * (x.ndim - 2)) for v in vectors)
        return [evaluate(NORMALIZE, [x, mean, evaluate(self.gain, [scale, variance]), shift])]

    @property
    def gain(self) -> Expression:
        """The formula `scale / sqrt(variance + epsilon)`, of those two operands."""
        return divide(Operand(0), applied("sqrt", add(Operand(1), self.epsilon)))


NORMALIZE = multiply_add(subtract(Operand(0), Operand(1)), Operand(2), Operand(3))
"""`(x - mean) * gain + shift`. Subtracting first keeps the digits of data far from zero."""


def per_channel(graph: Graph, vector: Value, rank: int) -> Value:
    """A vector shaped to broadcast along the channels of an image."""
    return graph.add(Reshape((math.prod(vector.shape), *(1,) * (rank - 2))), vector)


def is_per_channel(value: Value, image: Value) -> bool:
    """Whether it broadcasts to the image, and varies at most along its channels."""
    return broadcasts_to(value.shape, (1, image.shape[1], *(1,) * (len(image.shape) - 2)))


def as_vector(graph: Graph, value: Value, channels: int) -> Value:
    """A value that has one element, or one for each channel, with the shape `(channels,)`."""
    return graph.add(Expand((channels,)), graph.add(Reshape((math.prod(value.shape),)), value))
