"""Requests of ever new sizes: speed is ONNX Runtime's total time over weldnn's."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Options, checked_error, compare
from benchmarks.harness.memory import megabytes
from benchmarks.harness.real_models import REAL_MODELS
from benchmarks.real_models import TOLERANCE
from weldnn.cli.engines import Feeds, model_entrant
from weldnn.cli.stream import Stream, race_stream
from weldnn.cli.table import Row

ENGINES = "weldnn", "onnxruntime"


def run(options: Options) -> Iterator[Row]:
    for name in options.networks or [name for name, model in REAL_MODELS.items() if model.stream]:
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


def _request(name: str, number: int) -> Feeds:
    model, rng = REAL_MODELS[name], np.random.default_rng(number)
    return model.feeds(rng, int(rng.choice(model.stream)))
