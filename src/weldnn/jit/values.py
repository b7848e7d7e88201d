"""Numbers and vectors that exist when a kernel runs, with Python's operators."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, overload

import numpy as np

from weldnn.jit.listing import current


class Type(NamedTuple):
    """An element type, and how many of them lie side by side."""

    element: str
    bits: int
    lanes: int = 1

    @property
    def is_float(self) -> bool:
        return self.element in {"float", "double"}

    @property
    def mangled(self) -> str:
        """How an intrinsic's name spells this type."""
        element = f"f{self.bits}" if self.is_float else self.element
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def times(self, lanes: int) -> Type:
        return Type(self.element, self.bits, lanes)

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"


F32, F64 = Type("float", 32), Type("double", 64)
I32, I64 = Type("i32", 32), Type("i64", 64)
BOOL, U8, U16 = Type("i1", 1), Type("i8", 8), Type("i16", 16)
POINTER = Type("ptr", 64)

_Operator = Callable[["Value", "Value | float"], "Value"]


def _operator(on_floats: str, on_integers: str, *, reflected: bool = False) -> _Operator:
    def apply(self: Value, other: Value | float) -> Value:
        a, b = _unify(other, self) if reflected else _unify(self, other)
        operation = on_floats if a.type.is_float else on_integers
        if not operation:
            raise TypeError(f"{on_floats or on_integers} is not defined on {a.type}")
        result = BOOL.times(a.type.lanes) if "cmp" in operation else a.type
        return compute(result, f"{operation} {a}, {b.name}")

    return apply


