"""Keeps the plans of a model's file on disk, so that a later process need not read or plan.

An entry has a plan's code and words, but no weights. It says where in the files they lie, and how
planning derived others from them. They are derived and packed again from there. A plan with an
array that cannot be accounted for in that way is not saved.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from weldnn.api.model.source import ModelSource, Partition
from weldnn.core.arrays import Array
from weldnn.core.concurrency.locks import ForkSafeLock
from weldnn.core.errors import WeldnnError
from weldnn.core.stored.derivations import UNPICKLABLE, Counter, Files, InFile, Journal, View
from weldnn.core.system.installation import installed_version
from weldnn.core.system.snapshot import LEAST_MAPPED_BYTES
from weldnn.jit import disk_cache
from weldnn.jit.file_digest import file_digest
from weldnn.runtime import Program
from weldnn.runtime.assembly import Assembly
from weldnn.runtime.memory import Recycler, Slabs
from weldnn.runtime.plan import Plan
from weldnn.runtime.store import Named, Store

MOST_ENTRY_BYTES = disk_cache.BYTES_LIMIT // 8

InnerPlans = Callable[[int, ModelSource], "SavedPlans"]
"""Gives the saved plans of a model within the model, such as a loop's body, by its number."""
Read = Callable[[InnerPlans], tuple[ModelSource, bool]]
"""Reads the model, and also tells whether that has warned."""
Save = Callable[[object], None]


def save_nothing(request: object) -> None:
    """The `Save` of a plan that cannot be saved."""


