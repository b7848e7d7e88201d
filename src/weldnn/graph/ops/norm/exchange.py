"""Lets the processes that share a batch exchange a norm's statistics, in the middle of a plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import FLOAT32
from weldnn.graph.ir import Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.kernels.movement.reorder import reorder_steps
from weldnn.runtime import temporary
from weldnn.runtime.steps import interlude

_ROWS = 3


@dataclass(frozen=True)
class Exchange(KernelOp):
    """Calls `communicate` on a matrix of three rows, which are its inputs and then its outputs.

    Forward, it takes a shard's mean and variance, and gives the whole batch's and its count of
    values. Its `adjoint` takes a shard's gradients of scale and shift, and that count. It gives the
    batch's sums, in proportion to the shard's size.
    """

    communicate: Callable[[Array], None]
    adjoint: "Exchange | None" = None

    is_foldable = False

    def shapes(self, *vectors: Shape) -> Sequence[Shape]:
        return [vectors[0]] * _ROWS

    def evaluate(self, *vectors: Array) -> Sequence[Array]:
        self.communicate(matrix := np.resize(np.array(vectors, FLOAT32), (_ROWS, len(vectors[0]))))
        return [*matrix]

    def lower(self, plan: Lowering, node: Node) -> None:
        matrix = temporary((_ROWS, *node.output.shape), FLOAT32)
        steps = [
            step
            for row, vector in enumerate(node.operands)
            for step in reorder_steps(plan.read(vector), matrix[row], plan.target)
        ]
        steps.append(interlude(self.communicate, matrix))
        for row, vector in enumerate(node.outputs):
            steps += reorder_steps(matrix[row], plan.write(vector, [0]), plan.target)
        plan.emit(node, self.label, steps)
