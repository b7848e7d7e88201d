"""The microkernel on matrix registers: four hold the sums, and two each the inputs and weights."""

from collections.abc import Iterator
from typing import NamedTuple

from weldnn.jit import Index, Kernel, Type, Value, View
from weldnn.jit.amx import ROWS, MatrixRegisters
from weldnn.kernels.gemm.dot import Dot

_INPUTS, _WEIGHTS = 4, 6


class MatrixTile(NamedTuple):
    """A microtile of sums: 32 rows, or 16 unless it `is_tall`, by one or two vectors."""

    k: Kernel
    registers: MatrixRegisters
    dot: Dot
    vectors: int = 2
    is_tall: Value | bool = True

    def zero(self) -> None:
        for register, _, _ in self._cells():
            self.registers.zero(register)

    def load(self, sums: View) -> None:
        for register, half, v in self._cells():
            self.registers.load(register, sums[half * ROWS, v * ROWS], sums.strides[0])

    def store(self, sums: View) -> None:
        for register, half, v in self._cells():
            self.registers.store(register, sums[half * ROWS, v * ROWS], sums.strides[0])

    def multiply(self, inputs: View, pitch: Index, weights: View, weight_pitch: Index) -> None:
        """One step: 64 bytes of each row of inputs, times 16 rows of `terms` weights a channel."""
        types = Type.of(self.dot.inputs), Type.of(self.dot.weights)
        for register, half, v in self._cells():
            if not v:
                self.registers.load(_INPUTS + half, inputs.shifted(half * ROWS * pitch), pitch)
            if not half:
                vector = weights.shifted(v * ROWS * self.dot.terms)
                self.registers.load(_WEIGHTS + v, vector, weight_pitch)
            self.registers.multiply(register, _INPUTS + half, _WEIGHTS + v, types)

    def _cells(self) -> Iterator[tuple[int, int, int]]:
        """Yield each register of sums, with which half of the rows and which vector it holds."""
        yield from ((v, 0, v) for v in range(self.vectors))
        with self.k.when(self.is_tall):
            yield from ((2 + v, 1, v) for v in range(self.vectors))
