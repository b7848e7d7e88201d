"""From a kernel's Python source to callable machine code, through the caches.

LLVM and the kernel language are imported only once something has to be compiled.
"""

import _thread
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from weldnn.core.concurrency.imports import import_whole
from weldnn.core.concurrency.lru import LruCache
from weldnn.core.system import system
from weldnn.core.system.installation import installation
from weldnn.core.target import GENERIC, Target
from weldnn.jit import disk_cache
from weldnn.jit.code import Block, Code, Source
from weldnn.jit.linker import link
from weldnn.jit.llvm_access import COMPILER_SLOTS

StoredCode = Block | tuple[bytes, ...]
"""Functions as they are kept for another process: linked, or as objects for LLVM's linker."""

_loaded = LruCache(capacity=2048, byte_limit=32 * 2**20)


def load(source: Source, target: Target) -> Code:
    """The code for `source`, from memory, else from the disk cache, else compiled."""
    return _loaded.get((source, target), lambda: _load_object(object_file(source, target)))


def object_file(source: Source, target: Target) -> bytes:
    """The object file for `source`, from the disk cache or else compiled. Any target will do."""
    identity = None
    with suppress(_UnknownCode):
        identity = _describe((source.emit, source.constants))
    return _cached_object(identity, lambda: source, target)


@cache
def load_routine(module: str, name: str) -> Code:
    """The code that a function of weldnn's writes, whose module is imported only to compile it.

    It stays loaded, and is for any processor of the host's architecture.
    """
    assert disk_cache.covers(module)
    image = _cached_object(
        (module, name),
        lambda: Source(getattr(import_whole(module), name)),
        GENERIC._replace(triple=host_triple()),
    )
    return _load_object(image)


def load_callback(emit: Callable[..., Any], context: int) -> Code:
    """A function for another library to call, with the address `context` compiled in.

    It is thus of no use to another process, and is not cached.
    """
    source = Source(emit, (("context_address", context),))
    return _load_object(_backend().compile_object(source, GENERIC._replace(triple=host_triple())))


@contextmanager
def loading_ahead(sources: Iterable[Source], target: Target, helpers: int) -> Iterator[None]:
    """Load `sources` from the last on up to `helpers` threads, while the body loads the first."""
    pending = [source for source in sources if (source, target) not in _loaded]

    def load_pending() -> None:
        with suppress(Exception):  # the list is empty, or the caller will meet the same error
            while True:
                load(pending.pop(), target)

    try:
        with suppress(RuntimeError):  # the system refuses more threads
            for _ in range(min(helpers, COMPILER_SLOTS - 1, len(pending) - 1)):
                _thread.start_new_thread(load_pending, ())
        yield
    finally:
        pending.clear()


def stored_form(images: Sequence[bytes]) -> StoredCode:
    """What `load_stored` takes, given each function's object file."""
    return tuple(images) if system.linking.llvm_linker else link(images)


def load_stored(stored: StoredCode) -> list[Code]:
    """Load functions that were compiled for this processor."""
    return stored.load() if isinstance(stored, Block) else _backend().link(stored)


@cache
def host_triple() -> str:
    return system.triple() or _backend().process_triple()


def _backend() -> Any:
    return import_whole("weldnn.jit.backend")


def _cached_object(identity: object, source: Callable[[], Source], target: Target) -> bytes:
    """An object file from the disk cache, or else a new one. `identity` None has no entry."""
    processor = target.triple, target.cpu, target.features, target.lanes, target.registers
    description = repr((identity, processor))
    image = disk_cache.read(disk_cache.key_for(description)) if identity else None
    if image is None:
        image = _backend().compile_object(source(), target)
        if identity:  # the key is made again, for the llvmlite that has been imported meanwhile
            disk_cache.write(disk_cache.key_for(description), image)
    return image


def _load_object(image: bytes) -> Code:
    (code,) = load_stored(stored_form([image]))
    code.image, code.nbytes = image, code.nbytes + len(image)
    return code


class _UnknownCode(Exception):
    """A function's source file is unknown or has changed, so its kernel has no disk cache key."""


def _describe(constant: object) -> object:
    """Replace functions, whose repr holds an address, by their name and their code's digest."""
    if inspect.isfunction(constant):
        name = constant.__module__, constant.__qualname__
        if disk_cache.covers(constant.__module__):
            return name
        if digest := installation.digest_of_external(inspect.unwrap(constant).__code__.co_filename):
            return name, digest
        raise _UnknownCode
    if type(constant) is tuple:
        return tuple(map(_describe, constant))
    return constant
