"""A digest of an array, which tells whether it has changed between two passes."""

import hashlib

import numpy as np

from weldnn.api.calls import Call, Given, prepare_call
from weldnn.core.arrays import Array
from weldnn.kernels.reduce.digest import digest_steps
from weldnn.runtime import Program, external

DIGEST_BYTES = 8


def digests_of(array: Array) -> bytes:
    """A digest for each block of a float32 array. A dense one is read once, as it lies."""
    given = {"words": array.ravel("K")}
    program, addresses = prepare_call(_plan, given, ())
    program.run_at(addresses)
    return given["digests"].tobytes()


def digest_of(array: Array) -> bytes:
    return hashlib.blake2b(digests_of(array), digest_size=DIGEST_BYTES).digest()


def _plan(given: Given) -> Call:
    words = external(given["words"].shape)
    steps, digests = digest_steps([words])
    program = Program(steps if words.size else [], [words, digests])
    return Call(program, {"digests": np.empty(digests.shape, np.int64)})
