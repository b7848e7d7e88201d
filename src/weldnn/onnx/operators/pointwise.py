"""Activations and arithmetic."""

import math
from functools import reduce

from weldnn.core.activation import Activation
from weldnn.graph.ir import Value
from weldnn.onnx.operators.registry import Scope, translates

_FUNCTIONS: dict[str, str | Activation] = {
    "Abs": "abs",
    "Add": "add",
    "Div": "divide",
    "Exp": "exp",
    "HardSwish": Activation("hard_swish"),
    "Mul": "multiply",
    "Neg": "negative",
    "Relu": Activation("relu"),
    "Sigmoid": Activation("sigmoid"),
    "Sqrt": "sqrt",
    "Sub": "subtract",
    "Tanh": Activation("tanh"),
}


@translates(*_FUNCTIONS)
def function(g: Scope, *operands: Value) -> Value:
    return g.apply(_FUNCTIONS[g.operation.type], *operands)


@translates("Sum")
def total(g: Scope, *operands: Value) -> Value:
    return reduce(lambda a, b: g.apply("add", a, b), operands)


@translates("Clip")
def clip(g: Scope, x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    low = min.data.item() if min and min.data is not None else -math.inf
    high = max.data.item() if max and max.data is not None else math.inf
    return g.apply(Activation("clip", low, high), x)
