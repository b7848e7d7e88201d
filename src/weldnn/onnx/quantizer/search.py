"""Quantizes as many layers as the tolerance allows, by trying them on the samples."""

import json
import math
import sys
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, ValueInfoProto
from tqdm import tqdm

from weldnn.api.model.model import Model
from weldnn.core.arrays import Array
from weldnn.core.errors import ArgumentError, ArgumentTypeError, ModelError
from weldnn.onnx import load
from weldnn.onnx.quantizer.accuracy import error, find_measured, floats_of
from weldnn.onnx.quantizer.calibration import calibrate
from weldnn.onnx.quantizer.layers import FloatModel, Layer
from weldnn.onnx.quantizer.writer import write_qdq
from weldnn.onnx.read.dtypes import infer_dtypes
from weldnn.onnx.read.reader import read_network

REPORT_KEY = "weldnn.quantize"
_SAMPLES_TO_RANK_BY = 4

_Feeds = dict[str, Any]


class Outcome(NamedTuple):
    quantized: int
    float32: list[str]
    """The names of the layers that were not quantized."""
    error: float

    def __str__(self) -> str:
        left = f" Left in float32: {', '.join(map(repr, self.float32))}." * bool(self.float32)
        total = self.quantized + len(self.float32)
        return f"Quantized {self.quantized} of {total} layers. The error is {self.error:.2g}.{left}"


def quantize(
    source: Any, samples: Iterable[Any], tolerance: float, *, progress: bool
) -> tuple[ModelProto, Outcome]:
    if not isinstance(tolerance, Real) or not tolerance >= 0:
        raise ArgumentError(f"tolerance must be a number from 0 up, got {tolerance!r}")
    source = source.read() if hasattr(source, "read") else source
    feeds = _as_feeds(load(source), samples)
    float_model = FloatModel(source)
    if not (layers := float_model.layers):
        raise ModelError("the model has no Conv, Gemm or MatMul with constant float32 weights")
    with_bar = partial(tqdm, disable=None if progress else True, leave=False, file=sys.stderr)
    plain = partial(float_model.assembled, [*float_model.model.graph.node], {})
    observer = _with_outputs(plain(), float_model.layer_sources)
    calibration = calibrate(layers, lambda: _runs(observer, with_bar(feeds, "Calibrating")))
    measured, after_choice = find_measured(float_model, infer_dtypes(read_network(plain())))
    measurable = [layer for layer in calibration.sources if layer.sources[0] not in after_choice]
    written = partial(write_qdq, float_model, calibration, after_choice)
    expected = [*_runs(_with_outputs(plain(), measured), feeds)]
    if len(calibration.sources) < len(layers):
        _refuse_bad_samples(layers, _runs(observer, feeds), expected)

    @cache
    def error_of(chosen: frozenset[Layer], count: int = len(feeds)) -> float:
        model = _with_outputs(written(chosen), measured)
        return error([*_runs(model, with_bar(feeds[:count], "Measuring"))], expected[:count])

    chosen = frozenset(calibration.sources if tolerance == math.inf else measurable)
    if error_of(chosen) > tolerance:
        trials = with_bar(measurable, "Ranking")
        alone = {layer: error_of(frozenset([layer]), _SAMPLES_TO_RANK_BY) for layer in trials}
        ranked = sorted(measurable, key=alone.__getitem__, reverse=True)
        # The fewest of the most harmful layers that must stay in float32.
        left = bisect_left(
            range(len(ranked)), True, 1, key=lambda n: error_of(frozenset(ranked[n:])) <= tolerance
        )
        chosen = frozenset(ranked[left:])
    names = [layer.name for layer in layers if layer not in chosen]
    outcome = Outcome(len(chosen), names, error_of(chosen))
    model = written(chosen)
    others = [entry for entry in model.metadata_props if entry.key != REPORT_KEY]
    del model.metadata_props[:]
    model.metadata_props.extend(others)
    model.metadata_props.add(key=REPORT_KEY, value=json.dumps(outcome._asdict()))
    return model, outcome


def _refuse_bad_samples(
    layers: list[Layer], observed: Iterable[_Feeds], results: Iterable[_Feeds]
) -> None:
    """Raise if a sample gives NaN in an output. NaN or infinity that the model masks is fine."""
    for number, (tensors, result) in enumerate(zip(observed, results, strict=True)):
        spoilt = [x.sources[0] for x in layers if not np.isfinite(tensors[x.sources[0]]).all()]
        if spoilt and any(np.isnan(y).any() for y in floats_of(result)):
            raise ArgumentError(f"sample {number} makes {spoilt[0]!r} infinite or NaN")


def _as_feeds(model: Model, samples: Iterable[Any]) -> list[_Feeds]:
    if isinstance(samples, Mapping | str) or not isinstance(samples, Iterable):
        raise ArgumentTypeError(f"samples must be a list of inputs, got {type(samples).__name__}")
    ranks, feeds = {info.name: len(info.shape) for info in model.get_inputs()}, []
    for number, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            sample = model._by_name(sample if isinstance(sample, tuple) else [sample], {})
        try:
            arrays = {name: np.array(x) for name, x in sample.items()}  # a loader may reuse arrays
        except ValueError as cause:
            raise ArgumentError(
                f"sample {number} is no array: leave out any labels, and give several inputs as a "
                "tuple or a dict"
            ) from cause
        unbatched = [n for n, x in arrays.items() if x.ndim + 1 == ranks.get(n)]
        feeds.append(model._conform(arrays | {name: arrays[name][None] for name in unbatched}))
    if not feeds:
        raise ArgumentError("samples is empty")
    return feeds


def _with_outputs(model: ModelProto, names: Collection[str]) -> Model:
    """Load the model with these tensors as its outputs."""
    del model.graph.output[:]
    model.graph.output.extend(ValueInfoProto(name=name) for name in sorted(names))
    return load(model)


def _runs(model: Model, feeds: Iterable[_Feeds]) -> Iterator[dict[str, Array]]:
    names = [info.name for info in model.get_outputs()]
    return (dict(zip(names, model.run(None, feed), strict=True)) for feed in feeds)
