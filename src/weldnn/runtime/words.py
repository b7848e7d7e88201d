"""The layout of a plan's words and of a call's, on which Python and native code agree."""

from enum import IntEnum
from typing import NamedTuple

DONE, WRONG_SIZES, BAD_DATA = 0, -1, -2
"""The entry's statuses. A positive one says that it has paused, and how many steps are done."""


class PhaseWords(NamedTuple):
    first_record: int = 0
    steps: int = 1


class Call(NamedTuple):
    """The position of each of the entry's arguments. The addresses of the slots follow."""

    prepared: int = 0
    words: int = 1
    """The plan's, or their copy for the sizes at hand."""
    code: int = 2
    constants: int = 3
    """These two, and `prepared`, are tables of addresses."""
    sizes: int = 4
    sized_words: int = 5
    """With sizes, a copy for them is made here first, and that is run."""
    phase: int = 6
    first_step: int = 7
    last_step: int = 8
    """Not included. It may lie past the phase's end."""
    team: int = 9
    """Null, or the threads to share steps with. While another call has them, this works alone."""
    timestamps: int = 10
    time_slice: int = 11
    """In nanoseconds. It pauses after the first step that ends later."""
    saved_arena: int = 12
    saved_bytes: int = 13
    """So much of that is first copied into the arena, which lets a backward phase run again."""
    scratch_bytes: int = 14
    scratch: int = 15
    arena: int = 16
    faults: int = 17
    """Two words for each kind: whether a kernel met such data, and the number at fault."""


PHASE, CALL = PhaseWords(), Call()


class Header(NamedTuple):
    """The position of each of a plan's first words. Each is a count."""

    words: int = 0
    """Up to the rows."""
    rows: int = 1
    patches: int = 2
    faults: int = 3


HEADER = Header()


class Record(NamedTuple):
    """The position of each field in a step's record, which is what native code reads."""

    kernel: int = 0
    arguments: int = 1
    """Their distance from the record, in words."""
    items: int = 2
    grain: int = 3
    flushes: int = 4
    """The caller sees to that: LLVM spills registers in a function that sets the float state."""
    pauses: int = 5


RECORD = Record()


class Table(IntEnum):
    """The tables of addresses that a kernel is given. A plan's words only number their entries."""

    CALL = 0
    CODE = 1
    CONSTANTS = 2
    PREPARED = 3


def base(table: Table, number: int) -> int:
    """The word that names an entry of a table."""
    return number * len(Table) + table


FIRST_SLOT = 3
SCRATCH, ARENA, FAULTS = (base(Table.CALL, number) for number in range(FIRST_SLOT))
"""The call's table starts with these, and goes on with its slots."""
