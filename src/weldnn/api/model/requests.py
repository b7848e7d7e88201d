"""Splits the tensors that a partition is to run on into a form and open sizes."""

from collections.abc import Hashable

import numpy as np

from weldnn.api.model.source import Continuation, OpenTensor, Partition, Tensors, determines_shapes
from weldnn.core.arrays import MAX_ELEMENTS, Array, Shape
from weldnn.core.dtype import DType
from weldnn.core.sizes.trace import SizeTrace
from weldnn.runtime.regions import dense_strides, strides_in_order

LEAST_FULL_SIDE = 112
"""Images with a shorter side may get plans of their own."""
_MOST_OPEN_ELEMENTS = 32

Sketch = tuple[Shape, DType, Shape, Array | None]
"""An array's shape, type and strides, and a copy of it if its elements shape a plan."""


class Request:
    """What the tensors at hand ask of a plan. Those with open sizes are made dense, in place.

    `determining` names the tensors whose elements shape a graph.
    """

    def __init__(self, tensors: Tensors, rest: Continuation, determining: frozenset[str]) -> None:
        self.tensors, self.rest, self._determining = tensors, rest, determining
        self.sketches: dict[str, Sketch | None] = {}
        """Enough to plan for the tensors again, without keeping them. None for what is no array."""
        form: list[Hashable] = [self._small_axes()]
        symbols: list[int] = []
        for name, array in tensors.items():
            if not isinstance(array, np.ndarray):
                form.append(name)
                self.sketches[name] = None
                continue
            shape, elements, kept, axes = array.shape, None, None, rest.open_axes.get(name)
            if self._holds_sizes(name, array):
                symbols += map(int, array.flat)
                kept = array.copy("K")
            elif determines_shapes(determining, name, array):
                elements, kept = array.tobytes(), array.copy("K")
            elif axes:
                symbols += (size for axis, size in enumerate(shape) if axis in axes)
                shape = tuple(-1 if axis in axes else size for axis, size in enumerate(shape))
                if not (array.flags.c_contiguous or _is_dense(array)):
                    tensors[name] = array = array.copy("K")
            layout = array.flags.c_contiguous or (_order(array) if -1 in shape else array.strides)
            form.append((name, shape, array.dtype, layout, elements))
            self.sketches[name] = array.shape, array.dtype, array.strides, kept
        self.form, self.symbols = tuple(form), tuple(symbols)
        """Requests of one form differ only in their symbols."""

    def stand_ins(self, trace: SizeTrace, *, pins: bool) -> Tensors:
        """The tensors to plan with, whose open sizes are symbols, or with `pins` guarded ints."""
        given, small = dict(self.tensors), self._small_axes()

        def symbol(value: int, axis: int | None = None) -> int:
            size: int = trace.symbol(int(value), axis, is_small=axis in small)
            return int(size) if pins else size

        for name, array in self.tensors.items():
            if not isinstance(array, np.ndarray):
                continue
            if self._holds_sizes(name, array):
                elements = np.array([*map(symbol, array.flat)], object)
                given[name] = OpenTensor(array.shape, array.dtype, elements.reshape(array.shape))
            elif not determines_shapes(self._determining, name, array):
                axes, sizes = self.rest.open_axes.get(name, ()), enumerate(array.shape)
                shape = tuple(symbol(size, a) if a in axes else size for a, size in sizes)
                given[name] = OpenTensor(shape, array.dtype) if axes else array
        return given

    def _holds_sizes(self, name: str, array: Array) -> bool:
        if name in self.rest.sizes:
            return True
        is_whole = name in self._determining and array.dtype.kind == "i"
        is_short = is_whole and array.size <= _MOST_OPEN_ELEMENTS
        return is_short and array.max(initial=0) <= MAX_ELEMENTS

    def _small_axes(self) -> Shape:
        """The axes along which the largest open image is so small that other algorithms suit it.

        They are all its sides, or its height alone, as for a line of text.
        """
        images = [
            {axis: size for axis, size in enumerate(shape) if axis and axis in axes}
            for name, axes in self.rest.open_axes.items()
            if len(axes) > 1 and len(shape := getattr(self.tensors.get(name), "shape", ())) > 3
        ]
        sides = max(images, key=lambda image: (len(image) > 1, sum(image.values())), default={})
        small = tuple(axis for axis, size in sides.items() if size < LEAST_FULL_SIDE)
        if len(sides) < 2 or (height := [*sides][-2]) not in small:
            return ()
        return small if len(small) == len(sides) else (height,)


def blank(shape: Shape, dtype: DType, strides: Shape, kept: Array | None) -> Array:
    """An array that gets the same plan as the sketched one. Untouched zeros take no memory."""
    if kept is not None:
        return kept
    if dtype.hasobject or 0 in shape:
        return np.zeros(shape, dtype)
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    memory = np.zeros(sum(map(abs, reaches)) + dtype.itemsize, np.uint8)
    return np.ndarray(shape, dtype, memory, -sum(min(reach, 0) for reach in reaches), strides)


def inputs_of(partition: Partition, tensors: Tensors) -> list[Array]:
    return [_as_type(tensors[name], dtype) for name, dtype in partition.inputs.items()]


def _as_type(array: Array, dtype: DType) -> Array:
    return array if array.dtype == dtype and array.flags.aligned else np.require(array, dtype, "A")


def _is_dense(array: Array) -> bool:
    return array.transpose(_order(array)).flags.c_contiguous


def _order(array: Array) -> Shape:
    return tuple(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))


def planned_strides(given: Array, shape: Shape, dtype: DType) -> Shape:
    """In elements. Those of a dense array follow from `shape`, which may be open."""
    array = _as_type(given, dtype)
    if array.flags.c_contiguous:
        return dense_strides(shape)
    if _is_dense(given):
        return strides_in_order(shape, _order(given))
    return tuple(stride // array.itemsize for stride in array.strides)
