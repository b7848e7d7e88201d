"""Numbers and vectors that exist when a kernel runs, with Python's operators."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import overload

import numpy as np

from weldnn.jit.listing import current
from weldnn.jit.types import BOOL, F32, I32, I64, LLVM_BF16, LLVM_F16, U16, U32, Type

_Operator = Callable[["Value", "Value | float"], "Value"]


def _operator(
    floats: str, signed: str, unsigned: str = "", *, reflected: bool = False
) -> _Operator:
    """A binary operator, from LLVM's instruction for each kind. `unsigned` defaults to `signed`."""
    on_integers = {"int": signed, "uint": unsigned or signed}

    def apply(self: Value, other: Value | float) -> Value:
        a, b = _unify(other, self) if reflected else _unify(self, other)
        if not (operation := floats if a.type.is_float else on_integers.get(a.type.kind)):
            raise TypeError(f"{floats or signed} is not defined on {a.type.kind}{a.type.bits}")
        result = BOOL.times(a.type.lanes) if "cmp" in operation else a.type
        return compute(result, f"{operation} {a}, {b.name}")

    return apply


def _ordering(relation: str) -> _Operator:
    return _operator(f"fcmp o{relation}", f"icmp s{relation}", f"icmp u{relation}")


class Value:
    """A scalar, a vector or a mask. Scalars and Python numbers broadcast against a vector.

    `//` and `%` are for integers that are not negative. Comparisons with NaN are false, except
    `differs`. Float arithmetic is never reordered, and is fused only by `fma`.
    """

    __slots__ = ("name", "type")

    def __init__(self, type_: Type, name: str) -> None:
        self.type = type_
        self.name = name

    def __str__(self) -> str:
        return f"{self.type!s} {self.name}"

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
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_ordering, ("lt", "le", "gt", "ge"))
    equals, differs = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")
    within = _operator("", "icmp ult")
    """`0 <= self < other`, in one comparison."""

    def __neg__(self) -> Value:
        return compute(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.type.kind == "uint":
            return self
        return self.apply("fabs") if self.type.is_float else maximum(self, -self)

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
        return compute(self.type.element, f"extractelement {self}, i32 {index}")

    def to(self, element: Type) -> Value:
        """Convert each lane. Floats truncate to integers and saturate, and integers wrap.

        The 16-bit floats convert by way of `F32`, and round to the nearest even.
        """
        old, new = self.type, element.times(self.type.lanes)
        if old == new:
            return self
        if old.is_half:
            return _from_half(self).to(new)
        if new.is_half:
            return _to_half(self.to(F32), new)
        widens, signed = new.bits > old.bits, old.kind == "int"
        if old.is_float and not new.is_float:
            name = "fptosi" if new.kind == "int" else "fptoui"
            return intrinsic(f"llvm.{name}.sat.{new.mangled}.{old.mangled}", new, self)
        if old.is_float:
            operation = "fpext" if widens else "fptrunc"
        elif new.is_float:
            operation = "sitofp" if signed else "uitofp"
        elif widens:
            operation = "sext" if signed else "zext"
        else:
            operation = "trunc" if new.bits < old.bits else "bitcast"
        return compute(new, f"{operation} {self} to {new}")

    def widened(self) -> Value:
        """The value as float32 if it is a 16-bit float, and otherwise unchanged."""
        return self.to(self.type.computed)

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
    if type(number) in {int, range} and not (type_ and type_.is_half):  # those take instructions
        return _whole_constant(number, type_)
    return _new_constant(number, type_)


def _new_constant(number: float | Sequence[float], type_: Type | None) -> Value:
    if isinstance(number, Sequence):
        lanes = [constant(entry, type_ and type_.element) for entry in number]
        if len(lanes) == 1:
            return lanes[0]
        return Value(lanes[0].type.times(len(lanes)), f"<{', '.join(map(str, lanes))}>")
    type_ = type_ or (F32 if isinstance(number, float) else I64)
    if type_.is_half:
        return constant(number, F32.times(type_.lanes)).to(type_)
    if type_.lanes > 1:
        return Value(type_, f"splat ({constant(number, type_.element)})")
    if not type_.is_float:
        return Value(type_, str(int(number) & 1 if type_ == BOOL else int(number)))
    with np.errstate(over="ignore"):
        rounded = float(np.float32(number)) if type_ == F32 else number
    return Value(type_, f"0x{struct.pack('>d', rounded).hex()}")


_whole_constant: Callable[..., Value] = lru_cache(4096)(_new_constant)
"""Offsets and numbers of lanes come again and again."""


def as_value(number: Value | float) -> Value:
    return number if isinstance(number, Value) else constant(number)


def _unify(*operands: Value | float) -> list[Value]:
    types = [operand.type for operand in operands if isinstance(operand, Value)]
    widest = types[0] if types else as_value(operands[0]).type
    if types.count(widest) < len(types):
        widest = max(types, key=lambda t: t.lanes)
        if any(t.element != widest.element for t in types):
            raise TypeError(f"operands differ in type: {types}")
    return [
        operand.splat(widest.lanes) if isinstance(operand, Value) else constant(operand, widest)
        for operand in operands
    ]


def fma(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """`a * b + c`, rounded once wherever the processor can."""
    first, *others = _unify(a, b, c)
    return first.apply("fmuladd", *others)


def sum_of_products(pairs: Iterable[tuple[Value, Value]], total: Value | None = None) -> Value:
    """`total + Σ a * b`, by one `fma` after the other."""
    for a, b in pairs:
        total = a * b if total is None else fma(a, b, total)
    assert total is not None
    return total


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


_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's
_HALF_INFINITY = 0x7C00


def _from_half(half: Value) -> Value:
    if half.type.kind == "float" and half.type.lanes >= 8 and current().target.widens_float16:
        native, wide = half.bits_as(LLVM_F16), F32.times(half.type.lanes)
        return compute(wide, f"fpext {native} to {wide}")
    bits = half.bits_as(U16).to(U32)
    if half.type.kind == "bfloat":
        return (bits << 16).bits_as(F32)
    size = bits & 0x7FFF
    normal = (size << 13) + select(size >= _HALF_INFINITY, constant(2 * _REBIAS, U32), _REBIAS)
    subnormal = (size.to(F32) * 2.0**-24).bits_as(U32)
    return (select(size < 0x400, subnormal, normal) | (bits & 0x8000) << 16).bits_as(F32)


def _to_bfloat16_natively(x: Value) -> Value:
    """Convert with AVX-512 BF16, which treats denormals as zero."""
    result = LLVM_BF16.times(x.type.lanes)
    if x.type.lanes != 32:  # LLVM would not choose the instruction for two vectors itself
        return compute(result, f"fptrunc {x} to {result}")
    high, low = (
        compute(F32.times(16), f"shufflevector {x}, {x}, {constant(range(at, at + 16), I32)}")
        for at in (16, 0)
    )
    return intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", result, high, low)


def _to_half(x: Value, type_: Type) -> Value:
    def round_off(bits: Value, count: int) -> Value:
        almost_half = (1 << count - 1) - 1
        return (bits + almost_half + (bits >> count & 1)) >> count

    if type_.kind == "bfloat" and type_.lanes > 1 and "avx512bf16" in current().target.features:
        return _to_bfloat16_natively(x).bits_as(type_)
    bits, size = x.bits_as(U32), abs(x)
    if type_.kind == "bfloat":
        rounded = round_off(bits, 16)
    else:
        normal = minimum(round_off(size.bits_as(U32) - _REBIAS, 13), _HALF_INFINITY)
        subnormal = (size + 0.5).bits_as(U32) & 0x7FF  # its last bit is float16's least step
        rounded = select(size < 2.0**-14, subnormal, normal) | bits >> 16 & 0x8000
    return select(x.is_nan(), 0x7FFF, rounded).to(U16).bits_as(type_)
