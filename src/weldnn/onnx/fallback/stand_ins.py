"""Lets code for ordinary numbers work on strings and on types of fewer than 32 bits."""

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
    """Whether it is a scatter that combines cells by one function, which takes any type."""
    return bool(operation.attributes.get("reduction", "none") not in {"none", "mean"})


def widened(x: Array) -> Array:
    """Float32 for the types that NumPy cannot compute in, all of whose numbers it holds."""
    return x if x.dtype in COMPUTED or x.dtype.kind in "cO" else x.astype(FLOAT32)


def with_stand_ins(
    operation: Operation, compute: Callable[..., Sequence[Array]], *inputs: Any
) -> list[Array]:
    """Narrow types are `widened`. Each string becomes its rank, so "" is the 0 that pads."""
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
