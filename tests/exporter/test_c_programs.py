"""Exported objects, linked into C programs as a user would."""

import shutil
import subprocess

import numpy as np
import pytest

import weldnn
from tests.exporter import programs
from tests.exporter.linked import compile_c, needs_compiler
from tests.exporter.models import classifier
from tests.onnx_models import parse

pytestmark = needs_compiler


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    weldnn.export(classifier(), folder / "net")
    (folder / "main.c").write_text(programs.EXAMPLE)
    return folder


def output_of(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "command",
    [
        "cc -std=c99 main.c",
        "cc -no-pie -static main.c",
        "c++ -x c++ main.c -x none",
        "clang -std=c99 -fPIE -pie main.c",
    ],
)
def test_the_manuals_example_gives_pythons_answer(folder, command):
    compiler, *arguments = command.split()
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    compile_c(folder, *arguments, "net.o", compiler=compiler)
    name, _, number = output_of(folder, "./a.out", "net.weights").split()
    expected = weldnn.load(classifier())(np.full((1, 3, 64, 64), 0.5))
    assert (name, np.float32(number)) == ("y[0]", expected[0, 0])


def test_a_hundred_openings_leave_nothing_behind(folder):
    weights = (folder / "net.weights").read_bytes()
    (folder / "damaged.weights").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    (folder / "cycle.c").write_text(programs.LIFE_CYCLE)
    compile_c(folder, "-fsanitize=address", "cycle.c", "net.o", "-o", "cycle")
    output_of(folder, "env", "ASAN_OPTIONS=detect_leaks=1", "./cycle")


def test_a_warm_run_allocates_nothing_and_a_lack_of_memory_is_a_status(tmp_path):
    shape = range(1, 5), 3, range(32, 65), range(32, 65)
    weldnn.export(classifier("N,3,H,W"), tmp_path / "net", {"x": shape})
    (tmp_path / "main.c").write_text(programs.ALLOCATIONS)
    compile_c(tmp_path, "main.c", "net.o", "-Wl,--wrap=calloc,--wrap=mmap,--wrap=munmap")
    output_of(tmp_path, "./a.out")


def test_two_models_link_into_one_program_and_export_only_their_own_names(folder):
    weldnn.export(parse("(float[2] x) => (float[2] y)", "y = Neg(x)"), folder / "other")
    (folder / "two.c").write_text("""
        #include "net.h"
        #include "other.h"
        int main(void) {
            float x[2] = {1, 2}, y[2];
            const void *inputs[] = {x};
            void *outputs[] = {y};
            other_model *other = other_open("other.weights", 1);
            if (!net_open("net.weights", 1) || net_open("other.weights", 1)) return 1;
            return other_run(other, 0, inputs, outputs) || y[1] != -2;
        }
    """)
    compile_c(folder, "two.c", "net.o", "other.o", "-o", "two")
    output_of(folder, "./two")
    names = output_of(folder, "nm", "--defined-only", "net.o").split()[2::3]
    assert names == [f"net_{name}" for name in ("close", "error", "input", "open", "output", "run")]
