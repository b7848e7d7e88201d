"""Whole networks in float32: speed is the fastest peer's time over weldnn's."""

from collections.abc import Iterator

from benchmarks.harness import Options, checked_error, compare
from benchmarks.harness.exports import export
from benchmarks.networks import NETWORKS
from weldnn.cli.engines import model_entrant
from weldnn.cli.table import Row


def run(options: Options) -> Iterator[Row]:
    for name in options.networks or NETWORKS:
        case = export(name, options.batch or 1)
        finishes = options.race(
            [
                model_entrant(engine, case.path, {"x": case.x}, options.threads)
                for engine in options.onnx_engines
            ]
        )
        errors = {
            f"{engine} error": checked_error(f"{name} on {engine}", *finish.output, case.expected)
            for engine, finish in finishes.items()
        }
        yield {"network": name, "batch": len(case.x), **compare(finishes), **errors}
