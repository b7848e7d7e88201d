"""Locks that stay usable in a forked child."""

import _thread
import sys
import threading
import weakref
from typing import Any

from weldnn.core.system import system


class ForkSafeLock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that is free in a forked child, where its holder does not exist.

    A fork can come in mid-update, so what it guards must always be valid. It pickles as a new lock.
    """

    def __init__(self) -> None:
        _locks.add(weakref.ref(self, _locks.discard))  # a WeakSet would call back into Python

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


awaited_by_forks: list[threading.RLock] = []
"""Locks that a fork acquires first, in order, so that the child never sees an update half done."""

_locks: set[weakref.ref[Any]] = set()
_taken: list[threading.RLock] = []


def _take_awaited() -> None:
    # If logging was imported later, the fork holds its lock already, which an import may need.
    loggers: Any = getattr(sys.modules.get("logging"), "_lock", None)
    if is_held := loggers and loggers._is_owned():
        loggers.release()
    try:
        for lock in awaited_by_forks:  # the list may grow while this waits for an import
            lock.acquire()
            _taken.append(lock)
    finally:
        if is_held:
            loggers.acquire()


def _release_awaited() -> None:
    for _ in range(len(_taken)):
        _taken.pop().release()


def _free_abandoned_locks() -> None:
    for reference in [*_locks]:
        if (lock := reference()) and not lock._is_owned():
            lock._at_fork_reinit()


system.register_at_fork(after_in_child=_free_abandoned_locks)
system.register_at_fork(
    before=_take_awaited, after_in_parent=_release_awaited, after_in_child=_release_awaited
)
