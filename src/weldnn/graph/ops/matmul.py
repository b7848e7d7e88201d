"""Batched matrix products. A product with one constant matrix is better made a dense layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.errors import ArgumentError
from weldnn.graph.ir import Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.graph.ops.movement import broadcast_shape
from weldnn.kernels.gemm.matmul import ColumnPacking, matmul_steps
from weldnn.kernels.pointwise.elementwise import elementwise_steps


@dataclass(frozen=True)
class MatMul(KernelOp):
    """The matrix product over the last two axes. The other axes broadcast."""

    def shapes(self, a: Shape, b: Shape) -> Sequence[Shape]:
        if min(len(a), len(b)) < 2 or a[-1] != b[-2]:
            raise ArgumentError(f"b must have as many rows as a has columns, got {a} and {b}")
        return [(*broadcast_shape(a[:-2], b[:-2]), a[-2], b[-1])]

    def evaluate(self, a: Array, b: Array) -> Sequence[Array]:
        with np.errstate(invalid="ignore"):
            return [a.astype(np.float64) @ b.astype(np.float64)]

    def lower(self, plan: Lowering, node: Node) -> None:
        (a, b), target = node.operands, plan.target
        dst = plan.write(node.output, range(len(node.output.shape)))
        if a.shape[-1] == 0:
            plan.emit(node, self.label, elementwise_steps(0.0, [], dst))
            return
        packing = ColumnPacking.of(b.shape, target)
        steps = matmul_steps(plan.read_rows(a), plan.pack(packing, b), dst, target)
        plan.emit(node, self.label, steps, flops=2 * dst.size * a.shape[-1])
