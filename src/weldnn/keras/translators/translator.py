"""The composer that Keras's layers are added to."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import FLOAT32, DType, bfloat16
from weldnn.core.errors import WeldnnError
from weldnn.graph.compose import Composer, axis_of, shared_constant
from weldnn.graph.ir import Value
from weldnn.graph.ops.movement import Transpose
from weldnn.graph.passes.bfloat16 import NARROW, WIDEN
from weldnn.keras.private import stored_dtype

Translators = dict[type, Callable[..., Value]]
"""Each takes a `Translator`, the layer or operation, and the arguments of its call."""


class UnsupportedError(WeldnnError):
    """Its text says why Keras has to run a layer."""


def require(condition: object, lacking: str) -> None:
    if not condition:
        raise UnsupportedError(f"weldnn lacks {lacking}")


def dtype_named(name: str) -> DType:
    if name not in {"float32", "bfloat16"}:
        raise UnsupportedError(f"its dtype is {name}")
    return FLOAT32 if name == "float32" else bfloat16()


class Translator(Composer):
    """Builds the graph of some layers, and notes the variables that they read and update.

    A graph's images have their channels on axis 1. So with `channels_last`, all tensors between
    layers have their last axis there, and layers fuse with no transposes between them.

    Only inputs and outputs are bfloat16. The passes choose which other tensors to store so.
    """

    def __init__(self, *, training: bool, channels_last: bool) -> None:
        super().__init__()
        self.training, self._channels_last = training, channels_last
        self.variables: list[Any] = []
        """The Keras variables that have been read, in the order of their inputs to the graph."""
        self.constants: list[tuple[Any, bytes]] = []
        """The arrays and tensors that were copied into the graph, with what they held then."""
        self.updates: dict[int, Value] = {}
        """The new values of some of them, by their place in that list."""
        self.logits: dict[Value, Value] = {}
        """For each result of a softmax or a sigmoid, what it was taken of."""
        self._read: dict[int, tuple[int, Value]] = {}

    def take(self, shape: Shape, dtype: str, name: str = "") -> Value:
        """A new input, with its axes in Keras's order."""
        self.graph.inputs.append(x := Value(shape, dtype_named(dtype), name))
        return x if x.dtype == FLOAT32 else self.add(WIDEN, x)

    def give(self, y: Value, dtype: str) -> None:
        """Make an output of a value whose axes are in Keras's order."""
        self.graph.outputs.append(y if dtype_named(dtype) == FLOAT32 else self.add(NARROW, y))

    def variable(self, variable: Any) -> Any:
        """The latest value of a Keras variable, or None for None."""
        if variable is None:
            return None
        if id(variable) not in self._read:
            value = self.take(tuple(variable.shape), stored_dtype(variable), variable.path)
            self._read[id(variable)] = len(self.variables), value
            self.variables.append(variable)
        place, value = self._read[id(variable)]
        return self.updates.get(place, value)

    def assign(self, variable: Any, value: Value) -> None:
        self.updates[self._read[id(variable)][0]] = value

    def keras_order(self, x: Value) -> Value:
        """A tensor between layers, with its axes as Keras has them."""
        return self.move_axis(x, 1, -1) if self._moves(x) else x

    def graph_order(self, x: Value) -> Value:
        """The inverse of `keras_order`."""
        return self.move_axis(x, -1, 1) if self._moves(x) else x

    def axis(self, x: Value, axis: int) -> int:
        """Where a tensor between layers has this one of Keras's axes."""
        rank, axis = len(x.shape), axis_of(axis, len(x.shape))
        return axis % (rank - 1) + 1 if axis and self._moves(x) else axis

    def on_channels(self, x: Value, axis: int, function: Callable[[Value], Value]) -> Value:
        """Apply a function that needs this one of Keras's axes as its channels, on axis 1."""
        image = self.move_axis(self.keras_order(x), axis, 1)
        return self.graph_order(self.move_axis(function(image), 1, axis))

    def broadcast(self, *operands: Any) -> list[Value]:
        """Tensors between layers, variables and constants, ready for one formula."""
        plain = [self._in_keras_order(x) for x in operands]
        rank = max(len(x.shape) for x in plain)
        return [
            self.graph_order(self.unsqueeze(x, range(rank - len(x.shape)))) if x.shape else x
            for x in plain
        ]

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        axes = [*range(len(x.shape))]
        moved = axes.pop(axis_of(source, len(x.shape)))
        axes.insert(axis_of(destination, len(x.shape)), moved)
        return self.transpose(x, axes)

    def transpose(self, x: Value, axes: Any) -> Value:
        """Merges with a transpose before it, since training's fusions come before that pass."""
        if (node := self.graph.producer(x)) and isinstance(node.op, Transpose):
            x, axes = node.operands[0], [node.op.axes[axis] for axis in axes]
        return x if [*axes] == [*range(len(x.shape))] else super().transpose(x, axes)

    def _moves(self, x: Value) -> bool:
        return self._channels_last and len(x.shape) > 2

    def _in_keras_order(self, x: Any) -> Value:
        if isinstance(x, Value):
            return self.keras_order(x)
        if isinstance(x, keras.Variable):
            return self.variable(x)  # type: ignore[no-any-return]
        is_tensor = keras.ops.is_tensor(x)
        require(not is_tensor or _is_constant(x), "operands that are the back end's own variables")
        data = as_array(x)
        if not isinstance(x, int | float):
            self.constants.append((x, data.tobytes()))
        return shared_constant(data)


def as_array(constant: Any) -> Array:
    """A float32 copy of a number, a list, an array or a tensor."""
    is_tensor = keras.ops.is_tensor(constant)
    return np.array(keras.ops.convert_to_numpy(constant) if is_tensor else constant, FLOAT32)


def _is_constant(tensor: Any) -> bool:
    """False for TensorFlow's variables and PyTorch's parameters, and for what is being traced."""
    is_traced = hasattr(tensor, "_trace") or type(tensor).__name__ == "SymbolicTensor"
    return not (is_traced or hasattr(tensor, "assign") or getattr(tensor, "requires_grad", False))


def channel_axis(layer: Any) -> int:
    return 1 if getattr(layer, "data_format", None) == "channels_first" else -1


def each_rank(name: str, ranks: Sequence[int] = (1, 2, 3)) -> list[type]:
    """The layers whose names have a rank in place of `{}`."""
    return [getattr(keras.layers, name.format(rank)) for rank in ranks]
