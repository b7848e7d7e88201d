"""A tensor that knows its layout."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from weldnn.api.cache import cached
from weldnn.core.arrays import Array, Shape, as_array, as_float32, check_shape
from weldnn.core.errors import ArgumentError
from weldnn.core.layout import Layout, TensorDescriptor, check_descriptor
from weldnn.core.public import public
from weldnn.core.stored.state import State, Stored
from weldnn.kernels.movement.layouts import LaidOut, Placement, convert_steps
from weldnn.runtime import Program, empty, planning_target


class _NoDLPack(BufferError, AttributeError):
    """DLPack's own error. `hasattr` takes it for a no, and its caller then asks for a copy."""


class _OptionalMethod(property):
    """A method that some instances lack. NumPy 2.0 looks it up on the class."""

    def __call__(self, instance: object, /, **options: object) -> Any:
        return self.__get__(instance)(**options)


@public
class Tensor(Stored):
    """Float32 values of shape (batch, channels, *spatial), in any layout, blocked ones too.

    `Tensor(array, layout)` copies an array of that shape, and `np.asarray` gives it back.
    """

    __slots__ = ("_descriptor", "_storage")

    def __init__(self, values: object, layout: Layout | str = Layout.CHANNELS_FIRST) -> None:
        if isinstance(values, Tensor):
            source, shape, placement = values.storage, values.shape, values.layout
        else:
            source = as_float32("values", values)
            shape, placement = source.shape, None
        self._descriptor = TensorDescriptor(shape, layout)
        self._storage = empty(self._descriptor.storage_shape)
        conversion = shape, placement or placement_of(source), self.layout
        program = cached(("reorder", *conversion), lambda: plan_conversion(*conversion))
        program.run(source, self._storage)

    @classmethod
    def wrap(cls, storage: object, descriptor: TensorDescriptor) -> "Tensor":
        """A tensor over memory that is already laid out so, without a copy."""
        check_descriptor("descriptor", descriptor)
        array = as_array("storage", storage)
        check_shape("storage", array, descriptor.storage_shape)
        if array.dtype != np.float32 or not (array.flags.c_contiguous and array.flags.aligned):
            raise ArgumentError(
                "storage must be float32, aligned and C-contiguous,"
                f" got {array.dtype} with strides {array.strides}"
            )
        tensor = cls.__new__(cls)
        tensor._descriptor, tensor._storage = descriptor, array.view()
        return tensor

    @property
    def descriptor(self) -> TensorDescriptor:
        return self._descriptor

    @property
    def shape(self) -> Shape:
        return self._descriptor.shape

    @property
    def layout(self) -> Layout:
        return self._descriptor.layout

    @property
    def storage(self) -> Array:
        """The memory itself, in its own order."""
        return self._storage.view()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if self.layout is Layout.CHANNELS_FIRST:
            return np.array(self.storage, dtype, copy=copy)
        if copy is False:
            raise ArgumentError(f"a tensor in {self.layout.value} becomes an array only by a copy")
        return np.asarray(Tensor(self).storage, dtype)

    @_OptionalMethod
    def __dlpack__(self) -> Callable[..., Any]:
        """Shares the memory, as (batch, channels, *spatial) with the layout's strides."""
        if self.layout.block:
            raise _NoDLPack(
                f"DLPack cannot describe the blocks of {self.layout.value}: "
                "export tensor.storage, or the copy Tensor(tensor)"
            )
        is_last = self.layout is Layout.CHANNELS_LAST
        return (np.moveaxis(self._storage, -1, 1) if is_last else self._storage).__dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._storage.__dlpack_device__()

    def _state(self) -> State:
        return {"storage": self._storage, "descriptor": self._descriptor}

    def _restore(self, **state: Any) -> None:
        self._descriptor = state["descriptor"]
        self._storage = np.require(state["storage"], np.float32, ["C", "A"])

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, layout={self.layout.value!r})"


def memory_of(value: Array | Tensor) -> Array:
    return value.storage if isinstance(value, Tensor) else value


def placement_of(array: Array) -> Placement:
    """How an array of shape (batch, channels, *spatial) lies."""
    if array.flags.c_contiguous:
        return Layout.CHANNELS_FIRST
    if array.ndim > 1 and array.transpose(0, *range(2, array.ndim), 1).flags.c_contiguous:
        return Layout.CHANNELS_LAST
    return tuple(stride // array.itemsize for stride in array.strides)


def plan_conversion(shape: Shape, src: Placement, dst: Placement) -> Program:
    """A program that copies its first array to its second."""
    x, y = LaidOut.external(shape, src), LaidOut.external(shape, dst)
    return Program(convert_steps(x, y, planning_target()), [x.region, y.region])
