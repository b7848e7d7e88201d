"""Operations on symbolic sizes that keep a plan valid for many sizes. All also take plain ints."""

import math
import operator
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, TypeVar

from weldnn.core.sizes.size import (
    Estimate,
    Opcode,
    Size,
    bounds_of,
    computed,
    in_loop,
    probes_of,
    settled,
)
from weldnn.core.sizes.trace import GuardInLoop

_Number = TypeVar("_Number", int, float)


def is_open(thing: Any) -> bool:
    """Whether `thing` is, or contains, a symbolic size that may differ from run to run."""
    if isinstance(thing, tuple | list):
        return any(type(part) is not int and is_open(part) for part in thing)
    if is_dataclass(thing):
        return is_open([getattr(thing, field.name) for field in fields(thing)])
    return type(thing) is Estimate or (type(thing) is Size and settled(thing) is thing)


def pinned(thing: Any) -> Any:
    """`thing` with plain numbers for its symbolic sizes. The plan then serves only those values."""
    if type(thing) in {Size, Estimate}:
        return int(thing) if type(thing) is Size else float(thing)
    if isinstance(thing, tuple):
        return getattr(type(thing), "_make", tuple)(map(pinned, thing))
    return thing


def of_class(size: Any, least: int = 0) -> int:
    """The representative of a size's class, for choices that change a result's bits."""
    return max(size.probes.middle, least) if is_open(size) else int(size)


def typical(number: _Number) -> _Number:
    """For a choice that changes no bits, such as how to cut work."""
    size: Any = settled(number)
    if type(size) is Estimate:
        return size.middle  # type: ignore[return-value]
    return max(size.probes.middle, 1) if type(size) is Size else size


def magnitude(size: Any) -> int:
    """For ordering strides. Each open factor counts as at least 2, whatever it is at the probes."""
    if type(size := settled(size)) is not Size:
        return abs(int(size))
    if size.factors:
        return abs(size.scale) * math.prod(map(magnitude, size.factors))
    return max(abs(size.probes.high), 2)


def largest(size: Any) -> int:
    """The most that it can be at any sizes. Use it for a count that `at_most` has limited."""
    return bounds_of(settled(size))[1]


def varies_widely(size: Any) -> bool:
    """Whether a choice that suits its typical value may be far off for others in its class."""
    return bool(largest(size) > 4 * typical(size))


def common_factor(*sizes: Any) -> int:
    """A number that divides all of these at any sizes, as far as their forms show."""
    return math.gcd(*map(_factor_of, sizes))


def _factor_of(size: Any) -> int:
    if type(size := settled(size)) is not Size:
        return int(size)
    if size.base is not None:
        return common_factor(size.base, size.offset)
    if size.factors:
        return size.scale * math.prod(map(_factor_of, size.factors))
    return common_factor(*size.terms) or 1


def known(size: Any) -> int | None:
    """None if it is open. Use it to take a shortcut, such as for a size of 1, without a guard."""
    return None if type(size := settled(size)) is Size else size


def always_equal(a: Any, b: Any) -> bool:
    """`==` for a shortcut, which is not worth a guard where the two are equal only by chance."""
    a, b = settled(a), settled(b)
    if a is b or type(a) is type(b) is int:
        return bool(a is b or a == b)
    return not (in_loop(a) or in_loop(b)) and probes_of(a) == probes_of(b) and bool(a == b)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """`==` for a shortcut, with guards only if all else is equal. No open size counts as 1."""
    numbers = zip(map(known, a), map(known, b), strict=False)
    differs = any(x != y and (1 in {x, y} or None not in {x, y}) for x, y in numbers)
    return len(a) == len(b) and not differs and all(map(operator.eq, a, b))


def ceiling(size: Any) -> Any:
    """A bound on a count in every turn of a loop. It may depend on the plan's own sizes."""
    if not in_loop(size):
        return size
    match size.origin:
        case Opcode.MINIMUM, a, b:
            fixed = [part for part in (a, b) if not in_loop(part)]
            return fixed[0] if fixed else at_most(ceiling(a), ceiling(b))
        case Opcode.MAXIMUM, a, b:
            return at_least(ceiling(a), ceiling(b))
        case Opcode.ADD, a, b:
            return ceiling(a) + ceiling(b)
        case Opcode.SUBTRACT, a, b if bounds_of(b)[0] >= 0:
            return ceiling(a)
        case Opcode.MULTIPLY, a, b if min(bounds_of(a)[0], bounds_of(b)[0]) >= 0:
            return ceiling(a) * ceiling(b)
        case Opcode.DIVIDE, a, b if not in_loop(b):
            return ceiling(a) // b
    raise GuardInLoop("a buffer's size has no bound")


def at_most(a: int, b: int) -> int:
    """`min(a, b)`, computed at run time if the smaller one changes within the class."""
    return min(a, b) if type(a) is type(b) is int else _extreme(Opcode.MINIMUM, min, a, b)


def at_least(a: int, b: int) -> int:
    return max(a, b) if type(a) is type(b) is int else _extreme(Opcode.MAXIMUM, max, a, b)


def is_positive(size: int) -> int:
    """1 or 0, without a guard. A step whose items are multiplied by 0 does nothing."""
    return at_least(at_most(size, 1), 0)


def _extreme(code: Opcode, choose: Any, a: Any, b: Any) -> Any:
    a, b = settled(a), settled(b)
    (least, most), (other_least, other_most) = bounds_of(a), bounds_of(b)
    if a is b or most <= other_least or other_most <= least:
        is_first_less = a is b or most <= other_least
        return a if is_first_less == (code is Opcode.MINIMUM) else b
    trace, pairs = (a if is_open(a) else b).trace, [*zip(probes_of(a), probes_of(b), strict=True)]
    is_clear = all(p < q for p, q in pairs) or all(p > q for p, q in pairs)
    return choose(a, b) if is_clear and trace.finds_constants else computed(code, a, b)


class Span(NamedTuple):
    """A `range` whose bounds may be open."""

    start: int
    length: int
    step: int = 1

    @staticmethod
    def of(size: int, part: slice) -> "Span":
        """The indices that the slice `part` selects from an axis of this `size`."""
        start, stop, step = part.start, part.stop, 1 if part.step is None else int(part.step)
        if Size not in map(type, (size, start, stop)):
            cells = range(size)[part]
            return Span(cells.start, len(cells), cells.step)
        first, last = (0, size) if step > 0 else (-1, size - 1)

        def clamped(index: int | None, absent: int) -> int:
            if index is None:
                return absent
            if index < 0:
                return first if index < -(2**40) else at_least(index + size, first)
            return at_most(index, last)

        ends = (first, last) if step > 0 else (last, first)
        start, stop = clamped(start, ends[0]), clamped(stop, ends[1])
        distance = stop - start if step > 0 else start - stop
        return Span(start, at_least((distance + abs(step) - 1) // abs(step), 0), step)

    @property
    def stop(self) -> int:
        return self.start + self.length * self.step

    @property
    def as_slice(self) -> slice:
        """The equivalent slice. A single index gets step 1, since its own step could overflow."""
        if not is_open(self.length) and self.length <= 1:
            return slice(self.start, self.start + 1, 1) if self.length else slice(0, 0, 1)
        stop = self.start + (self.length - 1) * self.step + (1 if self.step > 0 else -1)
        return slice(self.start, stop if self.step > 0 or stop >= 0 else None, self.step)
