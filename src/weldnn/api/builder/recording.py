"""The builder's tensors, and the record of its calls, which a model replays for each size."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar, cast, final

import numpy as np
from numpy.typing import ArrayLike

from weldnn.api.builder.arguments import checked_axis, listed
from weldnn.api.model.model import Model
from weldnn.api.model.signature import TensorInfo
from weldnn.api.model.source import ModelSource, Partition
from weldnn.core.arrays import Array, Shape, as_float32, check_size
from weldnn.core.dtype import FLOAT32
from weldnn.core.errors import ArgumentError, ArgumentTypeError, check_choice
from weldnn.core.public import public
from weldnn.core.sizes.symbolic import is_open
from weldnn.core.stored.state import State, Stored
from weldnn.core.window import whole_number
from weldnn.graph.compose import Composer
from weldnn.graph.ir import Graph, Value, constant_value
from weldnn.graph.ops.movement import Slice

_ARITIES = {
    **dict.fromkeys(["negative", "abs", "sign", "floor", "ceil", "round", "sqrt"], 1),
    **dict.fromkeys(["exp", "expm1", "log", "softplus", "erf"], 1),
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "power"], 2),
    **dict.fromkeys(["maximum", "minimum", "prelu"], 2),
}

Call = tuple[str, dict[str, Any], dict[str, Any]]
"""A public method, its operands and its other arguments. An operand is the number of the call that
made it, or a list of such. Calls are replayed for each size of input, and pickles hold them."""

_Method = TypeVar("_Method", bound=Callable[..., "GraphTensor"])
_LAYERS: dict[str, tuple[Callable[..., GraphTensor], inspect.Signature]] = {}


def layer(*operands: str) -> Callable[[_Method], _Method]:
    """Marks a method of the builder whose calls are recorded, and names its tensor arguments."""

    def decorate(method: _Method) -> _Method:
        kind, signature = method.__name__.lstrip("_"), inspect.signature(method)
        _LAYERS[kind] = method, signature
        required = {name for name in operands if signature.parameters[name].default is not None}

        @wraps(method)
        def record(self: BuilderCore, *arguments: Any, **keywords: Any) -> GraphTensor:
            options = signature.bind(self, *arguments, **keywords).arguments
            del options["self"]
            passed = (name for name in operands if name in options)
            given = [name for name in passed if name in required or options[name] is not None]
            numbers = {name: self._numbers(name, options.pop(name)) for name in given}
            tensor = self._play((kind, numbers, options))
            # Copies, since the caller may go on to change a list of strides.
            options.update(deepcopy(options))
            return tensor

        return cast(_Method, record)

    return decorate


def _operator(function: str, *, reflected: bool = False) -> Callable[[Any, Any], GraphTensor]:
    def apply(self: GraphTensor, other: Any) -> GraphTensor:
        return self._builder.elementwise(function, *(other, self) if reflected else (self, other))

    return apply


@public
@final
@dataclass(frozen=True, eq=False, repr=False)
class GraphTensor(Stored):
    """A tensor in a graph that is being built. It has a shape, but no elements yet."""

    _builder: BuilderCore
    _number: int

    __array_ufunc__ = None  # so that `array + tensor` comes to `__radd__`
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)

    @property
    def _value(self) -> Value:
        return self._builder._values[self._number]

    def _state(self) -> State:
        return {"builder": self._builder, "number": self._number}

    def _restore(self, **state: Any) -> None:
        GraphTensor.__init__(self, state["builder"], state["number"])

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
        bounds = tuple((part.start, part.stop, part.step) for part in (*parts, *whole))
        return self._builder._slice(self, bounds)


Operand = GraphTensor | ArrayLike
Outputs = GraphTensor | Sequence[GraphTensor] | Mapping[str, GraphTensor]


class BuilderCore(Stored):
    """The part of `GraphBuilder` that records calls and replays them."""

    def __init__(self) -> None:
        self._graph = Graph()
        self._infos: list[TensorInfo] = []
        self._calls: list[Call] = []
        self._values: list[Value] = []
        """The result of each call."""

    @layer()
    def input(
        self, name: str, shape: Sequence[int], *, varying: int | Sequence[int] = ()
    ) -> GraphTensor:
        """The model also takes other sizes on the `varying` axes. `shape` is then an example."""
        if _text("name", name) in {"", *(info.name for info in self._infos)}:
            raise ArgumentError(f"name must be new and not empty, got {name!r}")
        sizes = tuple(n if is_open(n) else whole_number("shape", n, least=0) for n in listed(shape))
        check_size(f"input {name!r}", sizes)
        open_axes = [checked_axis(len(sizes), axis, "varying") for axis in listed(varying)]
        declared = [None if axis in open_axes else size for axis, size in enumerate(sizes)]
        self._infos.append(TensorInfo(name, [*declared]))
        self._graph.inputs.append(Value(sizes, FLOAT32, name))
        return self._tensor(self._graph.inputs[-1])

    def constant(self, array: ArrayLike) -> GraphTensor:
        """A copy of `array`. Layers that are given one constant share its packed form too."""
        return GraphTensor(self, self._number("array", array))

    @layer("operands")
    def elementwise(self, function: str, *operands: Operand, name: str = "") -> GraphTensor:
        """A function such as "add", "maximum" or "exp". Operands broadcast as in NumPy."""
        check_choice("function", function, _ARITIES)
        if len(operands) != (arity := _ARITIES[function]):
            raise ArgumentError(f"operands of {function} must number {arity}, got {len(operands)}")
        return self._add(name, Composer.apply, function, *operands)

    @layer("a", "b")
    def matmul(self, a: Operand, b: Operand, *, name: str = "") -> GraphTensor:
        """`a @ b`, by NumPy's rules."""
        return self._add(name, Composer.matmul, a, b)

    @layer("x")
    def _slice(self, x: GraphTensor, bounds: Any) -> GraphTensor:
        return self._add("", Composer.add, Slice(bounds), x)

    def compile(
        self, outputs: Outputs, *, disable: str | Iterable[str] = (), precision: str = "float32"
    ) -> Model:
        """A model of one output, of a list of them, or of a dict that names them."""
        if isinstance(outputs, GraphTensor):
            outputs = {"output": outputs}
        elif isinstance(outputs, list | tuple):
            outputs = {f"output{i}": tensor for i, tensor in enumerate(outputs)}
        if not (isinstance(outputs, Mapping) and outputs):
            raise ArgumentTypeError(f"outputs must be one or more tensors, got {outputs!r}")
        numbers = {_text("an output's name", n): self._number(n, t) for n, t in outputs.items()}
        return Model(restore_source(*_needed(self._calls, numbers)), disable, precision=precision)

    def evaluate(self, outputs: Outputs, /, *inputs: object, **named: object) -> Any:
        """What `compile(outputs)(*inputs)` gives, but from each layer's definition in float64."""
        model = self.compile(outputs)
        arrays = model._conform(model._by_name(inputs, named))
        graph, _ = model._source.build(arrays)
        known = graph.evaluate(*arrays.values())
        results = tuple(np.array(known[value], np.float64) for value in graph.outputs)
        return results[0] if len(results) == 1 else results

    def _state(self) -> State:
        return {"calls": self._calls}

    def _restore(self, **state: Any) -> None:
        BuilderCore.__init__(self)
        for call in state["calls"]:
            self._play(call)

    def _play(self, call: Call) -> GraphTensor:
        """Carry out a call, and record it."""
        kind, operands, options = call
        if kind == "constant":  # no copy, since packed weights are cached by the array's identity
            tensor = self._tensor(constant_value(options["array"]))
        else:
            method, signature = _LAYERS[kind]
            tensors = _map_operands(lambda number: GraphTensor(self, number), operands)
            bound = signature.bind_partial(self)
            bound.arguments.update(tensors | options)
            tensor = method(*bound.args, **bound.kwargs)
        self._calls.append(call)
        return tensor

    def _numbers(self, name: str, operand: Any) -> int | list[int]:
        if name not in {"parts", "operands"}:
            return self._number(name, operand)
        if not isinstance(operand, list | tuple) or not operand:
            raise ArgumentError(f"{name} must be a list of one or more tensors, got {operand!r}")
        return [self._number(name, part) for part in operand]

    def _number(self, name: str, operand: Operand) -> int:
        """The number of the call that made the operand. An array first becomes a constant."""
        if not isinstance(operand, GraphTensor):
            array: Array = np.array(as_float32(name, operand), order="C")
            operand = self._play(("constant", {}, {"array": array}))
        if operand._builder is not self:
            raise ArgumentError(f"{name} must come from this builder, got {operand} of another")
        return operand._number

    def _value(self, operand: Operand) -> Value:
        return self._values[self._number("x", operand)]

    def _axis(self, x: Operand, axis: int, name: str = "axis") -> int:
        return checked_axis(len(self._value(x).shape), axis, name)

    def _add(
        self, name: str, compose: Callable[..., Value], *arguments: Any, **options: Any
    ) -> GraphTensor:
        """Call a method of `Composer`, with each tensor among the arguments as its value."""
        values = [x._value if isinstance(x, GraphTensor) else x for x in arguments]
        return self._tensor(compose(Composer(self._graph, _text("name", name)), *values, **options))

    def _tensor(self, value: Value) -> GraphTensor:
        self._values.append(value)
        return GraphTensor(self, len(self._values) - 1)


