"""Lazy imports that are safe against interrupts and forks."""

import importlib
import threading
from functools import cache
from types import ModuleType

from weldnn.core.concurrency.interrupts import uninterruptible
from weldnn.core.concurrency.locks import awaited_by_forks

_importing = threading.RLock()
awaited_by_forks.insert(0, _importing)  # first, since an import may take the other locks


@cache
@uninterruptible
def import_whole(name: str) -> ModuleType:
    """Import a module atomically. Call it before any `import` statement inside a function.

    An interrupt would leave half of a module's registrations behind, and a forked child would wait
    for ever for an import that was under way.
    """
    with _importing:
        return importlib.import_module(name)
