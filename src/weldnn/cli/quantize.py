"""`weldnn quantize`."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from weldnn.cli.inputs import read_feeds
from weldnn.cli.report import Report
from weldnn.core.errors import ArgumentError
from weldnn.core.system.files import refuse_to_overwrite, write_output
from weldnn.onnx import load
from weldnn.onnx.quantizer import search
from weldnn.onnx.read.reader import model_files


def quantize(
    model: Path, samples: Sequence[Path], output: Path, tolerance: float, pixels: str | None
) -> Report:
    files = [file for path in samples for file in (_files_in(path) if path.is_dir() else [path])]
    refuse_to_overwrite("--output", output, chain(files, model_files(model)))
    if output.exists() and output.suffix != ".onnx":  # perhaps a sample, after a bare -o
        raise ArgumentError(f"--output would overwrite {output}, which is no .onnx file")
    if not output.parent.is_dir():
        raise ArgumentError(f"--output lies in {output.parent}, which is no folder")
    wanted = load(model).get_inputs()
    feeds = [read_feeds(wanted, [str(file)], pixels) for file in files]
    quantized, outcome = search.quantize(model, feeds, tolerance, progress=True)
    write_output(output, quantized.SerializeToString())
    return Report(f"{outcome}\nWrote {output}.", {"output": str(output), **outcome._asdict()})


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")
