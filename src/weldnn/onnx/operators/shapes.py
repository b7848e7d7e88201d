"""Operators that ask for a shape, change only a shape or a type, or fill a shape."""

import math

import numpy as np
from onnx import NodeProto
from onnx.helper import np_dtype_to_tensor_dtype
from onnx.numpy_helper import to_array

from weldnn.core.arrays import Array
from weldnn.core.dtype import BFLOAT16, COMPUTED, FLOAT32, HALVES, INT64, DType
from weldnn.core.errors import ModelError
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.arrays import OpenArray, size_array
from weldnn.core.sizes.size import value_of
from weldnn.core.sizes.symbolic import at_least
from weldnn.graph.compose import axis_of, inferred_shape
from weldnn.graph.ir import Value
from weldnn.onnx.operators.registry import (
    Declined,
    Ints,
    Scope,
    Shaped,
    Sizes,
    Typed,
    check_shape_limits,
    translates,
)


@translates("Shape")
def shape_of(g: Scope, x: Shaped, *, start: int = 0, end: int | None = None) -> Array | OpenArray:
    return size_array(x.shape[start:end], INT64)


@translates("Size")
def size_of(g: Scope, x: Shaped) -> Array | OpenArray:
    return size_array(math.prod(x.shape), INT64)


@translates("Identity")
def identity(g: Scope, x: Typed) -> Value:
    return x


_FOR_FLOAT8 = "saturate", "round_mode"
_CAST_TO: dict[int, DType] = {
    np_dtype_to_tensor_dtype(dtype): dtype for dtype in (*COMPUTED, *HALVES)
}


@translates("Cast", to=_CAST_TO, ignored=_FOR_FLOAT8)
def cast(g: Scope, x: Typed, *, to: int) -> Value:
    if _CAST_TO[to] in HALVES:
        return g.apply(f"round_to_{_CAST_TO[to].name}", g.cast(x, FLOAT32))
    if _CAST_TO[to] == FLOAT32 and g.dtypes.get(g.operation.inputs[0]) == BFLOAT16:
        return g.apply("keep_float32", x)
    return g.cast(x, _CAST_TO[to])


@translates("CastLike", ignored=_FOR_FLOAT8)
def cast_like(g: Scope, x: Typed, like: Shaped) -> Value:
    to = np_dtype_to_tensor_dtype(g.dtypes.get(g.operation.inputs[1], like.dtype))
    if to not in _CAST_TO:
        raise Declined(f"no kernel for {like.dtype}")
    return cast(g, x, to=to)


@translates("Reshape")
def reshape(g: Scope, x: Typed, shape: Sizes, *, allowzero: int = 0) -> Value:
    sizes = list(shape or ())
    for axis, size in enumerate(x.shape[: len(sizes)]):
        if sizes[axis] == 0 and not allowzero:
            sizes[axis] = size
    return g.reshape(x, inferred_shape(x, sizes))


@translates("Flatten")
def flatten(g: Scope, x: Typed, *, axis: int = 1) -> Value:
    axis = axis if axis == len(x.shape) else axis_of(axis, len(x.shape))
    return g.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@translates("Squeeze")
def squeeze(g: Scope, x: Typed, axes: Ints = None) -> Value:
    return g.squeeze(x, axes) if axes else g.reshape(x, (size for size in x.shape if size != 1))


@translates("Unsqueeze")
def unsqueeze(g: Scope, x: Typed, axes: Ints) -> Value:
    return g.unsqueeze(x, axes or [])


@translates("ConstantOfShape", ignored=["value"])
def constant_of_shape(g: Scope, shape: Sizes) -> Value:
    """`value` is a tensor, which has to be read from the encoded node."""
    fills = [to_array(entry.t) for entry in NodeProto.FromString(g.operation.encoded).attribute]
    fill, sizes = fills[0] if fills else np.zeros((), np.float32), tuple(shape or ())
    if fill.dtype not in COMPUTED:
        raise Declined(f"no kernel for {fill.dtype}")
    if fill.size != 1 or any(size < 0 for size in sizes):
        raise ModelError(f"it needs one value and sizes from 0 up, got {fill.size} and {sizes}")
    check_shape_limits(sizes)
    return g.full(sizes, fill.item(), fill.dtype)


@translates("Range", ignored=["stash_type"])
def arange(g: Scope, start: Sizes, limit: Sizes, delta: Sizes) -> Value:
    numbers = [*(start or ()), *(limit or ()), *(delta or ())]
    dtype = g.dtypes.get(g.operation.inputs[0])
    if dtype not in COMPUTED:
        raise Declined(f"no kernel for {dtype}")
    is_finite = all(math.isfinite(value_of(number)) for number in numbers)
    if len(numbers) != 3 or not is_finite or numbers[2] == 0:
        raise ModelError(f"it needs three finite numbers, with a step other than 0, got {numbers}")
    first, last, step = (int(n) if type(n) is float and n.is_integer() else n for n in numbers)
    if float in map(type, (first, last, step)):
        length = math.ceil((float(last) - float(first)) / float(step))
    else:
        length = ceil_div(last - first, step) if step > 0 else ceil_div(first - last, -step)
    steps = g.cast(g.positions(at_least(length, 0)), dtype)
    return g.apply("add", g.apply("multiply", steps, step), first)
