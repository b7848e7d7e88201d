import _thread
import ctypes
import os
import shutil
import stat
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import weldnn
from weldnn.core.system.installation import installation
from weldnn.jit import backend, compiler, disk_cache
from weldnn.jit.host import active_target
from weldnn.runtime import Program, external, kernel, loading


@pytest.fixture
def emitted(tmp_path, monkeypatch):
    """Gives the test an empty cache folder, and lists the numbers whose kernel was written."""
    run(0)  # the executor is loaded before the folder changes
    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path))
    EMITTED.clear()
    threads = _thread._count()
    yield EMITTED
    # A thread that compiles ahead may outlive its program, and would write to the next test's list.
    deadline = time.monotonic() + 10
    while _thread._count() > threads and time.monotonic() < deadline:
        time.sleep(0.01)


EMITTED = []


@kernel
def write_number(k, dst, *, number):
    EMITTED.append(number)
    dst.store(number)


def run(number):
    """As a new process would: with nothing loaded."""
    compiler._loaded.clear()
    result, region = np.zeros(1, np.float32), external([1])
    Program([write_number(region, number=number)], [region]).run(result)
    return result[0]


def test_a_second_process_compiles_nothing(emitted):
    assert [run(1), run(2), run(1), run(2)] == [1, 2, 1, 2]
    assert emitted == [1, 2]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:100], lambda b: b[:-9] + b"x" * 9])
def test_a_damaged_entry_is_rebuilt(emitted, damage):
    run(3)
    (entry,) = disk_cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [run(3), run(3)] == [3, 3]
    assert emitted == [3, 3]


def test_an_entry_under_another_name_is_not_run(emitted):
    run(4), run(5)
    first, second = disk_cache.folder().iterdir()
    first.write_bytes(second.read_bytes())
    assert [run(4), run(5)] == [4, 5]


def test_an_unusable_folder_only_costs_time(emitted, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path / "file" / "below"))
    assert [run(6), run(6)] == [6, 6]
    assert emitted == [6, 6]


@pytest.mark.skipif(sys.platform == "win32", reason="has access lists in place of modes")
def test_the_folder_is_private(emitted):
    run(7)
    assert stat.S_IMODE(disk_cache.folder().stat().st_mode) == 0o700


def test_the_key_covers_the_generator_and_the_target(emitted, monkeypatch):
    source = write_number(external([1]), number=8).source
    compiler.load(source, active_target())
    compiler.load(source, active_target()._replace(lanes=2))
    monkeypatch.setattr(disk_cache, "_generator_digest", lambda: "edited")
    run(8)
    assert emitted == [8, 8, 8]


def test_the_key_covers_all_code_that_runs_while_kernels_are_written(monkeypatch):
    ran, write = set(), backend._listing

    def note(frame, *_):
        if "importlib" not in frame.f_back.f_code.co_filename:  # which asks weldnn's import hook
            ran.add(Path(frame.f_code.co_filename))

    def traced(source, target):
        sys.setprofile(note)
        try:
            return write(source, target)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(backend, "_listing", traced)
    monkeypatch.setattr(disk_cache, "read", lambda key: None)
    compiler._loaded.clear()
    x = np.ones((1, 5, 7, 9), np.float32)
    weldnn.conv(x, np.ones((7, 5, 3, 3)), activation="gelu", algorithm="winograd")
    weldnn.batch_norm(x, activation="relu")
    ours = {file for file in ran if Path(weldnn.__file__).parent in file.parents}
    assert {"winograd", "norm", "gemm", "common"} <= {file.parent.name for file in ours}
    assert ours <= set(map(Path, installation.files(disk_cache._GENERATOR_PACKAGES)))


def test_an_edit_in_a_subfolder_changes_the_key(tmp_path):
    copy = shutil.copytree(Path(weldnn.__file__).parent, tmp_path / "weldnn")

    def key():
        script = "from weldnn.jit.disk_cache import key_for; print(key_for(''))"
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)

    assert key().strip() == disk_cache.key_for("")
    with (copy / "kernels/gemm/microkernel.py").open("a") as file:
        file.write("# edited\n")
    assert key().strip() != disk_cache.key_for("")


