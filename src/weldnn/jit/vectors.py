"""Operations that move data between the lanes of vectors."""

from collections.abc import Callable, Sequence
from functools import partial

from weldnn.jit.listing import current
from weldnn.jit.types import BOOL, I32, I64, Type
from weldnn.jit.values import Index, Value, as_value, compute, constant, select

_HALF_LANES = 4  # x86 shuffles are cheap within 128 bits


def shuffle(a: Value, lanes: Sequence[int], b: Value | None = None) -> Value:
    """Pick lanes from `a` followed by `b`. Without `b`, lanes past the end of `a` are zero."""
    if b is None:
        b = constant(0, a.type)
    if len(lanes) == 1:
        return (a if lanes[0] < a.type.lanes else b).lane(lanes[0] % a.type.lanes)
    return compute(a.type.times(len(lanes)), f"shufflevector {a}, {b}, {constant(lanes, I32)}")


def concatenate(vectors: Sequence[Value]) -> Value:
    """Join vectors end to end. Their count must be a power of two."""
    while len(vectors) > 1:
        lanes = range(2 * vectors[0].type.lanes)
        vectors = [shuffle(a, lanes, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def per_register(instruction: Callable[..., Value], *vectors: Value) -> Value:
    """Apply a target's intrinsic to each register of wide vectors, which LLVM does not split."""
    parts = 8 * vectors[0].type.nbytes // current().target.register_bits
    if parts == 1:
        return instruction(*vectors)

    def part(number: int, vector: Value) -> Value:
        lanes = vector.type.lanes // parts
        return shuffle(vector, range(number * lanes, (number + 1) * lanes))

    return concatenate([instruction(*map(partial(part, n), vectors)) for n in range(parts)])


def from_scalars(scalars: Sequence[Value]) -> Value:
    vector = constant(0, scalars[0].type.times(len(scalars)))
    for lane, scalar in enumerate(scalars):
        vector = compute(vector.type, f"insertelement {vector}, {scalar}, i32 {lane}")
    return vector


def first_lanes(count: Index, lanes: int) -> Value:
    """A mask of the first `count` lanes."""
    return constant(range(lanes), I32) < as_value(count).to(I32)


def fill_tail(vector: Value, count: Index, filler: float) -> Value:
    """`vector` with `filler` in the lanes from `count` on."""
    if isinstance(count, int) and count >= vector.type.lanes:
        return vector
    return select(first_lanes(count, vector.type.lanes), vector, filler)


def reduce_lanes(vector: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """Combine all lanes into one scalar, by halves, so always in the same order."""
    while (half := vector.type.lanes // 2) > 0:
        vector = combine(shuffle(vector, range(half)), shuffle(vector, range(half, 2 * half)))
    return vector


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors: each group of four lanes first, then the groups."""
    size, result = len(rows), list(rows)

    def exchange(distance: int, low: list[int], high: list[int]) -> None:
        for i in range(size):
            if not i & distance:
                a, b = result[i], result[i + distance]
                result[i], result[i + distance] = shuffle(a, low, b), shuffle(a, high, b)

    groups = range(0, size, _HALF_LANES)
    low = [g + lane for g in groups for lane in (0, size, 1, size + 1)]
    exchange(1, low, [lane + 2 for lane in low])
    low = [g + lane for g in groups for lane in (0, 1, size, size + 1)]
    exchange(2, low, [lane + 2 for lane in low])
    for g in groups:
        result[g + 1], result[g + 2] = result[g + 2], result[g + 1]
    distance = _HALF_LANES
    while distance < size:
        low = [lane + size - distance if lane & distance else lane for lane in range(size)]
        exchange(distance, low, [lane + distance for lane in low])
        distance *= 2
    return result


def pack_mask(mask: Value) -> Value:
    """A mask as an integer of one bit a lane, lowest lane first, and at least a byte wide."""
    bits = max(mask.type.lanes, 8)
    return mask.bits_as(_integer(mask.type.lanes)).to(_integer(bits))


def any_lane(mask: Value) -> Value:
    return pack_mask(mask).differs(0)


def count_lanes(mask: Value) -> Value:
    """How many lanes of a mask are set."""
    return pack_mask(mask).to(I64).apply("ctpop")


def lowest_bit(bits: Value) -> Value:
    """The position of the lowest bit that is set. There must be one."""
    return bits.apply("cttz", constant(1, BOOL))


def unpack_mask(bits: Value, lanes: int) -> Value:
    """The lowest `lanes` bits of an integer as a mask."""
    return bits.to(_integer(lanes)).bits_as(BOOL)


def _integer(bits: int) -> Type:
    return Type("uint", bits)
