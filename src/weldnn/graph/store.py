"""Arrays derived from a model's constants, shared by all of its plans."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from weldnn.core.arrays import Array
from weldnn.runtime.memory import Slabs


@dataclass(eq=False)
class Derived:
    arrays: Sequence[Array]
    sources: Sequence[Array | None]
    """Held so that no other array can take on their identities."""


class Store:
    """An entry lasts as long as some plan holds it. Plan from one thread at a time."""

    def __init__(self) -> None:
        self._entries: weakref.WeakValueDictionary[Hashable, Derived]
        self._entries = weakref.WeakValueDictionary()
        self.slabs = Slabs()

    def derive(
        self, recipe: Hashable, sources: Sequence[Array | None], make: Callable[[], Sequence[Array]]
    ) -> Derived:
        key = (recipe, *map(id, sources))
        entry = self._entries.get(key)
        if entry is None:
            entry = self._entries[key] = Derived(make(), sources)
        return entry
