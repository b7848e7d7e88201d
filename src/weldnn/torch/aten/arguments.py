"""What the translations of operators share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.errors import WeldnnError
from weldnn.graph.ir import Graph, Value, constant_value
from weldnn.graph.ops.elementwise import Elementwise

Ints = Sequence[int]
Translators = dict[str, Callable[..., Any]]


class UnsupportedError(WeldnnError):
    """This use of an operator is PyTorch's to run."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"weldnn lacks {what}")


def as_value(x: Value | float) -> Value:
    """Numbers are data and not code, so that they share kernels."""
    if isinstance(x, Value):
        return x
    with np.errstate(over="ignore"):
        return constant_value(np.array(x, np.float32))


def apply(function: str | Activation, g: Graph, *operands: Value | float) -> Value:
    return g.add(Elementwise.of(function, len(operands)), *map(as_value, operands))


def each(value: Ints | int, rank: int) -> Ints:
    """ATen lets one number stand for every axis."""
    values = [value] if isinstance(value, int) else [*value]
    return values * rank if len(values) == 1 else values
