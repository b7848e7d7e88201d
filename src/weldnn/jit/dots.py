"""Dot-product instructions for 8-bit and 16-bit operands, each with a portable fallback.

The fallback gives the same integers. Its floats may differ in their last bit.
"""

from weldnn.jit.listing import current
from weldnn.jit.types import F32, I32, LLVM_BF16, U32, Type
from weldnn.jit.values import Value, fma, intrinsic
from weldnn.jit.vectors import per_register

_PMADDWD = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}


def dot_product(x: Value, w: Value, sums: Value, *, feature: str) -> Value:
    """Add to each 32-bit lane of `sums` the products of the `x` and `w` elements in that lane.

    Nothing saturates. The instruction of `feature` is used if the target has it.
    """
    if feature in current().target.native_features and feature in _INSTRUCTIONS:
        return per_register(_INSTRUCTIONS[feature], x, w, sums)
    if x.type.lanes == sums.type.lanes:
        return fma(x, w, sums) if sums.type.is_float else sums + x.to(I32) * w.to(I32)
    for shift in range(0, 32, x.type.bits):
        a, b = _field(x, shift), _field(w, shift)
        sums = fma(a, b, sums) if sums.type.is_float else sums + a * b
    return sums


def _field(vector: Value, shift: int) -> Value:
    """From each 32-bit lane, the element that starts `shift` bits from the top, widened."""
    if vector.type.is_half:
        return (vector.bits_as(U32) << shift & 0xFFFF0000).bits_as(F32)
    words = vector.bits_as(Type(vector.type.kind, 32))
    return (words << shift >> 32 - vector.type.bits).to(I32)


def _vnni(x: Value, w: Value, sums: Value) -> Value:
    name = "vpdpbusd" if x.type.bits == 8 else "vpdpwssd"
    return intrinsic(f"llvm.x86.avx512.{name}.{8 * sums.type.nbytes}", sums.type, sums, x, w)


def _pmaddwd(x: Value, w: Value, sums: Value) -> Value:
    return sums + intrinsic(f"llvm.x86.{_PMADDWD[8 * sums.type.nbytes]}", sums.type, x, w)


def _sdot(x: Value, w: Value, sums: Value) -> Value:
    return intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, w, x)


def _vdpbf16ps(x: Value, w: Value, sums: Value) -> Value:
    pairs = w.bits_as(LLVM_BF16), x.bits_as(LLVM_BF16)
    return intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *pairs)


def _bfdot(x: Value, w: Value, sums: Value) -> Value:
    pairs = w.bits_as(LLVM_BF16), x.bits_as(LLVM_BF16)
    return intrinsic("llvm.aarch64.neon.bfdot.v4f32.v8bf16", sums.type, sums, *pairs)


_INSTRUCTIONS = {
    "avx512vnni": _vnni,
    "avxvnni": _vnni,
    "sse2": _pmaddwd,
    "dotprod": _sdot,
    "avx512bf16": _vdpbf16ps,
    "bf16": _bfdot,
}
