"""The plans of functions, layers and descriptors, and the public face of a cache."""

from weldnn.core.concurrency.lru import LruCache
from weldnn.core.window import whole_number
from weldnn.runtime.cache import PlanCache

primitives = PlanCache(capacity=1024, byte_limit=64 * 2**20)
cached = primitives.find


class CacheControl:
    """A cache that any thread may use. The least recently used entry goes first."""

    __slots__ = ("_cache",)

    def __init__(self, cache: LruCache) -> None:
        self._cache = cache

    @property
    def hits(self) -> int:
        return self._cache.hits

    @property
    def misses(self) -> int:
        return self._cache.misses

    @property
    def capacity(self) -> int:
        """The most entries that it keeps. Zero turns it off."""
        return self._cache.capacity

    @capacity.setter
    def capacity(self, entries: int) -> None:
        self._cache.resize(whole_number("capacity", entries, least=0))

    def clear(self) -> None:
        """Drop the entries and zero the counts. What is in use goes on working."""
        self._cache.clear()

    def __len__(self) -> int:
        return len(self._cache)

    def __repr__(self) -> str:
        return f"<{len(self)} of {self.capacity} entries, {self.hits} hits, {self.misses} misses>"


primitive_cache = CacheControl(primitives)
"""The cache behind primitives, functions and layers alike."""
