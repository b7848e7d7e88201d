"""Thread-safe caches that stay consistent if an interrupt comes at any point."""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import Any, Protocol, TypeVar

from weldnn.core.concurrency.locks import ForkSafeLock


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_Entry = TypeVar("_Entry")
_ticks = count()


@dataclass(slots=True)
class _Slot:
    key: Hashable
    entry: Any
    last_use: int


def total_bytes(entries: Iterable[Sized]) -> int:
    return sum(map(attrgetter("nbytes"), entries))


class LruCache:
    """Bounded in entries and in bytes. Entries that share memory need a `measure` of their own."""

    def __init__(
        self, capacity: int, byte_limit: int, measure: Callable[[Iterable[Any]], int] = total_bytes
    ) -> None:
        self.capacity, self.byte_limit, self._measure = capacity, byte_limit, measure
        self.hits = self.misses = 0
        self._slots: dict[Hashable, _Slot] = {}
        self._makers: dict[Hashable, ForkSafeLock] = {}

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._slots

    @property
    def nbytes(self) -> int:
        return self._measure(map(attrgetter("entry"), [*self._slots.values()]))

    def hit(self, key: Hashable) -> Any:
        """The entry for `key`, which counts as used, or None."""
        if (slot := self._slots.get(key)) is None:
            return None
        self.hits += 1
        slot.last_use = next(_ticks)
        return slot.entry

    def get(self, key: Hashable, make: Callable[[], _Entry], *, evicts: bool = True) -> _Entry:
        """The entry for `key`. If it is missing one thread calls `make`, while others for it wait.

        `evict` measures all entries, so a caller that adds many may call it once, after them.
        """
        entry: _Entry
        if (entry := self.hit(key)) is not None:
            return entry
        try:
            with self._makers.setdefault(key, ForkSafeLock()):
                if key in self._slots:
                    return self.get(key, make, evicts=evicts)
                self.misses += 1
                entry = self._slots.setdefault(key, _Slot(key, make(), next(_ticks))).entry
        finally:
            self._makers.pop(key, None)
        if evicts:
            self.evict()
        return entry

    def discard(self, key: Hashable) -> None:
        self._slots.pop(key, None)

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        self.evict()

    def clear(self) -> None:
        self._slots.clear()
        self.hits = self.misses = 0

    def evict(self) -> None:
        """Drop the oldest entries over the limits, but never the newest, which would be rebuilt."""
        slots = sorted([*self._slots.values()], key=attrgetter("last_use"), reverse=True)
        entries, kept = [slot.entry for slot in slots], self.capacity
        if self._measure(entries[:kept]) > self.byte_limit:
            counts = range(2, min(kept, len(slots)))
            kept = 1 + bisect_right(
                counts, self.byte_limit, key=lambda n: self._measure(entries[:n])
            )
        for slot in slots[kept:]:
            self._slots.pop(slot.key, None)


class WeakCache:
    """A cache whose entries last only while something else refers to them.

    `WeakValueDictionary` removes entries in a callback, which would swallow an interrupt.
    """

    def __init__(self) -> None:
        self._references: dict[Hashable, weakref.ref[Any]] = {}
        self._survivors = 0

    def get(self, key: Hashable, make: Callable[[], _Entry]) -> _Entry:
        reference = self._references.get(key)
        entry: _Entry | None = reference() if reference else None
        if entry is None:
            entry = make()
            if len(self._references) > 2 * self._survivors:
                known = self._references.copy().items()
                self._references = {k: r for k, r in known if r() is not None}
                self._survivors = len(self._references)
            self._references[key] = weakref.ref(entry)
        return entry
