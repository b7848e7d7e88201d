"""Published models at one size: speed is the fastest peer's time over weldnn's."""

from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Options, checked_error, compare
from benchmarks.harness.real_models import REAL_MODELS
from weldnn.cli.engines import model_entrant
from weldnn.cli.table import Row

TOLERANCE = 1e-3  # ONNX Runtime's own rounding counts too


def run(options: Options) -> Iterator[Row]:
    for name in options.networks or REAL_MODELS:
        model = REAL_MODELS[name]
        path, feeds = model.path(), model.feeds(np.random.default_rng(0), model.size)
        engines = dict.fromkeys([*options.onnx_engines, "onnxruntime"])
        finishes = options.race([model_entrant(e, path, feeds, options.threads) for e in engines])
        expected = finishes["onnxruntime"].output[0]
        differences = {
            f"{engine} difference": checked_error(engine, finish.output[0], expected, TOLERANCE)
            for engine, finish in finishes.items()
            if engine != "onnxruntime"
        }
        yield {"model": name, **compare(finishes), **differences}
