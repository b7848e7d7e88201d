"""Links LLVM's ELF objects for x86-64 or AArch64 into one position-independent block.

An object has one function and its constants, and refers to nothing else but the block's start and
functions of the system. It calls those through stubs, each of which jumps to the address in its
last word.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from weldnn.core.target import CACHE_LINE
from weldnn.jit.code import Block

BLOCK_START = "weldnn_block"
"""The symbol through which a function finds the block that it is in."""
X86, ARM = 62, 183
"""ELF's numbers for the processors."""
JUMP_BYTES = 8
_JUMPS = {
    X86: bytes.fromhex("ff2502000000 cccc"),  # jmp [rip + 2], and padding
    ARM: struct.pack("<2I", 0x58000050, 0xD61F0200),  # ldr x16, .+8; br x16
}
_SYMBOLS, _RELOCATIONS = 2, 4  # kinds of section
_ALLOCATED = 2  # a section's flag
_GLOBAL_FUNCTION = 0x12  # a symbol's binding and type

# Kinds of relocation, from each processor's ELF supplement.
_DISTANCES = {2, 4, 261}  # R_X86_64_PC32, R_X86_64_PLT32, R_AARCH64_PREL32
_BRANCHES = {282, 283}  # R_AARCH64_JUMP26, R_AARCH64_CALL26
_PAGE_DISTANCE = 275  # R_AARCH64_ADR_PREL_PG_HI21
_OFFSET_UNITS = {277: 1, 278: 1, 284: 2, 285: 4, 286: 8, 299: 16}  # R_AARCH64_*_ABS_LO12_NC
_PAGE = 4096  # as `adrp` counts them, whatever the system's are


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    """For symbols, the section with their names."""
    info: int
    """For relocations, the section that they change."""
    alignment: int


def link(images: Sequence[bytes]) -> Block:
    """The block's entries are in the order of the object files."""
    linker = Linker()
    entries = tuple(map(linker.add_object, images))
    return Block(bytes(linker.contents), entries, linker.imports)


class Linker:
    """A block that is being filled."""

    def __init__(self) -> None:
        self.contents = bytearray()
        self.imports: dict[str, int] = {}

    def add_object(self, image: bytes) -> int:
        """Return the offset of its function."""
        machine, table, count = struct.unpack_from("<18xH20xQ12xH", image)
        headers = struct.iter_unpack("<4xIQ8xQQIIQ8x", image[table : table + 64 * count])
        sections = [*map(_Section._make, headers)]

        def records(section: _Section, layout: str) -> Iterator[tuple[int, ...]]:
            return struct.iter_unpack(layout, image[section.offset : section.offset + section.size])

        starts = {
            number: self.append(image[s.offset : s.offset + s.size], max(s.alignment, CACHE_LINE))
            for number, s in enumerate(sections)
            if s.flags & _ALLOCATED
        }
        (symbol_table,) = (section for section in sections if section.kind == _SYMBOLS)
        symbols = [*records(symbol_table, "<IBxHQ8x")]

        def offset_of(symbol: int) -> int:
            name, _, section, value = symbols[symbol]
            if section:
                return starts[section] + value
            name += sections[symbol_table.link].offset
            text = image[name : image.index(0, name)].decode()
            return 0 if text == BLOCK_START else self._stub(text, _JUMPS[machine])

        for section in sections:
            if section.kind == _RELOCATIONS:
                for place, kind, symbol, addend in records(section, "<QIIq"):
                    self._relocate(kind, starts[section.info] + place, offset_of(symbol) + addend)
        (function,) = (n for n, s in enumerate(symbols) if s[1] == _GLOBAL_FUNCTION and s[2])
        return offset_of(function)

    def append(self, data: bytes, alignment: int) -> int:
        """Return the offset of the data."""
        self.contents += bytes(-len(self.contents) % alignment) + data
        return len(self.contents) - len(data)

    def _stub(self, name: str, jump: bytes) -> int:
        if name not in self.imports:
            self.imports[name] = self.append(jump + bytes(8), 16) + JUMP_BYTES
        return self.imports[name] - JUMP_BYTES

    def _relocate(self, kind: int, place: int, target: int) -> None:
        """Make the 32 bits at `place` refer to `target`. LLVM has left zeros in their field."""
        if kind in _DISTANCES:
            field = (target - place) % 2**32
        elif kind in _BRANCHES:
            field = (target - place) // 4 % 2**26
        elif kind == _PAGE_DISTANCE:
            high, low = divmod((target // _PAGE - place // _PAGE) % 2**21, 4)
            field = low << 29 | high << 5
        elif kind in _OFFSET_UNITS:
            field = target % _PAGE // _OFFSET_UNITS[kind] << 10
        else:
            raise NotImplementedError(f"cannot link an ELF relocation of type {kind}")
        (word,) = struct.unpack_from("<I", self.contents, place)
        struct.pack_into("<I", self.contents, place, word | field)
