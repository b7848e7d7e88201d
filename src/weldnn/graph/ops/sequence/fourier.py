"""The basis and the frames with which a Fourier transform runs as a dense layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from weldnn.core.arrays import Array, Shape
from weldnn.core.errors import ArgumentError
from weldnn.graph.ir import Node, Op
from weldnn.graph.lowering import Lowering
from weldnn.graph.ops.movement import Movement


@dataclass(frozen=True)
class Frames(Movement):
    """A view of (batch, sample, part) as frames that may overlap: (batch, frame, sample, part)."""

    length: int
    step: int

    def shapes(self, x: Shape) -> Sequence[Shape]:
        batch, samples, parts = x
        if not 1 <= self.length <= samples or self.step < 1:
            raise ArgumentError(
                f"frames must have 1 to {samples} samples and a positive step, "
                f"got {self.length} and {self.step}"
            )
        return [(batch, (samples - self.length) // self.step + 1, self.length, parts)]

    def evaluate(self, x: Array) -> Sequence[Array]:
        return [sliding_window_view(x, self.length, 1)[:, :: self.step].swapaxes(2, 3)]

    def lower(self, plan: Lowering, node: Node) -> None:
        src, shape = plan.read(node.operands[0]), node.output.shape
        batch, sample, part = src.strides
        frame = sample * self.step if shape[1] > 1 else 0  # a step past the end may be any int64
        plan.bind(node.output, src.restrided(shape, (batch, frame, sample, part)))


@dataclass(frozen=True)
class FourierBasis(Op):
    """The transform's matrix, as a dense layer's weight. It folds into a constant.

    Each side is (samples, parts), with one part for real numbers and two for complex ones. A real
    result is that of an inverse transform, whose inputs also stand for their mirror images.
    """

    length: int
    outputs: tuple[int, int]
    inputs: tuple[int, int]
    is_inverse: bool

    def shapes(self) -> Sequence[Shape]:
        return [(self.outputs[0] * self.outputs[1], self.inputs[0] * self.inputs[1])]

    def evaluate(self) -> Sequence[Array]:
        length, given = self.length, np.arange(self.inputs[0])
        roots = np.exp((2j if self.is_inverse else -2j) * np.pi * np.arange(length) / length)
        # The sine of π stays 1e-16. Exporters spell a phase as atan(imaginary / real), which an
        # exact zero would turn into NaN whenever the highest frequency cancels.
        roots /= length if self.is_inverse else 1
        blocks = np.array([[roots.real, -roots.imag], [roots.imag, roots.real]])
        turns = np.outer(np.arange(self.outputs[0]), given) % length
        basis = blocks[: self.outputs[1], : self.inputs[1], turns]
        if self.outputs[1] == 1:
            basis *= np.where(2 * given % length, 2, 1)
        return [basis.transpose(2, 0, 3, 1).reshape(self.shapes()[0])]
