"""Records how arrays follow from a model's files, so that another process can make them again.

A saved plan holds these recipes in place of the arrays, which are weights in another form. Reading
calls `in_file` for each tensor, and planning calls `derived` for each computation on them. Neither
costs anything unless a `Journal` is recording.
"""

from __future__ import annotations

import io
import pickle
import weakref
from _blake2 import blake2b
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import DType
from weldnn.core.random_stream import Stream

if TYPE_CHECKING:
    from weldnn.core.system.snapshot import Snapshot

_Result = TypeVar("_Result")
Files = Mapping[str, "Snapshot"]
"""A model's files by location. That of its own is empty."""

UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError, RecursionError)
_PREFIX = 64  # bytes
_LEAST_VIEWED_BYTES = 2**15
_MOST_SEARCHES = 32  # of the whole file, as the sum of the bytes that were passed over


@dataclass(eq=False)
class Block:
    """One allocation, and what fills it."""

    nbytes: int
    origin: Origin | None
    """None if that is not known."""

    @cached_property
    def name(self) -> bytes | None:
        """A digest of its recipe, the same in any process. None if there is no whole recipe."""
        with suppress(*UNPICKLABLE):
            if self.origin:
                _Namer(stream := io.BytesIO()).dump((self.nbytes, self.origin))
                return blake2b(stream.getvalue(), digest_size=24).digest()
        return None

    def memory(self, files: Files) -> Array:
        """Its bytes, made again. A chain of calls may be too long for recursion."""
        known, pending = dict[Block, Array](), [self]
        while pending:
            if (block := pending.pop()) in known:
                continue
            match block.origin:
                case Call() as call:
                    if missing := [source for source in call.sources() if source not in known]:
                        pending += block, *missing
                    else:
                        known[block] = call.repeated(block.nbytes, known)
                case InFile(location, offset):
                    contents = files[location].contents
                    known[block] = np.frombuffer(contents, np.uint8, block.nbytes, offset)
                case Repeated(pattern):
                    known[block] = np.frombuffer(pattern * (block.nbytes // len(pattern)), np.uint8)
                case _:
                    raise AssertionError("a block without a recipe cannot be made again")
        return known[self]


class _Namer(pickle.Pickler):
    """Writes a recipe with names for the blocks in it, and refuses one that holds an array."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.fast = True  # equal parts are written alike, whether they are one object or not

    def persistent_id(self, thing: Any) -> bytes | None:
        if isinstance(thing, np.ndarray) or (isinstance(thing, Block) and not thing.name):
            raise pickle.PicklingError("an array is neither in the file nor derived from it")
        return thing.name if isinstance(thing, Block) else None


class InFile(NamedTuple):
    location: str
    offset: int


class Repeated(NamedTuple):
    pattern: bytes


class Counter(NamedTuple):
    """That of a random node's `Stream`, which runs change. Each load starts it anew."""

    node: str
    seed: float | None


class Placement(NamedTuple):
    """Where an array lies in its block. The fields are arguments of `np.ndarray`."""

    shape: Shape
    dtype: DType
    offset: int
    strides: Shape

    def within(self, memory: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)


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

    def sources(self) -> list[Block]:
        views: list[View] = []
        _map(views.append, View, self.arguments)
        return [view.block for view in views]

    def repeated(self, nbytes: int, known: Mapping[Block, Array]) -> Array:
        arguments = _map(lambda v: v.placement.within(known[v.block]), View, self.arguments)
        with np.errstate(all="ignore"):
            result = np.asarray(_listed(self.function(*arguments))[self.number])
        if _fills(result, nbytes) and result.strides == self.placement.strides:
            return bytes_of(result)
        memory = np.zeros(nbytes, np.uint8)
        self.placement.within(memory)[...] = result
        return memory


Origin = Call | InFile | Repeated | Counter


class Journal:
    """Knows the block of each array that was made while it recorded. It keeps none alive."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self._blocks: dict[int, tuple[weakref.ref[Array], Block]] = {}
        self._survivors = self._position = self._searched = 0
        self._checked: dict[bytes, weakref.ref[Array]] = {}
        self._streams: dict[str, Stream] = {}

    def for_inner_model(self) -> Journal:
        """One that knows the same arrays, for a model whose nodes may have the same names."""
        inner = copy(self)
        inner._streams = {}
        return inner

    def stream(self, counter: Counter) -> Stream:
        """The node's one stream, for plans that are restored and for those that are made."""
        stream = self._streams.setdefault(counter.node, Stream(counter.seed))
        self.enter(stream.counter, counter)
        return stream

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _journal.set(self)
        try:
            yield
        finally:
            _journal.reset(token)
            if len(self._blocks) > 2 * self._survivors:
                for key, (owner, _) in self._blocks.copy().items():
                    if owner() is None:
                        self._blocks.pop(key, None)
                self._checked = {n: r for n, r in self._checked.copy().items() if r() is not None}
                self._survivors = len(self._blocks)

    def recipe(self, array: Array) -> View | None:
        """The array as a view of a block, if that can be made again to the bit."""
        view, owner = self.view(array), owner_of(array)
        if not (name := view.block.name):
            return None
        is_checked = (checked := self._checked.get(name)) and checked() is owner
        if not (is_checked or isinstance(view.block.origin, Counter)):
            if not np.array_equal(view.block.memory(self.files), bytes_of(owner)):
                return None
            self._checked[name] = weakref.ref(owner)
        return view

    def view(self, array: Array) -> View:
        owner = owner_of(array)
        block = self._block_of(owner) or self.enter(owner, _repetition(owner))
        return View(block, _placement(array))

    def enter(self, array: Array, origin: Origin | None) -> Block:
        """Give a new block to the allocation that holds the array."""
        owner = owner_of(array)
        low, high = byte_bounds(owner)
        block = Block(high - low, None if owner.dtype.hasobject else origin)
        self._blocks[id(owner)] = weakref.ref(owner), block
        return block

    def note(self, function: Callable[..., Any], arguments: list[Any], results: object) -> None:
        """A result that views an argument, or that an inner call has made, keeps its block."""
        arguments = _map(self.view, np.ndarray, arguments)
        for number, result in enumerate(_listed(results)):
            if isinstance(result, np.ndarray) and not self._block_of(owner_of(result)):
                call = Call(function, arguments, number, _placement(result))
                self.enter(result, self._undone_conversion(call, result) or call)

    def enter_copy(self, array: Array, original: View) -> None:
        """Note that an array has a view's elements. A copy of a whole block shares that block."""
        if (known := self._block_of(owner_of(array))) and known.origin:
            return
        block, placement = original
        if array.base is None and _fills(array, block.nbytes) and _placement(array) == placement:
            self._blocks[id(array)] = weakref.ref(array), block
        else:
            self.enter(array, Call(np.asarray, [original], 0, _placement(array)))

    def find(self, contents: bytes | memoryview) -> int:
        """Where the model's own file has these bytes, or -1. Tensors mostly come in its order."""
        file = self.files[""].contents
        if self._searched > _MOST_SEARCHES * max(len(file), 2**24):
            return -1
        for start in self._position, 0:
            # A search is slow to prepare for long contents.
            offset = file.find(contents[:_PREFIX], start)
            if offset >= 0 and file[offset : offset + len(contents)] != bytes(contents):
                offset = file.find(contents, offset)
            self._searched += (offset if offset >= 0 else len(file)) - start
            if offset >= 0:
                if len(contents) >= _PREFIX or not start:  # a short match may be by chance
                    self._position = offset + len(contents)
                break
        return offset

    def _undone_conversion(self, call: Call, result: Array) -> Origin | None:
        """The place of a file's tensor, if the call converts a wider copy back to those bytes."""
        match call:
            case Call(np.asarray, [View(Block(_, Call(np.asarray, [View(block, _), _])), _), _]):
                owner = owner_of(result)
                is_candidate = isinstance(block.origin, InFile) and block.nbytes == owner.nbytes
                if is_candidate and np.array_equal(block.memory(self.files), bytes_of(owner)):
                    return block.origin
        return None

    def _block_of(self, owner: Array) -> Block | None:
        found = self._blocks.get(id(owner))
        return found[1] if found and found[0]() is owner else None


_journal = ContextVar[Journal | None]("journal", default=None)


def in_file(tensor: Array, place: InFile | None = None) -> Array:
    """Notes that a new array's bytes are in a file: by default, somewhere in the model's own.

    A large one is replaced by a view of the file, which may not be aligned.
    """
    if not (journal := _journal.get()) or not _fills(tensor, owner_of(tensor).nbytes):
        return tensor
    is_large = tensor.nbytes >= _LEAST_VIEWED_BYTES
    if not place and (is_large or not _repetition(tensor)):
        offset = journal.find(bytes_of(tensor).data)
        place = InFile("", offset) if offset >= 0 else None
    if place and is_large:
        memory = Block(tensor.nbytes, place).memory(journal.files)
        tensor = np.ndarray(tensor.shape, tensor.dtype, memory)
    elif place:
        tensor = np.require(tensor, requirements="A")
    if place:
        journal.enter(tensor, place)
    return tensor


def in_file_as_varints(tensor: Array, encoded: bytes) -> Array:
    """Notes that the model's file has a new array's elements as protocol buffers' integers."""
    journal = _journal.get()
    if journal and not _repetition(tensor) and (offset := journal.find(encoded)) >= 0:
        whole = Placement((len(encoded),), np.dtype(np.uint8), 0, (1,))
        arguments = [
            View(Block(len(encoded), InFile("", offset)), whole),
            tensor.shape,
            tensor.dtype,
        ]
        journal.enter(tensor, Call(_decode_varints, arguments, 0, _placement(tensor)))
    return tensor


def derived(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """`function(*arguments)`, which gives an array or a list of them. It should be picklable."""
    results = function(*arguments)
    if journal := _journal.get():
        journal.note(function, [*arguments], results)
    return results


def copied(array: Array, original: Array) -> Array:
    """Notes that the first array has the elements of the second, and returns it."""
    if journal := _journal.get():
        journal.enter_copy(array, journal.view(original))
    return array


def recorded_stream(node: str, seed: float | None) -> Stream | None:
    """A random node's stream, if a journal is recording."""
    return journal.stream(Counter(node, seed)) if (journal := _journal.get()) else None


def from_sizes(table: Array) -> Array:
    """Vouches that a new array follows from sizes alone, so that a saved plan may hold it."""
    if (journal := _journal.get()) and table.size and not table.dtype.hasobject:
        journal.enter(table, Repeated(bytes_of(owner_of(table)).tobytes()))
    return table


def owner_of(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def bytes_of(owner: Array) -> Array:
    return owner.ravel("K").view(np.uint8)


def _decode_varints(encoded: Array, shape: Shape, dtype: DType) -> Array:
    """Each byte has seven bits of a number, the lowest first, and an eighth if more follow."""
    lasts = np.flatnonzero(encoded < 128)
    lengths, numbers = np.diff(lasts, prepend=-1), np.zeros(len(lasts), f"u{dtype.itemsize}")
    for back in range(lengths.max(initial=0)):
        bits = encoded.take(lasts - back, mode="clip") & 127
        numbers = np.where(back < lengths, numbers << 7 | bits, numbers)
    return numbers.view(dtype).reshape(shape)


def _placement(array: Array) -> Placement:
    offset = array.ctypes.data - byte_bounds(owner_of(array))[0]
    return Placement(array.shape, array.dtype, offset if array.size else 0, array.strides)


def _fills(array: Array, nbytes: int) -> bool:
    """Whether the array is so many bytes of plain numbers, in order and without gaps."""
    return array.nbytes == nbytes and array.flags.c_contiguous and not array.dtype.hasobject


def _repetition(array: Array) -> Repeated | None:
    """The array's one element, if it is that throughout."""
    if not _fills(array, array.nbytes) or not array.itemsize:
        return None
    elements = bytes_of(array).reshape(-1, array.itemsize)
    is_repeated = all((part == elements[:1]).all() for part in (elements[:_PREFIX], elements))
    return Repeated(elements[:1].tobytes() or b"\0") if is_repeated else None


def _listed(results: Any) -> Any:
    return results if isinstance(results, list | tuple) else [results]


def _map(function: Callable[[Any], Any], kind: type, thing: Any) -> Any:
    """Replaces everything of one kind, in plain lists and tuples to any depth."""
    if type(thing) in {list, tuple}:
        return type(thing)(_map(function, kind, part) for part in thing)
    return function(thing) if isinstance(thing, kind) else thing
