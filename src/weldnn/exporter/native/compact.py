"""Keeps words in a quarter of their bytes, since most of a plan's are small numbers.

A word is cut into groups of seven bits, the highest first, without those that only repeat its sign.
Each group is a byte, whose top bit marks the start of a word.
"""

import numpy as np

from weldnn.core.arrays import Array
from weldnn.jit import I64, Index, Kernel, View, select

_BITS = 7
_START, _SIGN = 1 << _BITS, 1 << _BITS - 1


def compacted(words: Array) -> bytes:
    groups = words[:, None] >> np.arange(63, -1, -_BITS)
    is_whole = (groups >= -_SIGN) & (groups < _SIGN)  # this group holds all above it too
    is_needed = np.column_stack([~is_whole[:, 1:], np.ones(len(words), bool)])
    return bytes((groups % _START + _START * is_whole)[is_needed].astype(np.uint8))


def expand(k: Kernel, compact: View, nbytes: Index, words: View) -> None:
    """Each byte stores its word so far, so that the loop has no branch to mispredict."""
    word, position = k.var(0), k.var(-1)
    for number in k.loop(nbytes):
        byte = compact[number].scalar().to(I64)
        group, starts = byte & _START - 1, byte >= _START
        word.value = select(starts, (group ^ _SIGN) - _SIGN, word.value << _BITS | group)
        position.value += starts.to(I64)
        words[position.value].store(word.value)
