"""Quantized operators. A QLinear one becomes dequantize, the float operator, and quantize."""

import math
from typing import Unpack

import numpy as np
from onnx import TensorProto

from weldnn.core.conv import broadcasts_to
from weldnn.core.dtype import BYTES, FLOAT32, INT8, INT16, INT32, UINT8, UINT16
from weldnn.core.errors import ModelError
from weldnn.core.expression import (
    Operand,
    applied,
    cast,
    divide,
    negative,
    subtract,
    where_positive,
)
from weldnn.core.integers import ceil_div
from weldnn.core.window import make_window
from weldnn.graph.compose import axis_of, shared_constant
from weldnn.graph.ir import Value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.movement import broadcast_shape
from weldnn.graph.ops.quantized.codes import (
    Coding,
    Dequantize,
    DequantizeWeight,
    Quantize,
    dequantizing,
    quantizing,
)
from weldnn.graph.ops.quantized.conv import ConvWithZeroPoints
from weldnn.graph.ops.reduce import Extremes
from weldnn.onnx.operators.registry import Declined, Scope, Typed, translates
from weldnn.onnx.operators.windows import WindowAttributes, conv_window

_CODES = {
    TensorProto.UINT8: UINT8,
    TensorProto.INT8: INT8,
    TensorProto.UINT16: UINT16,
    TensorProto.INT16: INT16,
}
_SAFE_SCALES = 2.0**-40, 2.0**40  # the products and ratios of three stay ordinary floats
_X, _Y = Operand(0), Operand(1)


