"""The types of the kernel language."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from weldnn.core.dtype import DType


class Type(NamedTuple):
    """An element type, and how many of them lie side by side.

    The 16-bit floats are for storage: convert them to `F32` to compute.
    """

    kind: str
    """As NumPy's names begin: "float", "bfloat", "int" or "uint". Or else "ptr"."""
    bits: int
    lanes: int = 1

    @staticmethod
    def of(dtype: DType) -> Type:
        """The kernel type of a NumPy dtype. A bool is stored as a byte."""
        return (
            U8 if dtype.kind == "b" else Type(dtype.name.rstrip("0123456789"), 8 * dtype.itemsize)
        )

    @property
    def is_float(self) -> bool:
        """Whether it is float32 or float64, on which the processor does arithmetic."""
        return self.kind == "float" and self.bits > 16

    @property
    def is_half(self) -> bool:
        return "float" in self.kind and self.bits == 16

    @property
    def computed(self) -> Type:
        """The type used for arithmetic: float32 for the 16-bit floats, and otherwise itself."""
        return F32.times(self.lanes) if self.is_half else self

    @property
    def nbytes(self) -> int:
        return self.lanes * self.bits // 8

    @property
    def element(self) -> Type:
        return self.times(1)

    @cache  # noqa: B019  (there are few types, and a kernel asks for each many times)
    def times(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def mangled(self) -> str:
        """How an intrinsic's name spells this type."""
        element = f"f{self.bits}" if self.is_float else str(self.element)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    @cache  # noqa: B019
    def __str__(self) -> str:
        """LLVM's spelling. 16-bit floats are i16, since LLVM's own half types call a library."""
        element = _SPELLINGS.get(self[:2]) or f"i{self.bits}"
        return element if self.lanes == 1 else f"<{self.lanes} x {element}>"


_SPELLINGS = {
    ("float", 32): "float",
    ("float", 64): "double",
    ("llvm", 16): "bfloat",
    ("half", 16): "half",
    ("ptr", 64): "ptr",
}

F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))
I8, I16, I32, I64 = (Type("int", bits) for bits in (8, 16, 32, 64))
BOOL, U8, U16, U32, U64 = (Type("uint", bits) for bits in (1, 8, 16, 32, 64))
BF16, POINTER = Type("bfloat", 16), Type("ptr", 64)
LLVM_BF16, LLVM_F16 = Type("llvm", 16), Type("half", 16)
"""LLVM's own bfloat16 and float16, only for the instructions that take them."""
