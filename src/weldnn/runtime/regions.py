"""Where tensors live, as a plan sees them: buffers without an address yet, and views of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import final

import numpy as np
from numpy.typing import DTypeLike

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import FLOAT32, DType
from weldnn.core.sizes.size import in_loop, without_common_factors
from weldnn.core.sizes.symbolic import Span, always_equal, ceiling, known, magnitude


class Storage(Enum):
    EXTERNAL = auto()
    """An array that comes with each run."""
    CONSTANT = auto()
    """An array that the program keeps."""
    TEMPORARY = auto()
    """Part of the run's arena, from the first step that names it to the last.

    One that the prepare phase leaves for the others is kept with the prepared weights instead.
    """
    SCRATCH = auto()
    """Part of each thread's own memory, for the length of one work item."""


@dataclass(eq=False, slots=True)
class Buffer:
    storage: Storage
    nbytes: int = 0
    """It may be open."""
    array: Array | None = None


@final
@dataclass(slots=True)
class Region:
    """A strided view of a buffer. The offset and the strides count elements."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def has_adjacent_last_axis(self) -> bool:
        """Whether a vector can be loaded along the last axis."""
        return known(self.shape[-1]) == 1 or known(self.strides[-1]) == 1

    @property
    def axis_order(self) -> Shape:
        """The axes from the slowest in memory to the fastest."""
        return order_of(self.strides)

    def restrided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Region:
        return Region(self.buffer, self.offset + shift, tuple(shape), tuple(strides), self.dtype)

    def __getitem__(self, key: int | slice | tuple[int | slice, ...]) -> Region:
        keys = key if isinstance(key, tuple) else (key,)
        shape, strides, shift = [], [], 0
        for index, size, stride in zip(keys, self.shape, self.strides, strict=False):
            if isinstance(index, slice):
                start, length, step = Span.of(size, index)
                shape.append(length)
                strides.append(stride * step)
            else:
                start = index + size if index < 0 else index
                assert 0 <= start < size
            shift += stride * start
        rest = slice(len(keys), None)
        return self.restrided((*shape, *self.shape[rest]), (*strides, *self.strides[rest]), shift)

    def narrow(self, axis: int, start: int, stop: int) -> Region:
        return self.spanned(axis, Span.of(self.shape[axis], slice(start, stop)))

    def spanned(self, first_axis: int, *spans: Span) -> Region:
        """As slices of consecutive axes, for cells that are known to exist."""
        shape, strides, shift = list(self.shape), list(self.strides), 0
        for axis, (start, length, step) in enumerate(spans, first_axis):
            shift += start * strides[axis]
            # A single cell keeps its stride, since its step could overflow.
            shape[axis], strides[axis] = length, strides[axis] * (1 if known(length) == 1 else step)
        return self.restrided(shape, strides, shift)

    def transpose(self, *axes: int) -> Region:
        return self.restrided([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def move_axis(self, source: int, destination: int) -> Region:
        axes = list(range(self.rank))
        axes.insert(destination % self.rank, axes.pop(source))
        return self.transpose(*axes)

    def split_axis(self, axis: int, *sizes: int) -> Region:
        """One axis as several, whose sizes multiply to at most its own."""
        axis %= self.rank
        strides = [self.strides[axis] * step for step in dense_strides(sizes)]
        return self.restrided(
            (*self.shape[:axis], *sizes, *self.shape[axis + 1 :]),
            (*self.strides[:axis], *strides, *self.strides[axis + 1 :]),
        )

    def new_axis(self, axis: int, size: int = 1) -> Region:
        """An axis along which the same elements repeat."""
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(axis % (self.rank + 1), size)
        strides.insert(axis % (self.rank + 1), 0)
        return self.restrided(shape, strides)

    def broadcast_to(self, shape: Sequence[int]) -> Region:
        axes = zip(self.shape, shape[len(shape) - self.rank :], self.strides, strict=True)
        strides = [s if (n is m and known(n) is None) or n != 1 else 0 for n, m, s in axes]
        return self.restrided(shape, (*(0,) * (len(shape) - self.rank), *strides))

    def reshape(self, *shape: int) -> Region | None:
        """The same elements in row-major order under a new shape, or None if that takes a copy."""
        if self.size == 0:
            return self.restrided(shape, dense_strides(shape))
        (runs,) = merge_axes(self)
        left = list(zip(runs.shape, runs.strides, strict=True))
        size, stride, strides = 1, 1, []
        for extent in reversed(shape):
            if known(size) == 1 and known(extent) != 1 and left:
                size, stride = left.pop()
            if known(size % extent) == 0:
                size //= extent
            elif in_loop(size) or in_loop(extent):
                sides = without_common_factors(size, extent)
                if any(map(in_loop, sides)) or sides[0] != sides[1]:
                    return None
                size = 1
            elif size == extent or not size % extent:
                size = 1 if size == extent else size // extent
            else:
                return None
            strides.append(stride)
            stride *= extent
        return self.restrided(shape, strides[::-1])


def merge_axes(*regions: Region) -> list[Region]:
    """Regions of one shape, with as few axes as keep their elements in step: at least one."""
    shape: list[int] = []
    strides: list[list[int]] = []
    for axis, size in enumerate(regions[0].shape):
        steps = [region.strides[axis] for region in regions]
        if known(size) == 1:
            continue
        if shape and all(map(always_equal, strides[-1], [step * size for step in steps])):
            shape[-1], strides[-1] = shape[-1] * size, steps
        else:
            shape.append(size)
            strides.append(steps)
    return [
        region.restrided(shape or [1], [steps[i] for steps in strides] or [1])
        for i, region in enumerate(regions)
    ]


def dense_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(strides[::-1])


def order_of(strides: Sequence[int]) -> Shape:
    """The axes from the slowest in memory to the fastest."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -magnitude(strides[axis])))


def strides_in_order(shape: Sequence[int], order: Sequence[int]) -> Shape:
    """The strides of a dense array whose axes lie in memory in this order, slowest first."""
    strides = dict(zip(order, dense_strides([shape[axis] for axis in order]), strict=True))
    return tuple(strides[axis] for axis in range(len(shape)))


def _dense(storage: Storage, shape: Sequence[int], dtype: DTypeLike) -> Region:
    dtype = np.dtype(dtype)
    nbytes = math.prod(map(ceiling, shape)) * dtype.itemsize
    buffer = Buffer(storage, nbytes)
    return Region(buffer, 0, tuple(shape), dense_strides(shape), dtype)


def temporary(shape: Sequence[int], dtype: DTypeLike) -> Region:
    return _dense(Storage.TEMPORARY, shape, dtype)


def scratch(shape: Sequence[int], dtype: DTypeLike) -> Region:
    return _dense(Storage.SCRATCH, shape, dtype)


def external(shape: Sequence[int], dtype: DTypeLike = FLOAT32) -> Region:
    """Stands for a C-contiguous array that comes with each run."""
    return _dense(Storage.EXTERNAL, shape, dtype)


def external_like(array: Array) -> Region:
    """Stands for an array that comes with each run, laid out like this one."""
    return _laid_out_like(array, Buffer(Storage.EXTERNAL))


def constant(array: Array) -> Region:
    return _laid_out_like(array, Buffer(Storage.CONSTANT, array.nbytes, array))


def _laid_out_like(array: Array, buffer: Buffer) -> Region:
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Region(buffer, 0, array.shape, strides, array.dtype)


def viewed(region: Region, *shape: int) -> Region:
    """A reshape that is known to need no copy."""
    view = region.reshape(*shape)
    assert view
    return view
