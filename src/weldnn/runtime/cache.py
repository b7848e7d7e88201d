"""The cache of loaded plans, which finds the one for a request's sizes.

A general plan serves all sizes of one class that pass its guards. The first sizes of a request,
and any that keep coming, get an exact plan that is tuned to them. Both kinds take the same
choices wherever those change bits.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from weldnn.core.concurrency.lru import LruCache, Sized
from weldnn.core.sizes.trace import size_class
from weldnn.runtime.openmp import planning_target
from weldnn.runtime.program import Program

_MOST_PLANS_OF_A_CLASS = 12
_REPEATS_WORTH_TUNING = 16


class Planned(Sized, Protocol):
    """A program, and whatever else its owner keeps with it."""

    @property
    def program(self) -> Program: ...


_Entry = TypeVar("_Entry", bound=Sized)
_Planned = TypeVar("_Planned", bound=Planned)


@dataclass
class SizeHistory:
    """The sizes that one kind of request has come in."""

    first: Hashable = None
    last: Hashable = None
    repeats: int = 0

    def is_usual(self, sizes: Hashable) -> bool:
        """Notes these sizes, and tells whether they deserve an exact plan."""
        self.first = self.first or sizes
        self.last, self.repeats = sizes, (self.repeats + 1) * (self.last == sizes)
        return sizes == self.first or self.repeats >= _REPEATS_WORTH_TUNING


class PlanCache(LruCache):
    """Each owner of plans has one, so that they go when it does: a model, a segment, the calls."""

    def __init__(self, capacity: int, byte_limit: int) -> None:
        super().__init__(capacity, byte_limit, footprint)

    def find(self, key: Hashable, make: Callable[[], _Entry], *, evicts: bool = True) -> _Entry:
        """The entry for `key`, on the target and threads that a run from here would have."""
        return self.get((key, planning_target()), make, evicts=evicts)

    def find_sized(
        self,
        key: Hashable,
        sizes: tuple[int, ...],
        history: SizeHistory,
        make: Callable[[bool], _Planned],
    ) -> tuple[_Planned, Program]:
        """An entry, and its program at these open sizes. The caller has to `evict`.

        `make(exact)` plans for the sizes. It may give an exact plan when asked for a general one.
        """
        target = planning_target()
        exact = (key, sizes), target
        if sizes and not (history.is_usual(sizes) or exact in self):
            for number in range(_MOST_PLANS_OF_A_CLASS):
                general = key, number, target, *map(size_class, sizes)
                entry = self.get(general, partial(make, False), evicts=False)
                if not entry.program.plan.symbols:
                    break
                if program := entry.program.at(sizes):
                    return entry, program
        entry = self.get(exact, partial(make, True), evicts=False)
        return entry, entry.program


def footprint(entries: Iterable[Any]) -> int:
    """The bytes that these entries keep between runs. What several of them share counts once."""
    own, shared = 0, dict[int, int]()
    for entry in entries:
        own += entry.nbytes
        shared |= getattr(getattr(entry, "program", entry), "allocations", {})
    return own + sum(shared.values())
