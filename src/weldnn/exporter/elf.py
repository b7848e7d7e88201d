"""Writes a linked block as an ELF object file, for a C toolchain's linker.

The block is the one section with contents. Its only relocations are jumps to the C library, so it
suits executables, position-independent ones and shared libraries alike.
"""

import struct
from collections.abc import Mapping

from weldnn.jit.linker import ARM, JUMP_BYTES, X86, Linker

_JUMPS = {
    # The instruction, and its relocation's position, type and addend
    X86: (bytes.fromhex("e9 00000000"), 1, 4, -4),  # jmp, R_X86_64_PLT32
    ARM: (struct.pack("<I", 0x14000000), 0, 282, 0),  # b, R_AARCH64_JUMP26
}
_IDENTITY = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian, version 1
_HEADER, _SECTION = struct.Struct("<16sHHI16xQIHHHHHH"), struct.Struct("<IIQ8xQQIIQQ")
_SYMBOL, _RELOCATION = struct.Struct("<IBxHQQ"), struct.Struct("<QIIq")
_PROGRAM, _SYMBOLS, _STRINGS, _RELOCATIONS = 1, 2, 3, 4  # kinds of section
_ALLOCATED_CODE, _INFO_IS_SECTION = 0x6, 0x40  # their flags
_GLOBAL, _GLOBAL_FUNCTION = 0x10, 0x12  # a symbol's binding and type
_TEXT, _SYMBOL_TABLE, _STRING_TABLE = 1, 3, 5  # the numbers of the sections
_PAGE = 4096  # Arm's `adrp` needs the block to start at one


def relocatable_object(block: Linker, functions: Mapping[str, range], *, is_x86: bool) -> bytes:
    """`functions` are the names to export, each with its offsets in the block."""
    machine, text, strings = X86 if is_x86 else ARM, bytearray(block.contents), bytearray(1)

    def string(name: str) -> int:
        start = len(strings)
        strings.extend(name.encode() + b"\0")
        return start

    symbols, relocations = [bytes(_SYMBOL.size)], []
    jump, position, kind, addend = _JUMPS[machine]
    for name, word in block.imports.items():
        stub = word - JUMP_BYTES
        text[stub:word] = jump.ljust(JUMP_BYTES, b"\0")
        relocations.append(_RELOCATION.pack(stub + position, kind, len(symbols), addend))
        symbols.append(_SYMBOL.pack(string(name), _GLOBAL, 0, 0, 0))
    for name, span in functions.items():
        symbols.append(_SYMBOL.pack(string(name), _GLOBAL_FUNCTION, _TEXT, span.start, len(span)))

    body, headers = bytearray(_HEADER.size), [bytes(_SECTION.size)]

    def section(name: str, kind: int, data: bytes | bytearray, **fields: int) -> None:
        label = string(name)  # before the strings themselves are copied
        flags, link, info, entry = (fields.get(f, 0) for f in ("flags", "link", "info", "entry"))
        layout = len(body), len(data), link, info, fields.get("alignment", 8), entry
        headers.append(_SECTION.pack(label, kind, flags, *layout))
        body.extend(data + bytes(-len(data) % 8))

    section(".text", _PROGRAM, text, flags=_ALLOCATED_CODE, alignment=_PAGE)
    of_text = {"flags": _INFO_IS_SECTION, "link": _SYMBOL_TABLE, "info": _TEXT}
    section(".rela.text", _RELOCATIONS, b"".join(relocations), **of_text, entry=_RELOCATION.size)
    section(".symtab", _SYMBOLS, b"".join(symbols), link=_STRING_TABLE, info=1, entry=_SYMBOL.size)
    section(".note.GNU-stack", _PROGRAM, b"")  # without it, the stack becomes executable
    section(".strtab", _STRINGS, strings)
    relocatable, version, flags = 1, 1, 0
    sizes = _HEADER.size, 0, 0, _SECTION.size, len(headers), _STRING_TABLE
    _HEADER.pack_into(body, 0, _IDENTITY, relocatable, machine, version, len(body), flags, *sizes)
    return bytes(body + b"".join(headers))
