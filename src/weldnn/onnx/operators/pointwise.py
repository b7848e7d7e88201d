"""Activations and arithmetic."""

import math
from functools import partial, reduce

from weldnn.core.activation import Activation
from weldnn.core.conv import broadcasts_to
from weldnn.core.dtype import FLOAT32, FLOAT64, INT64
from weldnn.core.errors import ModelError
from weldnn.core.expression import (
    Operand,
    add,
    applied,
    divide,
    multiply,
    negative,
    subtract,
    where_positive,
)
from weldnn.core.functions import TRIGONOMETRY
from weldnn.graph.ir import Value
from weldnn.onnx.operators.registry import Declined, Floats, Ints, Scope, Typed, translates

_X = Operand(0)
SOFTSIGN = divide(_X, add(applied("abs", _X), 1.0))
_JUST_OVER_ONE = 1 + 2.0**-44  # so that a root that is whole is not truncated to the number below

_FUNCTIONS: dict[str, str | Activation] = {"Erf": "erf", "HardSwish": Activation("hard_swish")}
_ACTIVATIONS = {
    # As formulas, for other types than float32
    "Relu": applied("maximum", _X, 0.0),
    "Sigmoid": divide(1.0, add(applied("exp", negative(_X)), 1.0)),
    "Tanh": applied("tanh", _X),
}
_TYPED_FUNCTIONS = {
    **{name: name.lower() for name in ("Abs", "Ceil", "Floor", "Round", "Sign", "Sqrt")},
    **{name: name.lower() for name in ("Add", "And", "Equal", "Less", "Or", "Where", "Xor")},
    **{name.title(): name for name in ("exp", "log", "softplus", *TRIGONOMETRY)},
    **{f"Bitwise{name.title()}": name for name in ("and", "or", "xor")},
    "BitwiseNot": "invert",
    "Div": "divide",
    "IsNaN": "is_nan",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Neg": "negative",
    "Sub": "subtract",
}
_MIRRORED = {"Greater": "less", "GreaterOrEqual": "less_equal"}
_FORMULAS = {
    "Mish": multiply(_X, applied("tanh", applied("softplus", _X))),
    "Not": applied("equal", _X, 0.0),
    "Reciprocal": divide(1.0, _X),
    "Softsign": SOFTSIGN,
}
_VARIADIC = {"Max": "maximum", "Mean": "add", "Min": "minimum", "Sum": "add"}


@translates(*_FUNCTIONS)
def function(g: Scope, *operands: Value) -> Value:
    return g.apply(_FUNCTIONS[g.operation.type], *operands)


@translates(*_TYPED_FUNCTIONS)
def typed_function(g: Scope, *operands: Typed) -> Value:
    return g.apply(_TYPED_FUNCTIONS[g.operation.type], *operands)


@translates(*_MIRRORED)
def greater(g: Scope, a: Typed, b: Typed) -> Value:
    return g.apply(_MIRRORED[g.operation.type], b, a)


@translates(*_ACTIVATIONS)
def activation(g: Scope, x: Typed) -> Value:
    if x.dtype == FLOAT32:
        return g.apply(Activation(g.operation.type.lower()), x)
    return g.formula(_ACTIVATIONS[g.operation.type], x)


@translates(*_FORMULAS)
def formula(g: Scope, x: Typed) -> Value:
    return g.formula(_FORMULAS[g.operation.type], x)


@translates(*_VARIADIC)
def variadic(g: Scope, *operands: Typed) -> Value:
    y = reduce(partial(g.apply, _VARIADIC[g.operation.type]), operands)
    return g.apply("divide", y, len(operands)) if g.operation.type == "Mean" else y


@translates("Pow")
def power(g: Scope, x: Typed, exponent: Typed) -> Value:
    if x.dtype.kind == "f":
        return g.apply("power", x, g.cast(exponent, x.dtype))
    y = g.apply("power", g.cast(x, INT64), g.cast(exponent, INT64))
    if exponent.dtype.kind == "f":
        base, real = g.cast(x, FLOAT64), g.cast(exponent, FLOAT64)
        is_whole = g.formula(applied("equal", _X, applied("floor", _X)), real)
        root = g.formula(multiply(applied("power", _X, Operand(1)), _JUST_OVER_ONE), base, real)
        y = g.apply("where", is_whole, y, g.cast(root, INT64))
    return g.cast(y, x.dtype)


