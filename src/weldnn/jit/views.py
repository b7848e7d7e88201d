"""Shaped views of memory, as a kernel sees them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import final

from weldnn.jit.listing import current
from weldnn.jit.types import I32, I64, POINTER, Type
from weldnn.jit.values import Index, Value, as_value, compute, constant, intrinsic
from weldnn.jit.vectors import first_lanes, shuffle


@final
@dataclass(eq=False, slots=True)
class View:
    """An address with a shape, and strides counted in elements.

    Indexing drops an axis and slicing keeps it, as in NumPy, but nothing is checked against the
    shape. Loads and stores start at the view's first element, and cover adjacent memory.
    """

    pointer: Value
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    element: Type

    @staticmethod
    def at(address: Value, element: Type) -> View:
        """A one-dimensional view of the elements that start at an integer address."""
        return View(compute(POINTER, f"inttoptr {address} to ptr"), (0,), (1,), element)

    @property
    def address(self) -> Value:
        return compute(I64, f"ptrtoint {self.pointer} to i64")

    def __getitem__(self, key: Index | slice | tuple[Index | slice, ...]) -> View:
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > len(self.shape):
            raise IndexError(f"{len(keys)} indices into a view of rank {len(self.shape)}")
        view, shape, strides = self, [], []
        for index, size, stride in zip(keys, self.shape, self.strides, strict=False):
            start = index
            if isinstance(index, slice):
                start = 0 if index.start is None else index.start
                shape.append((size if index.stop is None else index.stop) - start)
                strides.append(stride)
            assert not isinstance(start, slice)
            if isinstance(start, Value) or start != 0:
                view = view.shifted(start * stride)
        rest = slice(len(keys), None)
        return View(
            view.pointer, (*shape, *self.shape[rest]), (*strides, *self.strides[rest]), self.element
        )

    def shifted(self, elements: Index) -> View:
        offset = f"getelementptr {self.element}, {self.pointer}, {as_value(elements)}"
        return View(compute(POINTER, offset), self.shape, self.strides, self.element)

    def rows(self, count: int) -> list[View]:
        """`self[0]` to `self[count - 1]`, each addressed from the one before to save multiplies."""
        rows = [self[0]]
        while len(rows) < count:
            rows.append(rows[-1].shifted(self.strides[0]))
        return rows

    def moved_to(self, address: Value) -> View:
        """The same shape and strides at another address."""
        return replace(self, pointer=View.at(address, self.element).pointer)

    def with_rows_of(self, *sizes: int) -> View:
        """Declare the last axes dense and of these sizes, so that their offsets are constants."""
        strides = [math.prod(sizes[axis:]) for axis in range(len(sizes) + 1)]
        return replace(self, strides=(*self.strides[: -len(strides)], *strides))

    def of(self, element: Type) -> View:
        """A one-dimensional view of the same address, with another element type."""
        return replace(self, shape=(0,), strides=(1,), element=element)

    def scalar(self) -> Value:
        return self._read(self.element)

    def follow(self, element: Type) -> View:
        """Dereference: a view of the `element`s at the address that this entry holds."""
        return View.at(self.scalar(), element)

    def broadcast(self, count: int = 1, *, lanes: int | None = None) -> Value:
        """A vector that repeats the first `count` elements, a power of two."""
        lanes = lanes or current().target.lanes
        if count == 1:
            return self.scalar().splat(lanes)
        return shuffle(self.load(lanes=count), [lane % count for lane in range(lanes)])

    def load(self, count: Index | None = None, *, lanes: int | None = None) -> Value:
        """Load a vector. With `count`, only that many elements are read, and the rest are zero."""
        lanes = lanes or current().target.lanes
        vector = self.element.times(lanes)
        if count is None or (isinstance(count, int) and count >= lanes):
            return self._read(vector)
        if isinstance(count, int) and not current().target.masks_loads(self.element.bits):
            if count == 1:
                first = f"insertelement {constant(0, vector)}, {self.scalar()}, i32 0"
                return compute(vector, first)
            part = self._read(self.element.times(count))
            return shuffle(part, [min(lane, count) for lane in range(lanes)])
        mask, zeros = first_lanes(count, lanes), constant(0, vector)
        name = f"llvm.masked.load.{vector.mangled}.p0"
        return intrinsic(name, vector, self.pointer, mask, zeros)

    def gather(self, offsets: Value, count: Index | None = None) -> Value:
        """One element for each lane of `offsets`. With `count`, later lanes are zero."""
        lanes = offsets.type.lanes
        vector, each = self.element.times(lanes), POINTER.times(lanes)
        pointers = compute(each, f"getelementptr {self.element}, {self.pointer}, {offsets}")
        mask = first_lanes(lanes if count is None else count, lanes)
        name = f"llvm.masked.gather.{vector.mangled}.v{lanes}p0"
        return intrinsic(name, vector, pointers, mask, constant(0, vector))

    def store(self, value: Value | float, count: Index | None = None) -> None:
        """Write a scalar or a vector. With `count`, only that many elements are written."""
        if not isinstance(value, Value):
            value = constant(value, self.element)
        if value.type.element != self.element:
            raise TypeError(f"cannot store {value.type!r} in a view of {self.element!r}")
        if count is None or (isinstance(count, int) and count >= value.type.lanes):
            current().do(f"store {value}, {self.pointer}, align 1")
        elif isinstance(count, int) and (count == 1 or not current().target.masks_stores):
            # Under a mask of one lane, LLVM stores a narrowed element at the width that it had.
            self.store(shuffle(value, range(count)))
        else:
            mask = first_lanes(count, value.type.lanes)
            intrinsic(f"llvm.masked.store.{value.type.mangled}.p0", None, value, self.pointer, mask)

    def stream(self, vector: Value) -> None:
        """A non-temporal store, at an address aligned to the vector. End with `k.fence()`."""
        current().do(f"store {vector}, {self.pointer}, align {vector.type.nbytes}, !nontemporal !0")

    def prefetch(self, *, level: int = 1) -> None:
        """Prefetch this cache line. Any address will do, since a prefetch never faults."""
        read, locality, data = (constant(flag, I32) for flag in (0, 4 - level, 1))
        intrinsic("llvm.prefetch.p0", None, self.pointer, read, locality, data)

    def _read(self, type_: Type) -> Value:
        return compute(type_, f"load {type_}, {self.pointer}, align 1")
