"""The objects that macOS would get, in the same linker, with this system's C library."""

import ctypes
import struct
import sys

import llvmlite.binding as llvm
import numpy as np
import onnx
import pytest

import weldnn
from tests.small_classifier import classifier
from tests.support import signed
from weldnn.core.system import system
from weldnn.core.target import TARGETS
from weldnn.jit import backend, compiler
from weldnn.jit.host import host_targets, using_target
from weldnn.jit.listing import ENTRY_POINT
from weldnn.runtime import entry, executor, loading

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="stands in for macOS on Linux")

X86, ARM = "x86_64-apple-macosx13.0.0", "arm64-apple-macosx13.0.0"
MAGIC, CPU_TYPES = 0xFEEDFACF, {X86: 0x01000007, ARM: 0x0100000C}
LIBSYSTEM = """
    bzero memcpy memset ceilf cosf floorf fmaf fmodf nearbyintf sinf tanf clock_gettime sched_yield
    pthread_cond_signal pthread_cond_wait pthread_mutex_lock pthread_mutex_unlock
"""
"""Functions that macOS has. An object that needs any other fails to link."""
FUNCTIONS = """<ir_version: 9, opset_import: ["": 18]>
functions (float[N, 16, H, W] x) => (float[] y) {
    p = MaxPool<kernel_shape=[3, 3]>(x) s = Softmax<axis=1>(p) e = Erf(p) r = Round(p) c = Ceil(p)
    sine = Sin(r) cosine = Cos(c) t = Tan(e) m = Mod<fmod=1>(p, s) y = Sum(sine, cosine, t, m)
}"""


class MachO:
    """Takes the place of `Code`. Mach-O puts an underscore before each name."""

    def __init__(self, source, target):
        image, builder = backend.compile_object(source, target), llvm.JITLibraryBuilder()
        assert struct.unpack_from("II", image) == (MAGIC, CPU_TYPES[target.triple])
        for name in LIBSYSTEM.split():
            address = ctypes.cast(system.libc[name], ctypes.c_void_p).value
            builder.import_symbol(f"_{name}", address)
        builder.add_object_img(image).export_symbol(f"_{ENTRY_POINT}")
        self._library = builder.link(backend._linker(), next(backend._library_names))
        self.address = self._library[f"_{ENTRY_POINT}"]


def answer(target):
    functions, x = (
        onnx.parser.parse_model(FUNCTIONS),
        signed(np.random.default_rng(0), 1, 3, 40, 41),
    )
    with using_target(target):
        return weldnn.load(functions, strict=True)(weldnn.load(classifier())(x)[0])


@pytest.mark.parametrize("isa", TARGETS)
def test_the_kernels_and_the_pool_link(isa, monkeypatch):
    target = TARGETS[isa]
    sources = {compiler.Source(f) for f in (entry.run_phase, executor.serve, executor.dismiss)}
    monkeypatch.setattr(loading, "load", lambda s, t: sources.add(s) or compiler.load(s, t))
    answer(host_targets()["generic"]._replace(lanes=target.lanes, registers=target.registers))
    assert len(sources) > 8
    for source in sources:
        assert MachO(source, target._replace(triple=X86 if target.is_x86 else ARM)).address


@pytest.mark.parametrize("isa", host_targets())
def test_the_kernels_give_the_same_bits(isa, monkeypatch):
    target = host_targets()[isa]
    expected = answer(target)
    triple = X86 if target.is_x86 else ARM
    monkeypatch.setattr(loading, "load", lambda s, t: MachO(s, t._replace(triple=triple)))
    assert answer(target).tobytes() == expected.tobytes()
