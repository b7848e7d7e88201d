"""The first training step with empty caches: `time` is weldnn's over Inductor's."""

import tempfile
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.harness import NETWORK_TOLERANCE, Options, checked_error, pytorch
from weldnn.cli.race import own_process
from weldnn.cli.table import Row

# Inductor keeps its precompiled headers under TMPDIR, wherever its cache is.
CACHES = ("WELDNN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")


def run(options: Options) -> Iterator[Row]:
    batch = options.batch or pytorch.BATCH
    for name in options.networks or ["resnet18"]:
        (ours, y), (theirs, their_y) = (
            _with_empty_caches(options, engine, name, batch) for engine in ("weldnn", "inductor")
        )
        checked_error(name, y, their_y, 2 * NETWORK_TOLERANCE)
        yield {"network": name, "weldnn s": ours, "inductor s": theirs, "time": ours / theirs}


def _with_empty_caches(
    options: Options, engine: str, network: str, batch: int
) -> tuple[float, Any]:
    entrant = pytorch.entrant(engine, pytorch.sgd_step, network, batch)
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(CACHES, folder)
        with own_process({**options.environment, **entrant.environment, **caches}) as process:
            return process.submit(_time_first_call, entrant.prepare).result()


def _time_first_call(prepare: Any) -> tuple[float, Any]:
    step = prepare()
    start = time.perf_counter()
    y, _ = step()
    return time.perf_counter() - start, y
