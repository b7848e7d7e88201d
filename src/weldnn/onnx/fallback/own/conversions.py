"""Conversions from and to the types that kernels lack: strings, and numbers of a few bits."""

import io
import math
import re
from typing import Any

import ml_dtypes
import numpy as np
from onnx import numpy_helper

from weldnn.core.arrays import Array
from weldnn.core.concurrency.imports import import_whole
from weldnn.core.dtype import COMPUTED, FLOAT32, HALVES, INT64, UINT8, DType
from weldnn.core.errors import ModelError, check_choice
from weldnn.core.expression import call
from weldnn.core.expression import cast as cast_function
from weldnn.core.functions import nearest_within
from weldnn.graph.compose import axis_of
from weldnn.onnx.fallback.stand_ins import widened
from weldnn.onnx.read.tensors import element_type
from weldnn.onnx.size_guard import guard_size
from weldnn.reference.elementwise import evaluate

_IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
_SPELLINGS = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


def cast(x: Array, *, to: int, **options: Any) -> Array:
    return _converted(x, element_type(to), **options)


def cast_like(x: Array, like: Array, **options: Any) -> Array:
    return _converted(x, like.dtype, **options)


def _converted(x: Array, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Array:
    if x.dtype == dtype:
        return x
    if dtype == np.object_:
        numbers = x.astype(np.float64 if _is_float(x.dtype) else object)
        return np.array([*map(_as_text, numbers.flat)], object).reshape(x.shape)
    x = _parsed(x, dtype) if x.dtype == object else widened(x)
    if dtype in COMPUTED:
        return evaluate(call(cast_function(dtype), 1), [x]).astype(dtype)
    if not _is_float(dtype):  # ONNX Runtime rounds to these integers, with ties away from zero
        whole = np.trunc(x + np.copysign(0.5, x, dtype=np.float64)) if x.dtype.kind == "f" else x
        return np.asarray(whole).astype(INT64).astype(dtype)
    if dtype == ml_dtypes.float8_e8m0fnu:
        return numpy_helper.to_float8e8m0(x, bool(saturate), round_mode).astype(dtype)
    if saturate and dtype not in HALVES:
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = np.asarray(np.clip(x, -largest, largest, dtype=np.float64))
    return x.astype(dtype)


def _is_float(dtype: DType) -> bool:
    return "float" in dtype.name


def _as_text(number: Any) -> str:
    """A number as text. A float gets eight digits, as in ONNX Runtime."""
    text = f"{number:.8g}" if isinstance(number, float) else str(int(number))
    return _SPELLINGS.get(text, text)


def _parsed(texts: Array, dtype: DType) -> Array:
    """Texts as numbers. As in ONNX Runtime, an integer is read from the leading digits."""

    def whole(text: str) -> int:
        if not (digits := re.match(r"\s*[-+]?\d+", text)):
            raise ModelError(f"{text!r} is no integer")
        return int(digits[0]) % 2**64

    if _is_float(dtype):
        return np.array([*map(float, texts.flat)]).reshape(texts.shape)
    return np.array([*map(whole, texts.flat)], np.uint64).view(INT64).reshape(texts.shape)


def bit_cast(x: Array, *, to: int) -> Array:
    def bits(dtype: DType) -> int:
        named = re.search(r"\d+", dtype.name)
        return int(named[0]) if named else 8 * dtype.itemsize

    if (dtype := element_type(to)) == np.object_ or bits(dtype) != bits(x.dtype):
        raise ModelError(f"{dtype} does not have the bits of {x.dtype}")
    return x.view(dtype)


def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    """QuantizeLinear. Like ONNX Runtime, it divides in float32 unless `precision` is given."""
    dtype = element_type(output_dtype) if output_dtype else UINT8 if zero is None else zero.dtype
    if zero is not None and zero.dtype != dtype:
        raise ModelError(f"its zero point must be {dtype}, but is {zero.dtype}")
    real = element_type(precision) if precision else FLOAT32
    steps = x.astype(real) / _broadcastable(scale, x, axis, block_size).astype(real)
    return _codes(steps, _broadcastable(zero, x, axis, block_size), dtype, saturate)


def _codes(steps: Array, zero: Array, dtype: DType, saturate: int = 1) -> Array:
    steps = widened(np.asarray(steps))
    if _is_float(dtype):
        return _converted(np.where(zero, steps + zero, steps), dtype, saturate)
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    whole = nearest_within(steps, limits.min - zero, limits.max - zero) + zero
    return np.asarray(whole).astype(dtype)


def dequantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    """DequantizeLinear, in at least float32. The caller rounds to the output's type."""
    steps = x.astype(FLOAT32) - _broadcastable(zero, x, axis, block_size)
    real = np.promote_types(FLOAT32, element_type(output_dtype)) if output_dtype else FLOAT32
    return np.multiply(steps, _broadcastable(scale, x, axis, block_size), dtype=real)


def _broadcastable(parameter: Array | None, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or a zero point in float32, made to broadcast to `x`."""
    parameter = np.zeros((), FLOAT32) if parameter is None else parameter.astype(FLOAT32)
    if parameter.size == 1:
        return parameter.reshape(())
    axis = axis_of(axis, x.ndim)
    size, rest = x.shape[axis], x.shape[axis + 1 :]
    expected = (*x.shape[:axis], math.ceil(size / block_size), *rest) if block_size > 0 else (size,)
    if parameter.shape != expected:
        raise ModelError(
            f"scales and zero points must have shape {expected}, got {parameter.shape}"
        )
    if block_size > 0:
        return parameter.take(np.arange(size) // block_size, axis)
    return parameter.reshape(size, *(1 for _ in rest))


def quantized_matmul(*inputs: Array) -> Array:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs

    def by_row(parameter: Array) -> Array:
        is_vector = parameter.ndim == 1 and parameter.size > 1
        return widened(parameter[:, None] if is_vector else parameter)

    left = (widened(a).astype(np.float64) - by_row(a_zero)) * by_row(a_scale)
    right = (widened(b).astype(np.float64) - widened(b_zero)) * widened(b_scale)
    return _codes(left @ right / by_row(y_scale), by_row(y_zero).astype(FLOAT32), y_zero.dtype)


def decode_image(encoded: Array, *, pixel_format: str) -> Array:
    """ImageDecoder. Bytes that cannot be decoded give an empty image, as the standard says."""
    check_choice("pixel_format", pixel_format, ("BGR", "Grayscale", "RGB"))
    pillow, is_gray = import_whole("PIL.Image"), pixel_format == "Grayscale"
    try:
        image = pillow.open(io.BytesIO(encoded.tobytes()), formats=_IMAGE_FORMATS)
        guard_size(image.size)
        pixels = np.atleast_3d(image.convert("L" if is_gray else "RGB"))
    except OSError:
        return np.empty((0, 0, 1 if is_gray else 3), UINT8)
    return np.array(pixels[..., ::-1] if pixel_format == "BGR" else pixels)
