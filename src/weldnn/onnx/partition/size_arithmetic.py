"""Shape arithmetic on symbols: computes small tensors of open sizes while planning."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.dtype import BOOL, COMPUTED, FLOAT32, FLOAT64, INT32, INT64, DType
from weldnn.core.sizes.arrays import OpenArray, size_array
from weldnn.core.sizes.symbolic import at_least, at_most
from weldnn.onnx.network import Operation
from weldnn.onnx.read.tensors import element_type

_MOST_ELEMENTS = 64
_EXACT_IN_FLOAT32 = 2**24
_MOVEMENTS = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"}
    | {"Tile", "Transpose", "Unsqueeze"}
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "Ceil": lambda a: a,
    "Equal": operator.eq,
    "Floor": lambda a: a,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": lambda *numbers: reduce(at_least, numbers),
    "Min": lambda *numbers: reduce(at_most, numbers),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda condition, a, b: a if condition else b,
}
_DIVISIONS = {"Div": operator.floordiv, "Mod": operator.mod}

Fold = Callable[[Operation, dict[str, Any]], dict[str, Any]]


def compute_symbolically(
    operation: Operation, known: Mapping[str, Any], fold: Fold
) -> dict[str, Any] | None:
    """Return the operation's outputs as symbols, or None if it needs a kernel.

    `fold` computes an operation on plain arrays.
    """
    inputs = [known[name] for name in operation.inputs if name]
    if operation.domain or not all(map(_holds_few_integers, inputs)):
        return None
    if operation.type in _MOVEMENTS:
        return _moved(operation, known, fold)
    kind, dtype, arrays = operation.type, inputs[-1].dtype, [*map(_elements, inputs)]
    if kind == "Cast":
        result, dtype = arrays[0], element_type(operation.attributes["to"])
    elif (
        kind == "ReduceProd"
        and len(inputs) == arrays[0].ndim == 1
        and not operation.attributes.get("noop_with_empty_axes")
    ):
        result = np.full((1,) * operation.attributes.get("keepdims", 1), None)
        result[...] = math.prod(arrays[0])
    elif kind in _FUNCTIONS or (kind in _DIVISIONS and _divides_like_python(dtype, *arrays)):
        result = np.frompyfunc((_FUNCTIONS | _DIVISIONS)[kind], len(arrays), 1)(*arrays)
        dtype = BOOL if kind.endswith(("Equal", "Greater", "Less")) else dtype
    else:
        return None
    result = np.asarray(result, object)
    if dtype == BOOL:
        return {operation.outputs[0]: np.array([*map(bool, result.flat)]).reshape(result.shape)}
    most = 2**63 - 1 if dtype == INT64 else _EXACT_IN_FLOAT32
    is_exact = dtype in {INT32, INT64, FLOAT32, FLOAT64} and all(
        -most <= n <= most for n in result.flat
    )
    return {operation.outputs[0]: size_array(result, dtype)} if is_exact else None


def _moved(operation: Operation, known: Mapping[str, Any], fold: Fold) -> dict[str, Any] | None:
    """Compute a data movement by running it on the elements' indices, and looking those up."""
    moving = operation.inputs if operation.type == "Concat" else operation.inputs[:1]
    others = {name: known[name] for name in operation.inputs[len(moving) :] if name}
    if any(isinstance(x, OpenArray) or name in moving for name, x in others.items()):
        return None
    table: list[Any] = []
    for name in moving:
        elements = _elements(known[name])
        others[name] = np.arange(len(table), len(table) + elements.size).reshape(elements.shape)
        table += elements.flat
    results, dtype = fold(operation, others), known[moving[0]].dtype
    if any(places.size > _MOST_ELEMENTS for places in results.values()):
        return None
    entries = np.array(table, object)
    return {
        name: size_array(entries[places.astype(int)], dtype) for name, places in results.items()
    }


def _holds_few_integers(tensor: Any) -> bool:
    if not isinstance(tensor, np.ndarray):
        return isinstance(tensor, OpenArray)
    if tensor.size > _MOST_ELEMENTS or tensor.dtype not in COMPUTED:
        return False
    if tensor.dtype.kind != "f":
        return bool(tensor.dtype != np.uint64)
    is_plain = (abs(tensor) <= _EXACT_IN_FLOAT32) & ~(np.signbit(tensor) & (tensor == 0))
    return bool((is_plain & (tensor == tensor.round())).all())


def _elements(tensor: Array | OpenArray) -> Array:
    if isinstance(tensor, OpenArray):
        return tensor.elements
    return np.array([*map(int, tensor.flat)], object).reshape(tensor.shape)


def _divides_like_python(dtype: DType, a: Array, b: Array) -> bool:
    """Whether Python's `//` and `%` agree with ONNX's Div and Mod on these operands."""
    pairs = [*np.broadcast(a, b)]
    if not all(p >= 0 and q > 0 for p, q in pairs):
        return False
    return dtype.kind != "f" or all(p % q == 0 for p, q in pairs)
