"""`weldnn run`."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from weldnn.cli.job import Job
from weldnn.cli.report import Report
from weldnn.cli.table import format_shape, format_table
from weldnn.core.arrays import Array
from weldnn.core.errors import ArgumentError
from weldnn.core.system.files import refuse_to_overwrite, write_output

_TOP = 5
_USER_DEFINED = 2  # `dtype.isbuiltin` of the types that ml_dtypes adds


def run(job: Job, output: Path | None) -> Report:
    if output and output.suffix not in {".npy", ".npz"}:
        raise ArgumentError(f"--output must end in .npy or .npz, got {output}")
    model, feeds = job.load(noise=False)
    names = [info.name for info in model.get_outputs()]
    if output and output.suffix == ".npy" and len(names) != 1:
        raise ArgumentError(f"--output must be an .npz file to hold the outputs {names}")
    if output:
        refuse_to_overwrite("--output", output, job.files(model.get_inputs()))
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
    result = _in_numpy_type(result)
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
        if "\0" in name and path.suffix == ".npz":
            raise ArgumentError(f"the output {name!r} has a name that {path} cannot hold")
        arrays[name] = result.astype(str) if result.dtype == object else _in_numpy_type(result)
    contents = io.BytesIO()
    if path.suffix == ".npy":
        np.save(contents, next(iter(arrays.values())))
    else:
        with zipfile.ZipFile(contents, "w") as archive:  # np.savez takes some names for its options
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    write_output(path, contents.getbuffer())


def _in_numpy_type(array: Array) -> Array:
    """Types that NumPy lacks, such as bfloat16 and int4, widen to float32, which holds them all."""
    return array.astype(np.float32) if array.dtype.isbuiltin == _USER_DEFINED else array
