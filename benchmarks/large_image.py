"""The U-Net on ten times the pixels: how time and peak memory grow."""

from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Entrant, Options, checked_error
from benchmarks.harness.exports import export
from benchmarks.harness.memory import megabytes
from weldnn.cli.engines import model_entrant
from weldnn.cli.race import own_process
from weldnn.cli.table import Row

ROWS, COLUMNS = 2, 5
REACH = 64  # no output pixel depends on an input pixel further away


def run(options: Options) -> Iterator[Row]:
    case = export("unet", any_size=True)
    inputs = {"small": case.x, "large": np.tile(case.x, (ROWS, COLUMNS))}
    for engine in options.onnx_engines:
        entrants = [
            model_entrant(engine, case.path, {"x": x}, options.threads, size)
            for size, x in inputs.items()
        ]
        small, large = options.race(entrants).values()
        checked_error(engine, *small.output, case.expected)
        # The large image is copies of the small one, so away from the seams its answer is too.
        for row in np.split(*large.output, ROWS, axis=-2):
            for copy in np.split(row, COLUMNS, axis=-1):
                inside = np.s_[..., REACH:-REACH, REACH:-REACH]
                checked_error(engine, copy[inside], case.expected[inside])
        memory = []
        for entrant in entrants:
            with own_process(options.environment) as process:
                memory.append(process.submit(_peak_megabytes, entrant).result())
        yield {
            "engine": engine,
            "small ms": small.seconds * 1e3,
            "large ms": large.seconds * 1e3,
            "time growth": large.seconds / small.seconds,
            "small MB": memory[0],
            "large MB": memory[1],
            "memory growth": memory[1] / memory[0],
        }


def _peak_megabytes(entrant: Entrant) -> float:
    entrant.prepare()()
    return megabytes("VmHWM")
