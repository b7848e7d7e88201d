"""The experimental operators that ONNX has removed, and that old files still have."""

from collections.abc import Sequence

import numpy as np

from weldnn.core.errors import ModelError
from weldnn.onnx.read.contrib.writer import Writer, expands, same_as

expands("ThresholdedRelu", domain="")(same_as("ThresholdedRelu"))
expands("DynamicSlice", domain="")(same_as("Slice"))


@expands("Scale", domain="")
def scaled(w: Writer, x: str, *, scale: float = 1.0) -> list[str]:
    return [w.times(x, scale)]


@expands("Affine", domain="")
def affine(w: Writer, x: str, *, alpha: float = 1.0, beta: float = 0.0) -> list[str]:
    return [w("Add", w.times(x, alpha), w.number(beta, x))]


@expands("ImageScaler", domain="")
def image_scaler(w: Writer, x: str, *, scale: float = 1.0, bias: Sequence[float] = ()) -> list[str]:
    shifts = w.number(np.reshape(bias, (-1, 1, 1)), x) if bias else ""
    return [w.add(w.times(x, scale), shifts)]


@expands("ScaledTanh", domain="")
def scaled_tanh(w: Writer, x: str, *, alpha: float, beta: float) -> list[str]:
    return [w.times(w("Tanh", w.times(x, beta)), alpha)]


@expands("ParametricSoftplus", domain="")
def parametric_softplus(w: Writer, x: str, *, alpha: float, beta: float) -> list[str]:
    return [w.times(w("Softplus", w.times(x, beta)), alpha)]


@expands("MeanVarianceNormalization", domain="")
def mean_variance_norm(
    w: Writer, x: str, *, across_channels: int = 0, normalize_variance: int = 1
) -> list[str]:
    axes = [0, 1, 2, 3] if across_channels else [0, 2, 3]
    if normalize_variance:
        return [w("MeanVarianceNormalization", x, axes=axes)]
    return [w("Sub", x, w("ReduceMean", x, axes))]


@expands("Crop", domain="")
def crop(w: Writer, x: str, *, border: Sequence[int], scale: Sequence[int] = ()) -> list[str]:
    """`scale` is the result's height and width. It overrides the right and bottom borders."""
    if len(border) != 4 or len(scale) not in {0, 2} or min(*border, *scale) < 0:
        raise ModelError(f"border must be 4 sizes and scale 2, got {border} and {list(scale)}")
    left, top, right, bottom = border
    # Unlike Slice, Split refuses a window that does not fit in the image.
    for axis, before, after in (2, top, bottom), (3, left, right):
        rest = w("Sub", w.size(x, axis), before)
        kept = [scale[axis - 2]] if scale else w("Sub", rest, after)
        lengths = w("Concat", [before], kept, w("Sub", rest, kept), axis=0)
        _, x, _ = w.several(3, "Split", x, lengths, axis=axis)
    return [x]
