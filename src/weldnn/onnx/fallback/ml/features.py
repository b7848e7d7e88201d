"""Operators that prepare the features of a table."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.dtype import FLOAT32, FLOAT64, INT64
from weldnn.core.errors import ModelError, check_choice
from weldnn.onnx.size_guard import guard_size

_ATTRIBUTE_TYPES = {"float": FLOAT32, "int64": INT64, "string": np.dtype(object)}


def extract(x: Array, indices: Array) -> Array:
    guard_size([*x.shape[:-1], indices.size])
    return np.atleast_2d(x).take(indices.ravel(), -1)


def binarize(x: Array, *, threshold: float) -> Array:
    if np.isnan(x).any():
        raise ModelError("its input holds NaN")
    return x > threshold


def vectorize_dict(
    x: Mapping[Any, Any] | Sequence[Mapping[Any, Any]],
    *,
    int64_vocabulary: Sequence[int] = (),
    string_vocabulary: Sequence[str] = (),
) -> Array:
    """DictVectorizer: a row of values for one map, or for each of several."""
    keys, maps = int64_vocabulary or string_vocabulary, [x] if isinstance(x, Mapping) else x
    has_text = any(isinstance(value, str) for row in maps for value in row.values())
    rows = [[row.get(key, "" if has_text else 0) for key in keys] for row in maps]
    return np.array(rows, object if has_text else None)


def join(*inputs: Array, inputdimensions: list[int]) -> Array:
    """FeatureVectorizer: join the inputs, each cut or padded to its number of columns."""
    tables = [np.atleast_2d(x) for x in inputs]
    guard_size([len(tables[0]), sum(inputdimensions)])
    columns = []
    for x, width in zip(tables, inputdimensions, strict=True):
        kept = x.reshape(len(x), math.prod(x.shape[1:]))[:, :width]
        columns.append(np.pad(kept, [(0, 0), (0, width - kept.shape[1])]))
    return np.hstack(columns)


def impute(
    x: Array,
    *,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
) -> Array:
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    values = np.array(imputed_value_floats or imputed_value_int64s, x.dtype)
    is_missing = np.isnan(x) if math.isnan(replaced) else x == replaced
    return np.where(is_missing, np.broadcast_to(values, x.shape), x)


class LabelEncoder:
    """Maps keys to values. The attributes that hold them are named after their types."""

    def __init__(self, **attributes: Any) -> None:
        def array(role: str) -> Array:
            for kind, dtype in _ATTRIBUTE_TYPES.items():
                if listed := attributes.get(f"{role}_{kind}s"):
                    return np.array(listed, dtype)
            if f"{role}_tensor" not in attributes:
                raise ModelError(f"it needs {role}, as from version 2 of ai.onnx.ml")
            return np.ravel(attributes[f"{role}_tensor"])

        keys, values = array("keys"), array("values")
        if len(keys) != len(values):
            raise ModelError(f"it has {len(keys)} keys and {len(values)} values")
        kind = {"f": "float", "O": "string"}.get(values.dtype.kind, "int64")
        default = attributes.get("default_tensor", attributes[f"default_{kind}"])
        self._values = np.append(values, np.array(default, values.dtype))
        self._places = {key: place for place, key in reversed([*enumerate(_keys(keys))])}

    def __call__(self, x: Array) -> Array:
        places = np.array([self._places.get(key, -1) for key in _keys(x)], INT64)
        return np.reshape(self._values[places], x.shape)


def _keys(x: Array) -> list[Any]:
    """The elements as keys of a dict. NaN equals nothing, so None stands for it."""
    return [key if key == key else None for key in x.ravel().tolist()]


def normalize(x: Array, *, norm: str) -> Array:
    """MAX divides by the largest element, and not by the largest magnitude."""
    check_choice("norm", norm, ("L1", "L2", "MAX"))
    x = x.astype(FLOAT64)
    if norm == "MAX":
        size = np.fmax.reduce(x, -1, keepdims=True, initial=-np.inf)
    else:
        size = np.linalg.norm(x, int(norm[1]), -1, keepdims=True)
    return x / np.where(size, size, 1)


def one_hot(
    x: Array, *, zeros: int, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = ()
) -> Array:
    categories = np.array(cats_int64s, INT64) if cats_int64s else np.array(cats_strings, object)
    guard_size([x.size, len(categories)])
    is_hot = x.astype(categories.dtype)[..., None] == categories
    if not zeros and (unknown := x[~is_hot.any(-1)]).size:
        raise ModelError(f"{unknown.tolist()[0]!r} is in no category")
    return np.asarray(is_hot)


def rescale(x: Array, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Array:
    return np.asarray((x - np.broadcast_to(offset, x.shape)) * np.broadcast_to(scale, x.shape))
