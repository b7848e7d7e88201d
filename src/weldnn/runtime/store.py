"""The cache of prepared weights, and of all else that is derived from constants."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.concurrency.lru import WeakCache


@dataclass(eq=False)
class Derived:
    arrays: Sequence[Array]
    sources: Sequence[Array | None] = ()
    """Held so that no other array can take on their identities."""


class Named(NamedTuple):
    """A constant that only a prepare phase reads. It is made only if its results have to be."""

    name: Hashable
    """Equal names stand for equal contents."""
    make: Callable[[], Array]


class Store:
    """An entry lasts as long as a program or a layer holds it, so their bounds are the store's."""

    def __init__(self) -> None:
        self._entries = WeakCache()

    def derive(
        self,
        key: Hashable,
        sources: Sequence[Array | Named | None],
        make: Callable[[], Sequence[Array]],
    ) -> Derived:
        names = (source.name if isinstance(source, Named) else id(source) for source in sources)
        held = [source for source in sources if not isinstance(source, Named)]
        return self._entries.get((key, *names), lambda: Derived(make(), held))


shared_store = Store()
"""For all but models, whose memory goes when they do."""


def allocations(entries: Iterable[Derived]) -> dict[int, int]:
    """The size of each allocation that these keep alive, by its identity."""
    arrays = (array for entry in entries for array in entry.arrays)
    owners = (array.base if isinstance(array.base, np.ndarray) else array for array in arrays)
    return {id(owner): owner.nbytes for owner in owners}
