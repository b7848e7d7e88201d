"""Steps: a kernel, its arguments and a count of work items that may run in any order."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, wraps
from typing import Any, NamedTuple

from weldnn.core.activation import Activation
from weldnn.core.dtype import DType
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import pinned, typical, upper_bound
from weldnn.core.sizes.trace import Estimate, Size
from weldnn.jit import F32, F64, I64, Index, Kernel, Type, Value, View, select
from weldnn.jit.compiler import Source
from weldnn.jit.system import flushing_denormals
from weldnn.runtime.regions import Buffer, Region

SCRATCH_SLOT = -1
_SHARING_COST = 4000
"""Cycles of work below which handing it to another thread is a loss."""
_MAX_CLAIMS = 2**30


@dataclass(slots=True)
class Step:
    source: Source
    words: list[int] = field(default_factory=list)
    """The run-time arguments. A region takes a slot, a byte offset, its shape and its strides."""
    buffers: list[tuple[int, Buffer]] = field(default_factory=list)
    """The words that wait for a buffer's slot."""
    items: int = 1
    grain: int = 1
    """Threads take items in multiples of this."""
    bands: Sequence[Sequence[Step]] = ()
    rounds: int = 1
    subroutines: list[tuple[int, Step]] = field(default_factory=list)
    """The words that wait for the address of another step's record."""
    flushes: bool = False

    def over(self, items: int, *, cycles: float = _SHARING_COST) -> Step:
        """Set the number of work items, and about how long each takes."""
        self.items = items
        worth_sharing = int(_SHARING_COST / max(typical(cycles), 1))
        self.grain = max(worth_sharing, ceil_div(upper_bound(items, 4), _MAX_CLAIMS), 1)
        return self

    def flushing_denormals(self) -> Step:
        """Let its kernels take denormals for zero, since some processors are slow on them."""
        self.flushes = not self.bands
        for band in self.bands:
            for step in band:
                step.flushing_denormals()
        return self

    def leaves(self) -> Iterator[Step]:
        """This step, those that it calls, and those fused into it."""
        yield self
        for _, subroutine in self.subroutines:
            yield from subroutine.leaves()
        for band in self.bands:
            for step in band:
                yield from step.leaves()

    def moments(self) -> Iterator[Iterable[Step]]:
        """The leaves in groups, which a thread runs one after the other.

        A fused step inside this one stays whole, since its rounds come back to its start.
        """
        yield [self] if self.bands else self.leaves()
        for band in self.bands:
            for step in band:
                yield step.leaves()


def kernel(emit: Callable[..., None]) -> Callable[..., Step]:
    """Turn a loop nest into a function that makes steps.

    Positional arguments reach the kernel when it runs: a region as a `View`, an int as an int64,
    a float as a float32, a step as a `Subroutine`, and tuples of these. Only their form is
    compiled in: None or not, a tuple's length, a region's rank and type, and whether its last axis
    has stride 1. Activations and keyword arguments are compiled in whole. Equal forms and keywords
    share one piece of code.
    """

    @wraps(emit)
    def make_step(*arguments: Any, **constants: Hashable) -> Step:
        step = Step(Source(_entry))
        form = _encode(arguments, step)
        known = (("emit", emit), ("form", form), ("constants", pinned(tuple(constants.items()))))
        step.source = Source(_entry, known)
        return step

    return make_step


def fuse(bands: Sequence[Sequence[Step]], rounds: int = 1) -> Step:
    """One step whose work item runs a band's steps in order, on one thread.

    They can thus pass data through scratch regions, which stay in that thread's cache. With
    `rounds`, each band is so many work items, and each runs its equal share of every step.
    """
    assert all(step.items % rounds == 0 for band in bands for step in band)
    return Step(Source(_run_bands), bands=bands, rounds=rounds).over(len(bands) * rounds)


class _RegionForm(NamedTuple):
    rank: int
    dtype: DType
    adjacent: bool


_region_form = cache(_RegionForm)


