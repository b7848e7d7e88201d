"""A C program with an exported model, beside one that links ONNX Runtime's library.

`--networks` may also name ONNX files of one input and one output, each with an .npz of its name.
"""

import ctypes
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np

import weldnn
from benchmarks.harness import Entrant, Options, checked_error
from benchmarks.harness.memory import megabytes
from benchmarks.startup import find_case
from weldnn.cli.engines import model_entrant
from weldnn.cli.race import Call
from weldnn.cli.table import Row

SOURCE = Path(__file__).parent / "harness" / "first_answer.c"
MOST_STARTS = 7


def run(options: Options) -> Iterator[Row]:
    if not shutil.which("cc"):
        raise click.ClickException("it needs a C compiler, as `cc`")
    for name in options.networks or ["resnet18", "mobilenetv2", "unet"]:
        case = find_case(name)
        with tempfile.TemporaryDirectory() as folder:
            for row in _measure(options, Path(case.path), case.requests[0], Path(folder)):
                yield {"model": Path(name).stem, **row}


def _measure(options: Options, path: Path, feeds: dict, folder: Path) -> Iterator[Row]:
    ((input_name, x),) = feeds.items()
    model = weldnn.load(path, threads=options.threads)
    expected, (output,), (part,) = model(x), model.get_outputs(), model._parts(feeds)
    weldnn.export(path, folder / "net", {input_name: x.shape}, threads=options.threads)
    x.tofile(folder / "x")
    (library,) = Path(find_spec("onnxruntime").origin).parent.glob("capi/libonnxruntime.so*")
    (folder / "libonnxruntime.so.1").symlink_to(library)
    _compile(folder, "-shared", "net.o", "-o", "libnet.so")
    _compile(folder, "-I.", SOURCE, "net.o", "-o", "weldnn")
    _compile(folder, "-DONNXRUNTIME", SOURCE, library, f"-Wl,-rpath,{folder}", "-o", "onnxruntime")

    weights = {"weldnn": folder / "net.weights", "onnxruntime": path}
    request = options.threads, folder / "x", input_name, output.name, expected.nbytes, *x.shape
    starts = {engine: [] for engine in weights}
    for _ in range(min(options.rounds, MOST_STARTS)):
        for engine, file in weights.items():
            starts[engine].append(_start([folder / engine, file, *request], expected))
    finishes = options.race(
        [
            Entrant("weldnn", partial(_exported_call, folder, options.threads, x, expected)),
            model_entrant("weldnn", path, feeds, options.threads, "python"),
            model_entrant("onnxruntime", path, feeds, options.threads),
        ]
    )
    checked_error("net_run", finishes["weldnn"].output, expected, tolerance=0)

    for engine, file in weights.items():
        seconds, peak = map(statistics.median, zip(*starts[engine], strict=True))
        code = [folder / engine, *[library] * (engine == "onnxruntime")]
        row = {
            "engine": engine,
            "program MB": sum(part.stat().st_size for part in code) / 1e6,
            "weights MB": file.stat().st_size / 1e6,
            "first answer ms": seconds * 1e3,
            "run ms": finishes[engine].seconds * 1e3,
            "peak MB": peak,
        }
        if engine == "weldnn":
            tensor_bytes = part.program.arena_bytes + x.nbytes + expected.nbytes
            row["other MB"] = peak - row["weights MB"] - tensor_bytes / 1e6
            row["run in Python ms"] = finishes["python"].seconds * 1e3
        yield row


def _compile(folder: Path, *arguments: object) -> None:
    command = ["cc", "-O2", "-std=gnu11", *map(str, arguments), "-lpthread", "-lm"]
    subprocess.run(command, cwd=folder, check=True)


def _start(command: list[object], expected: np.ndarray) -> tuple[float, float]:
    """The seconds from a new process to its answer, and its peak memory in megabytes."""
    words, started = [*map(str, command)], time.perf_counter()
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            raise subprocess.CalledProcessError(process.wait(), words)
        figures = time.perf_counter() - started, megabytes("VmHWM", process.pid)
        found = np.frombuffer(process.communicate()[0], np.float32)
    checked_error(words[0], found.reshape(expected.shape), expected)
    return figures


def _exported_call(folder: Path, threads: int, x: np.ndarray, expected: np.ndarray) -> Call:
    """`net_run` through ctypes, which adds about a microsecond."""
    library, y = ctypes.CDLL(folder / "libnet.so"), np.empty_like(expected)
    library.net_open.restype = pointer = ctypes.c_void_p
    model = pointer(library.net_open(bytes(folder / "net.weights"), threads))
    inputs, outputs = (ctypes.pointer(array.ctypes.data_as(pointer)) for array in (x, y))

    def call() -> np.ndarray:
        if status := library.net_run(model, None, inputs, outputs):
            raise RuntimeError(f"net_run returned {status}")
        return y

    return call
