"""Formulas that act on each element of their operands alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TypeVar

from weldnn.core.activation import Activation
from weldnn.core.dtype import DType

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Operand:
    position: int

    def __str__(self) -> str:
        return f"x{self.position}"


@dataclass(frozen=True)
class Apply:
    """An activation, or one of `core/functions.py` by its name, applied to its arguments."""

    function: str | Activation
    arguments: tuple[Expression, ...]

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.arguments))})"


Expression = Operand | Apply | float


def applied(function: str | Activation, *arguments: Expression) -> Apply:
    return Apply(function, arguments)


add, subtract = partial(applied, "add"), partial(applied, "subtract")
multiply, divide = partial(applied, "multiply"), partial(applied, "divide")
multiply_add, negative = partial(applied, "multiply_add"), partial(applied, "negative")
where_positive = partial(applied, "where_positive")


@lru_cache(maxsize=256)
def call(function: str | Activation, arity: int) -> Apply:
    """`function` of the first `arity` operands, in order."""
    return Apply(function, tuple(map(Operand, range(arity))))


def cast(dtype: DType) -> str:
    """The name of the function that converts to this type."""
    return f"to_{dtype.name}"


def interpret(
    expression: Expression,
    operands: Sequence[_Result],
    number: Callable[[float], _Result],
    apply: Callable[..., _Result],
) -> _Result:
    """The formula's result, if `number` gives that of a number and `apply` that of a function."""
    if isinstance(expression, Operand):
        return operands[expression.position]
    if isinstance(expression, Apply):
        arguments = [interpret(part, operands, number, apply) for part in expression.arguments]
        return apply(expression.function, *arguments)
    return number(expression)


def substitute(expression: Expression, operands: Sequence[Expression]) -> Expression:
    """The formula with these formulas in place of its operands."""
    return interpret(expression, operands, float, lambda function, *parts: Apply(function, parts))


def functions_of(expression: Expression) -> set[str | Activation]:
    """The functions that a formula applies, at any depth."""
    if not isinstance(expression, Apply):
        return set()
    return {expression.function}.union(*map(functions_of, expression.arguments))
