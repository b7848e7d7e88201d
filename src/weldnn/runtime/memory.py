"""Aligned memory on huge pages, kept for reuse because fresh pages cost more than most kernels."""

import ctypes
import math
import mmap
import os
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from weldnn.core.arrays import Array
from weldnn.core.integers import round_up
from weldnn.core.target import CACHE_LINE

HUGE_PAGE = 2 * 2**20
IDLE_BYTES_LIMIT = 2 * 2**30
_SMALL_BYTES = 64 * 2**10  # below this the C allocator reuses memory well enough
_SLACK = 1.5


def address_of(array: Array) -> int:
    try:
        # Several times quicker, but only for writeable, contiguous arrays.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return array.ctypes.data


class Block:
    """Pages of this process's own, which a forked child does not share."""

    def __init__(self, nbytes: int) -> None:
        alignment = HUGE_PAGE if nbytes >= HUGE_PAGE // 2 else mmap.PAGESIZE
        self.nbytes = round_up(nbytes, alignment)
        try:
            self._pages = mmap.mmap(-1, self.nbytes + alignment, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {nbytes:,} bytes") from error
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        self.address = round_up(start, alignment)
        if alignment == HUGE_PAGE:
            with suppress(AttributeError, OSError):  # a system without huge pages is only slower
                self._pages.madvise(mmap.MADV_HUGEPAGE)


class _Recycler:
    """Keeps idle blocks while all blocks together stay near the most that was ever in use."""

    def __init__(self) -> None:
        self._idle: list[Block] = []
        self._returned: deque[Block] = deque()
        self._in_use = self._peak = self._idle_bytes = 0
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> Block:
        with self._lock:
            self._collect()
            largest = max(nbytes * _SLACK, round_up(nbytes, HUGE_PAGE) * (nbytes >= HUGE_PAGE // 2))
            fitting = [b for b in reversed(self._idle) if nbytes <= b.nbytes <= largest]
            if fitting:
                block = min(fitting, key=lambda b: b.nbytes)
                self._idle.remove(block)
                self._idle_bytes -= block.nbytes
            else:
                block = Block(nbytes)
            self._in_use += block.nbytes
            self._peak = max(self._peak, self._in_use)
            self._trim()
            return block

    def give_back(self, block: Block) -> None:
        # The garbage collector may get here while this very thread holds the lock.
        self._returned.append(block)
        if self._lock.acquire(blocking=False):
            try:
                self._collect()
                self._trim()
            finally:
                self._lock.release()

    def _collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            self._idle.append(block)
            self._in_use -= block.nbytes
            self._idle_bytes += block.nbytes

    def _trim(self) -> None:
        allowed = min(IDLE_BYTES_LIMIT, self._peak * _SLACK + 4 * HUGE_PAGE - self._in_use)
        while self._idle and self._idle_bytes > allowed:
            self._idle_bytes -= self._idle.pop(0).nbytes


_recycler = _Recycler()
os.register_at_fork(after_in_child=_recycler.renew_lock)


class Lease:
    """The use of a recycled block, until nothing refers to this object any more."""

    block: Block | None = None

    def __init__(self, nbytes: int) -> None:
        self.block = _recycler.take(max(nbytes, _SMALL_BYTES))
        self.address = self.block.address

    def __del__(self, recycler: _Recycler = _recycler) -> None:
        if self.block:
            recycler.give_back(self.block)


class _Exposed:
    """Shows memory to NumPy, and keeps its owner alive for as long as any view of it."""

    def __init__(self, owner: object, address: int, shape: Sequence[int], dtype: DTypeLike) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": tuple(shape),
            "typestr": np.dtype(dtype).str,
            "version": 3,
        }


def empty(shape: Sequence[int], dtype: DTypeLike = np.float32) -> Array:
    """Like `np.empty`. A large array is page-aligned, and its memory is reused once it dies."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes < _SMALL_BYTES:
        return np.empty(shape, dtype)
    lease = Lease(nbytes)
    return np.asarray(_Exposed(lease, lease.address, shape, dtype))


class Slabs:
    """Lays long-lived arrays end to end, so that small ones share huge pages too."""

    def __init__(self) -> None:
        self._block: Block | None = None
        self._used = self._total = 0

    def empty(self, shape: Sequence[int]) -> Array:
        nbytes = round_up(max(math.prod(shape), 1) * 4, CACHE_LINE)
        if self._block is None or self._used + nbytes > self._block.nbytes:
            # Doubling keeps a lone layer small; pages that stay untouched cost nothing.
            self._block, self._used = Block(max(nbytes, 2 * self._total)), 0
        address = self._block.address + self._used
        self._used += nbytes
        self._total += nbytes
        return np.asarray(_Exposed(self._block, address, shape, np.float32))
