"""The arrays of one call, checked and described for a primitive."""

import operator
from typing import Any, NamedTuple

import numpy as np

from weldnn.api.tensor import Tensor, placement_of
from weldnn.core.arrays import Array, Shape, as_float32, check_shape, check_size
from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.layout import Layout, storage_shape
from weldnn.kernels.movement.layouts import Placement
from weldnn.runtime import empty


class Operand(NamedTuple):
    """A tensor of a call. The shape is (batch, channels, *spatial), whatever the caller's axes."""

    array: Array
    shape: Shape
    placement: Placement

    @property
    def nearest_layout(self) -> Layout:
        if isinstance(self.placement, Layout):
            return self.placement
        steps = [abs(s) for n, s in zip(self.shape, self.placement, strict=True) if n > 1 and s]
        is_last = abs(self.placement[1]) == min(steps, default=None)
        return Layout.CHANNELS_LAST if is_last else Layout.CHANNELS_FIRST


class Operands:
    """Checks a call's tensors, and collects their memory and their placements by name."""

    def __init__(self, channel_axis: Any = 1) -> None:
        try:
            self._axis = operator.index(channel_axis)
        except TypeError:
            raise ArgumentTypeError(
                f"channel_axis must be a whole number, got {channel_axis!r}"
            ) from None
        self.arrays: dict[str, Array] = {}
        self.placements: dict[str, Placement] = {}

    def read(
        self,
        name: str,
        value: object,
        shape: Shape | None = None,
        *,
        broadcasts: bool = False,
        called: str | None = None,
    ) -> Operand:
        called = called or name
        if isinstance(value, Tensor):
            return self._add(name, self._from_tensor(called, value, shape))
        array = as_float32(called, value)
        check_size(called, array.shape)
        if shape is not None and array.shape != (expected := self._outer_shape(shape)):
            axes = zip(array.shape[::-1], expected[::-1], strict=False)
            if broadcasts and array.ndim <= len(shape) and all(n in {1, m} for n, m in axes):
                array = np.broadcast_to(array, expected)
            check_shape(called, array, expected)
        return self._add(name, self._from_array(called, array))

    def new(self, name: str, shape: Shape, layout: Layout) -> Array:
        """A fresh output, with its axes as the caller is to see them unless it is in blocks."""
        storage = empty(storage_shape(shape, layout))
        self._add(name, Operand(storage, shape, layout))
        if storage.ndim < 2:
            return storage
        return np.moveaxis(storage, -1 if layout is Layout.CHANNELS_LAST else 1, self._axis)

    def _add(self, name: str, operand: Operand) -> Operand:
        self.arrays[name], self.placements[name] = operand.array, operand.placement
        return operand

    def _from_tensor(self, name: str, tensor: Tensor, shape: Shape | None) -> Operand:
        if self._axis != 1:
            raise ArgumentError(f"channel_axis must be 1 when {name} is a Tensor, got {self._axis}")
        if shape is not None and tensor.shape != shape:
            raise ArgumentError(f"{name} must have shape {shape}, got {tensor.shape}")
        return Operand(tensor.storage, tensor.shape, tensor.layout)

    def _from_array(self, name: str, array: Array) -> Operand:
        if array.ndim > 1:
            if not -array.ndim <= self._axis < array.ndim:
                raise ArgumentError(
                    f"channel_axis must be one of the {array.ndim} axes of {name}, got {self._axis}"
                )
            array = np.moveaxis(array, self._axis, 1)
        return Operand(array, array.shape, placement_of(array))

    def _outer_shape(self, shape: Shape) -> Shape:
        if len(shape) < 2:
            return shape
        others = [shape[0], *shape[2:]]
        others.insert(self._axis % len(shape), shape[1])
        return tuple(others)
