"""The state of a random generator."""

import os
import struct
from weakref import WeakSet

import numpy as np

from weldnn.core.system import system


class Stream:
    """One node's random generator: a counter of its runs, which all its plans share."""

    def __init__(self, seed: float | None = None) -> None:
        self.counter, self.is_seeded = np.zeros(1, np.uint64), seed is not None
        if seed is None:
            self.reseed()
            _unseeded.add(self)
        else:
            self.counter[:] = struct.unpack("Q", struct.pack("d", seed))

    def reseed(self) -> None:
        self.counter[0] = int.from_bytes(os.urandom(8))


_unseeded: WeakSet[Stream] = WeakSet()


def _reseed_all() -> None:
    for stream in _unseeded:
        stream.reseed()


system.register_at_fork(after_in_child=_reseed_all)
