"""The cache of loaded plans, which finds the one for a request's sizes.

A plan with open sizes serves all that are in its classes and pass its guards. Plans of the same
classes differ in a guard, so the plan that a request gets does not depend on what ran before.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, Protocol, TypeVar

from weldnn.core.concurrency.lru import LruCache, Sized
from weldnn.core.sizes.trace import size_class
from weldnn.runtime.openmp import planning_target
from weldnn.runtime.program import Program

_MOST_PLANS_OF_A_CLASS = 12


class Planned(Sized, Protocol):
    """A program, and whatever else its owner keeps with it."""

    @property
    def program(self) -> Program: ...


_Entry = TypeVar("_Entry", bound=Sized)
_Planned = TypeVar("_Planned", bound=Planned)


class PlanCache(LruCache):
    """Each owner of plans has one, so that they go when it does: a model, a segment, the calls."""

    def __init__(self, capacity: int, byte_limit: int) -> None:
        super().__init__(capacity, byte_limit, footprint)

    def find(self, key: Hashable, make: Callable[[], _Entry], *, evicts: bool = True) -> _Entry:
        """The entry for `key`, on the target and threads that a run from here would have."""
        return self.get((key, planning_target()), make, evicts=evicts)

    def find_sized(
        self, key: Hashable, sizes: tuple[int, ...], make: Callable[[Hashable], _Planned]
    ) -> tuple[_Planned, Program]:
        """An entry, and its program at these open sizes. The caller has to `evict`.

        `make` plans for the sizes. It gets a name that tells this plan from the key's others.
        """
        target, classes = planning_target(), tuple(map(size_class, sizes))
        # Where sizes are pinned, each needs its own plan, and trying them all would take long.
        for choice in *range(_MOST_PLANS_OF_A_CLASS), sizes:
            name = target, classes, choice
            entry = self.get((key, name), partial(make, name), evicts=False)
            if program := entry.program.at(sizes) if sizes else entry.program:
                return entry, program
        raise AssertionError("a plan does not serve the sizes that it was made for")


def footprint(entries: Iterable[Any]) -> int:
    """The bytes that these entries keep between runs. What several of them share counts once."""
    own, shared = 0, dict[int, int]()
    for entry in entries:
        own += entry.nbytes
        shared |= getattr(getattr(entry, "program", entry), "allocations", {})
    return own + sum(shared.values())
