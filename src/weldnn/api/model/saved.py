"""Keeps the first plan of a model's file on disk, so that a later process need not read or plan.

An entry has the plan's code and words, but no weights. It says where in the file they lie, and how
planning derived others from them. They are derived and packed again from there. A plan with an
array that cannot be accounted for in that way is not saved.
"""

from __future__ import annotations

import hashlib
import io
import pickle
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from weldnn.api.model.source import ModelSource, Partition
from weldnn.core.arrays import Array
from weldnn.core.concurrency.locks import ForkSafeLock
from weldnn.core.stored.derivations import (
    Block,
    Call,
    InFile,
    Journal,
    Repeated,
    bytes_of,
    owner_of,
)
from weldnn.core.system.installation import installed_version
from weldnn.jit import disk_cache
from weldnn.jit.file_digest import file_digest
from weldnn.runtime import Program
from weldnn.runtime.assembly import Assembly
from weldnn.runtime.memory import Slabs
from weldnn.runtime.plan import Plan

MOST_ENTRY_BYTES = disk_cache.BYTES_LIMIT // 8
_SMALL = 2**15  # bytes. Planning may swap an array up to this size for an equal one.
_PREFIX = 64
_MOST_MISSES = 8  # each takes a search of the whole file

Reading = tuple[ModelSource, Collection[Any] | None]
"""With the constants as the file has them, or None if the model depends on other files too."""


class SavedPlans:
    """`settings` are all that the plans depend on, besides the file, the code and the request."""

    def __init__(self, file: bytes, settings: object, read: Callable[[bytes], Reading]) -> None:
        self._file: bytes | None = file
        self._read, self._lock = read, ForkSafeLock()
        self._source: ModelSource | None = None
        self._originals: _Originals | None = None
        self._journal: Journal | None = Journal()
        """Until the first plan is found or made."""
        self._onnx = _onnx_versions()
        identity = file_digest(file), disk_cache.planner_digest(), self._onnx
        self._name = repr((identity, settings))

    def source(self) -> ModelSource:
        """That of a file with a saved plan reads the model only when it has to."""
        if (entry := disk_cache.read(self._key("signature"))) is None:
            return self._real_source()
        return ModelSource(
            build=lambda tensors: self._real_source().build(tensors),
            state=lambda: self._real_source().state(),
            **pickle.loads(entry),
        )

    def find(self, request: object) -> tuple[Partition, Assembly] | None:
        file = self._file
        if file is None or (found := disk_cache.read(self._key(request))) is None:
            return None
        partition, plan, pickled, places = _Entry(*pickle.loads(found))
        blocks: list[Block] = pickle.loads(pickled)
        lasting = {number for number, _ in places[: plan.lasting_constants]}
        known, slabs = dict[Block, Array](), Slabs()
        for number, block in enumerate(blocks):
            # What is only packed is read where it lies, aligned or not.
            known[block] = contents = block.memory(file, dict(known))
            if number in lasting:
                known[block] = slabs.empty([block.nbytes], np.uint8)
                known[block][:] = contents
        self.close()
        return partition, Assembly(plan, [known[blocks[n]][offset:] for n, offset in places])

    @contextmanager
    def recording(self) -> Iterator[None]:
        """The first plan is made and saved within this."""
        try:
            with self._recording():
                yield
        finally:
            self.close()

    def close(self) -> None:
        """No plan will be saved from now on, so free what that would take."""
        self._journal = self._originals = None

    def save(
        self, request: object, partition: Partition, program: Program, constants: Sequence[Array]
    ) -> None:
        """Unless Python has a part in its runs, or they change it, or it would take weights."""
        source, journal, originals = self._source, self._journal, self._originals
        if not (source and journal and originals) or partition.finish or program.plan.has_state:
            return
        blocks = _Blocks(journal)
        places = [*map(blocks.place, constants)]
        if (recipes := blocks.pickled(originals)) is None:
            return
        entry = pickle.dumps((partition, program.stored_plan(), recipes, places))
        if len(entry) > MOST_ENTRY_BYTES or _onnx_versions() != self._onnx:
            return
        disk_cache.write(self._key(request), entry)
        signature = vars(source).items()
        plain = {name: value for name, value in signature if not callable(value)}
        disk_cache.write(self._key("signature"), pickle.dumps(plain))

    def _recording(self) -> AbstractContextManager[None]:
        journal = self._journal  # which another thread may drop
        return journal.recording() if journal else nullcontext()

    def _key(self, request: object) -> str:
        return disk_cache.key_for(f"{self._name}{request!r}")

    def _real_source(self) -> ModelSource:
        with self._lock:
            if self._source is None:
                assert self._file is not None
                with self._recording():
                    source, constants = self._read(self._file)
                if constants is None:
                    self.close()
                elif self._journal:
                    self._originals = _Originals(self._file, constants)
                self._source = source
            self._file = None
            return self._source


