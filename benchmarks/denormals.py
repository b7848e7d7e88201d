"""A quarter of the weights denormal: cost is the time over that with zeros in their place."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from benchmarks.harness import Options, checked_error
from benchmarks.harness.exports import export
from weldnn.cli.engines import model_entrant
from weldnn.cli.table import Row

FILLS = {"zero": 0.0, "denormal": 1e-40}


def run(options: Options) -> Iterator[Row]:
    for name in options.networks or ["resnet18", "mobilenetv2"]:
        case = export(name, options.batch or 1)
        with tempfile.TemporaryDirectory() as folder:
            for kind, fill in FILLS.items():
                onnx.save(_decayed(case.path, fill), Path(folder, f"{kind}.onnx"))
            finishes = options.race(
                [
                    model_entrant(
                        engine,
                        Path(folder, f"{kind}.onnx"),
                        {"x": case.x},
                        options.threads,
                        f"{engine} {kind}",
                    )
                    for engine in options.onnx_engines
                    for kind in FILLS
                ]
            )
        row = {"network": name}
        for engine in options.onnx_engines:
            zero, denormal = (finishes[f"{engine} {kind}"] for kind in FILLS)
            checked_error(f"{name} on {engine}", *denormal.output, *zero.output)
            row[f"{engine} cost"] = denormal.seconds / zero.seconds
        yield row


def _decayed(path: Path, fill: float) -> onnx.ModelProto:
    """Fills whole filters, since a transform would hide single taps among their neighbours."""
    model, random = onnx.load(path), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 4:
            weight = onnx.numpy_helper.to_array(tensor).copy()
            weight[random.random(weight.shape[:2]) < 0.25] = fill
            tensor.CopyFrom(onnx.numpy_helper.from_array(weight, tensor.name))
    return model
