"""ONNX Runtime's quantized operators, as dequantize, the float operator, and quantize."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from onnx import TensorProto

from weldnn.core.errors import ModelError
from weldnn.onnx.read.contrib.writer import Writer, expands, same_as


def _all_dequantized(w: Writer, inputs: Sequence[str]) -> list[str]:
    """Each of `inputs`' tensors is followed by its scale and its zero point."""
    if not inputs or len(inputs) % 3:
        raise ModelError("each of its operands must come with a scale and a zero point")
    return [w("DequantizeLinear", *inputs[i : i + 3]) for i in range(0, len(inputs), 3)]


def _quantized(w: Writer, x: str, like: str, scale: str, zero: str = "") -> list[str]:
    """`x` quantized. Without a zero point, the result has the type of `like`."""
    return [w("QuantizeLinear", x, scale, zero or w.number(0, like))]


def _between_conversions(
    w: Writer, arity: int, inputs: Sequence[str], function: Callable[..., str]
) -> list[str]:
    """`function` of so many dequantized operands. The result's scale and zero point follow them."""
    operands, coding = inputs[: 3 * arity], inputs[3 * arity :]
    if len(coding) not in {1, 2}:
        raise ModelError(f"each of its {arity + 1} tensors must have one scale and one zero point")
    return _quantized(w, function(*_all_dequantized(w, operands)), inputs[0], *coding)


def _qlinear(kind: str, arity: int, w: Writer, *inputs: str, **attributes: Any) -> list[str]:
    return _between_conversions(w, arity, inputs, partial(_of_image, w, kind, **attributes))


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


for _kind in "QuantizeLinear", "DequantizeLinear":
    expands(_kind)(same_as(_kind))
for _kind in "Add", "Mul":
    expands(f"QLinear{_kind}")(partial(_qlinear, _kind, 2))
for _kind in "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid":
    expands(f"QLinear{_kind}")(partial(_qlinear, _kind, 1))


@expands("QLinearSoftmax")
def softmax(w: Writer, *inputs: str, opset: int, axis: int = -1) -> list[str]:
    def of_floats(x: str) -> str:
        if opset >= 13 or axis == -1:
            return w("Softmax", x, axis=axis)
        return w("Reshape", w("Softmax", w("Flatten", x, axis=axis)), w("Shape", inputs[0]))

    return _between_conversions(w, 1, inputs, of_floats)


@expands("QLinearConcat")
def concat(w: Writer, scale: str, zero: str, *parts: str, axis: int) -> list[str]:
    return _quantized(w, w("Concat", *_all_dequantized(w, parts), axis=axis), parts[0], scale, zero)


@expands("QLinearWhere")
def where(w: Writer, condition: str, *inputs: str) -> list[str]:
    return _between_conversions(w, 2, inputs, partial(w, "Where", condition))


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
    """The integer bias has the scale of the sums, so `alpha` scales it too."""
    if bias:
        bias = w("Mul", w("Cast", bias, to=TensorProto.FLOAT), w("Mul", a_scale, b_scale))
    left = w("DequantizeLinear", a, a_scale, a_zero)
    right = w("DequantizeLinear", b, b_scale, b_zero, axis=0 if transB else 1)
    y = w("Gemm", left, right, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _quantized(w, y, a, scale, zero) if scale else [y]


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
    weight = real(weight, weight_scale, weight_zero)
    recurrent = real(recurrent, recurrent_scale, recurrent_zero)
    others = bias, lengths, state, memory, peepholes
    return w.several(3, "LSTM", rounded, weight, recurrent, *others, **attributes)
