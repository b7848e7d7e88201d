"""Digests that tell, in one reading, whether memory has changed."""

from weldnn.jit import I32, I64, Kernel, View, minimum, reduce_lanes
from weldnn.runtime import kernel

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
            pairs = (run[i].load(count).bits_as(I32) + keys[i].load()).bits_as(I64)
            run[i + _AHEAD].prefetch(level=2)
            total.value += (pairs & 2**_HALF - 1) * (pairs >> _HALF & 2**_HALF - 1)
        digests[block].store(reduce_lanes(total.value))
