"""Conversions between real numbers and their integer codes: `x = (code - zero) * scale`.

After Jacob et al., "Quantization and Training of Neural Networks for Efficient
Integer-Arithmetic-Only Inference" (2018). A pass turns these operations into formulas, unless
it can fuse them into integer kernels.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import FLOAT32, INT16, DType
from weldnn.core.expression import (
    Expression,
    Operand,
    add,
    applied,
    cast,
    divide,
    multiply,
    subtract,
)
from weldnn.graph.ir import Op
from weldnn.reference.elementwise import evaluate

_X, _SCALE, _ZERO = map(Operand, range(3))


def quantizing(dtype: DType, *, has_zero: bool) -> Expression:
    """The formula for codes. Operands: x, scale, the two `Coding.bounds`, and any zero point."""
    low, high, zero = map(Operand, range(2, 5))
    steps = applied(cast(FLOAT32), divide(_X, _SCALE))  # the reference rounds here too
    codes = applied(cast(dtype), applied("nearest_within", steps, low, high))
    return add(codes, zero) if has_zero else codes


def dequantizing(*, has_zero: bool) -> Expression:
    """The formula for real numbers. Operands: codes, scale, and any zero point as a float."""
    steps = applied(cast(FLOAT32), _X)
    return multiply(subtract(steps, _ZERO) if has_zero else steps, _SCALE)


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
        """The lowest and the highest code, minus the zero point."""
        return float(self.low - self.zero), float(self.high - self.zero)

    def stored_as(self, dtype: DType) -> "Coding":
        """A coding of the same real numbers in another type. In int16 its zero point is 0."""
        shift = -self.zero if dtype == INT16 else np.iinfo(dtype).min - np.iinfo(self.dtype).min
        return self.shifted(int(shift), dtype)

    def shifted(self, shift: int, dtype: DType) -> "Coding":
        return Coding(self.scale, self.zero + shift, self.low + shift, self.high + shift, dtype)

    def clamped(self, low: float, high: float) -> "Coding":
        """This coding, with its codes limited to those of the real numbers in this range."""
        first, last = Quantize(self).evaluate(np.array([low, high]))[0].tolist()
        return self._replace(low=first, high=last)


@dataclass(frozen=True)
class Conversion(Op):
    """The base of `Quantize` and `Dequantize`."""

    coding: Coding

    def shapes(self, x: Shape) -> Sequence[Shape]:
        return [x]

    def evaluate(self, x: Array) -> Sequence[Array]:
        formula, numbers = self.formula()
        return [evaluate(formula, [x, *numbers])]

    @abstractmethod
    def formula(self) -> tuple[Expression, list[Array]]:
        """The formula and its operands after x. As literals, each would compile a new kernel."""


class Quantize(Conversion):
    def dtypes(self, x: DType) -> Sequence[DType]:
        return [self.coding.dtype]

    def formula(self) -> tuple[Expression, list[Array]]:
        scale, zero, _, _, dtype = self.coding
        numbers = [np.array(number, FLOAT32) for number in (scale, *self.coding.bounds)]
        numbers += [np.array(zero, dtype)] if zero else []
        return quantizing(dtype, has_zero=bool(zero)), numbers


class Dequantize(Conversion):
    def dtypes(self, x: DType) -> Sequence[DType]:
        return [FLOAT32]

    def formula(self) -> tuple[Expression, list[Array]]:
        scale, zero, *_ = self.coding
        numbers = [scale, zero] if zero else [scale]
        return dequantizing(has_zero=bool(zero)), [np.array(n, FLOAT32) for n in numbers]


@dataclass(frozen=True)
class DequantizeWeight(Op):
    """Dequantizes constant bytes. Inputs: codes, and float scales and zeros that broadcast."""

    is_foldable = False  # until the convolutions have had the chance to take the bytes

    def shapes(self, codes: Shape, scale: Shape, zero: Shape) -> Sequence[Shape]:
        return [codes]

    def dtypes(self, *inputs: DType) -> Sequence[DType]:
        return [FLOAT32]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return [evaluate(dequantizing(has_zero=True), inputs)]
