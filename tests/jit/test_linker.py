"""weldnn's own linker, and the description of the processor that also does without LLVM."""

import ctypes
import pickle
import re
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

import weldnn
from tests.jit.test_mach_o import answer
from weldnn.core.system import system
from weldnn.core.target import TARGETS
from weldnn.jit import backend, compiler, cpuid, linker
from weldnn.jit.code import Source
from weldnn.jit.host import host_targets
from weldnn.jit.system import nanoseconds, read_cpuid
from weldnn.runtime import entry, executor, loading

has_own_linker = pytest.mark.skipif(bool(system.linking.llvm_linker), reason="LLVM links here")


def constant_number(k, *, number):
    return number


@has_own_linker
@pytest.mark.parametrize("isa", host_targets())
def test_kernels_give_the_bits_that_they_do_with_llvms_linker(isa, monkeypatch):
    target = host_targets()[isa]
    ours = answer(target)
    monkeypatch.setattr(loading, "load", lambda *a: backend.link([compiler.load(*a).image])[0])
    assert answer(target).tobytes() == ours.tobytes()
    assert backend._libraries


@has_own_linker
@pytest.mark.parametrize("isa", TARGETS)
def test_the_kernels_and_the_pool_link_into_one_block_for_any_processor(isa, monkeypatch):
    target = TARGETS[isa]
    sources = {Source(f) for f in (entry.run_phase, executor.serve, executor.dismiss)}
    monkeypatch.setattr(loading, "load", lambda s, t: sources.add(s) or compiler.load(s, t))
    answer(host_targets()["generic"]._replace(lanes=target.lanes, registers=target.registers))
    block = linker.link([backend.compile_object(source, target) for source in sources])
    assert len(set(block.entries)) == len(sources) > 8
    assert {"clock_gettime", "pthread_cond_wait"} <= block.imports.keys()
    assert all(hasattr(system.libc, name) for name in block.imports)


@has_own_linker
def test_a_block_runs_at_any_address_and_is_never_writable_there():
    sources = [Source(constant_number, (("number", 7),)), Source(nanoseconds)]
    images = [compiler.load(source, host_targets()["generic"]).image for source in sources]
    block = pickle.loads(pickle.dumps(linker.link(images)))
    copies = [block.load(), block.load()]
    assert copies[0][0].address != copies[1][0].address
    assert [seven.function(ctypes.c_int64)() for seven, _ in copies] == [7, 7]
    times = [clock.function(ctypes.c_int64)() for _, clock in copies]
    assert 0 < times[0] <= times[1]
    maps = re.findall(r"^(\w+)-(\w+) (\S+)", Path("/proc/self/maps").read_text(), re.MULTILINE)
    address = copies[0][0].address
    assert [mode for a, b, mode in maps if int(a, 16) <= address < int(b, 16)] == ["r-xp"]


@has_own_linker
def test_a_system_that_refuses_executable_pages_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(system.libc, "mprotect", lambda *_: -1)
    compiler._loaded.clear()
    with pytest.raises(OSError, match="cannot make generated code executable"):
        weldnn.conv(np.ones((1, 3, 5, 43)), np.ones((11, 3, 1, 2)))


@pytest.mark.parametrize("triple", ["x86_64-pc-windows-msvc", "x86_64-apple-macosx13.0.0"])
def test_cpuid_keeps_the_register_that_other_systems_callers_count_on(triple):
    text = backend.assembly(Source(read_cpuid), TARGETS["generic"]._replace(triple=triple))
    assert re.search(r"pushq\s+%rbx.*\tcpuid.*popq\s+%rbx", text, re.DOTALL)


@pytest.mark.skipif(not host_targets()["generic"].is_x86, reason="only x86 has cpuid")
def test_cpuid_agrees_with_llvm():
    present = llvm.get_host_cpu_features()
    assert cpuid.features() == {name for name in cpuid.FEATURES if present[name]}
    halved = {"znver1": "avx2", "znver4": "avx512"}.get(llvm.get_host_cpu_name())
    assert cpuid.halved_instruction_set() == halved