def test_pruning_keeps_the_newest(emitted):
    for age, key in enumerate(["a1", "b1", "c1"]):
        disk_cache.write(key, bytes(1000))
        os.utime(disk_cache.folder() / key, (1000 - age, 1000 - age))
    disk_cache.prune(2500)
    assert sorted(path.name for path in disk_cache.folder().iterdir()) == ["a1", "b1"]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_slow_compiling_shows_progress_on_a_terminal_only(
    emitted, monkeypatch, capsys, is_terminal
):
    monkeypatch.setattr(loading, "_PROGRESS_DELAY", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    compiler._loaded.clear()
    region = external([1])
    Program([write_number(region, number=n) for n in (11, 12, 13)], [region])
    assert ("Compiling" in capsys.readouterr().err) == is_terminal
    assert sorted(emitted) == [11, 12, 13]


def test_kernels_compile_side_by_side(emitted, monkeypatch, set_threads):
    """Each waits in the compiler for the other."""
    meeting, emit = threading.Barrier(2, timeout=60), backend.emit_object
    monkeypatch.setattr(backend, "emit_object", lambda *a: (meeting.wait(), emit(*a))[1])
    set_threads(2)
    result, region = np.zeros(2, np.float32), external([2])
    Program([write_number(region[n - 21 :], number=n) for n in (21, 22)], [region]).run(result)
    assert result.tolist() == [21, 22]
    assert sorted(emitted) == [21, 22]


def names():
    return {path.name for path in disk_cache.folder().iterdir()}


@pytest.mark.parametrize("error", [OSError("disk full"), KeyboardInterrupt()])
def test_a_failed_write_leaves_nothing(emitted, monkeypatch, error):
    monkeypatch.setattr(Path, "replace", Mock(side_effect=error))
    with suppress(KeyboardInterrupt):
        disk_cache.write("a1", bytes(1000))
    assert not names()


def test_the_next_writer_clears_up_after_killed_ones_and_older_versions(emitted):
    script = (
        "import os, pathlib; from weldnn.jit import disk_cache\n"
        "pathlib.Path.replace = lambda *_: os._exit(9)\n"
        "disk_cache.write('a1', bytes(1000))"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    assert len(names()) == 1
    for name in "0123456789abcdef" * 4, "tmpq_3x81ab", "notes.txt":
        (disk_cache.folder() / name).write_bytes(b"weights")
    disk_cache.write("b1", bytes(1000))
    assert names() == {"b1", "notes.txt"}
    disk_cache.prune(0)
    assert names() == {"notes.txt"}


def open_to_everyone(path):
    if sys.platform != "win32":
        path.chmod(0o777)
        return
    advapi32, descriptor, access_list = ctypes.CDLL("advapi32"), ctypes.c_void_p(), 4
    convert = advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert convert("D:(A;;FA;;;WD)", 1, ctypes.byref(descriptor), None)
    assert advapi32.SetFileSecurityW(str(path), access_list, descriptor)


@pytest.mark.parametrize("what", ["folder", "entry"])
def test_what_others_can_write_is_not_trusted(emitted, what):
    run(7), run(7)
    (entry,) = disk_cache.folder().iterdir()
    open_to_everyone(entry if what == "entry" else entry.parent)
    assert run(7) == 7
    assert emitted == [7, 7]


def test_a_kernel_whose_file_is_unknown_or_new_is_not_cached(emitted, tmp_path):
    path = tmp_path / "plugin.py"
    path.write_text("# upgraded since")
    for file in "<stdin>", str(path):
        for number in 1, 2:
            scope = {"__name__": __name__}
            exec(compile(f"def emit(k, dst): dst.store({number})", file, "exec"), scope)
            result, region = np.zeros(1, np.float32), external([1])
            Program([kernel(scope["emit"])(region)], [region]).run(result)
            assert result == number


@pytest.mark.parametrize("library", ["numpy", "llvmlite"])
def test_the_key_covers_the_libraries_that_run(monkeypatch, library):
    before = disk_cache.key_for("")
    monkeypatch.setattr(f"{library}.__version__", "99")
    assert disk_cache.key_for("") != before
