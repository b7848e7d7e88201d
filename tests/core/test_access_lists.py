"""Windows' security descriptors, written out as Windows lays them out."""

import struct

import pytest

from weldnn.core.system.access_lists import lets_others_write

USER, OTHER = "S-1-5-21-11-22-4000000000-1001", "S-1-5-21-11-22-4000000000-1002"
SYSTEM, ADMINISTRATORS, EVERYONE, SIGNED_IN = "S-1-5-18", "S-1-5-32-544", "S-1-1-0", "S-1-5-11"
FULL, MODIFY, READ = 0x1F01FF, 0x1301BF, 0x1200A9
PROFILE = [(SYSTEM, FULL), (ADMINISTRATORS, FULL), (USER, FULL)]


def sid(text):
    revision, authority, *parts = map(int, text.split("-")[1:])
    return struct.pack(f"<BB5xB{len(parts)}I", revision, len(parts), authority, *parts)


def entry(who, rights, kind=0, flags=0):
    return struct.pack("<BBHI", kind, flags, 8 + len(sid(who)), rights) + sid(who)


def descriptor(owner, entries):
    if entries is None:
        return struct.pack("<BxHIIII", 1, 0x8000, 20, 0, 0, 0) + sid(owner)
    body = b"".join(entry(*fields) for fields in entries)
    access_list = struct.pack("<BxHH2x", 2, 8 + len(body), len(entries)) + body
    return (
        struct.pack("<BxHIIII", 1, 0x8004, 20, 0, 0, 20 + len(sid(owner)))
        + sid(owner)
        + access_list
    )


@pytest.mark.parametrize(
    ("owner", "entries"),
    [
        (USER, PROFILE),
        (ADMINISTRATORS, [*PROFILE[:2], ("S-1-3-4", FULL)]),
        (USER, [(OTHER, FULL, 1), *PROFILE, (EVERYONE, READ)]),
    ],
    ids=["a profile", "an administrator's mkdir", "others are denied or only read"],
)
def test_private_folders(owner, entries):
    assert not lets_others_write(descriptor(owner, entries), USER)


@pytest.mark.parametrize(
    ("owner", "entries"),
    [
        (OTHER, PROFILE),
        (USER, None),
        (USER, [*PROFILE, (SIGNED_IN, MODIFY)]),
        (USER, [*PROFILE, (EVERYONE, 0x40000000, 0, 0x09)]),
        (USER, [*PROFILE, (OTHER, 0x40000)]),
        (USER, [*PROFILE, (OTHER, 0x2, 9)]),
    ],
    ids=["owner", "no list", "a drive's root", "handed down", "may change the list", "conditional"],
)
def test_open_folders(owner, entries):
    assert lets_others_write(descriptor(owner, entries), USER)
