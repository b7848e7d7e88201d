"""Tensors that are computed from sizes, which may be open until the run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import INT64, DType
from weldnn.core.stored.derivations import derived
from weldnn.graph.ir import Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.kernels.movement.generate import iota_step, store_numbers


@dataclass(frozen=True)
class Numbers(KernelOp):
    """A short vector of the given numbers, which may be open sizes."""

    numbers: Shape
    dtype: DType = INT64

    def shapes(self) -> Sequence[Shape]:
        return [(len(self.numbers),)]

    def dtypes(self) -> Sequence[DType]:
        return [self.dtype]

    def evaluate(self) -> Sequence[Array]:
        return [derived(np.array, self.numbers, self.dtype)]

    def lower(self, plan: Lowering, node: Node) -> None:
        plan.emit(node, self.label, [store_numbers(plan.write(node.output, [0]), self.numbers)])


@dataclass(frozen=True)
class Iota(KernelOp):
    """0, 1, 2 and so on, in int64."""

    length: int

    def shapes(self) -> Sequence[Shape]:
        return [(self.length,)]

    def dtypes(self) -> Sequence[DType]:
        return [INT64]

    def evaluate(self) -> Sequence[Array]:
        return [derived(np.arange, 0, self.length, 1, np.int64)]

    def lower(self, plan: Lowering, node: Node) -> None:
        plan.emit(node, self.label, [iota_step(plan.write(node.output, [0]))])
