"""From a kernel's Python source to callable machine code."""

import _thread
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from typing import NamedTuple

import llvmlite.binding as llvm

from weldnn.core.concurrency.lru import LruCache
from weldnn.core.system import system, system_of
from weldnn.core.system.installation import installation
from weldnn.core.target import Target
from weldnn.jit import disk_cache
from weldnn.jit.kernel import Kernel
from weldnn.jit.listing import ENTRY_POINT, writing
from weldnn.jit.llvm_access import COMPILER_SLOTS, in_llvm
from weldnn.jit.llvmlite_private import emit_object, llvm_lock, run_passes
from weldnn.jit.types import I64
from weldnn.jit.values import Value, as_value

_LOADING_OVERHEAD = 16 * 2**10  # a library takes whole pages, and LLVM's records


class Source(NamedTuple):
    """A native function of 64-bit integers, written by `emit(k, *parameters, **constants)`.

    The repr of the constants names the function in the disk cache, so it must tell them apart
    and stay the same from one process to the next.
    """

    emit: Callable[..., Value | None]
    constants: tuple[tuple[str, Hashable], ...] = ()


class Code:
    """Loaded machine code. Once nothing refers to it any more, a later load unloads it."""

    _names = count()

    def __init__(self, image: bytes) -> None:
        self.image, self.nbytes = image, 2 * len(image) + _LOADING_OVERHEAD
        with llvm_lock:
            builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
            library = builder.export_symbol(ENTRY_POINT).link(_linker(), next(self._names))
            self.address: int = library[ENTRY_POINT]
            # A library's finalizer calls LLVM, so it is dropped here under the lock, not with self.
            _libraries[:] = [pair for pair in _libraries if pair[0]()]
            _libraries.append((weakref.ref(self), library))


_libraries: list[tuple[weakref.ref[Code], object]] = []
_loaded = LruCache(capacity=2048, byte_limit=32 * 2**20)


def load(source: Source, target: Target) -> Code:
    """The code for `source`, from memory, else from the disk cache, else compiled."""

    return _loaded.get(
        (source, target), lambda: in_llvm(lambda slot: Code(_object_image(source, target, slot)))
    )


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


def link(images: Iterable[bytes]) -> list[Code]:
    """Load object files, each the `image` of a `Code` that was compiled for this processor."""
    return in_llvm(lambda _: [*map(Code, images)])


def assembly(source: Source, target: Target) -> str:
    """The assembly of `source`, for any target, present or not."""
    return assembly_of_listing(_listing(source, target), target)


def assembly_of_listing(listing: str, target: Target) -> str:
    def assemble(slot: int) -> str:
        machine = _machine(*_processor(target), slot)
        return str(machine.emit_assembly(_optimized(listing, machine)))

    return in_llvm(assemble)


def _object_image(source: Source, target: Target, slot: int) -> bytes:
    """The object file for `source`, from the disk cache or else newly compiled."""
    key = None
    with suppress(_UnknownCode):
        identity = _describe((source.emit, source.constants))
        registers = target.lanes, target.registers
        key = disk_cache.key_for(repr((identity, _processor(target), registers)))
    image = disk_cache.read(key) if key else None
    if image is None:
        machine = _machine(*_processor(target), slot)
        image = emit_object(machine, _optimized(_listing(source, target), machine))
        if key:
            disk_cache.write(key, image)
    return image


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


def _listing(source: Source, target: Target) -> str:
    signature = inspect.signature(source.emit).parameters.values()
    names = [p.name for p in signature if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
    parameters = [Value(I64, f"%{name}") for name in names]
    with writing(target) as listing:
        result = source.emit(Kernel(), *parameters, **dict(source.constants))
        listing.do(f"ret {as_value(0 if result is None else result)}")
    return listing.module([*map(str, parameters)])


def _optimized(listing: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    # Each module gets a new context, since a context never frees its constants.
    module = llvm.parse_assembly(listing, llvm.create_context())
    module.verify()
    # Kernels arrive unrolled and vectorized, so they only need tidying.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    run_passes(
        passes, module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    )
    return module


def _processor(target: Target) -> tuple[str, str, str]:
    """The triple, CPU name and feature string of LLVM's target machine."""
    # Without this LLVM splits vpdpwssd in two, to shorten a latency that a microtile hides anyway.
    tuning = ["fast-dpwssd"] * any("vnni" in name for name in target.features)
    return target.triple, target.cpu, ",".join(f"+{name}" for name in (*target.features, *tuning))


@cache
def _machine(triple: str, cpu: str, features: str, _slot: int) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    linking = system_of(triple).linking
    return llvm.Target.from_triple(triple + linking.triple_suffix).create_target_machine(
        cpu, features, opt=2, reloc=linking.relocation, codemodel=linking.code_model
    )


@cache
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=system.linking.uses_jit_link)
