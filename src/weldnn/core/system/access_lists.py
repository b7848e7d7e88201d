"""Reads Windows' security descriptors, which say who may write to a file."""

import struct

_ALLOW, _DENY = 0, 1
# Data, appending, both kinds of attributes, deleting it or a child, its access list, its owner,
# and the generic rights "all" and "write".
_WRITING = 0x2 | 0x4 | 0x10 | 0x100 | 0x10000 | 0x40 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
_ADMINISTRATIVE = {"S-1-5-18", "S-1-5-32-544"}  # the system and administrators, who are like root
_THE_OWNER = {"S-1-3-0", "S-1-3-4"}


def lets_others_write(descriptor: bytes, user: str) -> bool:
    """Whether a self-relative descriptor has another owner, or grants another a right to write.

    Grants that a folder's files only inherit count too. Entries that deny a right are ignored.
    """
    owner, position = struct.unpack_from("<4xI8xI", descriptor)
    trusted = {user, *_ADMINISTRATIVE}
    if not (owner and position) or sid_at(descriptor, owner) not in trusted:
        return True  # a file without an access list is open to all
    (entries,) = struct.unpack_from("<4xH", descriptor, position)
    position += 8
    for _ in range(entries):
        kind, size, rights = struct.unpack_from("<BxHI", descriptor, position)
        grants_writing = kind != _DENY and rights & _WRITING
        if grants_writing and (
            kind != _ALLOW or sid_at(descriptor, position + 8) not in trusted | _THE_OWNER
        ):
            return True
        position += size
    return False


def sid_at(data: bytes, position: int) -> str:
    """The security identifier at `position`, as a string such as "S-1-5-18"."""
    revision, count, authority = struct.unpack_from("<BB6s", data, position)
    parts = struct.unpack_from(f"<{count}I", data, position + 8)
    return "-".join(map(str, ("S", revision, int.from_bytes(authority, "big"), *parts)))
