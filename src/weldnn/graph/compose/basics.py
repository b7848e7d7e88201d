"""What layers are made of: constants, formulas, changes of shape, and reductions."""

import math
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, Shape
from weldnn.core.concurrency.lru import WeakCache
from weldnn.core.dtype import FLOAT32, INT64, DType
from weldnn.core.errors import ArgumentError
from weldnn.core.expression import Expression, Operand, call, cast, multiply
from weldnn.core.sizes.symbolic import is_open, same_shape
from weldnn.core.stored.derivations import copied
from weldnn.graph.ir import Graph, Op, Value, constant_value
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.movement import Concat, Expand, Pad, Reshape, Transpose, slice_along
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.ops.resample import Extend
from weldnn.graph.ops.sizes import Iota, Numbers

_ITSELF = Operand(0)
SQUARE = multiply(_ITSELF, _ITSELF)

_MOST_SHARED_ELEMENTS = 4096
_small_constants = WeakCache()


class Basics:
    """The base of `Composer`. Negative axes count from the end. Bad ones raise ArgumentError."""

    def __init__(self, graph: Graph | None = None, name: str = "") -> None:
        self.graph = graph or Graph()
        self.name = name
        """The name that new nodes get, which errors and `explain` show."""

    def add(self, op: Op, *inputs: Value | None) -> Value:
        """Append one operation, and return its first output."""
        return self.graph.add(op, *inputs, name=self.name)

    def outputs_of(self, op: Op, *inputs: Value | None) -> list[Value]:
        """Append one operation, and return all its outputs."""
        self.add(op, *inputs)
        return [*self.graph.nodes[-1].outputs]

    def number(self, number: Any, dtype: DType = FLOAT32) -> Value:
        """A scalar, which may be an open size. It is data, so all numbers share one kernel."""
        if is_open(number):
            stored = self.add(Numbers((number,), FLOAT32 if dtype == FLOAT32 else INT64))
            return self.reshape(self.cast(stored, dtype), ())
        with np.errstate(over="ignore"):
            return shared_constant(np.array(number, dtype))

    def full(self, shape: Iterable[int], number: float, dtype: DType = FLOAT32) -> Value:
        return self.add(Expand(tuple(shape)), self.number(number, dtype))

    def positions(self, size: int, later_axes: int = 0) -> Value:
        """0, 1, 2 and so on in int64, with `later_axes` further axes of size 1."""
        return self.reshape(self.add(Iota(size)), (size, *(1,) * later_axes))

    def formula(self, expression: Expression, *operands: Value | float) -> Value:
        """An elementwise expression. A number takes the type of the last tensor among them."""
        dtype = next((x.dtype for x in reversed(operands) if isinstance(x, Value)), FLOAT32)
        values = [x if isinstance(x, Value) else self.number(x, dtype) for x in operands]
        return self.add(Elementwise(expression), *values)

    def apply(self, function: str | Activation, *operands: Value | float) -> Value:
        """One elementwise function."""
        return self.formula(call(function, len(operands)), *operands)

    def times(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.apply("multiply", x, factor)

    def clip(self, x: Value, low: float, high: float) -> Value:
        is_relu6 = (low, high) == (0, 6)
        return self.apply(Activation("relu6") if is_relu6 else Activation("clip", low, high), x)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.apply(cast(dtype), x)

    def reduce(
        self,
        function: str,
        axes: Iterable[int],
        *operands: Value,
        of: Expression = _ITSELF,
        keepdims: bool = True,
    ) -> Value:
        """The "sum", "mean", "prod", "max" or "min" of a tensor, or `of` a formula of several."""
        rank = max(len(x.shape) for x in operands)
        chosen = tuple(sorted(axis_of(axis, rank) for axis in axes))
        y = self.add(Reduce(function, chosen, of), *operands)
        return y if keepdims else self.squeeze(y, chosen)

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        shape = tuple(shape)
        if same_shape(x.shape, shape):
            return x
        source = self.before_reshape(x)
        return source if same_shape(source.shape, shape) else self.add(Reshape(shape), x)

    def before_reshape(self, x: Value) -> Value:
        """What `x` is a reshape of, or else itself."""
        node = self.graph.producer(x)
        return node.operands[0] if node and isinstance(node.op, Reshape) else x

    def flatten(self, x: Value, first_axis: int = 1) -> Value:
        """Merge the axes from this one on."""
        return self.reshape(x, (*x.shape[:first_axis], math.prod(x.shape[first_axis:])))

    def squeeze(self, x: Value, axes: Collection[int]) -> Value:
        dropped = {axis_of(axis, len(x.shape)) for axis in axes}
        if any(x.shape[axis] != 1 for axis in dropped):
            raise ArgumentError(f"axes {axes} must have size 1, in shape {x.shape}")
        return self.reshape(x, (size for axis, size in enumerate(x.shape) if axis not in dropped))

    def unsqueeze(self, x: Value, axes: Sequence[int]) -> Value:
        """Insert axes of size 1, at these places of the result."""
        sizes = list(x.shape)
        for axis in sorted(axes_of(axes, len(sizes) + len(axes))):
            sizes.insert(axis, 1)
        return self.reshape(x, sizes)

    def transpose(self, x: Value, axes: Iterable[int]) -> Value:
        return self.add(Transpose(tuple(axes)), x)

    def swap_axes(self, x: Value, first: int = -2, second: int = -1) -> Value:
        axes = [*range(len(x.shape))]
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(x, axes)

    def narrow(
        self, x: Value, axis: int, start: int | None = None, stop: int | None = None, step: int = 1
    ) -> Value:
        """A Python slice along one axis."""
        rank = len(x.shape)
        return self.add(slice_along(axis_of(axis, rank), rank, start, stop, step), x)

    def select(self, x: Value, axis: int, index: int) -> Value:
        """The slice at one index. The axis stays, with size 1."""
        return self.narrow(x, axis, index, index + 1 or None)

    def expand(self, x: Value, shape: Iterable[int]) -> Value:
        shape = tuple(shape)
        return x if same_shape(x.shape, shape) else self.add(Expand(shape), x)

    def repeat(self, x: Value, axis: int, count: int) -> Value:
        """Each cell `count` times in a row, as in NumPy."""
        axis = axis_of(axis, len(x.shape))
        lead, size, rest = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        spread = self.expand(self.unsqueeze(x, [axis + 1]), (*lead, size, count, *rest))
        return self.reshape(spread, (*lead, size * count, *rest))

    def tile(self, x: Value, counts: Sequence[int]) -> Value:
        """All of `x` so many times along each axis, as in NumPy."""
        shape = (1,) * (len(counts) - len(x.shape)) + x.shape
        apart = self.reshape(x, (n for size in shape for n in (1, size)))
        tiles = self.expand(apart, (n for pair in zip(counts, shape, strict=True) for n in pair))
        return self.reshape(tiles, map(operator.mul, counts, shape))

    def concat(self, axis: int, *parts: Value) -> Value:
        return self.add(Concat(axis_of(axis, len(parts[0].shape))), *parts)

    def pad(
        self, x: Value, before: Shape, after: Shape, mode: str = "constant", fill: float = 0.0
    ) -> Value:
        """Pads every axis. `mode` is "constant", "reflect", "edge", "wrap" or "symmetric"."""
        op = Pad(before, after, fill) if mode == "constant" else Extend(before, after, mode)
        return self.add(op, x)


def shared_constant(data: Array, name: str = "") -> Value:
    """Equal small constants become one array, so that plans share the weights packed with them."""
    if data.size <= _MOST_SHARED_ELEMENTS:
        key = data.shape, data.dtype, data.tobytes()
        data = copied(_small_constants.get(key, data.copy), data)
    return constant_value(data, name)


def inferred_shape(x: Value, shape: Sequence[int]) -> Shape:
    """`shape`, with a size of -1 replaced by the one that gives it as many elements as `x`."""
    sizes, count = list(shape), math.prod(x.shape)
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = count // -math.prod(sizes)
    return tuple(sizes if math.prod(sizes) == count else shape)


def axis_of(axis: int, rank: int) -> int:
    """The axis, counted from the start."""
    if not -rank <= axis < rank:
        raise ArgumentError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ArgumentError(f"axes {axes} name one axis twice")
    return found


def axes_from(first: int, x: Value) -> range:
    """This axis of `x`, and all after it."""
    return range(axis_of(first, len(x.shape)), len(x.shape))
