"""Uniform random numbers by SplitMix64: each is a hash of a key and its position."""

from collections.abc import Callable
from typing import Any

from weldnn.core.integers import ceil_div
from weldnn.jit import U64, Kernel, Value, View, constant, minimum
from weldnn.jit.functions import precision_of
from weldnn.jit.system import atomic_add
from weldnn.runtime import Region, Step, kernel, temporary

STRIDE = 0x9E3779B97F4A7C15
_RUN = 4096  # numbers in a work item


def mixed(x: Any, word: Callable[[int], Any]) -> Any:
    """SplitMix64's hash of uint64, in NumPy or in a kernel. `word` makes a constant for either."""
    x = (x ^ x >> 30) * word(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * word(0x94D049BB133111EB)
    return x ^ x >> 31


@kernel
def take_key(k: Kernel, counter: View, key: View) -> None:
    """Advance the counter, and store the hash of its old value in `key`."""
    key.store(mixed(atomic_add(counter, 1).to(U64), _word))


@kernel
def draw_uniform(k: Kernel, key: View, dst: View) -> None:
    """Fill `dst` with numbers in [0, 1)."""
    integer, places, *_ = precision_of(k.zeros(dst.element))
    for (run,) in k.work((dst.shape[0] + _RUN - 1) // _RUN):
        first = run * _RUN
        for i, count in k.vectors(minimum(dst.shape[0] - first, _RUN)):
            start = key.scalar() + (first + i).to(U64) * _word(STRIDE)
            bits = mixed(constant(range(k.lanes), U64) * _word(STRIDE) + start, _word)
            fraction = (bits >> 63 - places).to(integer).to(dst.element) * 2.0 ** -(places + 1)
            dst[first + i].store(fraction, count)


def _word(number: int) -> Value:
    return constant(number, U64)


def uniform_steps(counter: Region, dst: Region) -> list[Step]:
    """The steps that fill the dense vector `dst`. Each run advances the counter."""
    key = temporary((1,), counter.dtype)
    return [take_key(counter, key), draw_uniform(key, dst).over(ceil_div(dst.size, _RUN))]
