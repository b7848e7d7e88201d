"""Refuses results that are too large for NumPy to compute, before they are allocated."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from weldnn.core.errors import ModelError
from weldnn.onnx.network import Operation

MAX_ELEMENTS_WITHOUT_KERNEL = 2**30
"""The most elements in a tensor that is computed by a fallback or folded into a constant."""


def guard_size(factors: Iterable[float]) -> None:
    """Raise `ModelError` if the product of `factors` is past the limit."""
    count = math.prod(map(float, factors))
    if count > MAX_ELEMENTS_WITHOUT_KERNEL:
        raise ModelError(
            f"it would make {count:.3g} elements without a kernel, "
            f"past the limit of {MAX_ELEMENTS_WITHOUT_KERNEL:,}"
        )


def check_result(operation: Operation, inputs: Sequence[Any]) -> None:
    """Check the result's size, for the operators that take it from an input's values."""
    if factors := _FACTORS.get(operation.type):
        guard_size(factors(*inputs, **operation.attributes))


def _of_shape(shape: Any, **_: Any) -> Iterable[float]:
    return [*np.ravel(shape)]


def _cropped_or_padded(x: Any, shape: Any, axes: Sequence[int] | None = None) -> Iterable[float]:
    sizes = np.array(x.shape)
    sizes[slice(None) if axes is None else axes] = shape
    return [*sizes]


_FACTORS: dict[str, Callable[..., Iterable[float]]] = {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), _of_shape),
    "CenterCropPad": _cropped_or_padded,
    "ConstantOfShape": _of_shape,
    "MelWeightMatrix": lambda bins, length, *_, **__: [bins.item(), length.item() / 2],
}
