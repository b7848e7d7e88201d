"""The table in which native handlers find routines by key.

A framework's compiled code holds only keys. If it outlives its routines, or is loaded by another
process, it thus gets an error, and follows no stale address.
"""

import atexit
import ctypes
import weakref
from functools import cache
from threading import RLock

import numpy as np

from weldnn.core.errors import WeldnnError
from weldnn.core.system import system
from weldnn.framework.native.words import CONDITION, ENTRIES, ENTRY, MUTEX, PAIRS
from weldnn.runtime.loading import native_entry
from weldnn.runtime.memory import Pages
from weldnn.runtime.pool import Workers

MOST_ROUTINES = 2**16


class Registry:
    def __init__(self) -> None:
        pages = Pages(8 * (PAIRS + 2 * MOST_ROUTINES))
        self.address, self._words = pages.address, pages.new_array().view(np.int64)
        self._words[ENTRY] = ctypes.cast(native_entry(), ctypes.c_void_p).value  # type: ignore[arg-type, assignment]
        system.prepare_waiting(self.address + 8 * MUTEX, self.address + 8 * CONDITION)
        self._free, self._lock = list[int](), RLock()
        self._teams: dict[int, Workers] = {}
        atexit.register(self._close)

    def add(self, key: int, address: int, owner: object) -> None:
        """List the routine at this address, for as long as `owner` lives."""
        with self._lock:
            used = int(self._words[ENTRIES])
            if used == MOST_ROUTINES and not self._free:
                raise WeldnnError(f"a process can hold {MOST_ROUTINES} compiled calls at most")
            pair = self._free.pop() if self._free else PAIRS + 2 * used
            self._words[pair + 1] = address
            self._words[pair] = key
            self._words[ENTRIES] = max(used, (pair - PAIRS) // 2 + 1)
        weakref.finalize(owner, self._remove, pair)

    def team(self, threads: int) -> Workers:
        """Compiled code cannot follow a change of the pool, so routines have teams of their own."""
        with self._lock:
            if threads not in self._teams:
                self._teams[threads] = Workers(threads)
                self._teams[threads].start()
            return self._teams[threads]

    def _remove(self, pair: int) -> None:
        self._words[pair] = 0
        self._free.append(pair)

    def _close(self) -> None:
        """A framework may still be running a step, whose code and memory are about to be freed."""
        mutex, calls = ctypes.c_void_p(self.address + 8 * MUTEX), system.calls
        system.libc[calls.mutex_lock.name](mutex)
        self._words[ENTRIES] = 0
        system.libc[calls.mutex_unlock.name](mutex)
        for team in self._teams.values():
            team.stop()


registry = cache(Registry)
