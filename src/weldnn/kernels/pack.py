"""Lays weights out in the order that the tiles read them."""

from collections.abc import Callable
from functools import reduce
from operator import mul

from weldnn.jit import Index, Kernel, Value, View, minimum
from weldnn.jit.vectors import from_scalars
from weldnn.runtime import kernel


def across_outputs(
    k: Kernel, weight: View, gain: View | None, first: Index
) -> Callable[..., Value]:
    """A reader of `weight[first : first + lanes, *index] * gain`.

    Lanes past the last output channel repeat it. Their results are never stored.
    """
    outputs = [minimum(first + lane, weight.shape[0] - 1) for lane in range(k.lanes)]
    factors = gain and from_scalars([gain[output].scalar() for output in outputs])

    def read(*index: Index) -> Value:
        vector = from_scalars([weight[output][index].scalar() for output in outputs])
        return vector if factors is None else vector * factors

    return read


@kernel
def pack_weights(k: Kernel, weight: View, gain: View | None, packed: View, step: Value) -> None:
    """An item is one panel. Panels start `step` output channels apart.

    weight: [group, output, *reduction]
    gain:   [group, output]
    packed: [group, panel, *reduction, width]
    """
    groups, panels, *outer, inner, width = packed.shape
    for group, panel in k.work(groups, panels):
        for v in k.loop(0, width, k.lanes):
            read = across_outputs(k, weight[group], gain and gain[group], panel * step + v)
            for index in k.grid(outer, 0, reduce(mul, outer)):
                for i in k.loop(inner):
                    packed[group, panel, *index, i, v].store(read(*index, i))
