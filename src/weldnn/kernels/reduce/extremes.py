"""The least and the greatest element in one pass, which dynamic quantization needs."""

from weldnn.core.dtype import FLOAT32
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import known
from weldnn.jit import F32, Kernel, Value, View, constant, minimum, reduce_lanes
from weldnn.jit.functions import larger
from weldnn.kernels.common.windows import VECTORS
from weldnn.runtime import Region, Step, kernel, temporary
from weldnn.runtime.regions import viewed

_PART = 8192  # elements in an item


@kernel
def find_extremes(k: Kernel, src: View, dst: View, length: Value) -> None:
    """An item is `length` elements. Zero counts among them, and only the greatest keeps NaN.

    dst: [item, 2]
    """
    for (part,) in k.work(dst.shape[0]):
        own = src[part * length : minimum((part + 1) * length, src.shape[0])]
        low, high = (k.var(constant(0, F32.times(VECTORS * k.lanes))) for _ in range(2))
        for start, count in k.vectors(own.shape[0], VECTORS * k.lanes):
            x = own[start].load(count, lanes=VECTORS * k.lanes)
            low.value, high.value = minimum(low.value, x), larger(high.value, x)
        dst[part, 0].store(reduce_lanes(low.value, minimum))
        dst[part, 1].store(reduce_lanes(high.value, larger))


def extremes_steps(src: Region, dst: Region) -> list[Step]:
    """`src` is a dense vector that is not empty, and `dst` has two elements."""
    parts, result = ceil_div(src.size, _PART), dst.new_axis(0)
    if known(parts) == 1:
        return [find_extremes(src, result, _PART)]
    found = temporary((parts, 2), FLOAT32)
    first = find_extremes(src, found, _PART).over(parts, cycles=_PART / 4)
    return [first, find_extremes(viewed(found, 2 * parts), result, 2 * parts)]