@translates(
    "QuantizeLinear",
    output_dtype=[0, *_CODES],
    precision=[0, TensorProto.FLOAT],
    ignored=["saturate"],
)
def quantize_linear(
    g: Scope,
    x: Typed,
    scale: Typed,
    zero: Typed | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    """It divides in float32 even if the scale has 16 bits, as ONNX Runtime does."""
    zero = zero or g.number(0, _CODES.get(output_dtype, UINT8))  # type: ignore[call-overload]
    x, scale = g.cast(x, FLOAT32), g.cast(scale, FLOAT32)
    return _quantize(g, x, *(_along(g, v, x, axis, block_size) for v in (scale, zero)))


@translates("DequantizeLinear", output_dtype=[0, TensorProto.FLOAT, TensorProto.FLOAT16])
def dequantize_linear(
    g: Scope,
    x: Typed,
    scale: Value,
    zero: Typed | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
) -> Value:
    zero = zero or g.number(0, x.dtype)
    return _dequantize(g, x, *(_along(g, v, x, axis, block_size) for v in (scale, zero)))


def _along(g: Scope, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, made to broadcast to `x`."""
    if math.prod(parameter.shape) == 1:
        return _reshaped(g, parameter, ())
    axis = axis_of(axis, len(x.shape))
    lead, size, rest = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    blocks = ceil_div(size, block_size) if block_size > 0 else size
    if parameter.shape != (wanted := (*lead, blocks, *rest) if block_size > 0 else (size,)):
        raise ModelError(f"scales and zero points must have shape {wanted}, got {parameter.shape}")
    if block_size <= 0:
        return _reshaped(g, parameter, (*(1 for _ in lead), size, *(1 for _ in rest)))
    return g.narrow(g.repeat(parameter, axis, min(block_size, size)), axis, 0, size)


def _reshaped(g: Scope, x: Value, shape: tuple[int, ...]) -> Value:
    """`x` in this shape. A constant stays a constant, which `_coding` needs."""
    return g.reshape(x, shape) if x.data is None else shared_constant(x.data.reshape(shape))


def _coding(scale: Value, zero: Value) -> Coding | None:
    """The `Coding`, if scale and zero point are constant scalars that integer kernels take."""
    if scale.data is None or zero.data is None or scale.shape or zero.shape:
        return None
    is_safe = zero.dtype in BYTES and _SAFE_SCALES[0] < scale.data < _SAFE_SCALES[1]
    return Coding.of(float(scale.data), int(zero.data), zero.dtype) if is_safe else None


def _quantize(g: Scope, x: Value, scale: Value, zero: Value) -> Value:
    if coding := _coding(scale, zero):
        return g.add(Quantize(coding), x)
    if zero.dtype not in _CODES.values():
        raise Declined(f"no kernel for {zero.dtype}")
    low, high = (
        g.formula(subtract(float(limit), applied(cast(FLOAT32), _X)), zero)
        for limit in (np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)
    )
    return g.formula(quantizing(zero.dtype, has_zero=True), x, scale, low, high, zero)


def _dequantize(g: Scope, x: Value, scale: Value, zero: Value) -> Value:
    if zero.dtype != x.dtype:
        raise ModelError(f"a zero point must be {x.dtype}, as its tensor is, but is {zero.dtype}")
    if x.dtype in BYTES and all(value.data is not None for value in (x, scale, zero)):
        scale = scale if scale.shape else _reshaped(g, scale, (1,) * len(x.shape))
        return g.add(DequantizeWeight(), x, scale, g.cast(zero, FLOAT32))
    if coding := _coding(scale, zero):
        return g.add(Dequantize(coding), x)
    return g.formula(dequantizing(has_zero=True), x, scale, g.cast(zero, FLOAT32))


@translates("DynamicQuantizeLinear")
def dynamic_quantize_linear(g: Scope, x: Value) -> list[Value]:
    """A tensor of zeros gets the scale 1, as in ONNX Runtime."""
    low, high = [g.number(0)] * 2 if 0 in x.shape else g.outputs_of(Extremes(), x)
    span = applied(cast(FLOAT32), subtract(_Y, _X))
    scale = g.formula(where_positive(span, divide(span, 255.0), 1.0), low, high)
    steps = applied(cast(FLOAT32), divide(negative(_X), _Y))
    zero = g.formula(applied(cast(UINT8), applied("nearest_within", steps, 0.0, 255.0)), low, scale)
    return [_quantize(g, x, scale, zero), scale, zero]


@translates("QLinearConv")
def qlinear_conv(
    g: Scope,
    x: Typed,
    x_scale: Value,
    x_zero: Typed,
    weight: Typed,
    weight_scale: Value,
    weight_zero: Typed,
    y_scale: Value,
    y_zero: Typed,
    bias: Typed | None = None,
    *,
    group: int = 1,
    **attributes: Unpack[WindowAttributes],
) -> Value:
    window = conv_window(x, weight, attributes)
    x = _dequantize(g, x, *_scalars(g, x_scale, x_zero))
    filters = _dequantize(
        g, weight, *(_along(g, v, weight, 0) for v in (weight_scale, weight_zero))
    )
    if bias:
        scales = g.apply("multiply", g.flatten(x_scale, 0), g.flatten(weight_scale, 0))
        bias = g.formula(dequantizing(has_zero=False), bias, scales)
    y = g.add(Conv(window, group), x, filters, bias)
    return _quantize(g, y, *_scalars(g, y_scale, y_zero))


@translates("QLinearMatMul")
def qlinear_matmul(
    g: Scope,
    a: Typed,
    a_scale: Value,
    a_zero: Typed,
    b: Typed,
    b_scale: Value,
    b_zero: Typed,
    y_scale: Value,
    y_zero: Typed,
) -> Value:
    a = _dequantize(g, a, *(_for_matrix(g, v, a, -2) for v in (a_scale, a_zero)))
    b = _dequantize(g, b, *(_for_matrix(g, v, b, -1) for v in (b_scale, b_zero)))
    y = g.matmul(a, b)
    return _quantize(g, y, *(_for_matrix(g, v, y, -2) for v in (y_scale, y_zero)))


def _scalars(g: Scope, *parameters: Value) -> list[Value]:
    if shapes := [value.shape for value in parameters if math.prod(value.shape) != 1]:
        raise ModelError(f"an image takes one scale and one zero point, got shape {shapes[0]}")
    return [_reshaped(g, value, ()) for value in parameters]


def _for_matrix(g: Scope, parameter: Value, x: Value, axis: int) -> Value:
    """A scale or a zero point, by tensor, row or column, made to broadcast to the matrices `x`."""
    if len(parameter.shape) < 2 or math.prod(parameter.shape) == 1:
        return _along(g, parameter, x, axis)
    if not broadcasts_to(parameter.shape, x.shape):
        raise ModelError(
            f"scales and zero points must broadcast to {x.shape}, got {parameter.shape}"
        )
    return _reshaped(g, parameter, (1,) * (len(x.shape) - len(parameter.shape)) + parameter.shape)


@translates("ConvInteger")
def conv_integer(
    g: Scope,
    x: Typed,
    weight: Typed,
    x_zero: Typed | None = None,
    weight_zero: Typed | None = None,
    *,
    group: int = 1,
    **attributes: Unpack[WindowAttributes],
) -> Value:
    window = conv_window(x, weight, attributes)
    (x_zero,) = _scalars(g, x_zero or g.number(0, x.dtype))
    weight_zero = _along(g, weight_zero or g.number(0, weight.dtype), weight, 0)
    return g.add(ConvWithZeroPoints(window, group), x, x_zero, weight, weight_zero)


@translates("MatMulInteger")
def matmul_integer(
    g: Scope, a: Typed, b: Typed, a_zero: Typed | None = None, b_zero: Typed | None = None
) -> Value:
    """A dense layer. If `b` is several matrices, each is a group of it."""
    if not (a.shape and b.shape) or a.shape[-1] != b.shape[-2:][0]:
        raise ModelError(f"B must have as many rows as A has columns, got {a.shape} and {b.shape}")
    shape = broadcast_shape(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + b.shape[1:][-1:]
    if 0 in (*shape, a.shape[-1]):
        return g.full(shape, 0, INT32)
    a = a if a.shape[1:] else g.unsqueeze(a, [0])
    b = b if b.shape[1:] else g.unsqueeze(b, [1])
    a_zero = _for_matrix(g, a_zero or g.number(0, a.dtype), a, -2)
    b_zero = _for_matrix(g, b_zero or g.number(0, b.dtype), b, -1)
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2]) if b.shape[2:] else ()
    groups, (depth, columns) = math.prod(batch), b.shape[-2:]
    rows = a.shape[-2] if batch else math.prod(a.shape[:-1])

    def arranged(x: Value, like: Value, axes: tuple[int, ...], *sizes: int) -> Value:
        if not x.shape:
            return x
        x = g.expand(x, (*batch, *like.shape[-2:]) if batch else like.shape)
        if groups > 1 or like is b:
            x = g.transpose(g.reshape(x, (groups, *like.shape[-2:])), axes)
        return g.reshape(x, sizes)

    left = (arranged(x, a, (1, 0, 2), rows, groups * depth) for x in (a, a_zero))
    right = (arranged(x, b, (0, 2, 1), groups * columns, depth) for x in (b, b_zero))
    y = g.add(ConvWithZeroPoints(make_window((), 1), groups), *left, *right)
    if groups > 1:
        y = g.swap_axes(g.reshape(y, (rows, groups, columns)), 0, 1)
    return g.reshape(y, shape)
