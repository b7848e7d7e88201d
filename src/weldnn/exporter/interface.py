"""The numbers of the C interface, on which the header and the native code agree."""

from enum import IntEnum
from typing import NamedTuple


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = -1
    BAD_SIZES = -2
    NO_MEMORY = -3
    BAD_DATA = -4
    """Each further kind of bad data that the model can meet has the next lower number."""


class Errno(IntEnum):
    """Linux's, which are the same on x86-64 and on Arm."""

    EINVAL = 22
    EBADMSG = 74
    ENOTSUP = 95


class TensorWords(NamedTuple):
    """The position of each field of the header's `tensor` structure."""

    name: int = 0
    type: int = 1
    nbytes: int = 2
    rank: int = 3
    shape: int = 4


TENSOR = TensorWords()
