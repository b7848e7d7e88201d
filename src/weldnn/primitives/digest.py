"""Cuts the digests of several tensors into work items."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

import numpy as np

from weldnn.core.integers import ceil_div
from weldnn.kernels.digest import digest_blocks
from weldnn.runtime import Region, Step, constant, external

_BLOCK = 2048  # elements; so many keys stay in L1


def digest_steps(tensors: Sequence[Region]) -> tuple[list[Step], Region]:
    """The steps, and the external that they fill. Tensors are dense, in any order of axes."""
    bounds = [*accumulate((ceil_div(tensor.size, _BLOCK) for tensor in tensors), initial=0)]
    digests = external([bounds[-1]], np.int64)
    steps = []
    for tensor, (start, stop) in zip(tensors, pairwise(bounds), strict=True):
        step = digest_blocks(tensor.restrided([tensor.size], [1]), _keys(), digests[start:stop])
        steps.append(step.over(stop - start, cycles=_BLOCK / 4))
    return steps, digests


@cache
def _keys() -> Region:
    return constant(np.random.default_rng(0).integers(-(2**31), 2**31, _BLOCK, np.int32))
