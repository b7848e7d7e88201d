"""Helpers for lane numbers and masks."""

from collections.abc import Iterator

from weldnn.jit import I64, Index, Kernel, Value, constant, pack_mask
from weldnn.jit.types import BOOL
from weldnn.jit.vectors import first_lanes


def lane_numbers(k: Kernel) -> Value:
    return constant(range(k.lanes), I64)


def among_first(mask: Value, count: Index) -> Value:
    if isinstance(count, int) and count >= mask.type.lanes:
        return mask
    return mask & first_lanes(count, mask.type.lanes)


def true_lanes(k: Kernel, mask: Value) -> Iterator[Value]:
    """Loop over the set lanes' numbers. AVX2 has no compressing store, and Zen 4's is microcode."""
    bits = k.var(pack_mask(mask).to(I64))
    with k.when(bits.value.differs(0)), k.repeat() as leave_if:
        yield bits.value.apply("cttz", constant(1, BOOL))
        bits.value &= bits.value - 1
        leave_if(bits.value.equals(0))
