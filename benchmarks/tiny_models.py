"""Requests that take microseconds, from one thread and from four: speed is over ONNX Runtime's.

`--networks` may name ONNX files, each with its inputs in an .npz file of the same name.
"""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Entrant, Options, checked_error, compare
from benchmarks.harness.exports import FOLDER
from weldnn.cli.engines import LOADERS, Feeds
from weldnn.cli.table import Row

ENGINES = "weldnn", "onnxruntime"
REQUESTS = 400  # in one timed call, which the callers share


def run(options: Options) -> Iterator[Row]:
    files = map(Path, options.networks)
    cases = {path.stem: (path, dict(np.load(path.with_suffix(".npz")))) for path in files} or {
        f"lstm, length {steps}": (_lstm(), {"x": np.ones((1, steps, 16), np.float32)})
        for steps in (1, 8)
    }
    for name, case in cases.items():
        for callers in 1, 4:
            serving = {e: partial(_serving, e, *case, options.threads, callers) for e in ENGINES}
            finishes = options.race([Entrant(*pair) for pair in serving.items()])
            checked_error(name, *(finish.output for finish in finishes.values()))
            times = {f"{e} µs": finish.seconds / REQUESTS * 1e6 for e, finish in finishes.items()}
            yield {"model": name, "callers": callers, **times, "speed": compare(finishes)["speed"]}


def _serving(engine: str, path: Path, feeds: Feeds, threads: int, callers: int) -> Callable:
    answer, pool = LOADERS[engine](path, threads), ThreadPoolExecutor(callers)

    def serve(count: int) -> np.ndarray:
        for _ in range(count):
            outputs = answer(feeds)
        return outputs[0]

    return lambda: [*pool.map(serve, [REQUESTS // callers] * callers)][-1]


def _lstm() -> Path:
    """Two layers of 64 units."""
    path = FOLDER / "small-lstm.onnx"
    if not path.exists():
        import torch

        torch.manual_seed(0)
        FOLDER.mkdir(parents=True, exist_ok=True)
        lstm, names = torch.nn.LSTM(16, 64, 2, batch_first=True), {"x": {0: "batch", 1: "length"}}
        with warnings.catch_warnings(action="ignore"):
            example = (torch.zeros(1, 4, 16),)
            torch.onnx.export(
                lstm, example, path, input_names=["x"], dynamic_axes=names, dynamo=False
            )
    return path
