"""ncnn as a peer. It reads no ONNX, so its converter pnnx translates each file first."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from weldnn.cli.race import Call, Entrant

NCNN = "ncnn"
_HALF_PRECISION = "fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"


def ncnn_entrant(path: Path, x: NDArray[np.float32], threads: int) -> Entrant:
    """For a file with one input and one output, and a batch of one: ncnn has no batches."""
    return Entrant(NCNN, partial(_prepare, path, x, threads))


def _prepare(path: Path, x: NDArray[np.float32], threads: int) -> Call:
    import ncnn
    import pnnx

    network = ncnn.Net()
    network.opt.num_threads, network.opt.use_vulkan_compute = threads, False
    for option in _HALF_PRECISION:
        setattr(network.opt, f"use_{option}", False)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").symlink_to(path.resolve())  # pnnx writes beside its input
        command = [pnnx.EXEC_PATH, "model.onnx", f"inputshape={list(x.shape)}", "fp16=0"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        stem = f"{folder}/model.ncnn"
        if network.load_param(f"{stem}.param") or network.load_model(f"{stem}.bin"):
            raise RuntimeError("ncnn cannot load what pnnx made of the file")

    def run() -> list[NDArray[np.float32]]:
        with network.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(x[0]).clone())  # the copy aligns its channels
            return [np.array(extractor.extract("out0")[1])[None]]

    return run
