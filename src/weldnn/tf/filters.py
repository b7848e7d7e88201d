"""Packed copies of the filters that callers declare constant."""

from weldnn.api.cache import CacheControl
from weldnn.api.conv_program import ConvProgram, KeptWeight
from weldnn.core.arrays import Array
from weldnn.core.concurrency.lru import LruCache

_filters = LruCache(capacity=1024, byte_limit=2**30)
filter_cache = CacheControl(_filters)


class _Filter(KeptWeight):
    def __init__(self, owner: object, weight: Array, conv: ConvProgram) -> None:
        super().__init__(weight)
        self._owner = owner  # kept alive, so that no other filter can come to have its `id`
        self.prepared_for(conv.restricted_for(self))  # now, so that the cache counts it


def kept_filter(owner: object, weight: Array, conv: ConvProgram) -> KeptWeight:
    """`weight` holds the values of the caller's object `owner`."""
    key = id(owner), weight.shape, conv.packing
    return _filters.get(key, lambda: _Filter(owner, weight, conv))
