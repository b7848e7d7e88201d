"""The values and the types of elementwise formulas, with NumPy's broadcasting."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array
from weldnn.core.dtype import BOOL, FLOAT32, DType, bfloat16
from weldnn.core.errors import ArgumentTypeError
from weldnn.core.expression import Expression, call, interpret
from weldnn.core.functions import gradient_formula, look_up
from weldnn.core.stored.derivations import derived


def evaluate(expression: Expression, operands: Sequence[Array]) -> Array:
    """The formula's result. Floats are computed in float64, and other types as they are."""
    return derived(_evaluate, expression, operands)  # to repeat this, no compiler need be imported


def activation_gradient(dy: Array, x: Array, activation: Activation) -> Array:
    """The gradient of an activation's input `x`, from that of its result."""
    return evaluate(gradient_formula(activation), [dy, x])


def activate(x: Array, activation: Activation | None) -> Array:
    x = np.asarray(x, np.float64)
    return x if activation is None else _evaluate(call(activation, 1), [x])


def _evaluate(expression: Expression, operands: Sequence[Array]) -> Array:
    arrays: list[Any] = [*map(_widened, operands)]
    with np.errstate(all="ignore"):
        return _widened(interpret(expression, arrays, float, _apply))


def _widened(operand: ArrayLike) -> Array:
    array = np.asarray(operand)
    is_float = array.dtype.kind == "f" or (array.dtype.kind == "V" and array.dtype == bfloat16())
    return array.astype(np.float64, copy=False) if is_float else array


def _apply(function: str | Activation, *arguments: Any) -> Array:
    typed = [a for a in arguments[function == "where" :] if isinstance(a, np.ndarray)]
    dtype = typed[0].dtype if typed else np.float64
    arrays = [a if isinstance(a, np.ndarray) else np.array(a).astype(dtype) for a in arguments]
    record, parameters = look_up(function)
    return _widened(record.definition(*arrays, *parameters))


def result_type(expression: Expression, operands: Sequence[DType]) -> DType:
    """The type of the formula's result. Raises ArgumentTypeError if the operands' do not fit.

    A function's arguments have one type, which a bare number takes on. Alone, it is float32.
    """
    types: Sequence[DType | None] = operands
    result = interpret(expression, types, lambda _: None, _type_of_call)
    return FLOAT32 if result is None else result


def _type_of_call(function: str | Activation, *arguments: DType | None) -> DType:
    if function == "where":
        if arguments[0] != BOOL:
            raise ArgumentTypeError(f"a condition must be bool, got {arguments[0]}")
        arguments = arguments[1:]
    dtype, *others = [*dict.fromkeys(a for a in arguments if a is not None)] or [FLOAT32]
    if others:
        raise ArgumentTypeError(f"{function} takes one type, got {dtype} and {others[0]}")
    record, _ = look_up(function)
    if dtype not in record.takes:
        raise ArgumentTypeError(f"{function} does not take {dtype}")
    return dtype if record.gives is None else record.gives
