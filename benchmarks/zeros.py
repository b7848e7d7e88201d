"""Skipping zeros: cost is the time over that with skipping disabled."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.harness import Options, checked_error
from benchmarks.harness.exports import export
from weldnn.cli.engines import Feeds, model_entrant
from weldnn.cli.table import Row


def run(options: Options) -> Iterator[Row]:
    for name in options.networks or ["resnet18", "resnet50"]:
        case, noise = (export(name, options.batch or 1, noise=n) for n in (False, True))
        dense, feeds = _without_zeros(case.path), {"x": case.x}
        yield {
            "network": name,
            "on photographs": _cost(options, case.path, feeds),
            "on noise": _cost(options, case.path, {"x": noise.x}),
            "without zeros": _cost(options, dense, feeds),
            "without zeros or Winograd": _cost(options, dense, feeds, "winograd"),
        }


def _cost(options: Options, path: Path, feeds: Feeds, *disabled: str) -> float:
    skipping, dense = options.race(
        [
            model_entrant("weldnn", path, feeds, options.threads, label, disable=off)
            for label, off in [("skipping", [*disabled]), ("dense", [*disabled, "skip_zeros"])]
        ]
    ).values()
    checked_error(path.stem, *skipping.output, *dense.output)
    return skipping.seconds / dense.seconds


def _without_zeros(path: Path) -> Path:
    """A copy of the model whose batch norms all give about 1, so that no ReLU gives a zero."""
    model = onnx.load(path)
    norms = [node for node in model.graph.node if node.op_type == "BatchNormalization"]
    values = {node.input[1]: 1e-4 for node in norms} | {node.input[2]: 1.0 for node in norms}
    values |= {node.input[4]: 1.0 for node in norms}  # some variances are nearly zero
    for tensor in model.graph.initializer:
        if tensor.name in values:
            filled = np.full(tensor.dims, values[tensor.name], np.float32)
            tensor.CopyFrom(numpy_helper.from_array(filled, tensor.name))
    copy = path.with_stem(f"{path.stem}-without-zeros")
    onnx.save(model, copy)
    return copy
