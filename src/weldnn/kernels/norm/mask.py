"""The mask that a fused activation saves for its gradient: a bit for each element of slope 1."""

from typing import Generic, NamedTuple, TypeVar

from weldnn.core.activation import Activation
from weldnn.core.norm import passing_range
from weldnn.jit import (
    I64,
    U8,
    Kernel,
    Type,
    Value,
    View,
    constant,
    minimum,
    pack_mask,
    select,
    unpack_mask,
)
from weldnn.kernels.norm.walk import VectorSite
from weldnn.runtime import kernel

_Memory = TypeVar("_Memory")


class Mask(NamedTuple, Generic[_Memory]):
    """Bytes, with the first column in the lowest bit."""

    body: _Memory
    """[group, row, column // 8]"""
    tails: _Memory
    """[group, row]: the last columns of each row, where they do not fill a byte."""


def write_mask(mask: Mask[View], site: VectorSite, x: Value, activation: Activation) -> None:
    """Store the bits for the activation's input `x`. A NaN's bit is set, so its gradient passes."""
    low, high = passing_range(activation)
    blocked = (x <= low) if high is None else (x <= low) | (x >= high)
    bits = pack_mask(~blocked)
    if site.used == site.width:
        _bytes(mask, site)[0].of(bits.type).store(bits)
    else:
        for i, byte in enumerate(_bytes(mask, site)):
            byte.store((bits >> 8 * i).to(U8))


def gate(mask: Mask[View], site: VectorSite, dy: Value, activation: Activation) -> Value:
    """The gradient of the activation's input."""
    first, *others = _bytes(mask, site)
    word = Type("uint", site.width)
    if site.used == site.width:
        bits = first.of(word).scalar()
    else:
        bits = first.scalar().to(word)
        for i, byte in enumerate(others, 1):
            bits |= byte.scalar().to(word) << 8 * i
    otherwise = dy * activation.parameters[0] if activation.name == "leaky_relu" else 0.0
    return select(unpack_mask(bits, site.width), dy, otherwise)


def _bytes(mask: Mask[View], site: VectorSite) -> list[View]:
    first = mask.body[site.group, site.row, site.column >> 3 :]
    whole = [first[i] for i in range(site.used // 8)]
    return [*whole, mask.tails[site.group, site.row]] if site.used % 8 else whole


@kernel
def move_tails(k: Kernel, tails: View, packed: View, bits: int, *, packs: bool) -> None:
    """Pack tails of `bits` bits each end to end, or unpack them. An item is eight tails."""
    ends = [(tails, 8, bits), (packed, bits, 8)]
    (src, src_step, src_bits), (dst, dst_step, dst_bits) = ends if packs else ends[::-1]
    for item in k.loop(k.begin, k.end):
        word, first = k.var(0), item * src_step
        for i in k.loop(minimum(src.shape[0] - first, src_step)):
            field = src[first + i].scalar().to(I64) & ((constant(1) << src_bits) - 1)
            word.value |= field << i * src_bits
        first = item * dst_step
        for i in k.loop(minimum(dst.shape[0] - first, dst_step)):
            dst[first + i].store((word.value >> i * dst_bits).to(U8))
