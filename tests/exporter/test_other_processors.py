"""Objects for other processors than this one, some of them under QEMU.

`make test-arm` sets QEMU=1, with which a missing emulator or cross compiler is a failure.
"""

import os
import platform
import subprocess

import numpy as np
import pytest

import weldnn
from tests.exporter import programs
from tests.exporter.linked import compile_c, needs_compiler
from tests.exporter.models import classifier, noise
from tests.support import assert_close
from weldnn.exporter import targets
from weldnn.exporter.targets import choose_target
from weldnn.jit.host import host_targets, using_target

pytestmark = needs_compiler
emulated = pytest.mark.skipif(not os.environ.get("QEMU"), reason="make test-arm runs it")
X = noise(1, 3, 64, 64)


def build(folder, proto, compiler="cc", **options):
    weldnn.export(proto, folder / "net", **options)
    (folder / "main.c").write_text(programs.FILTER)
    compile_c(folder, "-static", "main.c", "net.o", compiler=compiler)


def answer(folder, *emulator, sizes=()):
    """The output for X, or the text of the error."""
    command = [*emulator, "./a.out", *map(str, sizes)]
    done = subprocess.run(command, cwd=folder, input=X.tobytes(), capture_output=True, check=False)
    assert done.returncode in {0, 1}
    return done.stderr.decode() or np.frombuffer(done.stdout, np.float32).reshape(1, 10)


def quantized():
    return weldnn.quantize(classifier(), [X], tolerance=1, progress=False)


@pytest.mark.parametrize("isa", [*host_targets()][1:])
def test_an_older_instruction_set_gives_the_bits_of_python_on_it(isa, tmp_path):
    build(tmp_path, classifier(), isa=isa)
    with using_target(choose_target(isa, None)):
        assert answer(tmp_path).tobytes() == weldnn.load(classifier())(X).tobytes()


@pytest.mark.skipif(len(host_targets()) < 3, reason="it needs AVX-512, and AVX2 to stand in")
def test_weights_that_another_processor_packs_are_the_same(tmp_path, monkeypatch):
    weldnn.export(classifier(), tmp_path / "own")
    monkeypatch.setattr(targets, "host_targets", lambda: {"avx2": host_targets()["avx2"]})
    weldnn.export(classifier(), tmp_path / "other")
    assert (tmp_path / "own.weights").read_bytes() == (tmp_path / "other.weights").read_bytes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is about x86-64")
def test_a_processor_without_amx_gets_an_error(tmp_path):
    build(tmp_path, classifier(), isa="avx512+amx")
    if "amx-tile" in next(iter(host_targets().values())).features:
        assert_close(answer(tmp_path), weldnn.load(classifier())(X), 1e-5)
    else:
        assert "exported for x86_64 with avx512+amx, which" in answer(tmp_path)


@emulated
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("isa", ["neon", "neon+dotprod+bf16"])
def test_arm_runs_an_exported_model(isa, precision, tmp_path):
    proto = quantized() if precision == "int8" else classifier("N,3,H,W")
    options = {} if precision == "int8" else {"precision": precision}
    build(tmp_path, proto, "aarch64-linux-gnu-gcc", isa=isa, **options)
    found = answer(tmp_path, "qemu-aarch64", "-cpu", "max", sizes=(1, 64, 64))
    assert_close(found, weldnn.load(proto)(X), 2e-2 if precision == "bfloat16" else 1e-5)
    old = answer(tmp_path, "qemu-aarch64", "-cpu", "cortex-a53", sizes=(1, 64, 64))
    assert np.array_equal(old, found) if isa == "neon" else "does not run" in old


@emulated
@pytest.mark.parametrize(
    ("isa", "cpu", "runs"),
    [
        ("generic", "qemu64", True),
        ("avx2", "qemu64", False),
        ("avx2", "max,-fma", False),
        ("avx2", "max,-xsave", False),
        ("avx2", "max", True),
        ("avx512", "max", False),
    ],
)
def test_an_older_x86_processor_gets_an_error_and_no_signal(isa, cpu, runs, tmp_path):
    build(tmp_path, classifier(), "x86_64-linux-gnu-gcc", target="x86_64", isa=isa)
    found = answer(tmp_path, "qemu-x86_64", "-cpu", cpu)
    if runs:
        assert_close(found, weldnn.load(classifier())(X), 1e-5)
    else:
        assert "which this processor does not run" in found
