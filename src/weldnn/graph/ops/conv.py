"""Convolution, and dense layers, which are convolutions without spatial axes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, Shape
from weldnn.core.conv import ConvProblem, describe_conv
from weldnn.core.window import Window
from weldnn.graph.ir import Node, Op
from weldnn.graph.lowering import Lowering
from weldnn.primitives.conv import choose_schedule, conv_steps, reads_as_it_lies
from weldnn.primitives.schedule import ConvOperands
from weldnn.primitives.verbose import log_primitive
from weldnn.reference.conv import conv


@dataclass(frozen=True)
class Conv(Op):
    """`activation(x ⋆ (weight * gain) + bias + add)`. Inputs: x, weight, bias, add, gain.

    The last three may be left out. `gain` has an entry for each output channel.
    """

    window: Window
    groups: int = 1
    activation: Activation | None = None

    @property
    def label(self) -> str:
        return "conv" if self.window.rank else "dense"

    def problem(
        self, x: Shape, weight: Shape, bias: Shape | None = None, add: Shape | None = None
    ) -> ConvProblem:
        return describe_conv(x, weight, bias, add, self.window, self.groups, self.activation)

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return [self.problem(*inputs[:4]).output_shape]

    def evaluate(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        add: Array | None = None,
        gain: Array | None = None,
    ) -> Sequence[Array]:
        if gain is not None:
            weight = (weight.T * gain.astype(np.float64)).T
        return [conv(x, weight, bias, self.window, self.groups, add, self.activation)]

    def lower(self, plan: Lowering, node: Node) -> None:
        x, weight, bias, add, gain = (*node.inputs, None, None, None)[:5]
        assert x
        assert weight
        problem = self.problem(x.shape, weight.shape, bias and bias.shape, add and add.shape)
        algorithm = "direct" if "winograd" in plan.disabled else "auto"
        schedule = choose_schedule(problem, plan.target, algorithm)
        log_primitive(problem, schedule.name)
        packing = schedule.packing
        packed = plan.prepare(packing, (weight, gain), packing.shape, packing.steps)
        src = plan.read(x).move_axis(1, -1)
        src = src if reads_as_it_lies(schedule, src) else plan.read_image(x)
        offsets = bias and plan.read_as(bias, [0])
        addend = add and plan.read(add).broadcast_to(node.output.shape).move_axis(1, -1)
        operands = ConvOperands(src, packed, offsets, addend, plan.write_image(node.output))
        steps = conv_steps(problem, schedule, operands, plan.target)
        plan.emit(node, schedule.name, steps, flops=problem.flops)
