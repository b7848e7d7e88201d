"""A cache bounded in entries and in bytes, for any number of threads."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

from weldnn.core.locks import ForkSafeLock


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_Entry = TypeVar("_Entry", bound=Sized)


class LruCache:
    def __init__(self, capacity: int, byte_limit: int) -> None:
        self.capacity, self.byte_limit = capacity, byte_limit
        self.hits = self.misses = self.nbytes = 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = ForkSafeLock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, make: Callable[[], _Entry]) -> _Entry:
        """The entry for `key`. `make` runs outside the lock, so that hits never wait for it.

        Threads that make the same entry at once all get the one that is kept.
        """
        entry: _Entry
        with self._lock:
            if found := self._entries.get(key):
                self.hits += 1
                self._entries.move_to_end(key)
                entry = found[0]
                return entry
            self.misses += 1
        entry = make()
        with self._lock:
            if found := self._entries.get(key):
                entry = found[0]
            else:
                self._entries[key] = (entry, entry.nbytes)
                self.nbytes += entry.nbytes
                self._evict()
        return entry

    def resize(self, capacity: int) -> None:
        with self._lock:
            self.capacity = capacity
            self._evict()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.hits = self.misses = self.nbytes = 0

    def _evict(self) -> None:
        # The newest entry stays however large it is, or each use would build it again.
        while len(self) > self.capacity or (self.nbytes > self.byte_limit and len(self) > 1):
            self.nbytes -= self._entries.popitem(last=False)[1][1]
