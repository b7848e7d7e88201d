"""The IR: operations on values of known shape and element type.

Images are (batch, channels, *spatial). A shape says nothing of memory: layouts are chosen when the
graph is lowered.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, repeat, takewhile
from typing import Any, final

from weldnn.core.arrays import MAX_ELEMENTS, Array, Shape, check_size
from weldnn.core.dtype import FLOAT32, DType
from weldnn.core.errors import ArgumentTypeError
from weldnn.core.sizes.size import settled
from weldnn.core.stored.derivations import derived


@final
@dataclass(eq=False, slots=True)
class Value:
    """A tensor in a graph."""

    shape: Shape
    dtype: DType
    name: str = ""
    data: Array | None = field(default=None, repr=False)
    """A constant's elements. What is derived from them is remembered by the array's identity."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def constant_value(data: Array, name: str = "") -> Value:
    """`data` must not change for as long as plans may be made from it."""
    return Value(data.shape, data.dtype, name, data)


class Op:  # no ABC, which would slow down the many `isinstance` of the passes
    """What a node computes. Subclasses are frozen dataclasses. An absent input is None."""

    is_foldable = True
    """Whether constant inputs give constant outputs."""

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    def infer(self, *inputs: Value | None) -> list[tuple[Shape, DType]]:
        """The shape and the type of each output."""
        shapes = self.shapes(*[value and value.shape for value in inputs])
        dtypes = self.dtypes(*[value and value.dtype for value in inputs])
        return [*zip(shapes, chain(dtypes, repeat(dtypes[-1])), strict=False)]

    def dtypes(self, *inputs: Any, **_: Any) -> Sequence[DType]:
        """The outputs' types, of which the last stands for all that follow."""
        if others := set(inputs) - {FLOAT32, None}:
            raise ArgumentTypeError(f"{self.label} takes float32, got {others.pop()}")
        return [FLOAT32]

    @abstractmethod
    def shapes(self, *inputs: Any, **_: Any) -> Sequence[Shape]:
        """The outputs' shapes. Raises ArgumentError if the inputs' do not fit."""

    @abstractmethod
    def evaluate(self, *inputs: Any, **_: Any) -> Sequence[Array]:
        """The definition, in float64. It checks plans and folds constants."""

    def notes(self, node: Node) -> Iterable[str]:
        """Why the node does not run in a way that is usually quicker, in words for `explain`."""
        return node.schedule.notes if node.schedule else ()


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    name: str = ""
    fused: tuple[str, ...] = ()
    """What passes have merged into this node."""
    schedule: Any = None
    """How it is to run, for an operation that has a choice, once that is made."""

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op.label})"

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        return [value for value in self.inputs if value is not None]

    @property
    def notes(self) -> tuple[str, ...]:
        """Those of `Op.notes`, each once."""
        return tuple(dict.fromkeys(self.op.notes(self)))


def make_node(op: Op, *inputs: Value | None, name: str = "") -> Node:
    outputs = []
    for shape, dtype in op.infer(*inputs):
        if math.prod(shape) > MAX_ELEMENTS:  # a label takes long to spell
            check_size(f"the result of {op.label}", shape)
        outputs.append(Value(tuple(map(settled, shape)), dtype, name))
    return Node(op, inputs, tuple(outputs), name)


@dataclass
class Graph:
    """Nodes come in an order that can be run. Passes make new graphs and leave old ones whole."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def add(self, op: Op, *inputs: Value | None, name: str = "") -> Value:
        """Append a node, and return its first output."""
        self.nodes.append(make_node(op, *inputs, name=name))
        return self.nodes[-1].output

    def with_nodes(self, nodes: Sequence[Node]) -> Graph:
        return Graph(self.inputs, list(nodes), self.outputs)

    def use_counts(self) -> Counter[Value]:
        """How often each value is read. Being an output counts."""
        return Counter([*self.outputs, *(value for node in self.nodes for value in node.operands)])

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def producer(self, value: Value) -> Node | None:
        """For a graph that is still growing. It looks only at the nodes that are new to it."""
        for node in takewhile(lambda node: node.output not in self._seen, reversed(self.nodes)):
            self._seen.update(dict.fromkeys(node.outputs, node))
        return self._seen.get(value)

    @cached_property
    def _seen(self) -> dict[Value, Node]:
        return {}

    def evaluate(self, *inputs: Array) -> dict[Value, Array]:
        """Every value, by each operation's definition."""
        known = dict(zip(self.inputs, inputs, strict=True))
        known |= {value: value.data for value in self.use_counts() if value.data is not None}
        for node in self.nodes:
            results = derived(node.op.evaluate, *(value and known[value] for value in node.inputs))
            known.update(zip(node.outputs, results, strict=True))
        return known
