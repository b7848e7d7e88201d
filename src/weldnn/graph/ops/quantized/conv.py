"""Convolution of integers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import INT32, DType
from weldnn.core.epilogue import Epilogue, Requantization
from weldnn.core.window import Window
from weldnn.graph.ir import Node, Op, Value
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.conv import Conv, ConvInputs
from weldnn.reference.conv import conv
from weldnn.reference.quantized import requantize
from weldnn.runtime import Region


@dataclass(frozen=True)
class ConvWithZeroPoints(Op):
    """`(x - x_zero) ⋆ (weight - weight_zero)` in int32. A pass replaces it by an `IntegerConv`.

    Inputs: x, x_zero, weight, weight_zero. All are bytes, and the zero points broadcast.
    """

    window: Window
    groups: int = 1

    label = "integer conv"

    def shapes(self, x: Shape, _: Shape, weight: Shape, __: Shape) -> Sequence[Shape]:
        return Conv(self.window, self.groups).shapes(x, weight)

    def dtypes(self, *inputs: DType) -> Sequence[DType]:
        return [INT32]

    def evaluate(
        self, x: Array, x_zero: Array, weight: Array, weight_zero: Array
    ) -> Sequence[Array]:
        x, weight = x.astype(INT32) - x_zero, weight.astype(INT32) - weight_zero
        return [conv(x, weight, None, self.window, self.groups).astype(np.int64).astype(INT32)]


@dataclass(frozen=True)
class IntegerConv(Conv):
    """Convolution of integers, with exact sums. Its gain scales the sums, and not the weight."""

    sum_bits: int = 32
    """The bits that a sum can need, which decides the Winograd tiles that stay exact."""
    requantization: Requantization | None = None
    result: DType = INT32

    def dtypes(self, *inputs: DType) -> Sequence[DType]:
        return [self.result]

    def typed_problem(self, inputs: ConvInputs) -> ConvProblem:
        dtypes = inputs.x.dtype, inputs.weight.dtype
        problem = super().typed_problem(inputs)
        return problem._replace(dtypes=dtypes, sum_bits=self.sum_bits)

    def weight_gain(self, node: Node) -> Value | None:
        return None

    def epilogue(self, plan: Lowering, node: Node) -> Epilogue[Region]:
        inputs = ConvInputs.of(node)
        offset, gain = (v and plan.read_as(v, [0]) for v in (inputs.offset, inputs.gain))
        plain = super().epilogue(plan, node)
        return plain._replace(offset=offset, gain=gain, requantization=self.requantization)

    def evaluate(self, *inputs: Any) -> Sequence[Array]:
        given: Any = ConvInputs(*inputs)
        x, weight, bias, add, gain, offset, slope = given
        sums = conv(x, weight, None, self.window, self.groups, fill=self.fill).astype(np.int64)
        epilogue = Epilogue(bias, add, self.activation, offset, gain, self.requantization, slope)
        return [requantize(sums, epilogue).astype(self.result)]
