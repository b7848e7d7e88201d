"""One QDQ file on every engine: speed is the fastest peer's time over weldnn's."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks.harness import Options, compare
from benchmarks.harness.exports import export
from benchmarks.harness.quantizing import distance, quantize_with_onnxruntime
from benchmarks.networks import HEADLINE
from weldnn.cli.check import check
from weldnn.cli.engines import model_entrant
from weldnn.cli.job import Job
from weldnn.cli.table import Row


def run(options: Options) -> Iterator[Row]:
    for name in options.networks or HEADLINE:
        case = export(name, options.batch or 1)
        with tempfile.TemporaryDirectory() as folder:
            path, feeds = Path(folder, "qdq.onnx"), {"x": case.x}
            quantize_with_onnxruntime(case.path, [case.x], path)
            if not (report := check(Job(str(path), (), None, (), strict=True), None)).passed:
                raise click.ClickException(f"{name}: {report.text.splitlines()[-1]}")
            entrants = [
                model_entrant(e, path, feeds, options.threads) for e in options.onnx_engines
            ]
            plain = model_entrant("weldnn", case.path, feeds, options.threads, "float32")
            finishes = options.race([*entrants, plain])
        float32 = finishes.pop("float32").seconds
        yield {
            "network": name,
            **compare(finishes),
            "float32 ms": float32 * 1e3,
            "over float32": float32 / finishes["weldnn"].seconds,
            **{f"{e} distance": distance(f.output[0], case.expected) for e, f in finishes.items()},
        }