class Value:
    """A scalar, a vector or a mask. Scalars and Python numbers spread to meet a vector.

    `//` and `%` are for integers that are not negative. Comparisons with NaN are false, except
    `differs`. Float arithmetic is never reordered, and is fused only by `fma`.
    """

    __slots__ = ("name", "type")

    def __init__(self, type_: Type, name: str) -> None:
        self.type = type_
        self.name = name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth yet: use k.when, k.branch or select")

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        raise TypeError("compare run-time values with .equals or .differs")

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("", "udiv"), _operator("", "udiv", reflected=True)
    __mod__, __rmod__ = _operator("", "urem"), _operator("", "urem", reflected=True)
    __and__ = __rand__ = _operator("", "and")
    __or__ = __ror__ = _operator("", "or")
    __xor__ = _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")
    __lt__, __le__ = _operator("fcmp olt", "icmp slt"), _operator("fcmp ole", "icmp sle")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp sgt"), _operator("fcmp oge", "icmp sge")
    equals, differs = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")
    within = _operator("", "icmp ult")
    """`0 <= self < other`, in one comparison."""

    def __neg__(self) -> Value:
        return compute(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.apply("fabs")

    def sqrt(self) -> Value:
        return self.apply("sqrt")

    def apply(self, name: str, *others: Value) -> Value:
        """One of LLVM's lane-wise intrinsics, such as "floor" or "copysign"."""
        return intrinsic(f"llvm.{name}.{self.type.mangled}", self.type, self, *others)

    def is_nan(self) -> Value:
        return self.differs(self)

    def splat(self, lanes: int) -> Value:
        if self.type.lanes == lanes:
            return self
        vector = self.type.times(lanes)
        first = compute(vector, f"insertelement {vector} poison, {self}, i32 0")
        every_lane = f"{I32.times(lanes)} zeroinitializer"
        return compute(vector, f"shufflevector {first}, {vector} poison, {every_lane}")

    def lane(self, index: int) -> Value:
        return compute(self.type.times(1), f"extractelement {self}, i32 {index}")

    def to(self, element: Type) -> Value:
        """Convert each lane. Floats truncate to integers; types under 32 bits are unsigned."""
        old, new = self.type, element.times(self.type.lanes)
        if old == new:
            return self
        widens, signed = new.bits > old.bits, old.bits >= I32.bits
        if old.is_float:
            operation = ("fpext" if widens else "fptrunc") if new.is_float else "fptosi"
        elif new.is_float:
            operation = "sitofp" if signed else "uitofp"
        else:
            operation = ("sext" if signed else "zext") if widens else "trunc"
        return compute(new, f"{operation} {self} to {new}")

    def bits_as(self, element: Type) -> Value:
        new = element.times(self.type.lanes * self.type.bits // element.bits)
        return compute(new, f"bitcast {self} to {new}")


Index = Value | int
"""An integer, known either now or only when the kernel runs."""


def compute(type_: Type, instruction: str) -> Value:
    return Value(type_, current().compute(instruction))


def intrinsic(name: str, result: Type | None, *arguments: Value) -> Value:
    """Call a function that LLVM or the C library provides."""
    listing, returns = current(), result or "void"
    parameters = ", ".join(str(argument.type) for argument in arguments)
    listing.declarations[f"declare {returns} @{name}({parameters})"] = None
    call = f"call {returns} @{name}({', '.join(map(str, arguments))})"
    if result is None:
        listing.do(call)
        return constant(0)
    return compute(result, call)


def constant(number: float | Sequence[float], type_: Type | None = None) -> Value:
    """A number, or a vector of numbers. The type defaults to int64 or float32."""
    if isinstance(number, Sequence):
        lanes = [constant(entry, type_ and type_.times(1)) for entry in number]
        if len(lanes) == 1:
            return lanes[0]
        return Value(lanes[0].type.times(len(lanes)), f"<{', '.join(map(str, lanes))}>")
    type_ = type_ or (F32 if isinstance(number, float) else I64)
    if type_.lanes > 1:
        return Value(type_, f"splat ({constant(number, type_.times(1))})")
    if not type_.is_float:
        return Value(type_, str(int(number) & 1 if type_ == BOOL else int(number)))
    with np.errstate(over="ignore"):
        rounded = float(np.float32(number)) if type_ == F32 else number
    return Value(type_, f"0x{struct.pack('>d', rounded).hex()}")


def as_value(number: Value | float) -> Value:
    return number if isinstance(number, Value) else constant(number)


def _unify(*operands: Value | float) -> list[Value]:
    types = [operand.type for operand in operands if isinstance(operand, Value)]
    widest = max(types, key=lambda t: t.lanes) if types else as_value(operands[0]).type
    if any(t.element != widest.element for t in types):
        raise TypeError(f"operands differ in type: {', '.join(map(str, types))}")
    return [
        operand.splat(widest.lanes) if isinstance(operand, Value) else constant(operand, widest)
        for operand in operands
    ]


def fma(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """`a * b + c`, rounded once wherever the processor can."""
    first, *others = _unify(a, b, c)
    return first.apply("fmuladd", *others)


def select(condition: Value, if_true: Value | float, if_false: Value | float) -> Value:
    a, b = _unify(if_true, if_false)
    if condition.type.lanes > 1:
        a, b = a.splat(condition.type.lanes), b.splat(condition.type.lanes)
    return compute(a.type, f"select {condition}, {a}, {b}")


@overload
def maximum(a: Value, b: Value | float) -> Value: ...
@overload
def maximum(a: Index, b: Index) -> Index: ...
def maximum(a: Value | float, b: Value | float) -> Value | float:
    """The larger one, in one instruction. A NaN in `a` is kept, one in `b` is not."""
    larger = b > a
    return select(larger, b, a) if isinstance(larger, Value) else max(a, b)


@overload
def minimum(a: Value, b: Value | float) -> Value: ...
@overload
def minimum(a: Index, b: Index) -> Index: ...
def minimum(a: Value | float, b: Value | float) -> Value | float:
    """The smaller one, in one instruction. A NaN in `a` is kept, one in `b` is not."""
    smaller = b < a
    return select(smaller, b, a) if isinstance(smaller, Value) else min(a, b)
