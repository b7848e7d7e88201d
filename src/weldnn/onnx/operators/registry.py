"""How an operator is translated: by a function whose signature says what it needs.

A translation takes a Scope and then the operator's inputs, and its attributes by keyword. So an
attribute that a later opset made an input, such as `axes`, arrives as the same parameter.
"""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, TypeVar, get_args

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array
from weldnn.core.errors import ModelError
from weldnn.core.expression import Expression
from weldnn.graph.ir import Graph, Op, Value, constant_value
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.onnx.network import Operation


class Need(Enum):
    """What a parameter needs of its input."""

    VALUE = auto()
    """A float32 tensor. This is the default."""
    NUMBERS = auto()
    """Its elements, as a flat list. If they vary, each set of them gets a plan."""
    CONSTANT = auto()
    """An array that is the same in every run."""
    FORM = auto()
    """Only the shape and type."""


Ints = Annotated[list[int] | None, Need.NUMBERS]
Floats = Annotated[list[float] | None, Need.NUMBERS]
Constant = Annotated[Array, Need.CONSTANT]
Form = Annotated[Value, Need.FORM]


class Declined(Exception):
    """The operation is valid, but has no kernel. The message says why."""


class Scope:
    """The graph that is being built, and the operation that is being translated."""

    operation: Operation

    def __init__(self, opset: int) -> None:
        self.graph, self.opset = Graph(), opset

    def add(self, op: Op, *inputs: Value | None) -> Value:
        return self.graph.add(op, *inputs, name=self.operation.name)

    def apply(self, function: str | Activation, *operands: Value) -> Value:
        return self.add(Elementwise.of(function, len(operands)), *operands)

    def formula(self, expression: Expression, *operands: Value) -> Value:
        return self.add(Elementwise(expression), *operands)

    def number(self, number: float) -> Value:
        return constant_value(np.array(number, np.float32))


@dataclass(frozen=True)
class Translation:
    function: Callable[..., Any]
    needs: tuple[Need, ...]
    """The last also stands for any further inputs."""
    keywords: frozenset[str]
    choices: dict[str, Collection[Any]]

    def need(self, position: int) -> Need:
        return self.needs[min(position, len(self.needs) - 1)]

    def objection(self, operation: Operation) -> str | None:
        """Why the attributes alone rule this translation out."""
        for name, value in operation.attributes.items():
            is_known = name in self.keywords or name in self.choices
            if not is_known or value not in self.choices.get(name, [value]):
                return f"no kernel for {name}={value!r}"
        return None


TRANSLATIONS: dict[str, Translation] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def translates(*types: str, **choices: Collection[Any]) -> Callable[[_Function], _Function]:
    """Register a translation. `choices` gives the values of an attribute that have a kernel."""

    def register(function: _Function) -> _Function:
        _, *parameters = inspect.signature(function).parameters.values()
        needs = tuple(_need(p.annotation) for p in parameters if p.kind is not p.KEYWORD_ONLY)
        keywords = frozenset(parameter.name for parameter in parameters)
        TRANSLATIONS.update(dict.fromkeys(types, Translation(function, needs, keywords, choices)))
        return function

    return register


def _need(annotation: Any) -> Need:
    return next((part for part in get_args(annotation) if isinstance(part, Need)), Need.VALUE)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def axes_of(axes: list[int], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ModelError(f"axes {axes} name one axis twice")
    return found
