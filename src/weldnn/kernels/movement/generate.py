"""Kernels without an input tensor, which store given numbers or count up."""

from weldnn.core.integers import ceil_div
from weldnn.jit import I64, Kernel, Value, View, constant, minimum
from weldnn.runtime import Region, Step, kernel

_RUN = 4096


@kernel
def store_numbers(k: Kernel, dst: View, numbers: tuple[Value, ...]) -> None:
    for position, number in enumerate(numbers):
        dst[position].store(number.to(dst.element))


@kernel
def count_up(k: Kernel, dst: View) -> None:
    """An item is a run of positions."""
    for (piece,) in k.work((dst.shape[0] + _RUN - 1) // _RUN):
        first = piece * _RUN
        for i, count in k.vectors(minimum(dst.shape[0] - first, _RUN)):
            dst[first + i].store(constant(range(k.lanes), I64) + first + i, count)


def iota_step(dst: Region) -> Step:
    return count_up(dst).over(ceil_div(dst.size, _RUN), cycles=_RUN / 4)
