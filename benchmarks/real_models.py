"""Published models at one size: speed is the fastest peer's time over weldnn's."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Options, checked_error, compare
from benchmarks.harness.real_models import REAL_MODELS
from weldnn.cli.engines import Feeds, model_entrant
from weldnn.cli.table import Row

TOLERANCE = 1e-3  # ONNX Runtime's own rounding counts too


def run(options: Options) -> Iterator[Row]:
    for name in options.networks or REAL_MODELS:
        model = REAL_MODELS[name]
        for label, make in (name, model.feeds), (f"{name}, on noise", model.noise):
            if make:
                feeds = make(np.random.default_rng(0), model.size)
                yield {"model": label, **_race(model.path(), feeds, options)}


def _race(path: Path | str, feeds: Feeds, options: Options) -> Row:
    engines = dict.fromkeys([*options.onnx_engines, "onnxruntime"])
    finishes = options.race([model_entrant(e, path, feeds, options.threads) for e in engines])
    expected = finishes["onnxruntime"].output[0]
    differences = {
        f"{engine} difference": checked_error(engine, finish.output[0], expected, TOLERANCE)
        for engine, finish in finishes.items()
        if engine != "onnxruntime"
    }
    return {**compare(finishes), **differences}
