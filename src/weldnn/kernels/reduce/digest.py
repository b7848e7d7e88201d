"""Digests that detect, in one pass over memory, whether it has changed."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

import numpy as np

from weldnn.core.integers import ceil_div
from weldnn.jit import I32, I64, Kernel, View, minimum, reduce_lanes
from weldnn.runtime import Region, Step, constant, external, kernel

_HALF = 32
_AHEAD = 2048  # elements


@kernel
def digest_blocks(k: Kernel, words: View, keys: View, digests: View) -> None:
    """An item is a block as long as `keys`. Its digest is UMAC's NH hash of its bits.

    With random keys, two different blocks have the same digest once in 2^32 times at most.
    """
    length = keys.shape[0]
    for (block,) in k.work(digests.shape[0]):
        run = words[block * length :]
        total = k.var(k.zeros(I32).bits_as(I64))
        for i, count in k.vectors(minimum(run.shape[0], length)):
            pairs = (run[i].load(count).widened().bits_as(I32) + keys[i].load()).bits_as(I64)
            run[i + _AHEAD].prefetch(level=2)
            total.value += (pairs & 2**_HALF - 1) * (pairs >> _HALF & 2**_HALF - 1)
        digests[block].store(reduce_lanes(total.value))


_BLOCK = 2048  # elements, whose keys fit L1


def digest_count(size: int) -> int:
    """How many digests a tensor of this many elements has."""
    return ceil_div(size, _BLOCK)


def digest_steps(tensors: Sequence[Region]) -> tuple[list[Step], Region]:
    """The steps, and the external that they fill. Tensors are dense, in any order of axes."""
    bounds = [*accumulate((digest_count(tensor.size) for tensor in tensors), initial=0)]
    digests = external([bounds[-1]], np.int64)
    steps = []
    for tensor, (start, stop) in zip(tensors, pairwise(bounds), strict=True):
        step = digest_blocks(tensor.restrided([tensor.size], [1]), _keys(), digests[start:stop])
        steps.append(step.over(stop - start, cycles=_BLOCK / 4))
    return steps, digests


@cache
def _keys() -> Region:
    return constant(np.random.default_rng(0).integers(-(2**31), 2**31, _BLOCK, np.int32))
