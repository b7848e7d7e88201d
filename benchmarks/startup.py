"""From a new process to the first answer, with time and peak memory as multiples of OpenVINO's."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Options, checked_error
from benchmarks.harness.exports import Export, export
from benchmarks.harness.memory import megabytes
from weldnn.cli.engines import openvino_settings
from weldnn.cli.table import Row

# Each engine runs as its own users would write it, so that none pays for another's imports.
SCRIPT = """
import sys, numpy
model, x = sys.argv[1], numpy.load(sys.argv[2])
{answer}
print(flush=True)
sys.stdin.read()
numpy.save(sys.argv[3], y)
"""
MOST_ROUNDS = 7
WELDNN = "import weldnn; y = weldnn.load(model)(x)"
OPENVINO = "import openvino; y = openvino.Core().compile_model(model, 'CPU', {settings})(x)[0]"


def run(options: Options) -> Iterator[Row]:
    for name in options.networks or ["resnet50"]:
        with tempfile.TemporaryDirectory() as folder:
            figures = _measure(options, export(name, options.batch or 1), Path(folder))
        peer_seconds, peer_memory = figures["openvino"]
        for start, (seconds, memory) in figures.items():
            yield {
                "network": name,
                "start": start,
                "seconds": seconds,
                "time": seconds / peer_seconds,
                "peak MB": memory,
                "memory": memory / peer_memory,
            }


def _measure(options: Options, case: Export, folder: Path) -> dict[str, list[float]]:
    settings = openvino_settings(options.threads)
    cached_settings = settings | {"CACHE_DIR": str(folder / "openvino")}
    samples = {}
    for round_ in range(min(options.rounds, MOST_ROUNDS) + 1):  # the first fills the caches
        starts = {
            "openvino": (OPENVINO.format(settings=settings), "unused"),
            "openvino, warm model cache": (OPENVINO.format(settings=cached_settings), "unused"),
            "weldnn, warm kernel cache": (WELDNN, "warm"),
            "weldnn, empty kernel cache": (WELDNN, f"empty{round_}"),
        }
        for start, (answer, cache) in starts.items():
            if round_ or "warm" in start:
                environment = options.environment | {"WELDNN_CACHE_DIR": str(folder / cache)}
                environment["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has bytecode
                sample = _first_answer(answer, case, folder, environment)
                samples.setdefault(start, []).extend([sample] if round_ else [])
    return {
        start: [statistics.median(column) for column in zip(*samples[start], strict=True)]
        for start in starts
    }


def _first_answer(
    answer: str, case: Export, folder: Path, environment: dict[str, str]
) -> tuple[float, float]:
    x, y = folder / "x.npy", folder / "y.npy"
    np.save(x, case.x)
    command = [sys.executable, "-c", SCRIPT.format(answer=answer), case.path, x, y]
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment
    ) as process:
        if not process.stdout.readline():
            raise subprocess.CalledProcessError(process.wait(), answer)
        sample = time.perf_counter() - start, megabytes("VmHWM", process.pid)
    checked_error(answer, np.load(y), case.expected)
    return sample
