"""Lets several threads use LLVM at once, and keeps them all out of it during a fork or exit."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from typing import TypeVar

from weldnn.core.concurrency.interrupts import uninterruptible
from weldnn.core.concurrency.locks import awaited_by_forks

COMPILER_SLOTS = 8
"""How many threads can compile at once. More would wait for the GIL while they write the IR."""

_Result = TypeVar("_Result")
_locks = [threading.RLock() for _ in range(COMPILER_SLOTS)]
awaited_by_forks.extend(_locks)
_exiting_thread: int | None = None


def await_at_fork_and_exit(lock: threading.RLock) -> None:
    """Add a lock that is taken inside a slot, or by another library that calls LLVM."""
    _locks.append(lock)
    awaited_by_forks.append(lock)


def in_llvm(work: Callable[[int], _Result]) -> _Result:
    """Return `work(slot)`, where `slot` numbers a lock that this thread holds meanwhile."""

    def run_in_slot() -> _Result:
        slot = next((n for n in range(COMPILER_SLOTS) if _locks[n].acquire(blocking=False)), None)
        if slot is None:
            _locks[slot := 0].acquire()
        try:
            if _exiting_thread not in {None, threading.get_ident()}:
                raise SystemExit  # ends a daemon thread quietly, as the interpreter soon would
            return work(slot)
        finally:
            _locks[slot].release()

    return run_in_slot() if _exiting_thread else uninterruptible(run_in_slot)()


@atexit.register
def _close() -> None:
    """Wait for daemon threads to leave LLVM, whose globals are about to be destroyed."""
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    for lock in _locks:
        with lock:
            pass
