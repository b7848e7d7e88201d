"""Operations on symbolic sizes that keep a plan valid for many sizes. All also take plain ints."""

from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, TypeVar

from weldnn.core.sizes.trace import Estimate, Opcode, Size, probes_of, settled, value_of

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


def of_class(size: Any) -> int:
    """The representative of a size's class, for choices that change a result's bits."""
    return size.probes.middle if is_open(size) and size > 1 else int(size)


def typical(number: _Number) -> _Number:
    """For choices that change no bits: the middle of a size's class, or an exact plan's value."""
    size: Any = settled(number)
    if type(size) is Estimate:
        return size.value if size.sources[0].trace.is_exact else size.middle  # type: ignore[return-value]
    if type(size) is Size:
        return size.value if size.trace.is_exact else max(size.probes.middle, 1)
    return number


def may_vary(size: Any) -> bool:
    """Whether the plan is meant to serve other values of `size`. If not, `value_of` is safe."""
    return is_open(size) and not size.trace.is_exact


def upper_bound(size: Any, slack: float = 1.0) -> int:
    """A guarded bound on `size` in its class. Add `slack` if it may shrink as symbols grow."""
    if not may_vary(size):
        return value_of(size)
    bound = int(max(size.value, *size.probes) * slack)
    size.trace.guard(Opcode.IS_NO_LESS, bound, size)
    return bound


def at_most(a: int, b: int) -> int:
    """`min(a, b)`, computed at run time if the smaller one changes within the class."""
    return min(a, b) if type(a) is type(b) is int else _extreme(Opcode.MINIMUM, min, a, b)


def at_least(a: int, b: int) -> int:
    return max(a, b) if type(a) is type(b) is int else _extreme(Opcode.MAXIMUM, max, a, b)


def _extreme(code: Opcode, choose: Any, a: Any, b: Any) -> Any:
    a, b = settled(a), settled(b)
    if a is b or not is_open([a, b]):
        return choose(a, b)
    trace, pairs = (a if is_open(a) else b).trace, [*zip(probes_of(a), probes_of(b), strict=True)]
    is_clear = all(p < q for p, q in pairs) or all(p > q for p, q in pairs)
    return choose(a, b) if is_clear and trace.finds_constants else trace.compute(code, a, b)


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
    def as_slice(self) -> slice:
        """The equivalent slice. A single index gets step 1, since its own step could overflow."""
        if not is_open(self.length) and self.length <= 1:
            return slice(self.start, self.start + 1, 1) if self.length else slice(0, 0, 1)
        stop = self.start + (self.length - 1) * self.step + (1 if self.step > 0 else -1)
        return slice(self.start, stop if self.step > 0 or stop >= 0 else None, self.step)
