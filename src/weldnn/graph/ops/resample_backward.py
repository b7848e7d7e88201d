"""The gradient of resizing, and of the other operations that resample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.errors import ArgumentError
from weldnn.core.sizes.symbolic import known
from weldnn.graph.ir import Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.graph.ops.movement import order_like
from weldnn.graph.ops.resample import Resampling
from weldnn.kernels.movement.reorder import zero_steps
from weldnn.kernels.movement.resample_gradient import resample_gradient_steps
from weldnn.reference.gradients import resample_gradient


@dataclass(frozen=True)
class ResampleGradient(KernelOp):
    """The gradient of the input of `forward`, which has this `shape`. Input: dy."""

    forward: Resampling
    shape: Shape

    @property
    def label(self) -> str:
        return f"{self.forward.label} gradient"

    def shapes(self, dy: Shape) -> Sequence[Shape]:
        if dy != (expected := self.forward.shapes(self.shape)[0]):
            raise ArgumentError(f"dy must have shape {expected}, got {dy}")
        return [self.shape]

    def evaluate(self, dy: Array) -> Sequence[Array]:
        if not dy.size:
            return [np.zeros(self.shape)]
        return [resample_gradient(dy, self.shape, self.forward.taps(self.shape))]

    def lower(self, plan: Lowering, node: Node) -> None:
        (dy,), dx = node.operands, node.output
        order = order_like(plan.read(dy))
        if 0 in dy.shape:
            plan.emit(node, self.label, zero_steps(plan.write(dx, order), plan.target))
        elif any(taps := self.forward.taps_or_rules(self.shape, dy.shape)):
            # Vectors run along the axes that stay as they are, so one of these has to be last.
            kept = [axis for axis in order if not taps[axis] and known(self.shape[axis]) != 1]
            order = (*(axis for axis in order if axis not in kept[-1:]), *kept[-1:])
            src = plan.read_as(dy, order, dense=True).transpose(*order)
            dst = plan.write(dx, order, dense=True).transpose(*order)
            steps = resample_gradient_steps(src, dst, [taps[axis] for axis in order])
            plan.emit(node, self.label, steps, flops=src.size)
        else:
            plan.bind(dx, plan.read(dy))
