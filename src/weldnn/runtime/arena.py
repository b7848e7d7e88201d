"""Packs buffers into one block of memory, so that those never alive together share bytes."""

from collections.abc import Iterable

from weldnn.core.integers import round_up
from weldnn.core.target import CACHE_LINE
from weldnn.runtime.regions import Buffer


def plan_arena(uses: Iterable[tuple[int, Buffer]]) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer and the arena's size, given (time, buffer) pairs in time order.

    The largest goes first, each into the lowest gap that is free for its whole life.
    """
    lives: dict[Buffer, tuple[int, int]] = {}
    for time, buffer in uses:
        lives[buffer] = (lives.get(buffer, (time, time))[0], time)
    offsets: dict[Buffer, int] = {}
    placed: list[tuple[int, int, int, int]] = []
    for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
        (born, dies), size, offset = lives[buffer], round_up(buffer.nbytes, CACHE_LINE), 0
        for start, stop in sorted(p[:2] for p in placed if p[2] <= dies and born <= p[3]):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        offsets[buffer] = offset
        placed.append((offset, offset + size, born, dies))
    return offsets, max((stop for _, stop, _, _ in placed), default=0)
