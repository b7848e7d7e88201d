"""The builder's bookkeeping: its tensors, its inputs and constants, and what it turns into."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, final

import numpy as np
from numpy.typing import ArrayLike

from weldnn.api.graph_layers import axis_of, listed
from weldnn.api.model import Model
from weldnn.api.recipe import graph_recipe
from weldnn.api.signature import TensorInfo
from weldnn.api.tape import Call, Tape, needed_calls
from weldnn.core.arrays import Shape, as_float32, check_size
from weldnn.core.errors import ArgumentError, ArgumentTypeError, check_choice
from weldnn.core.window import whole_number
from weldnn.graph import compose
from weldnn.graph.ir import Graph, Value, constant_value
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.movement import Slice

_ARITIES = {
    **dict.fromkeys(["negative", "abs", "sign", "floor", "ceil", "round", "sqrt"], 1),
    **dict.fromkeys(["exp", "expm1", "log", "softplus", "erf"], 1),
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "power"], 2),
    **dict.fromkeys(["maximum", "minimum", "prelu"], 2),
}


def _operator(function: str, *, reflected: bool = False) -> Callable[[Any, Any], GraphTensor]:
    def apply(self: GraphTensor, other: Any) -> GraphTensor:
        return self._builder.elementwise(function, *(other, self) if reflected else (self, other))

    return apply


@final
@dataclass(frozen=True, eq=False, repr=False)
class GraphTensor:
    """A tensor in a graph that is being built. It has a shape, but no elements yet."""

    _builder: BuilderCore
    _value: Value

    __array_ufunc__ = None  # so that `array + tensor` comes to `__radd__`
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)

    @property
    def shape(self) -> Shape:
        return self._value.shape

    def __repr__(self) -> str:
        return f"<weldnn.GraphTensor {self._value.name!r} {self.shape}>"

    def __neg__(self) -> GraphTensor:
        return self._builder.elementwise("negative", self)

    def __matmul__(self, other: Operand) -> GraphTensor:
        return self._builder.matmul(self, other)

    def __rmatmul__(self, other: Operand) -> GraphTensor:
        return self._builder.matmul(other, self)

    def __getitem__(self, key: slice | tuple[slice, ...]) -> GraphTensor:
        parts, rank = key if isinstance(key, tuple) else (key,), len(self.shape)
        try:
            for part in parts:
                part.indices(1)
        except (AttributeError, TypeError, ValueError):
            raise ArgumentTypeError(f"the index must be slices of integers, got {key!r}") from None
        whole = [slice(None)] * (rank - len(parts))
        op = Slice(tuple((part.start, part.stop, part.step) for part in (*parts, *whole)))
        return self._builder._record("", Graph.add, op, self._value)


Operand = GraphTensor | ArrayLike
Outputs = GraphTensor | Sequence[GraphTensor] | Mapping[str, GraphTensor]


class BuilderCore:
    def __init__(self) -> None:
        self._graph = Graph()
        self._infos: list[TensorInfo] = []
        self._calls: list[tuple[Call, Value]] = []

    def input(
        self, name: str, shape: Sequence[int], *, varying: int | Sequence[int] = ()
    ) -> GraphTensor:
        """The model also takes other sizes on the `varying` axes. `shape` is then an example."""
        if _text("name", name) in {"", *(info.name for info in self._infos)}:
            raise ArgumentError(f"name must be new and not empty, got {name!r}")
        sizes = tuple(whole_number("shape", size, least=0) for size in listed(shape))
        check_size(f"input {name!r}", sizes)
        open_axes = [axis_of(len(sizes), axis, "varying") for axis in listed(varying)]
        declared = [None if axis in open_axes else size for axis, size in enumerate(sizes)]
        self._infos.append(TensorInfo(name, [*declared]))
        self._graph.inputs.append(Value(sizes, name))
        return GraphTensor(self, self._graph.inputs[-1])

    def constant(self, array: ArrayLike) -> GraphTensor:
        """A copy of `array`. Layers that are given one constant share its packed form too."""
        return GraphTensor(self, self._value("array", array))

    def elementwise(self, function: str, *operands: Operand, name: str = "") -> GraphTensor:
        """A function such as "add", "maximum" or "exp". Operands broadcast as in NumPy."""
        check_choice("function", function, _ARITIES)
        if len(operands) != (arity := _ARITIES[function]):
            raise ArgumentError(f"operands of {function} must number {arity}, got {len(operands)}")
        values = [self._value("operand", operand) for operand in operands]
        return self._record(name, Graph.add, Elementwise.of(function, arity), *values)

    def matmul(self, a: Operand, b: Operand, *, name: str = "") -> GraphTensor:
        """`a @ b`, by NumPy's rules."""
        return self._record(name, compose.matmul, self._value("a", a), self._value("b", b))

    def compile(self, outputs: Outputs, *, disable: str | Iterable[str] = ()) -> Model:
        """A model of one output, of a list of them, or of a dict that names them."""
        if isinstance(outputs, GraphTensor):
            outputs = {"output": outputs}
        elif isinstance(outputs, list | tuple):
            outputs = {f"output{i}": tensor for i, tensor in enumerate(outputs)}
        if not (isinstance(outputs, Mapping) and outputs):
            raise ArgumentTypeError(f"outputs must be one or more tensors, got {outputs!r}")
        values = {_text("an output's name", n): self._value(n, t) for n, t in outputs.items()}
        is_fixed = all(info.is_fixed for info in self._infos)
        infos = [
            TensorInfo(name, [size if is_fixed else None for size in value.shape])
            for name, value in values.items()
        ]
        results = list(values.values())
        tape = Tape(list(self._graph.inputs), needed_calls(self._calls, results), results)
        return Model(graph_recipe(list(self._infos), infos, tape.build), disable)

    def evaluate(self, outputs: Outputs, /, *inputs: object, **named: object) -> Any:
        """What `compile(outputs)(*inputs)` gives, but from each layer's definition in float64."""
        model = self.compile(outputs)
        arrays = model._conform(model._by_name(inputs, named))
        graph, _ = model._recipe.build(arrays)
        known = graph.evaluate(*arrays.values())
        results = tuple(np.array(known[value], np.float64) for value in graph.outputs)
        return results[0] if len(results) == 1 else results

    def _value(self, name: str, operand: Operand) -> Value:
        if not isinstance(operand, GraphTensor):
            return constant_value(np.array(as_float32(name, operand), order="C"))
        if operand._builder is not self:
            raise ArgumentError(f"{name} must come from this builder, got {operand} of another")
        return operand._value

    def _optional(self, name: str, operand: Operand | None) -> Value | None:
        return None if operand is None else self._value(name, operand)

    def _record(self, name: str, layer: Callable[..., Value], *arguments: Any) -> GraphTensor:
        made = Call(layer, arguments, _text("name", name)).apply(self._graph, {})
        # Copies, since the caller may go on to change a list of strides.
        kept = tuple(a if isinstance(a, Value) else deepcopy(a) for a in arguments)
        # At other sizes a layer that did nothing here may do something, so it needs its own value.
        if made in [a for a in arguments if isinstance(a, Value)]:
            made = Value(made.shape, name, made.data)
        self._calls.append((Call(layer, kept, name), made))
        return GraphTensor(self, made)


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{name} must be a string, got {value!r}")
    return value
