"""Control flow and variables: the `k` that every kernel is handed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from weldnn.core.target import CACHE_LINE
from weldnn.jit.listing import current
from weldnn.jit.types import I64, POINTER, Type
from weldnn.jit.values import Index, Value, as_value, compute, constant, intrinsic, select
from weldnn.jit.views import View


class Variable:
    """A value that changes inside run-time loops and branches. It lives in a register."""

    def __init__(self, initial: Value | float) -> None:
        initial = as_value(initial)
        self._type = initial.type
        self._slot = current().reserve(str(self._type), CACHE_LINE)
        self.value = initial

    @property
    def value(self) -> Value:
        return compute(self._type, f"load {self._type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Value | float) -> None:
        new = new if isinstance(new, Value) else constant(new, self._type)
        if new.type != self._type:
            raise TypeError(f"cannot assign {new.type} to a variable of {self._type}")
        current().do(f"store {new}, ptr {self._slot}")


class Accumulators:
    """Sums that live in registers, indexed by pixel and vector."""

    def __init__(self, pixels: int, vectors: int, initial: Value) -> None:
        self.pixels, self.vectors, self.element = pixels, vectors, initial.type.element
        self._cells = {(p, v): Variable(initial) for p in range(pixels) for v in range(vectors)}

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self._cells)

    def __getitem__(self, cell: tuple[int, int]) -> Value:
        return self._cells[cell].value

    def __setitem__(self, cell: tuple[int, int], value: Value) -> None:
        self._cells[cell].value = value


class Kernel:
    """The function being written. Loop bodies run once, and may not `break` or `return`."""

    def __init__(self) -> None:
        self._listing = current()
        self.target = self._listing.target
        self.lanes = self.target.lanes
        self.begin: Index = 0
        self.end: Index = 0
        """This call's work items are those from `begin` up to `end`."""

    def zeros(self, element: Type) -> Value:
        return constant(0, element.times(self.lanes))

    def var(self, initial: Value | float) -> Variable:
        return Variable(initial)

    def accumulators(self, pixels: int, vectors: int, element: Type) -> Accumulators:
        return Accumulators(pixels, vectors, self.zeros(element))

    def local(self, *shape: int, element: Type) -> View:
        """An array on the thread's stack. Keep it to tens of kilobytes."""
        slot = self._listing.reserve(f"[{math.prod(shape)} x {element}]", CACHE_LINE)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(Value(POINTER, slot), shape, strides, element)

    def loop(
        self, start: Index, stop: Index | None = None, step: Index = 1, *, never_empty: bool = False
    ) -> Iterator[Value]:
        """A run-time loop, with the arguments of `range`. The step is positive."""
        first, last = (0, start) if stop is None else (start, stop)
        index = self.var(first)
        with self.when(never_empty or index.value < last), self.repeat() as leave_if:
            yield index.value
            index.value += step
            leave_if(index.value >= last)

    def grid(
        self, extents: Sequence[Index], start: Index = 0, stop: Index | None = None
    ) -> Iterator[tuple[Value, ...]]:
        """Loop over a grid's cells, last axis fastest: all, or the numbers `start` to `stop`."""
        stop = math.prod(extents) if stop is None else stop
        position = [self.var(index) for index in unravel(start, extents)]
        for _ in self.loop(start, stop):
            yield tuple(index.value for index in position)
            self._advance(position, extents)

    def work(self, *extents: Index) -> Iterator[tuple[Value, ...]]:
        """Loop over this call's work items, taken as the cells of a grid."""
        return self.grid(extents, self.begin, self.end)

    def each(self, count: Index, *, unroll_up_to: int = 9) -> Iterator[Index]:
        """Loop over `range(count)`: unrolled if `count` is known and small, else at run time."""
        if isinstance(count, int) and count <= unroll_up_to:
            return iter(range(count))
        return self.loop(count)

    def vectors(
        self, count: Index, width: int | None = None, *, rest: int | None = None
    ) -> Iterator[tuple[Index, Index]]:
        """Cover `count` elements a vector at a time, as (offset, lanes in use).

        The body is written twice: for whole vectors, and for a last short one. Pass `rest` if the
        short one's lane count is known at compile time, with 0 for no short vector.
        """
        width = width or self.lanes
        left = count % width
        whole = count if rest == 0 else count - left
        if isinstance(whole, Value) or whole:
            for offset in self.loop(0, whole, width):
                yield offset, width
        if isinstance(left, Value) and rest != 0:
            with self.when(left > 0):
                yield whole, rest or left
        elif isinstance(left, int) and left:
            yield whole, left

    @contextmanager
    def when(self, condition: Value | bool, *, is_rare: bool = False) -> Iterator[None]:
        """A run-time `if`. With `is_rare` the body is cold, and takes no registers from others."""
        then, after = self._listing.fresh("then"), self._listing.fresh("after")
        flag = condition if isinstance(condition, Value) else f"i1 {int(condition)}"
        odds = ', !prof !{!"branch_weights", i32 1, i32 100000}' * is_rare
        self._listing.do(f"br {flag}, label %{then}, label %{after}{odds}\n{then}:")
        yield
        self._listing.do(f"br label %{after}\n{after}:")

    def branch(self, condition: Value | bool) -> Iterator[bool]:
        """A run-time `if` and `else`. The body is written twice, and gets the outcome as a bool."""
        if not isinstance(condition, Value):
            yield condition
            return
        then, otherwise, after = (self._listing.fresh(n) for n in ("then", "otherwise", "after"))
        self._listing.do(f"br {condition}, label %{then}, label %{otherwise}\n{then}:")
        yield True
        self._listing.do(f"br label %{after}\n{otherwise}:")
        yield False
        self._listing.do(f"br label %{after}\n{after}:")

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """Loop until the function that this yields is called with a true condition."""
        body, after = self._listing.fresh("loop"), self._listing.fresh("after")

        def leave_if(condition: Value) -> None:
            stay = self._listing.fresh("stay")
            self._listing.do(f"br {condition}, label %{after}, label %{stay}\n{stay}:")

        self._listing.do(f"br label %{body}\n{body}:")
        yield leave_if
        self._listing.do(f"br label %{body}\n{after}:")

    def call(self, address: Value, *arguments: Index) -> Value:
        """Call other native code, which takes and returns 64-bit integers."""
        function = View.at(address, I64).pointer.name
        listed = ", ".join(str(as_value(argument)) for argument in arguments)
        return compute(I64, f"call i64 {function}({listed})")

    def forget_loads(self) -> None:
        """Make later loads read memory again, since keeping loaded values can spill registers."""
        self._listing.do('fence syncscope("singlethread") seq_cst')

    def pin(self, vector: Value, register: int) -> Value:
        """Return `vector`, forced into this x86 register and opaque to LLVM's optimizer."""
        if not self.target.is_x86 or 8 * vector.type.nbytes != self.target.register_bits:
            return vector
        name = {128: "xmm", 256: "ymm", 512: "zmm"}[self.target.register_bits]
        return compute(
            vector.type, f'call {vector.type} asm "", "={{{name}{register}}},0"({vector})'
        )

    def settle(self, vector: Value) -> Value:
        """Return `vector`, computed here. LLVM might put that off, and spill its operands."""
        if 8 * vector.type.nbytes != self.target.register_bits:
            return vector
        kind = "v" if self.target.is_x86 else "w"
        return compute(vector.type, f'call {vector.type} asm sideeffect "", "={kind},0"({vector})')

    def opaque(self, scalar: Value) -> Value:
        """Return an integer or a pointer in a register, without LLVM knowing how it was made."""
        return compute(scalar.type, f'call {scalar.type} asm "", "=r,0"({scalar})')

    def fence(self) -> None:
        """Make streamed stores visible to other threads."""
        if self.target.is_x86:
            intrinsic("llvm.x86.sse.sfence", None)
        else:
            self._listing.do("fence seq_cst")

    def _advance(self, position: list[Variable], extents: Sequence[Index]) -> None:
        carry: Index = 1
        for index, extent in zip(position[:0:-1], extents[:0:-1], strict=True):
            wraps = (index.value + carry).equals(extent)
            index.value = select(wraps, 0, index.value + carry)
            carry = wraps.to(I64)
        position[0].value += carry


def unravel(number: Index, extents: Sequence[Index]) -> list[Index]:
    """The coordinates of a numbered cell in a grid, last axis fastest."""
    position = []
    for extent in extents[:0:-1]:
        position.append(number % extent)
        number = number // extent
    return [number, *position[::-1]]
