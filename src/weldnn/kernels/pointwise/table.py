"""Any function of a quantized tensor, by a table of its 256 values."""

import math

from weldnn.core.sizes.symbolic import is_open
from weldnn.core.target import Target
from weldnn.jit import U8, Kernel, Value, View
from weldnn.jit.integers import look_up
from weldnn.kernels.pointwise.elementwise import cut_into_blocks, runs_of_blocks
from weldnn.runtime import Region, Step, kernel


@kernel
def map_codes(
    k: Kernel,
    src: View,
    dst: View,
    table: View,
    low: Value,
    block: tuple[Value, Value],
    *,
    rest: int | None,
) -> None:
    """Store `low + table[code & 255]` for each code of `src`."""
    lanes = 4 * k.lanes
    for (source, target), length in runs_of_blocks(k, (src, dst), block):
        for i, count in k.vectors(length, lanes, rest=rest):
            found = look_up(table, source[i].load(count, lanes=lanes).to(U8))
            target[i].store(found.to(dst.element) + low.to(dst.element), count)


def table_steps(
    src: Region, dst: Region, table: Region, low: int, target: Target, rounds: int = 1
) -> list[Step]:
    """The steps of a table look-up. Both tensors have stride 1 along the same axis."""
    (dst, src), block, items = cut_into_blocks(dst, [src], rounds)
    rest = None if is_open(dst.shape[-1]) else dst.shape[-1] % (4 * target.lanes)
    step = map_codes(src, dst, table, low, block, rest=rest)
    return [step.over(items, cycles=10 + math.prod(block) / 2)]
