"""Lazy imports that are safe against interrupts and forks."""

import importlib.util
import sys
import threading
from collections.abc import Callable
from functools import cache
from types import ModuleType

from weldnn.core.concurrency.collector import collector_paused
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
    with _importing, collector_paused():
        return importlib.import_module(name)


def lazy_exports(package: str, module: str) -> Callable[[str], object]:
    """A package's `__getattr__`, which imports one of its modules to find a name in it.

    It serves `from package import name` statements, and is as safe as the import that they are in.
    """

    def find(name: str) -> object:
        if name.startswith("_") or importlib.util.find_spec(f"{package}.{name}"):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        found = getattr(importlib.import_module(f"{package}.{module}"), name)
        return vars(sys.modules[package]).setdefault(name, found)

    return find