class SavedPlans:
    """The plans of one model in the disk cache.

    A partition is saved by pickling. If it holds methods of the object that builds the model's
    graphs, they are saved by name, and the model is read when one of them is called.
    """

    def __init__(self, journal: Journal, settings: object, read: Read) -> None:
        """`settings` are all that plans depend on, besides the files, the code and the request."""
        self._journal, self._read, self._lock = journal, read, ForkSafeLock()
        self._source: ModelSource | None = None
        self._onnx, self._settings = _onnx_versions(), settings
        self._name = repr((disk_cache.planner_digest(), self._onnx, settings))
        self._digests: dict[str, str] = {}

    def source(self) -> ModelSource:
        """That of files which have been read before reads them only when it has to."""
        files = self._journal.files
        if locations := disk_cache.read(files_key := self._key("files")):
            with suppress(WeldnnError, OSError):  # reading gives the better message
                for location in pickle.loads(locations):
                    files[location]  # which takes its snapshot
                if entry := disk_cache.read(self._key("signature")):
                    return ModelSource(
                        build=lambda tensors: self._real_source().build(tensors),
                        state=lambda: self._real_source().state(),
                        **pickle.loads(entry),
                    )
        source = self._real_source()
        if not self._has_warned:  # or else each load has to read, in order to warn
            plain = {name: value for name, value in vars(source).items() if not callable(value)}
            self._write(self._key("signature"), pickle.dumps(plain))
            self._write(files_key, pickle.dumps([*files]))
        return source

    def restore(
        self, request: object, store: Store, recycler: Recycler
    ) -> tuple[Partition, Program, Sequence[str]] | None:
        """The partition, program and notes that were saved for this request."""
        if (found := disk_cache.read(self._key(request))) is None:
            return None
        files, unpickler = self._journal.files, pickle.Unpickler(io.BytesIO(found))
        unpickler.persistent_load = self._restored_part  # type: ignore[method-assign]
        partition, plan, views, notes = _Entry(*unpickler.load())
        slabs, count = Slabs(), plan.lasting_constants
        lasting = [
            store.derive(view.block.name, (), partial(_lasting_memory, self._journal, view, slabs))
            for view in views[:count]
        ]
        constants: list[Array | Named] = [
            *(e.arrays[0][v.placement.offset :] for e, v in zip(lasting, views, strict=False)),
            *(_named(view, partial(_array, files, view)) for view in views[count:]),
        ]
        program = Program.load(Assembly(plan, constants, derived=lasting), store, recycler)
        _release(files)
        return partition, program, notes

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Every plan is made within this, since later ones share arrays with it."""
        try:
            with self._journal.recording():
                yield
        finally:
            _release(self._journal.files)

    def load_new(
        self,
        partition: Partition,
        assembly: Assembly,
        notes: Sequence[str],
        load: Callable[[Assembly], Program],
    ) -> tuple[Program, Save]:
        """Load a new plan, so that it shares packed weights with restored ones.

        The function saves it for a request, unless that would take weights.
        """
        arrays: Any = assembly.constants
        views, count = [*map(self._journal.recipe, arrays)], assembly.plan.lasting_constants
        constants = [
            _named(view, partial(np.asarray, array)) if view and number >= count else array
            for number, (view, array) in enumerate(zip(views, arrays, strict=True))
        ]
        program, stream = load(assembly._replace(constants=constants)), io.BytesIO()
        if all(views):
            pickler = pickle.Pickler(stream)
            pickler.persistent_id = self._saved_part  # type: ignore[method-assign]
            with suppress(*UNPICKLABLE):
                pickler.dump((partition, program.stored_plan(), views, notes))
                return program, lambda request: self._write(self._key(request), stream.getvalue())
        return program, save_nothing

    def _saved_part(self, thing: Any) -> View | str | None:
        """Every array passes through here, and none comes out with its elements."""
        if isinstance(thing, np.ndarray):
            if view := self._journal.recipe(thing):
                return view
            raise pickle.PicklingError("an array is neither in the file nor derived from it")
        is_method = isinstance(thing, MethodType) and thing.__self__ is self._builder()
        return thing.__name__ if is_method else None

    def _restored_part(self, part: View | str) -> Any:
        if isinstance(part, str):
            return partial(self._call_builder, part)
        array = _array(self._journal.files, part).copy()
        self._journal.enter_copy(array, part)  # the next partition may be planned with it
        return array

    def _call_builder(self, method: str, *arguments: Any) -> Any:
        return getattr(self._builder(), method)(*arguments)

    def _builder(self) -> object:
        return self._real_source().build.__self__  # type: ignore[attr-defined]

    def _key(self, request: object) -> str:
        for location, file in self._journal.files.items():
            if location not in self._digests:
                self._digests[location] = file_digest(file.contents, file.release)
        return disk_cache.key_for(f"{self._name}{sorted(self._digests.items())}{request!r}")

    def _write(self, key: str, entry: bytes) -> None:
        if len(entry) <= MOST_ENTRY_BYTES and _onnx_versions() == self._onnx:
            disk_cache.write(key, entry)

    def _real_source(self) -> ModelSource:
        with self._lock:
            if self._source is None:
                with self.recording():
                    inner = partial(_inner_plans, self._journal, self._settings, self._digests)
                    self._source, self._has_warned = self._read(inner)
            return self._source


class _Entry(NamedTuple):
    partition: Partition
    plan: Plan
    constants: list[View]
    notes: Sequence[str]


def _inner_plans(
    journal: Journal, outer: object, digests: dict[str, str], number: int, source: ModelSource
) -> SavedPlans:
    inner = SavedPlans(journal.for_inner_model(), (outer, number), lambda _: (source, False))
    inner._digests = digests
    return inner


def _named(view: View, make: Callable[[], Array]) -> Named:
    return Named((view.block.name, view.placement.offset), make)


def _array(files: Files, view: View) -> Array:
    """What is only packed is read where it lies, aligned or not, and one weight at a time."""
    if view.block.nbytes >= LEAST_MAPPED_BYTES // 16:
        _release(files)
    return view.placement.within(view.block.memory(files))


def _lasting_memory(journal: Journal, view: View, slabs: Slabs) -> list[Array]:
    """An aligned copy of the block. A large table stays in the file, since runs read few rows."""
    block, files = view.block, journal.files
    if isinstance(block.origin, Counter):
        return [journal.stream(block.origin).counter]
    memory = block.memory(files)
    if isinstance(block.origin, InFile) and block.nbytes >= LEAST_MAPPED_BYTES:
        return [memory]
    copy = slabs.empty([block.nbytes], np.uint8)
    copy[:] = memory
    _release(files)
    return [copy]


def _release(files: Files) -> None:
    for file in [*files.values()]:
        file.release()


def _onnx_versions() -> tuple[str | None, str | None]:
    """The one that runs, or would, and the installed one. onnx infers types and folds constants."""
    installed = installed_version("onnx")
    return getattr(sys.modules.get("onnx"), "__version__", installed), installed
