"""Records how arrays are computed from a model's constants, so that another process can redo it.

A saved plan holds these recipes in place of the arrays, which are weights in another form. Planning
calls `derived` for each such computation. It costs nothing unless a `Journal` is recording.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import DType

_Result = TypeVar("_Result")


@dataclass(eq=False)
class Block:
    """One allocation, and what fills it."""

    nbytes: int
    origin: Call | InFile | Repeated | Array
    """The array that owns it, if no recorded call made it."""

    def memory(self, file: bytes, known: dict[Block, Array]) -> Array:
        """Its bytes, made again unless they are `known`. What it takes on the way joins those."""
        if self not in known:
            match self.origin:
                case Call() as call:
                    known[self] = call.repeated(self.nbytes, lambda b: b.memory(file, known))
                case InFile(offset):
                    known[self] = np.frombuffer(file, np.uint8, self.nbytes, offset)
                case Repeated(pattern):
                    known[self] = np.frombuffer(pattern * (self.nbytes // len(pattern)), np.uint8)
                case array:
                    known[self] = bytes_of(array)
        return known[self]


class InFile(NamedTuple):
    offset: int


class Repeated(NamedTuple):
    pattern: bytes


class Placement(NamedTuple):
    """Where an array lies in its block. The fields are arguments of `np.ndarray`."""

    shape: Shape
    dtype: DType
    offset: int
    strides: Shape

    def within(self, memory: Array) -> Array:
        return np.ndarray(buffer=memory, **self._asdict())


class View(NamedTuple):
    block: Block
    placement: Placement


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Any]
    """With a `View` for each array."""
    number: int
    """Which of its results fills the block."""
    placement: Placement

    def repeated(self, nbytes: int, memory_of: Callable[[Block], Array]) -> Array:
        arguments = _map(lambda v: v.placement.within(memory_of(v.block)), View, self.arguments)
        with np.errstate(all="ignore"):
            result = _listed(self.function(*arguments))[self.number]
        memory = np.zeros(nbytes, np.uint8)
        self.placement.within(memory)[...] = result
        return memory


class Journal:
    """Knows the block of each array. It keeps no array alive that it can make again."""

    def __init__(self) -> None:
        self._blocks: dict[int, tuple[weakref.ref[Array], Block]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _journal.set(self)
        try:
            yield
        finally:
            _journal.reset(token)

    def view(self, array: Array) -> View:
        owner = owner_of(array)
        low, high = byte_bounds(owner)
        if not self._knows(owner):
            self._blocks[id(owner)] = weakref.ref(owner), Block(high - low, owner)
        block, offset = self._blocks[id(owner)][1], array.ctypes.data - low
        return View(block, Placement(array.shape, array.dtype, offset, array.strides))

    def note(self, function: Callable[..., Any], arguments: list[Any], results: object) -> None:
        """A result that views an argument, or that an inner call has made, keeps its block."""
        arguments = _map(self.view, np.ndarray, arguments)
        for number, result in enumerate(_listed(results)):
            if isinstance(result, np.ndarray) and not self._knows(owner_of(result)):
                block, placement = self.view(result)
                block.origin = Call(function, arguments, number, placement)

    def _knows(self, owner: Array) -> bool:
        return id(owner) in self._blocks and self._blocks[id(owner)][0]() is owner


_journal = ContextVar[Journal | None]("journal", default=None)


def derived(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """`function(*arguments)`, which gives an array or a list of them. It should be picklable."""
    results = function(*arguments)
    if journal := _journal.get():
        journal.note(function, [*arguments], results)
    return results


def from_sizes(table: Array) -> Array:
    """Vouches that a new array follows from sizes alone, so that a saved plan may hold it."""
    if journal := _journal.get():
        journal.view(table).block.origin = Repeated(bytes_of(owner_of(table)).tobytes())
    return table


def owner_of(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def bytes_of(owner: Array) -> Array:
    return owner.ravel("K").view(np.uint8)


def _listed(results: Any) -> Any:
    return results if isinstance(results, list | tuple) else [results]


def _map(function: Callable[[Any], Any], kind: type, thing: Any) -> Any:
    """Replaces everything of one kind, in plain lists and tuples to any depth."""
    if type(thing) in {list, tuple}:
        return type(thing)(_map(function, kind, part) for part in thing)
    return function(thing) if isinstance(thing, kind) else thing
