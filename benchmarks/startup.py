"""From a new process to the first answer, with time and peak memory over the best peer's.

A first start finds nothing on disk. A warm one finds what its engine can keep of an earlier start.
"""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import NETWORK_TOLERANCE, Options, checked_error
from benchmarks.harness.exports import export
from benchmarks.harness.memory import megabytes
from benchmarks.harness.real_models import REAL_MODELS, STREAMS
from benchmarks.networks import NETWORKS
from benchmarks.real_models import TOLERANCE
from weldnn.cli.engines import LOADERS, Feeds, openvino_settings
from weldnn.cli.table import Row

Start = tuple[str, str]
"""Its kind, first or warm, and the engine."""


class Case(NamedTuple):
    path: Path | str
    requests: list[Feeds]
    expected: np.ndarray | None = None
    """The last request's first output, if it is known."""
    tolerance: float = NETWORK_TOLERANCE


class Figures(NamedTuple):
    seconds: float
    peak: float
    resident: float
    """In megabytes, like `peak`, after the answer and with the model still loaded."""


# Each engine runs as its own users would write it, so that none pays for another's imports.
SCRIPT = """
import pickle, sys, numpy
model, requests = sys.argv[1], pickle.load(open(sys.argv[2], "rb"))
{answer}
print(flush=True)
sys.stdin.read()
numpy.save(sys.argv[3], y)
"""
MOST_ROUNDS = 5
WELDNN = """
import weldnn
engine = weldnn.load(model)
for feeds in requests:
    y = engine.run(None, feeds)[0]
"""
OPENVINO = """
import openvino
engine = openvino.Core().compile_model(model, "CPU", {settings})
for feeds in requests:
    y = engine(feeds)[0]
"""
ONNXRUNTIME = """
import onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = {threads}, 3
{prepare}
engine = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
for feeds in requests:
    y = engine.run(None, feeds)[0]
"""
# ONNX Runtime has no cache, but it can save the optimized graph, and load that as it is.
OPTIMIZED_ONCE = """
import os
if os.path.exists({saved!r}):
    model, options.graph_optimization_level = {saved!r}, ort.GraphOptimizationLevel.ORT_DISABLE_ALL
else:
    options.optimized_model_filepath = {saved!r}
"""


def run(options: Options) -> Iterator[Row]:
    for name in options.networks or ["resnet50"]:
        with tempfile.TemporaryDirectory() as folder:
            figures = _measure(options, find_case(name, options.batch or 1), Path(folder))
        for (start, engine), (seconds, memory, _) in figures.items():
            # Whoever has started before may also go without the cache, if that is better.
            peers = [f for (s, e), f in figures.items() if e != "weldnn" and s in {start, "first"}]
            yield {
                "network": name,
                "start": start,
                "engine": engine,
                "seconds": seconds,
                "time": seconds / min(peer[0] for peer in peers) if peers else None,
                "peak MB": memory,
                "memory": memory / min(peer[1] for peer in peers) if peers else None,
            }


def first_answer(options: Options) -> Iterator[Row]:
    """weldnn's first answer over ONNX Runtime's plain one: in time, and when warm in memory.

    `--networks` may also name ONNX files, each with its inputs in an .npz file of the same name.
    """
    ratios = []
    starts = ("first", "onnxruntime"), ("first", "weldnn"), ("warm", "weldnn")
    for name in options.networks or [*NETWORKS, *REAL_MODELS]:
        with tempfile.TemporaryDirectory() as folder:
            figures = _measure(options, find_case(name), Path(folder), starts)
        peer, first, warm = map(figures.get, starts)
        ratios.append(
            {
                "first time": first.seconds / peer.seconds,
                "warm time": warm.seconds / peer.seconds,
                "peak memory": warm.peak / peer.peak,
                "resident memory": warm.resident / peer.resident,
            }
        )
        yield {
            "model": Path(name).stem,
            "onnxruntime s": peer.seconds,
            "onnxruntime peak MB": peer.peak,
            **ratios[-1],
        }
    for name, summary in {"geometric mean": statistics.geometric_mean, "worst": max}.items():
        yield {"model": name} | {key: summary(row[key] for row in ratios) for key in ratios[0]}


