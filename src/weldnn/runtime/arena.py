"""Packs buffers into one block of memory, so that those never alive together share bytes."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import reduce

from weldnn.core.integers import round_up
from weldnn.core.sizes.symbolic import at_least, is_open, typical
from weldnn.core.target import CACHE_LINE
from weldnn.runtime.regions import Buffer

_MOST_PASSES = 32

_Taken = list[int]
"""The starts and stops of disjoint ranges of bytes, in order."""
_Period = tuple[int, int]
"""(level, index) stands for the times whose `time >> level` is that index."""


def plan_arena(uses: Iterable[tuple[int, Buffer]]) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer and the arena's size, given (time, buffer) pairs in time order."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for time, buffer in uses:
        lives[buffer] = (lives.get(buffer, (time, time))[0], time)
    sizes = {buffer: round_up(buffer.nbytes, CACHE_LINE) for buffer in lives}
    offsets, total = _packed({buffer: typical(buffer.nbytes) for buffer in lives}, lives)
    if not is_open([*sizes.values()]):
        return offsets, total
    # At any sizes, each buffer lies just above those that it lies above at the typical ones.
    tops = [0] * (max(last for _, last in lives.values()) + 1)
    for buffer in sorted(lives, key=offsets.__getitem__):
        first, last = lives[buffer]
        offsets[buffer] = _highest(tops[first : last + 1])
        tops[first : last + 1] = [offsets[buffer] + sizes[buffer]] * (last + 1 - first)
    return offsets, _highest(tops)


def _highest(tops: Iterable[int]) -> int:
    return reduce(at_least, {id(top): top for top in tops}.values())


def _packed(
    sizes: dict[Buffer, int], lives: dict[Buffer, tuple[int, int]]
) -> tuple[dict[Buffer, int], int]:
    """The largest goes first, each into the lowest gap that is free for its whole life.

    A segment tree over time holds what is taken, so that no buffer is compared with every other.
    """
    periods = {life: _periods_within(*life) for life in set(lives.values())}
    throughout: dict[_Period, _Taken] = {p: [] for whole in periods.values() for p in whole}
    sometime: dict[_Period, _Taken] = {period: [] for period in throughout}
    levels = {level for level, _ in throughout if level}
    offsets, total = dict.fromkeys(lives, 0), 0
    for buffer in sorted(filter(sizes.get, lives), key=lambda buffer: -sizes[buffer]):
        size, life = round_up(sizes[buffer], CACHE_LINE), lives[buffer]
        whole = periods[life]
        partly = throughout.keys() & [(level, time >> level) for time in life for level in levels]
        rivals = [*map(sometime.get, whole), *map(throughout.get, partly)]
        offsets[buffer] = start = _lowest_gap([*filter(None, rivals)], size)
        for period in whole:
            _take(throughout[period], start, start + size)
        for period in partly.union(whole):
            _take(sometime[period], start, start + size)
        total = max(total, start + size)
    return offsets, total


def _periods_within(first: int, last: int) -> list[_Period]:
    """The fewest periods that make up these times."""
    periods = []
    while first <= last:
        level = (last - first + 1).bit_length() - 1
        if first:
            level = min(level, (first & -first).bit_length() - 1)
        periods.append((level, first >> level))
        first += 1 << level
    return periods


def _lowest_gap(rivals: list[_Taken], size: int) -> int:
    """Among very many scattered ranges the search gives up, and goes above them all."""
    offset = 0
    for _ in range(_MOST_PASSES):
        before = offset
        for taken in rivals:
            stop = bisect_right(taken, offset) | 1  # of the first range that ends after `offset`
            if stop < len(taken) and taken[stop - 1] < offset + size:
                offset = taken[stop]
        if offset == before:
            return offset
    return max(taken[-1] for taken in rivals)


def _take(taken: _Taken, start: int, stop: int) -> None:
    """An odd position is inside a range, which the new one then joins."""
    first, last = bisect_left(taken, start), bisect_right(taken, stop)
    taken[first:last] = (start, stop)[first % 2 : 2 - last % 2]
