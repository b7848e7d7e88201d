"""Random numbers."""

import math
import secrets
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import DType
from weldnn.core.errors import ArgumentError
from weldnn.core.system import system
from weldnn.graph.ir import Node
from weldnn.graph.lowering import KernelOp, Lowering
from weldnn.kernels.pointwise.random import STRIDE, mixed, uniform_steps
from weldnn.runtime import constant
from weldnn.runtime.regions import merge_axes


class Stream:
    """One node's random generator: a counter of its runs, which all its plans share."""

    def __init__(self, seed: float | None = None) -> None:
        self.counter = np.zeros(1, np.uint64)
        if seed is None:
            self.reseed()
            _unseeded.add(self)
        else:
            self.counter[:] = struct.unpack("Q", struct.pack("d", seed))

    def reseed(self) -> None:
        self.counter[0] = secrets.randbits(64)


_unseeded: WeakSet[Stream] = WeakSet()


def _reseed_all() -> None:
    for stream in _unseeded:
        stream.reseed()


system.register_at_fork(after_in_child=_reseed_all)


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
        plan.has_state = True
        plan.emit(node, self.label, uniform_steps(constant(self.stream.counter), dst))