def first_requests(options: Options) -> Iterator[Row]:
    """A new process's load and ten requests of random sizes, with weldnn's cache warm."""
    starts = ("warm", "weldnn"), ("first", "onnxruntime")
    speeds = []
    for name in options.networks or STREAMS:
        path, requests = REAL_MODELS[name].path(), [*map(REAL_MODELS[name].request, range(10))]
        case = Case(path, requests, LOADERS["onnxruntime"](path, 1)(requests[-1])[0], TOLERANCE)
        with tempfile.TemporaryDirectory() as folder:
            own, peer = map(_measure(options, case, Path(folder), starts).get, starts)
        speeds.append(peer.seconds / own.seconds)
        yield {
            "model": name,
            "weldnn s": own.seconds,
            "onnxruntime s": peer.seconds,
            "speed": speeds[-1],
        }
    yield {"model": "geometric mean", "speed": statistics.geometric_mean(speeds)}


def find_case(name: str, batch: int = 1) -> Case:
    if name in NETWORKS:
        network = export(name, batch)
        return Case(network.path, [{"x": network.x}], network.expected)
    if name in REAL_MODELS:
        model = REAL_MODELS[name]
        path, feeds = model.path(), model.feeds(np.random.default_rng(0), model.size)
        expected = LOADERS["onnxruntime"](path, 1)(feeds)[0]
        return Case(path, [feeds], expected, TOLERANCE)
    return Case(name, [dict(np.load(Path(name).with_suffix(".npz")))])


def _answers(options: Options, folder: Path) -> dict[Start, str]:
    settings, threads = openvino_settings(options.threads), options.threads
    cached = settings | {"CACHE_DIR": str(folder / "openvino")}
    optimized_once = OPTIMIZED_ONCE.format(saved=str(folder / "optimized.onnx"))
    answers = {
        ("first", "weldnn"): WELDNN,
        ("first", "onnxruntime"): ONNXRUNTIME.format(threads=threads, prepare=""),
        ("first", "openvino"): OPENVINO.format(settings=settings),
        ("warm", "weldnn"): WELDNN,
        ("warm", "onnxruntime"): ONNXRUNTIME.format(threads=threads, prepare=optimized_once),
        ("warm", "openvino"): OPENVINO.format(settings=cached),
    }
    return {key: answer for key, answer in answers.items() if key[1] in options.onnx_engines}


def _measure(
    options: Options, case: Case, folder: Path, only: Collection[Start] = ()
) -> dict[Start, Figures]:
    answers = {key: a for key, a in _answers(options, folder).items() if key in only or not only}
    samples = {key: [] for key in answers}
    for round_ in range(min(options.rounds, MOST_ROUNDS) + 1):  # round 0 fills the caches
        for (start, engine), answer in answers.items():
            if round_ or start == "warm":
                cache = folder / ("warm" if start == "warm" else f"empty{round_}")
                environment = options.environment | {"WELDNN_CACHE_DIR": str(cache)}
                environment["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has bytecode
                sample = _first_answer(answer, case, folder, environment)
                samples[start, engine].extend([sample] if round_ else [])
    return {
        key: Figures(*map(statistics.median, zip(*found, strict=True)))
        for key, found in samples.items()
    }


def _first_answer(answer: str, case: Case, folder: Path, environment: dict[str, str]) -> Figures:
    x, y = folder / "feeds.pickle", folder / "y.npy"
    x.write_bytes(pickle.dumps(case.requests))
    command = [sys.executable, "-c", SCRIPT.format(answer=answer), case.path, x, y]
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment
    ) as process:
        if not process.stdout.readline():
            raise subprocess.CalledProcessError(process.wait(), answer)
        seconds = time.perf_counter() - start
        figures = Figures(seconds, *(megabytes(field, process.pid) for field in ("VmHWM", "VmRSS")))
    if case.expected is not None:
        checked_error(answer, np.load(y), case.expected, case.tolerance)
    return figures
