"""A lock for objects that outlive a `fork`."""

import _thread
import os
import weakref
from typing import Any


class ForkSafeLock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that is free in a forked child, where its holder does not exist.

    What it guards must be usable at every point of a change. It pickles as a new lock.
    """

    def __init__(self) -> None:
        _locks.add(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def _free_abandoned_locks() -> None:
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()


os.register_at_fork(after_in_child=_free_abandoned_locks)
