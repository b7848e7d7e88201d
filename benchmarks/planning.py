"""Seconds to plan a network for 12 megapixels: cost is that over the time for 224×224."""

import time
from collections.abc import Iterator

import numpy as np
import onnx

import weldnn
from benchmarks.harness import Options
from benchmarks.harness.exports import export
from benchmarks.networks import HEADLINE
from weldnn.cli.table import Row

SMALL, LARGE = (224, 224), (3008, 4000)


def run(options: Options) -> Iterator[Row]:
    for name in options.networks or HEADLINE:
        model = onnx.load(export(name, any_size=True).path)
        for sizes in "open", "fixed":
            rounds = [[_seconds(model, size, sizes) for size in (SMALL, LARGE)] for _ in range(4)]
            small, large = np.median(rounds[1:], axis=0)  # the first round compiles
            yield {
                "network": name,
                "sizes": sizes,
                "small s": small,
                "large s": large,
                "cost": large / small,
            }


def _seconds(model: onnx.ModelProto, size: tuple[int, int], sizes: str) -> float:
    for axis, length in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], size, strict=True):
        axis.CopyFrom(type(axis)(dim_value=length) if sizes == "fixed" else type(axis)())
    loaded, x = weldnn.load(model), np.zeros((1, 3, *size), np.float32)
    start = time.perf_counter()
    loaded.explain(x)
    return time.perf_counter() - start
