"""Writes the standard nodes that one of ONNX Runtime's own stands for.

An expansion takes a Writer and the names of the node's inputs, of which an absent one is empty, and
the attributes by keyword. It returns the names of its results. An input, attribute or output that
it does not have is refused. No shape is known yet: nodes that compute sizes vanish in planning.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper

from weldnn.core.errors import ModelError
from weldnn.onnx.read.nodes import OWN_OPSET
from weldnn.onnx.read.tensors import OWN_CONSTANT

OPSET = 24
CONTRIB = "com.microsoft"

EXPANSIONS: dict[tuple[str, str], Callable[..., Sequence[str]]] = {}
_Function = TypeVar("_Function", bound=Callable[..., Sequence[str]])


def expands(kind: str, domain: str = CONTRIB) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        EXPANSIONS[domain, kind] = function
        return function

    return register


def same_as(standard: str) -> Callable[..., list[str]]:
    """The expansion of an operator that differs from a standard one only in name or domain."""
    return lambda w, *inputs, **attributes: [w(standard, *inputs, **attributes)]


def require(name: str, value: object, *supported: object) -> None:
    """Refuse any other value of an attribute."""
    if value not in supported:
        raise ModelError(f"weldnn does not support its {name}={value}")


class Declaration(NamedTuple):
    """What the file says of a constant or an input."""

    element_type: int
    rank: int


class Writer:
    """Calling it writes a node. All get the original's name, which errors and tables then show."""

    def __init__(
        self, name: str, numbers: Iterator[int], declarations: Mapping[str, Declaration]
    ) -> None:
        self.nodes: list[NodeProto] = []
        self._name, self._numbers, self._declarations = name, numbers, declarations

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(1, kind, *inputs, **attributes)[0]

    def several(self, count: int, kind: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Write a node with `count` outputs. An input that is not a name becomes a constant."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        outputs = [f"{self._name} part {next(self._numbers)}" for _ in range(count)]
        self.write(kind, names, outputs, **attributes)
        return outputs

    def write(self, kind: str, inputs: list[str], outputs: list[str], /, **attributes: Any) -> None:
        node = helper.make_node(kind, inputs, outputs, self._name, **attributes)
        node.metadata_props.add(key=OWN_OPSET, value=str(OPSET))
        self.nodes.append(node)

    def declared(self, name: str) -> Declaration:
        if name not in self._declarations:
            raise ModelError(f"{name!r} must be a constant or an input of the graph")
        return self._declarations[name]

    def number(self, number: ArrayLike, like: str) -> str:
        return self("CastLike", np.asarray(number, np.float32), like)

    def times(self, x: str, factor: float) -> str:
        return x if factor == 1 else self("Mul", x, self.number(factor, x))

    def add(self, x: str, optional: str) -> str:
        return self("Add", x, optional) if optional else x

    def size(self, x: str, axis: int) -> str:
        """The size of an axis, as a vector of one number."""
        return self("Shape", x, start=axis, end=axis + 1 or None)

    def rank(self, x: str) -> str:
        return self("Size", self("Shape", x))

    def has_rank(self, x: str, rank: int) -> str:
        return self("Equal", self.rank(x), rank)

    def choose(
        self, condition: str, then: Callable[[], list[str]], otherwise: Callable[[], list[str]]
    ) -> list[str]:
        """Write an `If`, whose branches are the nodes that the two functions write."""
        first, second = self._branch(then), self._branch(otherwise)
        count = len(first.output)
        return self.several(count, "If", condition, then_branch=first, else_branch=second)

    def _branch(self, write: Callable[[], list[str]]) -> GraphProto:
        around, self.nodes = self.nodes, []
        outputs = [ValueInfoProto(name=self("Identity", name)) for name in write()]
        nodes, self.nodes = self.nodes, around
        return GraphProto(name="branch", node=nodes, output=outputs)

    def _constant(self, value: Any) -> str:
        return self("Constant", value=numpy_helper.from_array(np.asarray(value), OWN_CONSTANT))
