"""The forms of a native function that need no LLVM: its source, a linked block and loaded code."""

from __future__ import annotations

import ctypes
import mmap
import struct
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from weldnn.core.system import system


class Source(NamedTuple):
    """A native function of 64-bit integers, written by `emit(k, *parameters, **constants)`.

    The repr of the constants names the function in the disk cache, so it must tell them apart
    and stay the same from one process to the next.
    """

    emit: Callable[..., Any]
    constants: tuple[tuple[str, Hashable], ...] = ()


class Code:
    """A loaded function. It is unloaded once nothing refers to it any more."""

    def __init__(self, address: int, nbytes: int, pages: object = None) -> None:
        self.address, self.nbytes, self._pages = address, nbytes, pages
        self.image = b""
        """The object file that it came from, unless that was linked by another process."""

    def function(self, result: Any, *parameters: Any) -> Any:
        """A ctypes function with these types, which releases the GIL while it runs."""
        function: Any = ctypes.CFUNCTYPE(result, *parameters)(self.address)
        function.code = self
        return function


class Block(NamedTuple):
    """Linked functions with their constants, which can run from the start of any page."""

    contents: bytes
    entries: tuple[int, ...]
    """The offset of each function."""
    imports: Mapping[str, int]
    """For each function of the system that it calls, the offset of the word for its address."""

    def load(self) -> list[Code]:
        """Its pages are filled first, and become executable as they stop being writable."""
        if not self.entries:
            return []
        pages = system.map_pages(len(self.contents), huge=False)
        pages.write(self.contents)
        for name, offset in self.imports.items():
            address = ctypes.cast(system.libc[name], ctypes.c_void_p).value
            struct.pack_into("P", pages, offset, address)
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        system.make_executable(start, len(pages))
        share = (len(pages) + -len(pages) % mmap.PAGESIZE) // len(self.entries)
        return [Code(start + offset, share, pages) for offset in self.entries]
