"""The layout of the registry's words and of a routine's, on which Python and native code agree."""

from typing import NamedTuple

ENTRY, ENTRIES = range(2)
"""The registry's first words: the address of the plans' native entry, and a count of pairs."""
MUTEX, CONDITION, PAIRS = 8, 16, 24
"""A pair is a key and the address of a routine's words. A key of 0 marks a free pair."""


class RoutineWords(NamedTuple):
    """The position of each of a routine's words. All but the counts are addresses."""

    buffers: int = 0
    """Where the framework's handler lists the addresses of the operands, and then the results."""
    bindings: int = 1
    """Pairs: a buffer's number, and the address of a word of a call that has to point at it."""
    binding_count: int = 2
    digesting: int = 3
    preparing: int = 4
    running: int = 5
    """These three are arguments of the plans' entry. The first two are null without weights."""
    digests: int = 6
    prepared_digests: int = 7
    """Those of the weights that were prepared last."""
    digest_count: int = 8
    results: int = 9
    """For each result in turn: its bytes, its rank, and its sizes."""
    operand_count: int = 10
    result_count: int = 11
    reuses_last_operand: int = 12
    """Whether the last result may take the last operand's memory. Both are then an arena."""
    held: int = 13
    """Pairs: a weight's position, and any handle that a handler keeps of its latest tensor."""
    held_count: int = 14


ROUTINE = RoutineWords()
