"""Random numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import DType
from weldnn.core.errors import ArgumentError
from weldnn.core.random_stream import Stream
from weldnn.graph.ir import Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.kernels.pointwise.random import STRIDE, mixed, uniform_steps
from weldnn.runtime import constant
from weldnn.runtime.regions import merge_axes


@dataclass(frozen=True)
class Uniform(KernelOp):
    """Uniform random floats in [0, 1), drawn anew in each run."""

    shape: Shape
    dtype: DType
    stream: Stream

    is_foldable = False

    def shapes(self) -> Sequence[Shape]:
        if any(size < 0 for size in self.shape):
            raise ArgumentError(f"shape must be sizes from 0 up, got {self.shape}")
        return [self.shape]

    def dtypes(self) -> Sequence[DType]:
        return [self.dtype]

    def evaluate(self) -> Sequence[Array]:
        """What the next run will draw."""
        positions = np.arange(math.prod(self.shape), dtype=np.uint64) * np.uint64(STRIDE)
        bits = mixed(mixed(self.stream.counter, np.uint64) + positions, np.uint64)
        digits = np.finfo(self.dtype).nmant + 1
        return [((bits >> 64 - digits) * 2.0**-digits).reshape(self.shape)]

    def lower(self, plan: Lowering, node: Node) -> None:
        (dst,) = merge_axes(plan.write(node.output, range(len(self.shape)), dense=True))
        plan.emit(node, self.label, uniform_steps(constant(self.stream.counter), dst))
