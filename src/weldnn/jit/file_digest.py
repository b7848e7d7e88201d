"""A digest of a model's file, for the keys of its saved plans, at the speed of reading memory.

SHA-256 would take up to half of a warm start. This is UMAC's NH hash of each block, twice, and
BLAKE2 of the results. NH's keys are random, and stay in the user's disk cache. So two files that
differ, even by design, have the same digest once in 2^64 times at most.
"""

from __future__ import annotations

import ctypes
import os
from _blake2 import blake2b
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from weldnn.jit import disk_cache
from weldnn.jit.compiler import load_routine

if TYPE_CHECKING:
    from weldnn.jit import Kernel, Value

_BLOCK_BYTES = 8192
_BLOCKS_AT_ONCE = 512
_PASSES = 2
_LANES = 8


def file_digest(contents: Any, release: Callable[[], None] = lambda: None) -> str:
    """The digest of a buffer of bytes. It is the same in all processes that share a disk cache.

    `release` is called after each few megabytes, so that a mapped file is never resident at once.
    """
    data, keys = np.frombuffer(contents, np.uint8), _keys()
    blocks = data.size // _BLOCK_BYTES
    sums = np.empty((blocks, _PASSES), np.uint64)
    if blocks:
        native = load_routine(__name__, "hash_blocks").function(None, *[ctypes.c_void_p] * 4)
        for first in range(0, blocks, _BLOCKS_AT_ONCE):
            part = sums[first : first + _BLOCKS_AT_ONCE]
            native(data.ctypes.data + first * _BLOCK_BYTES, len(part), keys, part.ctypes.data)
            release()
    rest = data[blocks * _BLOCK_BYTES :].tobytes()
    return f"{data.size}:{blake2b(keys + sums.tobytes() + rest).hexdigest()}"


def _keys() -> bytes:
    entry = disk_cache.key_for("the keys of file digests")
    if (keys := disk_cache.read(entry)) is None:
        disk_cache.write(entry, keys := os.urandom(_PASSES * _BLOCK_BYTES))
    return keys


def hash_blocks(k: Kernel, data: Value, blocks: Value, keys: Value, sums: Value) -> None:
    from weldnn.jit import I32, I64, View, constant, reduce_lanes  # only to compile this

    length = _BLOCK_BYTES // 4
    for block in k.loop(blocks):
        words = View.at(data + block * _BLOCK_BYTES, I32)
        totals = [k.var(constant(0, I64.times(_LANES // 2))) for _ in range(_PASSES)]
        for i in k.loop(0, length, _LANES):
            for number, total in enumerate(totals):
                key = View.at(keys, I32)[number * length + i].load(lanes=_LANES)
                pairs = (words[i].load(lanes=_LANES) + key).bits_as(I64)
                total.value += (pairs & 2**32 - 1) * (pairs >> 32 & 2**32 - 1)
        for number, total in enumerate(totals):
            View.at(sums, I64)[block * _PASSES + number].store(reduce_lanes(total.value))
