"""Lets numeric code run on strings and narrow types, with ordinary numbers in their place."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.dtype import COMPUTED, FLOAT32, INT64
from weldnn.core.errors import ModelError
from weldnn.onnx.network import Operation
from weldnn.onnx.read.dtypes import output_dtypes

_DEFAULT_MODES = {"GridSample": "linear", "Resize": "nearest", "Upsample": "nearest"}


def blends(operation: Operation) -> bool:
    """Whether it interpolates between the cells of its first input."""
    default = _DEFAULT_MODES.get(operation.type)
    return bool(default and operation.attributes.get("mode", default) != "nearest")


def reduces(operation: Operation) -> bool:
    """Whether it is a scatter with a reduction that NumPy applies to any type directly."""
    return bool(operation.attributes.get("reduction", "none") not in {"none", "mean"})


def widened(x: Array) -> Array:
    """Convert a narrow type, such as float16 or int4, to float32, which holds all its values."""
    return x if x.dtype in COMPUTED or x.dtype.kind in "cO" else x.astype(FLOAT32)


def with_stand_ins(
    operation: Operation, compute: Callable[..., Sequence[Array]], *inputs: Any
) -> list[Array]:
    """Call `compute` with narrow types `widened`, and strings replaced by their sorted order.

    The empty string gets 0, so padding with zeros pads with empty strings.
    """
    texts = [x for x in inputs if x is not None and x.dtype == object]
    if not texts or reduces(operation):
        return [*compute(*(x if x is None else widened(x) for x in inputs))]
    if blends(operation) or operation.attributes.get("reduction") == "mean":
        raise ModelError("strings cannot be blended or averaged")
    words = np.unique(np.concatenate([np.array([""], object), *(x.ravel() for x in texts)]))
    ranks = (
        np.asarray(words.searchsorted(x), INT64) if x is not None and x.dtype == object else x
        for x in inputs
    )
    dtypes = {n: x.dtype for n, x in zip(operation.inputs, inputs, strict=True) if n}
    results = zip(compute(*ranks), output_dtypes(operation, dtypes), strict=False)
    return [words[y.astype(INT64)] if dtype == np.object_ else y for y, dtype in results]
