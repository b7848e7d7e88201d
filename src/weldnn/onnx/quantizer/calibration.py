"""Chooses each activation's range from the values that the samples give it."""

from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Array
from weldnn.onnx.quantizer.layers import Layer

_BINS = 2048
_SHARES = np.linspace(1, 0.25, 31)  # of the whole range
_LEAST_SCALE = 2.0**-30
_WIDEST_SPAN = 2.0**47  # integer kernels take scales under 2**40
_MOST_WIDENING = 4
_TAIL_WEIGHT = 4
"""The weight of clipping errors, which have one sign and grow on inputs beyond the samples."""


class Range(NamedTuple):
    """The scale and zero point of unsigned bytes."""

    scale: np.float32
    zero: np.uint8

    @staticmethod
    def between(low: float, high: float) -> "Range":
        scale = max((high - low) / 255, _LEAST_SCALE) if high > low else 1.0
        return Range(np.float32(scale), np.uint8(np.rint(-low / scale)))


class Calibration(NamedTuple):
    sources: dict[Layer, str]
    """The tensor that sets each layer's scale. A layer whose input no scale fits is left out."""
    ranges: dict[str, Range]
    """For each of those tensors."""
    means: dict[Layer, Array]
    """The mean of each channel of the layer's input."""


def calibrate(
    layers: list[Layer], observe: Callable[[], Iterable[Mapping[str, Array]]]
) -> Calibration:
    """Choose every layer's input range. `observe` yields the layers' sources for each sample."""
    spans = {name: (0.0, 0.0) for layer in layers for name in layer.sources}
    for tensors in observe():
        for name, (low, high) in spans.items():
            x = tensors[name]
            spans[name] = float(x.min(initial=low)), float(x.max(initial=high))
    widths = {name: high - low for name, (low, high) in spans.items()}
    sources = {x: _source(x, widths) for x in layers if widths[x.sources[0]] < _WIDEST_SPAN}
    spans = {name: spans[name] for name in sources.values()}
    totals: dict[Layer, list[Array]] = {layer: [] for layer in sources}
    counts = {name: np.zeros(_BINS) for name in spans}
    for tensors in observe():
        for name, span in spans.items():
            x = tensors[name].ravel()
            counts[name] += np.histogram(x[x != 0], _BINS, span)[0]  # zero is exact in any range
        for layer in sources:
            if (x := np.moveaxis(tensors[layer.sources[0]], layer.channel_axis, 0)).size:
                totals[layer].append(x.mean(tuple(range(1, x.ndim))))
    ranges = {name: _best_range(counts[name], *span) for name, span in spans.items()}
    means = {layer: np.mean(x, axis=0) for layer, x in totals.items() if x}
    return Calibration(sources, ranges, means)


def _source(layer: Layer, widths: Mapping[str, float]) -> str:
    """The earliest source whose span is not much wider than that of the layer's input.

    A wider one holds values that never reach the layer, such as the padding of a max pool.
    """
    widest = _MOST_WIDENING * widths[layer.sources[0]]
    return [*takewhile(lambda name: widths[name] <= widest, layer.sources)][-1]


def _best_range(counts: Array, low: float, high: float) -> Range:
    """The range with the least squared error from rounding and clipping, given a histogram."""
    values = low + (np.arange(_BINS) + 0.5) * (high - low) / _BINS

    def clipped(excess: Array) -> Array:
        return np.asarray(np.maximum(excess, 0) ** 2 @ counts * _TAIL_WEIGHT)

    lows, highs = low * _SHARES[:, None], high * _SHARES[:, None]
    rounding = counts.sum() * ((highs.T - lows) / 255) ** 2 / 12
    losses = rounding + clipped(lows - values)[:, None] + clipped(values - highs)
    row, column = np.unravel_index(losses.argmin(), losses.shape)
    return Range.between(lows[row].item(), highs[column].item())