def _encode(values: Sequence[Any], step: Step) -> Hashable:
    """Append the words of some arguments, and return their form. Planning spends much time here."""
    forms: list[Hashable] = []
    words, buffers = step.words, step.buffers
    for value in values:
        if type(value) is int or type(value) is Size:
            words.append(value)  # type: ignore[arg-type]
            forms.append("int")
        elif type(value) is Region:
            shape, strides, dtype = value.shape, value.strides, value.dtype
            buffers.append((len(words), value.buffer))
            words += (0, value.offset * dtype.itemsize, *shape, *strides)
            forms.append(_region_form(len(shape), dtype, strides[-1:] == (1,)))
        elif value is None or type(value) is Activation:
            forms.append(value)
        elif isinstance(value, (tuple, list)):
            forms.append(_encode(value, step))
        elif type(value) is Step:
            step.subroutines.append((len(words), value))
            words.append(0)
            forms.append("step")
        elif isinstance(value, float | Estimate):
            words += struct.unpack("q", struct.pack("d", value))
            forms.append("float")
        else:
            words.append(operator.index(value))
            forms.append("int")
    return type(values) if hasattr(values, "_fields") else None, tuple(forms)


def _entry(
    k: Kernel,
    arguments: Value,
    bases: Value,
    begin: Value,
    end: Value,
    scratch: Value,
    *,
    emit: Callable[..., None],
    form: Hashable,
    constants: tuple[tuple[str, Hashable], ...],
) -> None:
    """The one signature that all kernels have."""
    cursor = View.at(arguments, I64)

    def word() -> Value:
        nonlocal cursor
        value, cursor = cursor.scalar(), cursor.shifted(1)
        return value

    def decode(form: Any) -> Any:
        if isinstance(form, _RegionForm):
            slot, offset = word(), word()
            base = select(slot.equals(SCRATCH_SLOT), scratch, View.at(bases, I64)[slot].scalar())
            shape, strides = ([word() for _ in range(form.rank)] for _ in range(2))
            known: tuple[Index, ...] = (*strides[:-1], 1) if form.adjacent else tuple(strides)
            start = View.at(base + offset, Type.of(form.dtype))
            return replace(start, shape=tuple(shape), strides=known)
        if isinstance(form, tuple):
            named, entries = form[0], [decode(entry) for entry in form[1]]
            return named(*entries) if named else tuple(entries)
        if form == "step":
            return Subroutine(k, View.at(word(), I64), bases, scratch)
        if form == "float":
            return word().bits_as(F64).to(F32)
        return word() if form == "int" else form

    k.begin, k.end = begin, end
    emit(k, *decode(form), **dict(constants))


class Record(NamedTuple):
    """The position of each field in a step's record, which is what native code reads."""

    code: int = 0
    arguments: int = 1
    items: int = 2
    grain: int = 3
    flushes: int = 4
    """The caller sees to that: LLVM spills registers in a function that sets the float state."""


RECORD = Record()


class Subroutine(NamedTuple):
    """Another step, as a kernel sees it. A rare path goes there, and is compiled only once."""

    k: Kernel
    record: View
    bases: Value
    scratch: Value

    def run(self, begin: Index, end: Index) -> None:
        """Run these of its work items on this thread."""
        code, arguments = (self.record[field].scalar() for field in RECORD[:2])
        self.k.call(code, arguments, self.bases, begin, end, self.scratch)


def _run_bands(
    k: Kernel, arguments: Value, bases: Value, begin: Value, end: Value, scratch: Value
) -> None:
    """The arguments are the count of bands, then the addresses that bound their records."""
    words = View.at(arguments, I64)
    for round_, band in k.grid((0, words[0].scalar()), begin, end):
        for address in k.loop(words[band + 1].scalar(), words[band + 2].scalar(), 8 * len(RECORD)):
            record = View.at(address, I64)
            share = record[RECORD.items].scalar()
            with k.when(share > 0), flushing_denormals(k, record[RECORD.flushes].scalar() > 0):
                Subroutine(k, record, bases, scratch).run(round_ * share, (round_ + 1) * share)
