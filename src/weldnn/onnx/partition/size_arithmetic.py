"""Shape arithmetic on symbols: computes small tensors of open sizes while planning."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.dtype import BOOL, COMPUTED, FLOAT32, FLOAT64, INT32, INT64, DType
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.arrays import OpenArray, size_array
from weldnn.core.sizes.symbolic import always_equal, at_least, at_most
from weldnn.onnx.network import Operation
from weldnn.onnx.read.tensors import element_type

_MOST_ELEMENTS = 64
_EXACT_IN_FLOAT32 = 2**24
_FINEST_FRACTION = 64  # multiples of its reciprocal are exact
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
    elif kind == "Clip" and not operation.attributes:
        result = arrays[0]
        for name, bound in zip(operation.inputs[1:], ("Max", "Min"), strict=False):
            if name:
                result = np.frompyfunc(_FUNCTIONS[bound], 2, 1)(result, _elements(known[name]))
    elif kind in _FUNCTIONS or (kind in _DIVISIONS and _divides_exactly(operation, dtype, *arrays)):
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


def as_whole_numbers(
    fraction: Operation, reader: Operation, known: Mapping[str, Any]
) -> Array | OpenArray | None:
    """What can stand for a float Div or Mul of sizes in `reader`, which may be about to round it.

    Exporters write `ceil(height / 2)` so. None if the result is not certain to be the same.
    """
    if fraction.domain or fraction.type not in {"Div", "Mul"}:
        return None
    if not all(name in known for name in fraction.inputs):
        return None
    a, b = (known[name] for name in fraction.inputs)
    a, b = (b, a) if fraction.type == "Mul" and isinstance(b, OpenArray) else (a, b)
    if not (isinstance(a, OpenArray) and a.dtype in {FLOAT32, FLOAT64}):
        return None
    if fraction.type == "Div" and _holds_few_integers(b):
        above, below = a.elements, _elements(b)
    elif fraction.type == "Mul" and isinstance(b, np.ndarray) and _has_short_fractions(b):
        above, below = np.frompyfunc(float.as_integer_ratio, 1, 2)(b.astype(object))
        above = a.elements * np.asarray(above, object)
    else:
        return None
    pairs = [*np.broadcast(np.asarray(above, object), np.asarray(below, object))]
    # Within this range, no quotient rounds to a whole number that it is not.
    if not all(q > 0 and 0 <= p < _EXACT_IN_FLOAT32 // 2 for p, q in pairs):
        return None
    truncates = reader.type == "Cast" and element_type(reader.attributes["to"]) in {INT32, INT64}
    if not (truncates or reader.type in {"Ceil", "Floor"} or all(p % q == 0 for p, q in pairs)):
        return None
    divide = ceil_div if reader.type == "Ceil" else operator.floordiv
    return size_array(np.frompyfunc(divide, 2, 1)(above, below), a.dtype)


def _has_short_fractions(array: Array) -> bool:
    return _holds_few_integers(np.asarray(array.astype(FLOAT64) * _FINEST_FRACTION))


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


def _divides_exactly(operation: Operation, dtype: DType, a: Array, b: Array) -> bool:
    """Whether Python's `//` or `%` agrees with this Div or Mod on these operands."""
    pairs = [*np.broadcast(a, b)]
    floors = operation.type == "Mod" and not operation.attributes.get("fmod")
    if not all(q > 0 and (floors or p >= 0) for p, q in pairs):
        return False
    is_fraction = operation.type == "Div" and dtype.kind == "f"
    return not is_fraction or all(always_equal(p % q, 0) for p, q in pairs)
