"""All that LLVM does: it compiles listings, and on macOS and Windows it links them too."""

import inspect
import weakref
from collections.abc import Iterable
from functools import cache
from itertools import count

import llvmlite.binding as llvm

from weldnn.core.concurrency.interrupts import uninterruptible
from weldnn.core.system import system, system_of
from weldnn.core.target import Target
from weldnn.jit.code import Code, Source
from weldnn.jit.kernel import Kernel
from weldnn.jit.listing import ENTRY_POINT, writing
from weldnn.jit.llvm_access import await_at_fork_and_exit, in_llvm
from weldnn.jit.llvmlite_private import emit_object, llvm_lock, run_passes
from weldnn.jit.types import I64
from weldnn.jit.values import Value, as_value

_LIBRARY_OVERHEAD = 16 * 2**10  # a library takes whole pages, and LLVM's records
_libraries: list[tuple[weakref.ref[Code], object]] = []
_library_names = count()

await_at_fork_and_exit(llvm_lock)
process_triple = uninterruptible(llvm.get_process_triple)


def compile_object(source: Source, target: Target) -> bytes:
    """The object file for `source`, for any target, present or not."""

    def emit(slot: int) -> bytes:
        machine = _machine(*_processor(target), slot)
        return emit_object(machine, _optimized(_listing(source, target), machine))

    return in_llvm(emit)


def link(images: Iterable[bytes]) -> list[Code]:
    """Load object files with LLVM's linker. A later call unloads those that are no longer used."""
    return in_llvm(lambda _: [*map(_link_object, images)])


def assembly(source: Source, target: Target) -> str:
    """The assembly of `source`, for any target, present or not."""
    return assembly_of_listing(_listing(source, target), target)


def assembly_of_listing(listing: str, target: Target) -> str:
    def assemble(slot: int) -> str:
        machine = _machine(*_processor(target), slot)
        return str(machine.emit_assembly(_optimized(listing, machine)))

    return in_llvm(assemble)


def _link_object(image: bytes) -> Code:
    with llvm_lock:
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        library = builder.export_symbol(ENTRY_POINT).link(_linker(), next(_library_names))
        code = Code(library[ENTRY_POINT], len(image) + _LIBRARY_OVERHEAD)
        # A library's finalizer calls LLVM, so it is dropped here under the lock, not with its code.
        _libraries[:] = [pair for pair in _libraries if pair[0]()]
        _libraries.append((weakref.ref(code), library))
        return code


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
    llvm.initialize_native_asmparser()  # for inline assembly
    linking = system_of(triple).linking
    return llvm.Target.from_triple(triple + linking.triple_suffix).create_target_machine(
        cpu, features, opt=2, reloc=linking.relocation, codemodel=linking.code_model
    )


@cache
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=system.linking.llvm_linker != "RuntimeDyld")
