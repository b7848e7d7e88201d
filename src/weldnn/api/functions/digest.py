"""A digest of an array, which tells whether it has changed between two passes."""

import hashlib

import numpy as np

from weldnn.api.cache import cached
from weldnn.core.arrays import Array
from weldnn.kernels.reduce.digest import digest_count, digest_steps
from weldnn.runtime import Program, external

DIGEST_BYTES = 8


def digest_of(array: Array) -> bytes:
    """The digest of a float32 array's bits. A dense array is read once, as it lies in memory."""
    words = array.ravel("K")
    digests = np.empty(digest_count(words.size), np.int64)
    if words.size:
        cached(("digest", words.size), lambda: _plan(words.size)).run(words, digests)
    return hashlib.blake2b(digests.data, digest_size=DIGEST_BYTES).digest()


def _plan(size: int) -> Program:
    words = external([size])
    steps, digests = digest_steps([words])
    return Program(steps, [words, digests])
