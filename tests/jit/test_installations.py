"""The disk cache follows the code that runs, however weldnn is installed and upgraded."""

import os
import py_compile
import shutil
import subprocess
import sys
from importlib.util import cache_from_source
from pathlib import Path

import pytest

import weldnn

LATE = "weldnn/kernels/late.py"
KERNEL = "def emit(k): return {}\n"
SCRIPT = """
import ctypes, importlib, pathlib, sys
{first}
import weldnn
{second}
from weldnn.jit import backend, compiler, disk_cache, host
target = host.host_targets()["generic"]
disk_cache.read(disk_cache.key_for("the digest is taken here"))
{third}
from weldnn.kernels import late
compiled, emit = [], backend.emit_object
backend.emit_object = lambda *arguments: compiled.append(1) or emit(*arguments)
code = compiler.load(compiler.Source(late.emit), target)
print(ctypes.CFUNCTYPE(ctypes.c_int64)(code.address)(), "compiled" if compiled else "cached")
"""
UPGRADE = f"pathlib.Path({LATE!r}).write_text({KERNEL.format(2)!r})"
# As freezers do, it serves modules from elsewhere than the files that they name.
FREEZE = """
import importlib.machinery, os
class Importer:
    def find_spec(name, path, target=None):
        if name.partition(".")[0] == "weldnn":
            folder = os.path.join("hidden", *name.split(".")[:-1])
            if spec := importlib.machinery.PathFinder.find_spec(name, [folder]):
                spec.cached, spec.origin = None, spec.origin.replace("hidden", "absent")
                spec.submodule_search_locations = [] if spec.submodule_search_locations else None
                return spec
sys.meta_path.insert(0, Importer)
"""


@pytest.fixture(autouse=True)
def _copy(tmp_path, monkeypatch):
    """The packages that compile, and a kernel that returns its version."""
    unused = shutil.ignore_patterns("api", "cli", "graph", "kernels", "onnx", "torch", "*.pyc")
    shutil.copytree(Path(weldnn.__file__).parent, tmp_path / "weldnn", ignore=unused)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WELDNN_CACHE_DIR", "cache")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path("weldnn/kernels").mkdir()
    Path("weldnn/kernels/__init__.py").touch()
    install(1)


def install(version):
    Path(LATE).write_text(KERNEL.format(version))


def run(first="", second="", third=""):
    script = SCRIPT.format(first=first, second=second, third=third)
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


def test_an_upgrade_after_the_import_of_a_kernel_leaves_no_old_one():
    assert run(second=f"import weldnn.kernels.late; {UPGRADE}") == "1 compiled"
    assert [run(), run()] == ["2 compiled", "2 cached"]


@pytest.mark.parametrize(
    "steps",
    [UPGRADE, f"from weldnn.kernels import late; {UPGRADE}; importlib.reload(late)"],
    ids=["import", "reload"],
)
def test_a_kernel_that_comes_after_an_upgrade_neither_takes_nor_replaces_the_old_one(steps):
    assert run() == "1 compiled"
    assert run(third=steps) == "2 compiled"
    install(1)
    assert run() == "1 cached"


def test_the_digest_of_settled_files_is_kept_until_one_changes():
    settled = """from weldnn.core.system import installation as module
module._SETTLING_TIME, digest = 0, module.installation.digest
module.installation.digest = lambda packages: print("read") or digest(packages)"""
    assert [run(second=settled), run(second=settled)] == ["read\n1 compiled", "1 cached"]
    before = Path(LATE).stat()
    install(2)
    if sys.platform != "win32":  # which has no time of last change that a program cannot set
        os.utime(LATE, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run(second=settled) == "read\n2 compiled"


def as_zip():
    shutil.make_archive("bundle", "zip", base_dir="weldnn")
    return "sys.path.insert(0, 'bundle.zip')"


def as_bytecode():
    for source in Path("weldnn").rglob("*.py"):
        py_compile.compile(source, Path("bytecode", source).with_suffix(".pyc"))
    return "sys.path.insert(0, 'bytecode')"


def as_frozen():
    shutil.copytree("weldnn", "hidden/weldnn", dirs_exist_ok=True)
    shutil.copyfile(LATE, "program")
    return f"{FREEZE}sys.frozen, sys.executable = True, 'program'"


@pytest.mark.parametrize("package", [as_zip, as_bytecode, as_frozen])
def test_each_kind_of_installation_is_cached_until_its_upgrade(package):
    setup = package()
    assert [run(setup), run(setup)] == ["1 compiled", "1 cached"]
    install(2)
    assert run(package()) == "2 compiled"


def test_code_from_no_known_file_is_not_cached():
    as_frozen()
    assert run(FREEZE) == "1 compiled"
    assert not Path("cache").exists()


@pytest.mark.parametrize("mode", ["TIMESTAMP", "UNCHECKED_HASH"])
def test_old_bytecode_beside_a_new_source_leaves_no_old_kernel(mode):
    bytecode, second = cache_from_source(LATE), 10**9
    os.utime(LATE, (second, second))
    py_compile.compile(LATE, invalidation_mode=py_compile.PycInvalidationMode[mode])
    os.utime(bytecode, (second, second))
    install(2)
    os.utime(LATE, (second, second + 0.5))
    assert run() == "1 compiled"
    Path(bytecode).unlink()
    assert run() == "2 compiled"
