"""Exports a model, links it as a shared library, and calls its C functions through ctypes."""

import ctypes
import shutil
import subprocess
import sys

import numpy as np
import pytest

import weldnn

needs_compiler = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="there is no C compiler for Linux"
)
OK, BAD_ARGUMENT, BAD_SIZES, NO_MEMORY, BAD_DATA = range(0, -5, -1)
pointer = ctypes.c_void_p


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_char_p),
        ("bytes", ctypes.c_size_t),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.c_int64 * 8),
    )


class Failure(Exception):
    """Its arguments are the status or the errno, and its text."""


def compile_c(folder, *arguments, compiler="cc"):
    strict = "-Wall", "-Wextra", "-Werror", "-pedantic", "-Wl,--fatal-warnings"
    command = [compiler, *strict, *arguments, "-lpthread", "-lm"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def exported(model, folder, shapes=None, **options):
    weldnn.export(model, folder / "net", shapes, **options)
    return Library(folder)


def sizes_array(sizes):
    return (ctypes.c_int64 * len(sizes))(*sizes) if sizes else None


def pointers(arrays):
    return (pointer * len(arrays))(*(x if x is None else x.ctypes.data for x in arrays))


class Library:
    """Holds one open model, which `open` replaces."""

    def __init__(self, folder):
        compile_c(folder, "-shared", "-Wl,-z,text", "net.o", "-o", "libnet.so")
        self.folder, self.header, self.model = folder, (folder / "net.h").read_text(), None
        self.c = ctypes.CDLL(folder / "libnet.so", use_errno=True)
        self.c.net_open.restype, self.c.net_error.restype = pointer, ctypes.c_char_p

    def __del__(self):
        self.close()

    def open(self, threads=0, weights="net.weights"):
        self.close()
        self.model = pointer(self.c.net_open(bytes(self.folder / weights), threads))
        self.check(0 if self.model else ctypes.get_errno())
        return self

    def close(self):
        if getattr(self, "model", None):
            self.c.net_close(self.model)
        self.model = None

    def check(self, code):
        if code:
            raise Failure(code, self.c.net_error(code).decode())

    def tensors(self, kind, sizes=()):
        """Those of the "input" or of the "output"."""
        count = int(self.header.partition(f"NET_{kind.upper()}S = ")[2].partition(",")[0])
        found, describe = [Tensor() for _ in range(count)], getattr(self.c, f"net_{kind}")
        for index, tensor in enumerate(found):
            self.check(describe(self.model, sizes_array(sizes), index, ctypes.byref(tensor)))
        return found

    def run(self, *inputs, sizes=()):
        tensors = self.tensors("output", sizes)
        outputs = [np.empty(t.shape[: t.rank], t.type.decode()) for t in tensors]
        assert [t.bytes for t in self.tensors("input", sizes)] == [x.nbytes for x in inputs]
        assert [t.bytes for t in tensors] == [y.nbytes for y in outputs]
        self.check(self.status(inputs, outputs, sizes))
        return outputs

    def status(self, inputs, outputs, sizes=()):
        return self.c.net_run(self.model, sizes_array(sizes), pointers(inputs), pointers(outputs))


def assert_same_bits(found, expected):
    described = lambda arrays: [(y.dtype, y.shape, y.tobytes()) for y in arrays]  # noqa: E731
    assert described(found) == described(expected)
