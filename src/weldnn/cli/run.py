"""`weldnn run`."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from weldnn.cli.job import Job
from weldnn.cli.report import Report
from weldnn.cli.table import format_shape, format_table
from weldnn.core.errors import ArgumentError

_TOP = 5


def run(job: Job, output: Path | None) -> Report:
    if output and output.suffix not in {".npy", ".npz"}:
        raise ArgumentError(f"--output must end in .npy or .npz, got {output}")
    model, feeds = job.load(noise=False)
    names = [info.name for info in model.get_outputs()]
    if output and output.suffix == ".npy" and len(names) != 1:
        raise ArgumentError(f"--output must be an .npz file to hold the outputs {names}")
    results = dict(zip(names, model.run(None, feeds), strict=True))
    if output:
        _save(results, output)
    rows = [{"output": name, **_summary(result)} for name, result in results.items()]
    shown = [row | {"shape": format_shape(row.get("shape", ()))} for row in rows]
    return Report(format_table(shown), {"outputs": rows})


def _summary(result: object) -> dict[str, Any]:
    if not isinstance(result, np.ndarray):
        return {"type": type(result).__name__}
    summary: dict[str, Any] = {"shape": result.shape, "type": str(result.dtype)}
    if result.size and result.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            mean = float(result.mean(dtype=np.float64))
        summary |= {"min": result.min().item(), "mean": mean, "max": result.max().item()}
    if result.dtype.kind == "f" and result.squeeze().ndim == 1:  # perhaps a classifier's scores
        summary["largest at"] = np.argsort(-result.ravel(), kind="stable")[:_TOP].tolist()
    return summary


def _save(results: Mapping[str, Any], path: Path) -> None:
    arrays = {}
    for name, result in results.items():
        if not isinstance(result, np.ndarray):
            raise ArgumentError(f"the output {name!r} is no tensor, and has no place in {path}")
        arrays[name] = result.astype(str) if result.dtype == object else result
    if path.suffix == ".npy":
        np.save(path, next(iter(arrays.values())))
        return
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would take some names for its options
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
