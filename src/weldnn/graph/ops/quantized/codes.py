"""Between real numbers and the integer codes that stand for them: `x = (code - zero) * scale`.

After Jacob et al., "Quantization and Training of Neural Networks for Efficient
Integer-Arithmetic-Only Inference" (2018). A pass turns these operations into formulas, unless
integer kernels take them in.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import FLOAT32, INT16, DType
from weldnn.core.expression import Apply, Expression, Operand, cast
from weldnn.graph.ir import Op
from weldnn.reference.elementwise import evaluate

_X, _SCALE, _ZERO = map(Operand, range(3))


def quantizing(dtype: DType, *, has_zero: bool) -> Expression:
    """Of x, the scale, the least and the most steps as floats, and any zero point."""
    low, high, zero = map(Operand, range(2, 5))
    steps = Apply(cast(FLOAT32), (Apply("divide", (_X, _SCALE)),))  # the reference rounds here too
    codes = Apply(cast(dtype), (Apply("nearest_within", (steps, low, high)),))
    return Apply("add", (codes, zero)) if has_zero else codes


def dequantizing(*, has_zero: bool) -> Expression:
    """Of the codes, the scale, and any zero point as a float."""
    steps = Apply(cast(FLOAT32), (_X,))
    return Apply("multiply", (Apply("subtract", (steps, _ZERO)) if has_zero else steps, _SCALE))


class Coding(NamedTuple):
    """One scale for a whole tensor, whose codes run from `low` to `high`: at most 256 of them."""

    scale: float
    zero: int
    low: int
    high: int
    dtype: DType

    @staticmethod
    def of(scale: float, zero: int, dtype: DType) -> "Coding":
        return Coding(scale, zero, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), dtype)

    @property
    def bounds(self) -> tuple[float, float]:
        """In steps from zero."""
        return float(self.low - self.zero), float(self.high - self.zero)

    def stored_as(self, dtype: DType) -> "Coding":
        """The same numbers in another type. Int16 has room to centre them on zero."""
        shift = -self.zero if dtype == INT16 else np.iinfo(dtype).min - np.iinfo(self.dtype).min
        return self.shifted(int(shift), dtype)

    def shifted(self, shift: int, dtype: DType) -> "Coding":
        return Coding(self.scale, self.zero + shift, self.low + shift, self.high + shift, dtype)

    def clamped(self, low: float, high: float) -> "Coding":
        """What gives the same codes as this one does after a clamp of the real numbers."""
        first, last = Quantize(self).evaluate(np.array([low, high]))[0].tolist()
        return self._replace(low=first, high=last)


@dataclass(frozen=True)
class Conversion(Op):
    coding: Coding

    def shapes(self, x: Shape) -> Sequence[Shape]:
        return [x]

    def evaluate(self, x: Array) -> Sequence[Array]:
        formula, numbers = self.formula()
        return [evaluate(formula, [x, *numbers])]

    @abstractmethod
    def formula(self) -> tuple[Expression, list[Array]]:
        """With its further operands. Numbers in the formula would each compile a kernel."""


class Quantize(Conversion):
    def dtypes(self, x: DType) -> Sequence[DType]:
        return [self.coding.dtype]

    def formula(self) -> tuple[Expression, list[Array]]:
        scale, zero, _, _, dtype = self.coding
        numbers = [np.array(number, FLOAT32) for number in (scale, *self.coding.bounds)]
        return quantizing(dtype, has_zero=bool(zero)), numbers + [np.array(zero, dtype)] * bool(
            zero
        )


class Dequantize(Conversion):
    def dtypes(self, x: DType) -> Sequence[DType]:
        return [FLOAT32]

    def formula(self) -> tuple[Expression, list[Array]]:
        numbers = self.coding[:2] if self.coding.zero else self.coding[:1]
        return dequantizing(has_zero=bool(self.coding.zero)), [
            np.array(n, FLOAT32) for n in numbers
        ]


@dataclass(frozen=True)
class DequantizeWeight(Op):
    """Inputs: constant bytes, and the scales and zero points, as floats that broadcast to them."""

    is_foldable = False  # until the convolutions have had the chance to take the bytes

    def shapes(self, codes: Shape, scale: Shape, zero: Shape) -> Sequence[Shape]:
        return [codes]

    def dtypes(self, *inputs: DType) -> Sequence[DType]:
        return [FLOAT32]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return [evaluate(dequantizing(has_zero=True), inputs)]
