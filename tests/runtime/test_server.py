"""Life in a server. A scenario passes if its process ends by itself, well and in silence."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.runtime import server_scenarios
from tests.small_classifier import classifier
from weldnn.core.concurrency.imports import import_whole
from weldnn.core.concurrency.lru import LruCache, WeakCache

ROOT = Path(__file__).parents[2]
PORTABLE = ("many_threads", "spawn", "ctrl_c", "the_main_thread", "exit_while")
"""How the names of the scenarios start that need neither `fork`, timer signals nor /proc."""


@pytest.mark.parametrize("scenario", server_scenarios.SCENARIOS)
def test_scenario(scenario, tmp_path):
    if sys.platform != "linux" and not scenario.startswith(PORTABLE):
        pytest.skip("needs Linux")
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    process = subprocess.run(
        [sys.executable, "-X", "faulthandler", server_scenarios.__file__, scenario],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths, "WELDNN_NUM_THREADS": "2", "WELDNN_VERBOSE": "0"},
        capture_output=True,
        text=True,
        timeout=2 * server_scenarios.PATIENCE,
        check=False,
    )
    assert (process.returncode, process.stderr) == (0, ""), process.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_fork_waits_for_an_import_that_makes_a_logger():
    """In a script of its own, since weldnn has to be imported before `logging` is."""
    script = """
import weldnn, logging, os, sys, threading, time
reached = threading.Event()
class Finder:
    def find_spec(name, *_):
        if name == "weldnn.api.builder.builder":
            reached.set(), time.sleep(0.5), logging.getLogger("imported")
sys.meta_path.insert(0, Finder)
threading.Thread(target=getattr, args=(weldnn, "GraphBuilder")).start()
assert reached.wait(60)
os.fork() or os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script], timeout=server_scenarios.PATIENCE, check=True)


@pytest.mark.parametrize("is_collecting", [True, False])
def test_an_import_leaves_the_garbage_collector_as_it_was_even_if_it_fails(is_collecting):
    (gc.enable if is_collecting else gc.disable)()
    try:
        with pytest.raises(ModuleNotFoundError):
            import_whole("weldnn.absent")
        assert gc.isenabled() == is_collecting
    finally:
        gc.enable()


def test_a_thread_that_makes_an_entry_holds_up_no_other_key():
    cache, together = LruCache(capacity=4, byte_limit=2**20), threading.Barrier(2)

    def make():
        together.wait(server_scenarios.PATIENCE)
        return np.zeros(1)

    with ThreadPoolExecutor(4) as threads:
        entries = [*threads.map(cache.get, "aabb", [make] * 4)]
    assert entries[0] is entries[1] is not entries[2] is entries[3]
    assert (cache.hits, cache.misses) == (2, 2)


def test_an_entry_that_failed_is_tried_again_and_leaves_nothing_behind():
    cache = LruCache(capacity=4, byte_limit=2**20)
    with pytest.raises(ValueError, match="negative"):
        cache.get("key", lambda: np.zeros(-1))
    assert not cache._makers
    assert cache.get("key", lambda: np.ones(1)) == 1


@pytest.mark.parametrize(
    ("capacity", "byte_limit", "kept"),
    [(9, 50, "abcde"), (9, 49, "acde"), (9, 20, "ae"), (9, 5, "a"), (3, 50, "ade"), (0, 50, "")],
)
def test_a_cache_keeps_the_latest_entries_that_fit(capacity, byte_limit, kept):
    cache = LruCache(capacity, byte_limit)
    for key in "abcdea":
        cache.get(key, lambda: np.zeros(10, np.uint8), evicts=False)
    cache.evict()
    assert "".join(cache._slots) == kept


def test_a_weak_cache_forgets_the_keys_of_the_dead():
    cache = WeakCache()
    kept = cache.get("kept", lambda: np.zeros(1))
    for key in range(100):
        cache.get(key, lambda: np.zeros(1))
    assert cache.get("kept", lambda: np.ones(1)) is kept
    assert len(cache._references) <= 3


WARM_START = """
import atexit, os, sys, numpy, weldnn
from weldnn.core.system import system
system.linking = system.linking._replace(llvm_linker=sys.argv[2] or None)
def compile_more(taps):
    print(weldnn.conv(numpy.ones((1, 3, 9, 9)), numpy.ones((5, 3, 1, taps))).max(), flush=True)
answer = weldnn.load(sys.argv[1])(numpy.ones((1, 3, 24, 25), "f"))[0]
print(answer.tobytes().hex(), "onnx" in sys.modules, "llvmlite" in sys.modules, flush=True)
if "onnx" not in sys.modules:
    if not os.fork():
        compile_more(2), os._exit(0)
    os.wait()
    atexit.register(compile_more, 4)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and tries both linkers")
@pytest.mark.parametrize("llvm_linker", ["", "JITLink"])
def test_a_warm_start_can_go_on_to_compile_in_a_child_and_at_exit(
    llvm_linker, tmp_path, monkeypatch
):
    """LLVM's linker stands for macOS and Windows, where a saved plan holds objects."""
    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path))
    (path := tmp_path / "model.onnx").write_bytes(classifier().SerializeToString())
    command = [sys.executable, "-c", WARM_START, path, llvm_linker]
    cold, warm = (
        subprocess.check_output(command, text=True, timeout=server_scenarios.PATIENCE).split()
        for _ in range(2)
    )
    assert warm == [cold[0], "False", str(bool(llvm_linker)), "6.0", "12.0"]
