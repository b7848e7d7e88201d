"""Intel's Advanced Matrix Extensions: eight registers that each hold 16 rows of 64 bytes.

Where the target only imitates them, the registers are arrays on the stack.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from weldnn.jit.dots import dot_product
from weldnn.jit.kernel import Kernel
from weldnn.jit.types import F32, I8, I32, U8, Type
from weldnn.jit.values import Index, Value, as_value, constant, intrinsic
from weldnn.jit.views import View

ROWS, ROW_BYTES = 16, 64
_REGISTERS, _WORDS = 8, ROW_BYTES // 4
_PRODUCTS = {"bfloat": "tdpbf16ps", "uint": "tdpbusd", "int": "tdpbssd"}


class MatrixRegisters:
    """AMX's tile registers, by number. A `pitch` is the distance between rows, in elements."""

    def zero(self, register: int) -> None:
        intrinsic("llvm.x86.tilezero", None, *_register_numbers(register))

    def load(self, register: int, rows: View, pitch: Index) -> None:
        intrinsic(
            "llvm.x86.tileloadd64",
            None,
            *_register_numbers(register),
            *_address_and_pitch(rows, pitch),
        )

    def store(self, register: int, rows: View, pitch: Index) -> None:
        intrinsic(
            "llvm.x86.tilestored64",
            None,
            *_register_numbers(register),
            *_address_and_pitch(rows, pitch),
        )

    def multiply(self, sums: int, inputs: int, weights: int, types: tuple[Type, Type]) -> None:
        """`sums[p] += Σ dot(inputs[p][i], weights[i])`, over the 16 words `i` of a row."""
        intrinsic(
            f"llvm.x86.{_PRODUCTS[types[0].kind]}", None, *_register_numbers(sums, inputs, weights)
        )


class _Imitated(MatrixRegisters):
    """The same operations on a stack array, so that AMX's kernels run on any processor."""

    def __init__(self, k: Kernel) -> None:
        self._k, self._words = k, k.local(_REGISTERS, ROWS, _WORDS, element=I32)

    def zero(self, register: int) -> None:
        for row in self._k.loop(ROWS):
            self._words[register, row].store(constant(0, I32.times(_WORDS)))

    def load(self, register: int, rows: View, pitch: Index) -> None:
        for row in self._k.loop(ROWS):
            self._words[register, row].store(rows.shifted(row * pitch).of(I32).load(lanes=_WORDS))

    def store(self, register: int, rows: View, pitch: Index) -> None:
        for row in self._k.loop(ROWS):
            rows.shifted(row * pitch).of(I32).store(self._words[register, row].load(lanes=_WORDS))

    def multiply(self, sums: int, inputs: int, weights: int, types: tuple[Type, Type]) -> None:
        for row in self._k.loop(ROWS):
            place = self._words[sums, row].of(F32 if types[0].is_half else I32)
            total = self._k.var(place.load(lanes=_WORDS))
            for word in self._k.loop(_WORDS):
                x = self._words[inputs, row, word].broadcast(lanes=_WORDS).bits_as(types[0])
                w = self._words[weights, word].load(lanes=_WORDS).bits_as(types[1])
                total.value = dot_product(x, w, total.value, feature="")
            place.store(total.value)


@contextmanager
def matrix_registers(k: Kernel, feature: str) -> Iterator[MatrixRegisters]:
    """Configure the registers, and release them at the end so that thread switches skip them."""
    if feature not in k.target.features:
        yield _Imitated(k)
        return
    palette, widths, heights = [1], [ROW_BYTES, 0] * _REGISTERS, [ROWS] * _REGISTERS
    layout = [*palette, *[0] * 15, *widths, *[0] * 16, *heights, *[0] * 8]
    configuration = k.local(len(layout), element=U8)
    configuration.store(constant(layout, U8))
    intrinsic("llvm.x86.ldtilecfg", None, configuration.pointer)
    yield MatrixRegisters()
    intrinsic("llvm.x86.tilerelease", None)


def _register_numbers(*registers: int) -> list[Value]:
    return [constant(register, I8) for register in registers]


def _address_and_pitch(rows: View, pitch: Index) -> tuple[Value, Value]:
    return rows.pointer, as_value(pitch * rows.element.nbytes)
