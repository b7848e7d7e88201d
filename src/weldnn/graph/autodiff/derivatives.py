"""The chain rule for elementwise formulas. Each function's derivative is in `core/functions.py`."""

from collections.abc import Iterator

from weldnn.core.expression import Apply, Expression, Operand, functions_of
from weldnn.core.functions import look_up


def is_differentiable(formula: Expression) -> bool:
    return all(look_up(function)[0].derivative for function in functions_of(formula))


def chain_rule(
    formula: Expression, g: Expression, y: Expression
) -> Iterator[tuple[int, Expression]]:
    """The position and the gradient of each occurrence of an operand.

    `y` stands for the formula's result, and `g` for the gradient of that.
    """
    if isinstance(formula, Operand):
        yield formula.position, g
    elif isinstance(formula, Apply):
        record, parameters = look_up(formula.function)
        assert record.derivative
        result = record.derivative(g, y, *formula.arguments, *parameters)
        gradients = result if isinstance(result, tuple) else (result,)
        for argument, gradient in zip(formula.arguments, gradients, strict=True):
            yield from chain_rule(argument, gradient, argument)