@translates("Mod", fmod=[0, 1])
def mod(g: Scope, a: Typed, b: Typed, *, fmod: int = 0) -> Value:
    return g.apply("remainder" if fmod else "modulo", a, b)


@translates("BitShift", direction=["LEFT", "RIGHT"])
def bit_shift(g: Scope, x: Typed, count: Typed, *, direction: str) -> Value:
    return g.apply(f"shift_{direction.lower()}", x, count)


@translates("IsInf")
def is_inf(g: Scope, x: Typed, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    low, high = (math.inf if wanted else math.nan for wanted in (detect_negative, detect_positive))
    return g.formula(applied("or", applied("equal", _X, -low), applied("equal", _X, high)), x)


@translates("Shrink")
def shrink(g: Scope, x: Typed, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    above = applied("where", applied("less", lambd, _X), subtract(_X, bias), 0.0)
    shrunk = applied("where", applied("less", _X, -lambd), add(_X, bias), above)
    return g.cast(g.formula(shrunk, as_real(g, x)), x.dtype)


def as_real(g: Scope, x: Value) -> Value:
    """`x` as it is if it holds floats, and otherwise as float64."""
    return x if x.dtype.kind == "f" else g.cast(x, FLOAT64)


@translates("PRelu")
def prelu(g: Scope, x: Typed, slope: Typed) -> Value:
    if not broadcasts_to(slope.shape, x.shape):
        raise ModelError(f"the slope {slope.shape} must broadcast to the input {x.shape}")
    return g.apply("prelu", x, slope)


@translates("Clip")
def clip(
    g: Scope, x: Typed, min: Typed | float | None = None, max: Typed | float | None = None
) -> Value:
    bounds = {"maximum": _bound(g, min, x), "minimum": _bound(g, max, x)}
    if x.dtype == FLOAT32:
        low, high = _number(bounds["maximum"], -math.inf), _number(bounds["minimum"], math.inf)
        if low <= high:
            return g.clip(x, low, high)
    for name, bound in bounds.items():
        x = g.apply(name, x, g.reshape(bound, ())) if bound else x
    return x


def _bound(g: Scope, bound: Value | float | None, x: Value) -> Value | None:
    if isinstance(bound, Value) and math.prod(bound.shape) != 1:
        raise ModelError(f"a bound must be one number, got shape {bound.shape}")
    return bound if bound is None or isinstance(bound, Value) else g.number(bound, x.dtype)


def _number(bound: Value | None, absent: float) -> float:
    """The bound's value, or NaN if only the run knows it."""
    if bound is None:
        return absent
    return math.nan if bound.data is None else float(bound.data.item())


@translates("LeakyRelu")
def leaky_relu(g: Scope, x: Value, *, alpha: float = 0.01) -> Value:
    return g.apply(Activation("leaky_relu", alpha), x)


@translates("Elu")
def elu(g: Scope, x: Value, *, alpha: float = 1.0) -> Value:
    return g.apply(Activation("elu", alpha), x)


@translates("Selu")
def selu(g: Scope, x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Value:
    return g.apply("multiply", elu(g, x, alpha=alpha), gamma)


@translates("Celu")
def celu(g: Scope, x: Value, *, alpha: float = 1.0) -> Value:
    negative_side = multiply(applied("expm1", divide(_X, alpha)), alpha)
    return g.formula(where_positive(_X, _X, negative_side), x)


@translates("HardSigmoid")
def hard_sigmoid(g: Scope, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return g.apply(Activation("hard_sigmoid", alpha, beta), x)


@translates("ThresholdedRelu")
def thresholded_relu(g: Scope, x: Value, *, alpha: float = 1.0) -> Value:
    return g.formula(where_positive(subtract(_X, alpha), _X, 0.0), x)


@translates("Gelu", approximate=["none", "tanh"])
def gelu(g: Scope, x: Value, *, approximate: str = "none") -> Value:
    return g.apply(Activation("gelu" if approximate == "none" else "gelu_tanh"), x)


@translates("Swish")
def swish(g: Scope, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha == 1:
        return g.apply(Activation("silu"), x)
    return g.formula(multiply(_X, applied(Activation("sigmoid"), multiply(_X, alpha))), x)


@translates("Dropout", ignored=["seed"])
def dropout(g: Scope, x: Value, ratio: Floats = None, training_mode: Ints = None) -> Value:
    if any(training_mode or ()) and ratio != [0]:
        raise Declined("no kernel for training_mode")
    return x
