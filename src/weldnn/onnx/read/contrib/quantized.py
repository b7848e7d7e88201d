"""ONNX Runtime's quantized operators, as their float kin between conversions."""

from functools import partial
from typing import Any

from onnx import TensorProto

from weldnn.core.errors import ModelError
from weldnn.onnx.read.contrib.writer import Writer, expands

_LAST = -1


def _real(w: Writer, x: str, scale: str, zero: str, axis: int = 1) -> str:
    return w("DequantizeLinear", x, scale, zero, axis=axis)


def _coded(w: Writer, x: str, scale: str, zero: str, like: str) -> list[str]:
    """Without a zero point, the result has the type of `like`."""
    return [w("QuantizeLinear", x, scale, zero or w.number(0, like))]


@expands("QuantizeLinear")
def quantize(w: Writer, x: str, scale: str, zero: str = "", *, axis: int = 1) -> list[str]:
    return [w("QuantizeLinear", x, scale, zero, axis=axis)]


@expands("DequantizeLinear")
def dequantize(w: Writer, x: str, scale: str, zero: str = "", *, axis: int = 1) -> list[str]:
    return [_real(w, x, scale, zero, axis)]


def _binary(
    kind: str,
    w: Writer,
    a: str,
    a_scale: str,
    a_zero: str,
    b: str,
    b_scale: str,
    b_zero: str,
    scale: str,
    zero: str = "",
) -> list[str]:
    return _coded(
        w, w(kind, _real(w, a, a_scale, a_zero), _real(w, b, b_scale, b_zero)), scale, zero, a
    )


def _unary(
    kind: str,
    w: Writer,
    x: str,
    x_scale: str,
    x_zero: str,
    scale: str,
    zero: str = "",
    **attributes: Any,
) -> list[str]:
    y = _of_image(w, kind, _real(w, x, x_scale, x_zero), **attributes)
    return _coded(w, y, scale, zero, x)


def _of_image(
    w: Writer, kind: str, x: str, *others: str, channels_last: int = 0, **attributes: Any
) -> str:
    """A standard operator, on an image in either layout."""
    if not channels_last:
        return w(kind, x, *others, **attributes)
    y = w(kind, w("Einsum", x, equation="n...c->nc..."), *others, **attributes)
    return w("Einsum", y, equation="nc...->n...c")


@expands("QLinearConv")
def conv(w: Writer, x: str, *others: str, **attributes: Any) -> list[str]:
    return [_of_image(w, "QLinearConv", x, *others, **attributes)]


@expands("NhwcMaxPool")
def max_pool(w: Writer, x: str, **window: Any) -> list[str]:
    return [_of_image(w, "MaxPool", x, channels_last=1, **window)]


for _kind in "Add", "Mul":
    expands(f"QLinear{_kind}")(partial(_binary, _kind))
for _kind in "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid":
    expands(f"QLinear{_kind}")(partial(_unary, _kind))


@expands("QLinearSoftmax")
def softmax(
    w: Writer,
    x: str,
    x_scale: str,
    x_zero: str,
    scale: str,
    zero: str,
    *,
    opset: int,
    axis: int = _LAST,
) -> list[str]:
    real = _real(w, x, x_scale, x_zero)
    if opset >= 13 or axis == _LAST:
        return _coded(w, w("Softmax", real, axis=axis), scale, zero, x)
    y = w("Reshape", w("Softmax", w("Flatten", real, axis=axis)), w("Shape", x))
    return _coded(w, y, scale, zero, x)


@expands("QLinearConcat")
def concat(w: Writer, scale: str, zero: str, *parts: str, axis: int) -> list[str]:
    if not parts or len(parts) % 3:
        raise ModelError("each of its parts must come with a scale and a zero point")
    reals = [_real(w, *parts[i : i + 3]) for i in range(0, len(parts), 3)]  # type: ignore[arg-type]
    return _coded(w, w("Concat", *reals, axis=axis), scale, zero, parts[0])


@expands("QLinearWhere")
def where(
    w: Writer,
    condition: str,
    a: str,
    a_scale: str,
    a_zero: str,
    b: str,
    b_scale: str,
    b_zero: str,
    scale: str,
    zero: str,
) -> list[str]:
    y = w("Where", condition, _real(w, a, a_scale, a_zero), _real(w, b, b_scale, b_zero))
    return _coded(w, y, scale, zero, a)


@expands("QGemm")
def gemm(
    w: Writer,
    a: str,
    a_scale: str,
    a_zero: str,
    b: str,
    b_scale: str,
    b_zero: str,
    bias: str = "",
    scale: str = "",
    zero: str = "",
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> list[str]:
    """The bias counts in the steps of the sums, so `alpha` scales it too."""
    if bias:
        bias = w("Mul", w("Cast", bias, to=TensorProto.FLOAT), w("Mul", a_scale, b_scale))
    operands = _real(w, a, a_scale, a_zero), _real(w, b, b_scale, b_zero, 0 if transB else 1), bias
    y = w("Gemm", *operands, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _coded(w, y, scale, zero, a) if scale else [y]


@expands("MatMulIntegerToFloat")
def matmul_to_float(
    w: Writer,
    a: str,
    b: str,
    a_scale: str,
    b_scale: str,
    a_zero: str = "",
    b_zero: str = "",
    bias: str = "",
) -> list[str]:
    sums = w("CastLike", w("MatMulInteger", a, b, a_zero, b_zero), a_scale)
    return [w.add(w("Mul", sums, w("Mul", a_scale, b_scale)), bias)]


@expands("DynamicQuantizeMatMul")
def dynamic_matmul(
    w: Writer, a: str, b: str, b_scale: str, b_zero: str = "", bias: str = ""
) -> list[str]:
    codes, scale, zero = w.several(3, "DynamicQuantizeLinear", a)
    return matmul_to_float(w, codes, b, scale, b_scale, zero, b_zero, bias)


@expands("DynamicQuantizeLSTM")
def dynamic_lstm(
    w: Writer,
    x: str,
    weight: str,
    recurrent: str,
    bias: str,
    lengths: str,
    state: str,
    memory: str,
    peepholes: str,
    weight_scale: str,
    weight_zero: str,
    recurrent_scale: str,
    recurrent_zero: str,
    **attributes: Any,
) -> list[str]:
    """The input is rounded to bytes, as in ONNX Runtime, but the state is not.

    How ONNX Runtime rounds the state depends on how its threads share out the batch.
    """

    def real(codes: str, scale: str, zero: str) -> str:
        """Codes are (direction, input, column), with a scale for each direction or each column."""
        scale, zero = (w("Reshape", v, [0, 1, -1]) for v in (scale, zero))
        steps = w("Sub", w("CastLike", codes, scale), w("CastLike", zero, scale))
        return w("Transpose", w("Mul", steps, scale), perm=[0, 2, 1])

    rounded = w("DequantizeLinear", *w.several(3, "DynamicQuantizeLinear", x))
    weights = (
        real(weight, weight_scale, weight_zero),
        real(recurrent, recurrent_scale, recurrent_zero),
    )
    others = bias, lengths, state, memory, peepholes
    return w.several(3, "LSTM", rounded, *weights, *others, **attributes)
