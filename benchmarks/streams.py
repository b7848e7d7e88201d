"""Requests of ever new sizes: speed is ONNX Runtime's total time over weldnn's."""

import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import weldnn
from benchmarks.harness import Options, checked_error, compare
from benchmarks.harness.memory import megabytes
from benchmarks.harness.real_models import REAL_MODELS, STREAMS
from benchmarks.real_models import TOLERANCE
from weldnn.cli.engines import Feeds, model_entrant
from weldnn.cli.race import median_seconds, own_process
from weldnn.cli.stream import Stream, race_stream
from weldnn.cli.table import Row

ENGINES = "weldnn", "onnxruntime"


def run(options: Options) -> Iterator[Row]:
    for name in options.networks or STREAMS:
        path = REAL_MODELS[name].path()
        entrants = [model_entrant(engine, path, None, options.threads) for engine in ENGINES]
        stream = Stream(partial(_request, name), partial(megabytes, "VmRSS"))
        finishes, memory = race_stream(options.applied_to(entrants), stream, options.rounds)
        for pair in zip(*(finish.output for finish in finishes.values()), strict=True):
            checked_error(name, *pair, TOLERANCE)
        yield {
            "model": name,
            **compare(finishes),
            **{f"{engine} MB": size for engine, size in memory.items()},
            "memory": memory["weldnn"] / memory["onnxruntime"],
        }


def stalls(options: Options) -> Iterator[Row]:
    """With an empty cache, how many of 500 requests take over three times what a repeat takes."""
    for name in options.networks or STREAMS:
        with (
            tempfile.TemporaryDirectory() as cache,
            own_process(options.environment | {"WELDNN_CACHE_DIR": cache}) as process,
        ):
            yield process.submit(_count_stalls, name, REAL_MODELS[name].path()).result()


def _count_stalls(name: str, path: Path | str) -> Row:
    model, costs = weldnn.load(path), []
    for number in range(500):
        run = partial(model.run, None, REAL_MODELS[name].request(number))
        costs.append(median_seconds(run, 0) / median_seconds(run, 0))
    return {
        "model": name,
        "plans": model._plans.misses,
        "slow requests": sum(cost > 3 for cost in costs),
        "median cost": statistics.median(costs),
        "resident MB": megabytes("VmRSS"),
    }


def _request(name: str, number: int) -> Feeds:
    return REAL_MODELS[name].request(number)
