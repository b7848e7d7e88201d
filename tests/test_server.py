"""Life in a server. A scenario passes if its process ends by itself, well and in silence."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests import server_scenarios
from weldnn.core.lru import LruCache

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("scenario", server_scenarios.SCENARIOS)
def test_scenario(scenario, tmp_path):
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


def test_threads_that_miss_together_get_the_same_entry():
    """Else one of them could keep the address of code that nothing holds."""
    cache, together = LruCache(capacity=4, byte_limit=2**20), threading.Barrier(2)

    def make():
        together.wait()
        return np.zeros(1)

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(cache.get, ["key"] * 2, [make] * 2)
    assert first is second
