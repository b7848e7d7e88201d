"""Replays the dealing, stealing and reports of `weldnn.runtime.executor` on known times."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from weldnn.runtime.executor import _CHILDREN, _THREAD_CLAIMS


class Latencies(NamedTuple):
    """What the pool's shared words are assumed to cost, in seconds."""

    transfer: float = 100e-9
    """To get a cache line that another core holds."""
    look: float = 25e-9
    """To read another thread's range. Several such reads overlap."""


class Deal(NamedTuple):
    """A step's grains, in nearly equal claims, of which each sharing thread has a range."""

    grains: int
    threads: int

    @property
    def sharers(self) -> int:
        return min(self.threads, self.grains)

    @property
    def claims(self) -> int:
        return min(self.grains, self.sharers * _THREAD_CLAIMS)

    def range_of(self, thread: int) -> range:
        return range(*(self.claims * t // self.sharers for t in (thread, thread + 1)))

    def grains_in(self, claims: range) -> range:
        return range(*(self.grains * claim // self.claims for claim in (claims.start, claims.stop)))

    def calls(self, thread: int) -> Iterator[range]:
        """The grains of each call that a thread makes, if nobody steals."""
        rest = self.range_of(thread) if thread < self.sharers else range(0)
        while rest:
            taken, rest = _take(rest, is_own=True)
            yield self.grains_in(taken)


def replay(grain_seconds: Sequence[float], threads: int, latencies: Latencies) -> float:
    """The seconds that the caller spends on a step whose grains take so long."""
    if threads == 1 or len(grain_seconds) <= 1:
        return sum(grain_seconds)
    step, transfer = _SharedStep(grain_seconds, threads, latencies), latencies.transfer
    announced = 2 * transfer  # the caller clears its reports, and then writes the pool's first line
    lives = [step.work(thread) for thread in range(step.deal.sharers)]
    events = [(announced + transfer * (thread > 0), thread) for thread in range(len(lives))]
    while True:
        step.now, thread = heapq.heappop(events)
        seconds = next(lives[thread], None)
        if not step.reports_due[0]:
            return step.now + transfer * (thread > 0)
        if seconds is not None:
            heapq.heappush(events, (step.now + seconds, thread))


class _SharedStep:
    """The pool's words. A thread is a generator, which yields the seconds of each action."""

    def __init__(self, grain_seconds: Sequence[float], threads: int, latencies: Latencies) -> None:
        self.now, self.deal = 0.0, Deal(len(grain_seconds), threads)
        self._latencies, self._elapsed = latencies, [0.0, *accumulate(grain_seconds)]
        self._ranges = [*map(self.deal.range_of, range(self.deal.sharers))]
        self._reports_are_free = [0.0] * self.deal.sharers
        self.reports_due = [*map(len, self._ranges)]
        for child in range(1, self.deal.sharers):
            self.reports_due[_parent(child)] += 1

    def work(self, thread: int) -> Iterator[float]:
        for distance in range(self.deal.sharers):
            owner, finished = (thread + distance) % self.deal.sharers, 0
            if distance:
                yield self._latencies.look
            while self._ranges[owner]:
                taken, self._ranges[owner] = _take(self._ranges[owner], is_own=not distance)
                grains, finished = self.deal.grains_in(taken), finished + len(taken)
                yield self._latencies.transfer
                yield self._elapsed[grains.stop] - self._elapsed[grains.start]
            if finished:
                yield from self._report(owner, finished)

    def _report(self, thread: int, amount: int) -> Iterator[float]:
        """Those who report to one thread get its line in turn."""
        done = max(self._reports_are_free[thread], self.now) + self._latencies.transfer
        self._reports_are_free[thread] = done
        yield done - self.now
        self.reports_due[thread] -= amount
        if thread and not self.reports_due[thread]:
            yield from self._report(_parent(thread), 1)


def _parent(thread: int) -> int:
    return (thread - 1) // _CHILDREN


def _take(rest: range, *, is_own: bool) -> tuple[range, range]:
    """A third of a range, and what is left. The owner takes the front, and others the back."""
    count = (len(rest) + 2) // 3
    return (rest[:count], rest[count:]) if is_own else (rest[-count:], rest[:-count])
