"""Softmax and its logarithm, along one axis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.errors import ArgumentError
from weldnn.core.sizes.symbolic import known, typical
from weldnn.graph.ir import Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.graph.ops.movement import order_like
from weldnn.kernels.reduce.softmax import softmax_step


@dataclass(frozen=True)
class Softmax(KernelOp):
    axis: int
    log: bool = False

    @property
    def label(self) -> str:
        return "log softmax" if self.log else "softmax"

    def shapes(self, x: Shape) -> Sequence[Shape]:
        if not 0 <= self.axis < len(x):
            raise ArgumentError(f"axis must be one of the {len(x)} that x has, got {self.axis}")
        return [x]

    def evaluate(self, x: Array) -> Sequence[Array]:
        with np.errstate(invalid="ignore"):
            shifted = x.astype(np.float64) - x.max(self.axis, keepdims=True, initial=-np.inf)
        powers = np.exp(shifted)
        if not self.log:
            return [powers / powers.sum(self.axis, keepdims=True)]
        # The peak's own 1 is left out of the sum, or it would swallow the smallest terms.
        is_peak = shifted == 0
        rest = powers.sum(self.axis, keepdims=True, where=~is_peak)
        with np.errstate(divide="ignore"):
            return [shifted - np.log1p(rest + (is_peak.sum(self.axis, keepdims=True) - 1))]

    def lower(self, plan: Lowering, node: Node) -> None:
        (x,) = node.operands
        order = order_like(plan.read(x))
        if order[-1] == self.axis and typical(x.shape[self.axis]) <= plan.target.lanes // 2:
            # Rows this short would leave most lanes idle. Turning them into columns costs less.
            order = tuple(sorted(order, key=lambda a: a != self.axis and known(x.shape[a]) != 1))
        src, dst = plan.read_as(x, order), plan.write(node.output, order)
        step = softmax_step(
            src.transpose(*order),
            dst.transpose(*order),
            order.index(self.axis),
            plan.target,
            logarithm=self.log,
        )
        plan.emit(node, self.label, [step], flops=dst.size)
