"""All access to the operating system: threads, clocks, memory, cores, caches and symbols."""

import sys

from weldnn.core.system.base import System
from weldnn.core.system.linux import Linux
from weldnn.core.system.macos import MacOS
from weldnn.core.system.windows import Windows

_SYSTEMS: dict[str, type[System]] = {"linux": Linux, "darwin": MacOS, "win32": Windows}
if sys.platform not in _SYSTEMS:
    raise ImportError(f"weldnn runs on Linux, macOS and Windows, and not on {sys.platform}")

system = _SYSTEMS[sys.platform]()


def system_of(triple: str) -> type[System]:
    """The system that code for this LLVM triple runs on, which need not be the present one."""
    return next(kind for kind in _SYSTEMS.values() if kind.name_in_triples in triple)
