"""Steps as the words that native code reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.sizes.symbolic import is_open
from weldnn.core.sizes.trace import Size, value_of
from weldnn.jit.compiler import Code, Source
from weldnn.runtime.memory import address_of
from weldnn.runtime.regions import Buffer
from weldnn.runtime.steps import RECORD, Step

Places = dict[Buffer, tuple[int, int]]
"""For each buffer, the slot that holds a base address, and a byte offset from that."""


class Encoding(NamedTuple):
    """Records and arguments in one array, with the top steps' records first."""

    words: Array
    links: Array
    """The positions of the words that point to other words."""
    open_sizes: Array
    """Positions, over their rows in the trace."""
    references: Array
    """The positions of the words that point elsewhere, over the number of the code or constant."""
    start: int
    """The address that the links count from."""

    def moved(self, shifts: Sequence[int] = ()) -> "Encoding":
        """A copy. If there are `shifts`, each code and each constant has moved by its own."""
        words = self.words.copy()
        start = address_of(words)
        words[self.links] += start - self.start
        if shifts:
            positions, numbers = self.references
            words[positions] += np.array(shifts, np.int64)[numbers]
        return self._replace(words=words, start=start)


class Encoder:
    def __init__(
        self, code: dict[Source, Code], constants: Sequence[Buffer], places: Places
    ) -> None:
        self._code, self._places = code, places
        self._numbers: dict[object, int] = {key: i for i, key in enumerate([*code, *constants])}
        self._references: list[int] = []
        self._words: list[int] = []
        self._links: list[int] = []

    def encode(self, steps: Sequence[Step]) -> Encoding:
        self._add_records(steps, rounds=1)
        given: list[Any] = self._words
        open_sizes = [
            (i, word.row) for i, word in enumerate(given) if type(word) is Size and is_open(word)
        ]
        words = np.array([*map(value_of, given)] if Size in map(type, given) else given, np.int64)
        links = np.array(self._links, np.intp)
        words[links] = words[links] * 8 + words.ctypes.data
        sizes, references = (
            np.array(pairs, np.intp).reshape(-1, 2).T.copy()
            for pairs in (open_sizes, self._references)
        )
        return Encoding(words, links, sizes, references, words.ctypes.data)

    def _add_records(self, steps: Sequence[Step], rounds: int) -> int:
        first = len(self._words)
        for step in steps:
            self._references += (len(self._words) + RECORD.code, self._numbers[step.source])
            code, items = self._code[step.source].address, step.items // rounds
            self._words += (code, 0, items, step.grain, int(step.flushes))
        for index, step in enumerate(steps):
            link = first + index * len(RECORD) + RECORD.arguments
            self._words[link] = self._add_bands(step) if step.bands else self._add_arguments(step)
            self._links.append(link)
        return first

    def _add_arguments(self, step: Step) -> int:
        first = len(self._words)
        self._words += step.words
        for position, buffer in step.buffers:
            slot, offset = self._places[buffer]
            self._words[first + position] = slot
            self._words[first + position + 1] += offset
            if buffer.array is not None:
                self._references += (first + position + 1, self._numbers[buffer])
        for position, subroutine in step.subroutines:
            self._words[first + position] = self._add_records([subroutine], rounds=1)
            self._links.append(first + position)
        return first

    def _add_bands(self, step: Step) -> int:
        bounds = [self._add_records([part for band in step.bands for part in band], step.rounds)]
        for band in step.bands:
            bounds.append(bounds[-1] + len(band) * len(RECORD))
        first = len(self._words)
        self._words += (len(step.bands), *bounds)
        self._links += range(first + 1, len(self._words))
        return first
