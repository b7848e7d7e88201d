"""Runs programs on the threads of another library's OpenMP runtime, in place of the pool's.

Those threads spin for milliseconds after each of that library's operations, on the very cores
that the pool would need.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

from weldnn.core.system import system
from weldnn.core.target import Target
from weldnn.jit.compiler import load_routine
from weldnn.jit.host import active_target
from weldnn.runtime.pool import Execute, Team, pool
from weldnn.runtime.team_words import CALL, EXECUTE, RESULT, STOPPING

_borrowed: ContextVar[tuple[ctypes.CDLL, int] | None] = ContextVar("borrowed", default=None)
_process = os.getpid()


def runtime_of(path: str) -> ctypes.CDLL:
    """Where a library's calls of OpenMP go: a preloaded runtime comes before the one it links."""
    return system.libc if hasattr(system.libc, "GOMP_parallel") else ctypes.CDLL(path)


@contextmanager
def borrowing(library: ctypes.CDLL, threads: int) -> Iterator[None]:
    """Use at most so many threads of the runtime that `library` links, if it links one.

    A forked child keeps to the pool, since OpenMP would wait for ever for its parent's threads.
    """
    can_lend = hasattr(library, "GOMP_parallel") and os.getpid() == _process
    token = _borrowed.set((library, threads) if can_lend else None)
    try:
        yield
    finally:
        _borrowed.reset(token)


def planning_target() -> Target:
    """The target, with the threads that a run from here would have."""
    loan, allowed = _borrowed.get(), pool.allowed_threads()
    return active_target(min(loan[1], allowed) if loan else allowed)


def borrowed_team() -> Team | None:
    loan = _borrowed.get()
    return loan and _openmp_team(loan[0], min(loan[1], pool.allowed_threads()))


class _OpenMpTeam(Team):
    """Each native call is one parallel region. LLVM's and Intel's runtimes have GNU's entry too."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        super().__init__(threads)
        self._join = load_routine("weldnn.runtime.executor", "join_region")
        pointer, number = ctypes.c_void_p, ctypes.c_uint
        parallel = ctypes.CFUNCTYPE(None, pointer, pointer, number, number)
        self._parallel = parallel(("GOMP_parallel", library))
        known = self.address, self.tickets.ctypes.data, self.serve.address
        self._words = (ctypes.c_int64 * (RESULT + 1))(*known, _address(library.omp_get_thread_num))

    def run(self, execute: Execute, call: bytes) -> int:
        self.words[STOPPING] = 0
        self._words[EXECUTE], self._words[CALL] = _address(execute), _address(call)
        self._parallel(self._join.address, self._words, self.threads, 0)
        return int(self._words[RESULT])


_openmp_team = lru_cache(maxsize=4)(_OpenMpTeam)


def _address(target: object) -> int:
    return ctypes.cast(target, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
