"""Instructions for quantized numbers, each with a portable fallback that gives the same result."""

from collections.abc import Sequence

from weldnn.jit.functions import ROUNDER
from weldnn.jit.listing import current
from weldnn.jit.types import I16, I32, Type
from weldnn.jit.values import Value, constant, intrinsic, maximum, minimum, select
from weldnn.jit.vectors import concatenate, per_register
from weldnn.jit.views import View

_PSHUFB = {256: "avx2.pshuf.b", 512: "avx512.pshuf.b.512"}


def look_up(table: View, indices: Value) -> Value:
    """`table[indices]` for a table of 256 bytes, by byte shuffles over 16 entries at a time."""
    target, lanes = current().target, indices.type.lanes
    if target.is_x86 and target.register_bits == 128:  # SSE2 has no such shuffle
        return table.gather(indices.to(I32))
    found = constant(0, indices.type)
    for first in range(0, 256, 16):
        found |= per_register(
            _shuffle_bytes, table[first].broadcast(16, lanes=lanes), indices - first
        )
    return found


def _shuffle_bytes(sixteen: Value, indices: Value) -> Value:
    """`sixteen[indices]`, or zero where an index is 16 or more."""
    if not current().target.is_x86:
        return intrinsic("llvm.aarch64.neon.tbl1.v16i8", indices.type, sixteen, indices)
    marked = indices.apply("uadd.sat", constant(128 - 16, indices.type))
    return intrinsic(f"llvm.x86.{_PSHUFB[8 * indices.type.nbytes]}", indices.type, sixteen, marked)


def bounded(x: Value, low: Value, high: Value) -> Value:
    """Clamp `x`. Unlike with `clamp`, NaN becomes `low`."""
    raised = select(x > low, x, low)
    return select(raised < high, raised, high)


def rounded(x: Value) -> Value:
    """To the nearest whole number, and ties to even, for floats under 2**22."""
    target = current().target
    has_instruction = target.register_bits > 128 or not target.is_x86
    return x.apply("roundeven") if has_instruction else x + ROUNDER - ROUNDER


def nearest(x: Value, element: Type) -> Value:
    """`rounded(x)` as integers of at most 16 bits, which wrap."""
    return (x + ROUNDER).bits_as(I32).to(element)


def nearest_words(vectors: Sequence[Value], low: Value, high: Value) -> Value:
    """`nearest(bounded(x))` of one or two vectors, concatenated into one vector of int16."""
    target, vector = current().target, concatenate(vectors)
    if not target.is_x86:
        return nearest(bounded(vector, low, high), I16)
    # A value too low to convert becomes the lowest int32, and narrowing to int16 saturates.
    wholes = per_register(_cvtps2dq, minimum(vector, high))
    words = minimum(maximum(wholes, -(2**15)), 2**15 - 1).to(I16)
    return words.apply("smax", nearest(low, I16).splat(words.type.lanes))


def _cvtps2dq(x: Value) -> Value:
    whole, bits = I32.times(x.type.lanes), 8 * x.type.nbytes
    if bits < 512:
        return intrinsic(
            f"llvm.x86.{'sse2.cvtps2dq' if bits == 128 else 'avx.cvt.ps2dq.256'}", whole, x
        )
    unmasked, current_rounding = (constant(0, whole), constant(-1, I16)), constant(4, I32)
    return intrinsic("llvm.x86.avx512.mask.cvtps2dq.512", whole, x, *unmasked, current_rounding)