class _Entry(NamedTuple):
    partition: Partition
    plan: Plan
    blocks: bytes
    """A pickle of their list."""
    places: list[tuple[int, int]]
    """The block of each of the plan's constants, and how far into that its first element lies."""


class _Originals:
    """Where the constants lie whose very bytes are in the file. It keeps none of them alive."""

    def __init__(self, file: bytes, constants: Iterable[Any]) -> None:
        self._large: dict[int, tuple[weakref.ref[Array], int]] = {}
        self._small: dict[bytes, int] = {}
        end, misses = 0, 0  # each is looked for after the one before
        for array in (owner_of(c) for c in constants if isinstance(c, np.ndarray)):
            if not _is_plain(array) or misses > _MOST_MISSES:
                continue
            contents = bytes_of(array).data
            if array.dtype.kind in "biu" and array.nbytes < _PREFIX:
                offset = file.find(contents, end, end + _SMALL)  # sizes are often encoded otherwise
            elif (offset := _find(file, contents, end)) < 0:
                offset, misses = _find(file, contents, 0), misses + 1
            if offset < 0:
                continue
            end = offset + array.nbytes if array.nbytes >= _PREFIX or offset < end else end
            if array.nbytes <= _SMALL:
                self._small[hashlib.sha256(contents).digest()] = offset
            else:
                self._large[id(array)] = weakref.ref(array), offset

    def origin(self, array: Array) -> InFile | Repeated | None:
        """How to fill an array without holding more of it than one number, if there is a way."""
        if not _is_plain(array):
            return None
        if (found := self._large.get(id(array))) and found[0]() is array:
            return InFile(found[1])
        contents = bytes_of(array)
        if (
            array.nbytes <= _SMALL
            and (key := hashlib.sha256(contents.data).digest()) in self._small
        ):
            return InFile(self._small[key])
        elements = contents.reshape(-1, array.itemsize)
        return Repeated(elements[0].tobytes()) if (elements == elements[0]).all() else None


class _Blocks:
    """Numbers the allocations that hold a plan's constants."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._numbers: dict[Block, int] = {}
        self._derived: dict[Block, Array] = {}

    def place(self, array: Array) -> tuple[int, int]:
        block, placement = self._journal.view(array)
        if isinstance(block.origin, Call):
            self._derived[block] = owner_of(array)
        return self._numbers.setdefault(block, len(self._numbers)), placement.offset

    def pickled(self, originals: _Originals) -> bytes | None:
        """None unless each block can be made again, to the bit, from the file."""
        try:
            _WeightlessPickler(stream := io.BytesIO(), originals).dump([*self._numbers])
        except (pickle.PicklingError, AttributeError, RecursionError):  # as for a local function
            return None
        known: dict[Block, Array] = {}
        for block, array in self._derived.items():
            if not np.array_equal(block.memory(b"", dict(known)), bytes_of(array)):
                return None
            known[block] = bytes_of(array)
        return stream.getvalue()


class _WeightlessPickler(pickle.Pickler):
    """Every array passes through here, and none comes out with its elements."""

    def __init__(self, stream: io.BytesIO, originals: _Originals) -> None:
        super().__init__(stream)
        self._originals = originals

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, np.ndarray):
            raise pickle.PicklingError("an array is neither in the file nor derived from it")
        if isinstance(thing, Block) and isinstance(thing.origin, np.ndarray):
            return Block, (thing.nbytes, self._originals.origin(thing.origin) or thing.origin)
        return NotImplemented


def _onnx_versions() -> tuple[str | None, str | None]:
    """The one that runs, or would, and the installed one. onnx infers types and folds constants."""
    installed = installed_version("onnx")
    return getattr(sys.modules.get("onnx"), "__version__", installed), installed


def _is_plain(array: Array) -> bool:
    return bool(array.size) and array.flags.c_contiguous and not array.dtype.hasobject


def _find(file: bytes, contents: memoryview, start: int) -> int:
    """As `file.find`, which is slow to prepare for long contents."""
    offset = file.find(contents[:_PREFIX], start)
    return (
        offset if offset < 0 or file.startswith(contents, offset) else file.find(contents, offset)
    )
