"""`weldnn export`."""

from collections.abc import Sequence
from pathlib import Path

from weldnn.cli.inputs import read_shapes
from weldnn.cli.report import Report
from weldnn.exporter.job import Export


def export(
    model: Path,
    shapes: Sequence[str],
    output: str,
    isa: str | None,
    target: str | None,
    disable: Sequence[str],
    precision: str,
) -> Report:
    job = Export(model, output, isa, target, None, precision, disable)
    summary = job.write(read_shapes(job.inputs, shapes))
    sizes = {str(path): path.stat().st_size for path in job.paths}
    lines = [*summary, "", *(f"Wrote {path}, {nbytes:,} bytes." for path, nbytes in sizes.items())]
    return Report("\n".join(lines), {"bytes": sizes, "summary": summary})
