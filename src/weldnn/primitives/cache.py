"""The one cache of ready primitives, behind functions, layers and descriptors alike."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from weldnn.core.lru import LruCache, Sized
from weldnn.jit.host import active_target

_Primitive = TypeVar("_Primitive", bound=Sized)

primitives = LruCache(capacity=1024, byte_limit=64 * 2**20)


def cached(key: Hashable, make: Callable[[], _Primitive]) -> _Primitive:
    return primitives.get((key, active_target()), make)
