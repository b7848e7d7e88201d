"""ONNX Runtime's fused convolutions and matrix products, and its GELUs."""

from collections.abc import Sequence
from typing import Any

from weldnn.core.errors import ModelError
from weldnn.onnx.read.contrib.writer import EXPANSIONS, Writer, expands, same_as

_PARAMETERS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}
_TRANSPOSITIONS = {  # by whether the matrices are transposed, and whether their rows lead the batch
    (True, False): "...ij->...ji",
    (False, True): "i...j->...ij",
    (True, True): "i...j->...ji",
}


@expands("FusedConv")
def fused_conv(
    w: Writer,
    x: str,
    weight: str,
    bias: str = "",
    residual: str = "",
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> list[str]:
    names = _parameters(activation)
    if len(names) != len(activation_params):
        raise ModelError(f"activation {activation!r} takes {len(names)} activation_params")
    y = w.add(w("Conv", x, weight, bias, **window), residual)
    return [_activate(w, y, activation, dict(zip(names, activation_params, strict=True)))]


@expands("FusedGemm")
def fused_gemm(
    w: Writer, a: str, b: str, c: str = "", *, activation: str = "", **attributes: Any
) -> list[str]:
    given = {name: attributes.pop(f"activation_{name}", None) for name in _parameters(activation)}
    return [_activate(w, w("Gemm", a, b, c, **attributes), activation, given)]


def _parameters(activation: str) -> tuple[str, ...]:
    if activation and activation not in _PARAMETERS:
        raise ModelError(f"weldnn does not support its activation {activation!r}")
    return _PARAMETERS.get(activation, ())


def _activate(w: Writer, x: str, activation: str, parameters: dict[str, Any]) -> str:
    if activation == "Clip":
        return w("Clip", x, *("" if n is None else w.number(n, x) for n in parameters.values()))
    if experimental := EXPANSIONS.get(("", activation)):
        return experimental(w, x, **{name: n for name, n in parameters.items() if n is not None})[0]
    return w(activation, x, **parameters) if activation else x


@expands("FusedMatMul")
@expands("TransposeMatMul")
def fused_matmul(
    w: Writer,
    a: str,
    b: str,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> list[str]:
    def arranged(x: str, *flags: int) -> str:
        """`x` transposed by an Einsum, since Transpose would need the rank."""
        equation = _TRANSPOSITIONS.get((bool(flags[0]), bool(flags[1])))
        return w("Einsum", x, equation=equation) if equation else x

    y = w("MatMul", arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return [w.times(y, alpha)]


expands("Gelu")(same_as("Gelu"))


@expands("BiasGelu")
def bias_gelu(w: Writer, x: str, bias: str) -> list[str]:
    return [w("Gelu", w("Add", x, bias))]


@expands("FastGelu")
def fast_gelu(w: Writer, x: str, bias: str = "") -> list[str]:
    return [w("Gelu", w.add(x, bias), approximate="tanh")]


@expands("QuickGelu")
def quick_gelu(w: Writer, x: str, *, alpha: float = 1.702) -> list[str]:
    return [w("Swish", x, alpha=alpha)]