def restore_source(calls: list[Call], outputs: dict[str, int]) -> ModelSource:
    """The source of a model that builds its graph by replaying `calls`."""

    def replay(tensors: Mapping[str, Any]) -> BuilderCore:
        builder = BuilderCore()
        for kind, operands, options in calls:
            if kind == "input" and options["name"] in tensors:
                options = options | {"shape": tensors[options["name"]].shape}
            builder._play((kind, operands, options))
        builder._graph.outputs = [builder._values[number] for number in outputs.values()]
        return builder

    example = replay({})
    is_fixed = all(info.is_fixed for info in example._infos)
    results = [
        TensorInfo(name, [size if is_fixed else None for size in example._values[number].shape])
        for name, number in outputs.items()
    ]
    partition = Partition(
        dict.fromkeys([info.name for info in example._infos], FLOAT32), list(outputs)
    )
    source = "builder", {"calls": calls, "outputs": outputs}
    return ModelSource(
        example._infos, results, lambda x: (replay(x)._graph, partition), lambda: source
    )


def _needed(calls: list[Call], outputs: dict[str, int]) -> tuple[list[Call], dict[str, int]]:
    """The inputs and the calls that the outputs need, numbered anew."""
    needed = {*outputs.values(), *(n for n, (kind, _, _) in enumerate(calls) if kind == "input")}
    for number in reversed(range(len(calls))):
        if number in needed:
            _map_operands(needed.add, calls[number][1])
    renumber = {old: new for new, old in enumerate(sorted(needed))}.__getitem__
    kept = [calls[number] for number in sorted(needed)]
    return (
        [(kind, _map_operands(renumber, operands), options) for kind, operands, options in kept],
        _map_operands(renumber, outputs),
    )


def _map_operands(function: Callable[[int], Any], operands: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: [*map(function, numbers)] if isinstance(numbers, list) else function(numbers)
        for name, numbers in operands.items()
    }


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{name} must be a string, got {value!r}")
    return value
