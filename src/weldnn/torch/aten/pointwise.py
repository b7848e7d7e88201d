"""Arithmetic, activations and reductions."""

import math
from functools import partial
from typing import Any

from weldnn.core.activation import Activation
from weldnn.graph.compose import Composer
from weldnn.graph.ir import Value
from weldnn.torch.aten.arguments import Ints, Translators, require


def _function(name: str, g: Composer, *operands: Value | float) -> Value:
    return g.apply(name, *operands)


def _activation(name: str, g: Composer, x: Value, *parameters: float) -> Value:
    return g.apply(Activation(name, *parameters), x)


def _reduce(
    function: str, g: Composer, x: Value, dim: Ints | None = None, keepdim: bool = False, **_: Any
) -> Value:
    require(x.shape, "reductions of one number")
    return g.reduce(function, dim or range(len(x.shape)), x, keepdims=keepdim)


def _softmax(log: bool, g: Composer, x: Value, dim: int, half_to_float: bool) -> Value:
    require(x.shape, "the softmax of one number")
    return g.softmax(x, dim, log)


def _sum(function: str, g: Composer, a: Value, b: Value | float, alpha: float = 1) -> Value:
    return g.apply(function, a, b if alpha == 1 else g.apply("multiply", b, alpha))


def _elu(
    g: Composer, x: Value, alpha: float = 1.0, scale: float = 1, input_scale: float = 1
) -> Value:
    require(scale == input_scale == 1, "scaled ELUs")
    return _activation("elu", g, x, alpha)


def _glu(g: Composer, x: Value, dim: int = -1) -> Value:
    half = x.shape[dim] // 2
    gate = _activation("sigmoid", g, g.narrow(x, dim, half, 2 * half))
    return g.apply("multiply", g.narrow(x, dim, 0, half), gate)


def _clamp(g: Composer, x: Value, min: float | None = None, max: float | None = None) -> Value:
    return g.clip(x, -math.inf if min is None else min, math.inf if max is None else max)


_ACTIVATIONS = {
    **{name: name for name in ("relu", "sigmoid", "tanh", "silu", "leaky_relu")},
    "hardsigmoid": "hard_sigmoid",
    "hardswish": "hard_swish",
}
_FUNCTIONS = {
    **{f"{name}.default": name for name in ("abs", "sqrt", "exp", "log", "maximum", "minimum")},
    "neg.default": "negative",
    "mul.Tensor": "multiply",
    "div.Tensor": "divide",
    "mul.Scalar": "multiply",
    "div.Scalar": "divide",
    "_prelu_kernel.default": "prelu",
}
TRANSLATORS: Translators = {
    **{f"{name}.default": partial(_activation, ours) for name, ours in _ACTIVATIONS.items()},
    **{name: partial(_function, ours) for name, ours in _FUNCTIONS.items()},
    **dict.fromkeys(["mean.dim", "mean.default"], partial(_reduce, "mean")),
    **dict.fromkeys(["sum.dim_IntList", "sum.default"], partial(_reduce, "sum")),
    "amax.default": partial(_reduce, "max"),
    "_softmax.default": partial(_softmax, False),
    "_log_softmax.default": partial(_softmax, True),
    **dict.fromkeys(["add.Tensor", "add.Scalar"], partial(_sum, "add")),
    **dict.fromkeys(["sub.Tensor", "sub.Scalar"], partial(_sum, "subtract")),
    "rsub.Scalar": lambda g, x, y, alpha=1: _sum("subtract", g, y, x, alpha),
    "reciprocal.default": lambda g, x: g.apply("divide", 1.0, x),
    "rsqrt.default": lambda g, x: g.apply("divide", 1.0, g.apply("sqrt", x)),
    "elu.default": _elu,
    "glu.default": _glu,
    "gelu.default": lambda g, x, approximate="none": _activation(
        "gelu" if approximate == "none" else "gelu_tanh", g, x
    ),
    "hardtanh.default": lambda g, x, low=-1.0, high=1.0: g.clip(x, low, high),
    "clamp.default": _clamp,
}
