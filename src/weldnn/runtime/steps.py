"""Steps: a kernel, its arguments and a count of work items that may run in any order."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, wraps
from typing import Any, NamedTuple

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array
from weldnn.core.dtype import DType
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.size import Estimate, Size
from weldnn.core.sizes.symbolic import known, pinned, typical
from weldnn.core.sizes.trace import SizeTrace
from weldnn.jit import F32, F64, I64, Index, Kernel, Type, Value, View, select
from weldnn.jit.code import Source
from weldnn.jit.system import flushing_denormals
from weldnn.runtime.regions import Buffer, Region
from weldnn.runtime.words import RECORD, SCRATCH, Table

_SHARING_COST = 4000
"""Cycles of work below which handing it to another thread is a loss."""
_MAX_CLAIMS = 2**30
RESUMES = "resumes"
"""As a kernel's argument: whether this thread's last call, in this step, ended where this one
begins. If so, scratch is as that call left it. The lowest bit of scratch's address says so."""


@dataclass(slots=True)
class Step:
    source: Source
    words: list[int] = field(default_factory=list)
    """The run-time arguments. A region takes a `base`, a byte offset, its shape and its strides."""
    buffers: list[tuple[int, Buffer]] = field(default_factory=list)
    """The words that wait for a buffer's base."""
    items: int = 1
    grain: int = 1
    """Threads take items in multiples of this."""
    bands: Sequence[Sequence[Step]] = ()
    rounds: int = 1
    subroutines: list[tuple[int, Step]] = field(default_factory=list)
    """The words that wait for the position of another step's record."""
    flushes: bool = False
    interlude: tuple[Callable[[Array], None], Region] | None = None
    loop: tuple[SizeTrace, int] | None = None
    """Of a loop's body: the arithmetic that gives its arguments, and the count of turns."""

    def over(self, items: int, *, cycles: float = _SHARING_COST) -> Step:
        """Set the number of work items, and about how long each takes."""
        self.items = items
        worth_sharing = int(_SHARING_COST / max(typical(cycles), 1))
        self.grain = max(worth_sharing, ceil_div(typical(items), _MAX_CLAIMS), 1)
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
        compiled = (("emit", emit), ("form", form), ("constants", pinned(tuple(constants.items()))))
        step.source = Source(_entry, compiled)
        return step

    return make_step


def fuse(bands: Sequence[Sequence[Step]], rounds: int = 1) -> Step:
    """One step whose work item runs a band's steps in order, on one thread.

    They can thus pass data through scratch regions, which stay in that thread's cache. With
    `rounds`, each band is so many work items, and each runs its equal share of every step.
    """
    assert all(step.items % rounds == 0 for band in bands for step in band)
    return Step(Source(_run_bands), bands=bands, rounds=rounds).over(len(bands) * rounds)


def only_if(flag: int, steps: Sequence[Step]) -> list[Step]:
    """The steps, with no work items at the sizes for which `flag` is 0 and not 1."""
    return [replace(step, items=flag * step.items) for step in steps]


def interlude(function: Callable[[Array], None], tensor: Region) -> Step:
    """A step at which the run pauses, and Python calls `function` on a dense temporary."""
    step = Step(Source(_run_bands), items=0, interlude=(function, tensor))
    _encode([tensor], step)  # which keeps the tensor's place in the arena
    return step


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
            forms.append(_region_form(len(shape), dtype, bool(shape) and known(strides[-1]) == 1))
        elif value is None or value is RESUMES or type(value) is Activation:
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
    tables: Value,
    begin: Value,
    end: Value,
    scratch: Value,
    *,
    emit: Callable[..., None],
    form: Hashable,
    constants: tuple[tuple[str, Hashable], ...],
) -> None:
    """The one signature that all kernels have."""
    first = cursor = View.at(arguments, I64)
    resumes, scratch = (scratch & 1).equals(1), scratch & ~1

    def word() -> Value:
        nonlocal cursor
        value, cursor = cursor.scalar(), cursor.shifted(1)
        return value

    def decode(form: Any) -> Any:
        if isinstance(form, _RegionForm):
            named, offset = word(), word()
            address = _look_up(tables, named % len(Table), named // len(Table))
            address = select(named.equals(SCRATCH), scratch, address)  # each thread has its own
            shape, strides = ([word() for _ in range(form.rank)] for _ in range(2))
            steps: tuple[Index, ...] = (*strides[:-1], 1) if form.adjacent else tuple(strides)
            start = View.at(address + offset, Type.of(form.dtype))
            return replace(start, shape=tuple(shape), strides=steps)
        if isinstance(form, tuple):
            kind, entries = form[0], [decode(entry) for entry in form[1]]
            return kind(*entries) if kind else tuple(entries)
        if form == "step":
            return Subroutine(k, first[word() :], tables, scratch)
        if form == RESUMES:
            return resumes
        if form == "float":
            return word().bits_as(F64).to(F32)
        return word() if form == "int" else form

    k.begin, k.end = begin, end
    emit(k, *decode(form), **dict(constants))


def _look_up(tables: Value, table: Index, number: Index) -> Value:
    return View.at(tables, I64)[table].follow(I64)[number].scalar()


class Subroutine(NamedTuple):
    """Another step, as a kernel sees it. A rare path goes there, and is compiled only once."""

    k: Kernel
    record: View
    tables: Value
    scratch: Value

    def run(self, begin: Index, end: Index) -> None:
        """Run these of its work items on this thread."""
        code = _look_up(self.tables, Table.CODE, self.record[RECORD.kernel].scalar())
        arguments = self.record[self.record[RECORD.arguments].scalar()]
        self.k.call(code, arguments.address, self.tables, begin, end, self.scratch)

    def run_in_its_float_state(self, begin: Index, end: Value) -> None:
        flushes = self.record[RECORD.flushes].scalar() > 0
        with self.k.when(end > begin), flushing_denormals(self.k, flushes):
            self.run(begin, end)


def _run_bands(
    k: Kernel, arguments: Value, tables: Value, begin: Value, end: Value, scratch: Value
) -> None:
    """The arguments are the count of bands, then the positions that bound their records."""
    words = View.at(arguments, I64)
    for round_, band in k.grid((0, words[0].scalar()), begin, end):
        first, last = (words[words[band + i].scalar()].address for i in (1, 2))
        for address in k.loop(first, last, 8 * len(RECORD)):
            step = Subroutine(k, View.at(address, I64), tables, scratch & ~1)
            share = step.record[RECORD.items].scalar()
            step.run_in_its_float_state(round_ * share, (round_ + 1) * share)
