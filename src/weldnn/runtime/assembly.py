"""Makes a plan from steps: gives each buffer a place, and encodes the steps as words."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.integers import round_up
from weldnn.core.sizes.size import Size, value_of
from weldnn.core.sizes.symbolic import is_open, pinned
from weldnn.core.sizes.trace import SizeTrace
from weldnn.jit.code import Source
from weldnn.runtime.arena import plan_arena
from weldnn.runtime.plan import (
    FORWARD,
    PREPARE,
    Entry,
    OpenSize,
    Pause,
    Phase,
    Plan,
    Preparation,
    Role,
    Slot,
)
from weldnn.runtime.regions import Buffer, Region, Storage
from weldnn.runtime.store import Derived, Named
from weldnn.runtime.words import (
    ARENA,
    FAULTS,
    FIRST_SLOT,
    HEADER,
    PHASE,
    RECORD,
    SCRATCH,
    Table,
    base,
)

if TYPE_CHECKING:  # it needs the kernel language, which a saved plan does not
    from weldnn.runtime.steps import Step

_PAGE = 4096
_Places = dict[Buffer, tuple[int, int]]
"""For each buffer, the word that names a base address, and a byte offset from that."""


class Port(NamedTuple):
    """A slot as planning knows it: with the region that steps use. See `Slot`."""

    region: Region
    name: str = ""
    role: Role = Role.ACTIVATION
    is_output: bool = False
    position: int = 0


class Draft(NamedTuple):
    """A phase's steps and slots."""

    steps: Sequence[Step]
    ports: Sequence[Port]


class Assembly(NamedTuple):
    """A plan, with what it refers to by number and cannot hold."""

    plan: Plan
    constants: Sequence[Array | Named]
    interludes: Sequence[Callable[[Array], None]] = ()
    derived: Sequence[Derived] = ()
    """Entries of a store that later plans can share for as long as this one lives."""


def assemble(
    drafts: Mapping[str, Draft],
    preparations: Sequence[tuple[str | None, Sequence[Step]]] = (),
    *,
    faults: Mapping[str, Region] | None = None,
    entries: Sequence[Entry] = (),
    trace: SizeTrace | None = None,
) -> Assembly:
    """`preparations` are the parts of the prepare phase, each with its recipe.

    That phase takes those of the forward phase's slots that it reads.
    """
    preparing, faults = [step for _, steps in preparations for step in steps], faults or {}
    running = [step for draft in drafts.values() for step in draft.steps]
    lasting, temporary = buffers_of(running), buffers_of(preparing)
    constants = [b for b in lasting | temporary if b.storage is Storage.CONSTANT]
    prepared = [b for b in temporary if b.storage is Storage.TEMPORARY and b in lasting]
    places: _Places = {
        **{b: (base(Table.CONSTANTS, number), 0) for number, b in enumerate(constants)},
        **{b: (base(Table.PREPARED, number), 0) for number, b in enumerate(prepared)},
        **{r.buffer: (FAULTS, 16 * number) for number, r in enumerate(faults.values())},
    }
    weights = [port for port in drafts[FORWARD].ports if port.region.buffer in temporary]
    groups = [(drafts, running), ({PREPARE: Draft(preparing, weights)}, preparing)]
    encoder, phases = _Encoder(len(drafts) + 1), {}
    for group, steps in groups:
        own, memory = _lay_out(steps, places)
        for name, draft in group.items():
            phases[name] = encoder.add_phase(draft, places | own, *memory)
    plan = Plan(
        encoder.finish(trace, len(faults)),
        tuple(encoder.kernels),
        phases,
        tuple(_described(preparations, constants, [w.region.buffer for w in weights], prepared)),
        sum(buffer in lasting for buffer in constants),
        trace.symbols if trace else 0,
        tuple(faults),
        tuple(entries),
    )
    arrays: list[Any] = [buffer.array for buffer in constants]
    return Assembly(plan, arrays, encoder.interludes)


def buffers_of(steps: Iterable[Step]) -> dict[Buffer, None]:
    """All that these steps read or write, in the order of first use."""
    return {buffer: None for step in steps for leaf in step.leaves() for _, buffer in leaf.buffers}


def _lay_out(steps: Sequence[Step], placed: _Places) -> tuple[_Places, tuple[int, int]]:
    """The places of the other temporaries and of the scratch, and the bytes that each kind takes.

    Threads run a step's parts at different times, so only scratch is shared among those.
    """
    moments = [(time, parts) for time, step in enumerate(steps) for parts in step.moments()]
    uses = [
        (time, moment, buffer)
        for moment, (time, parts) in enumerate(moments)
        for leaf in parts
        for _, buffer in leaf.buffers
        if buffer not in placed
    ]
    arena, arena_bytes = plan_arena((t, b) for t, _, b in uses if b.storage is Storage.TEMPORARY)
    scratch, scratch_bytes = plan_arena((m, b) for _, m, b in uses if b.storage is Storage.SCRATCH)
    places = {buffer: (ARENA, offset) for buffer, offset in arena.items()}
    places |= {buffer: (SCRATCH, offset) for buffer, offset in scratch.items()}
    return places, (round_up(arena_bytes, _PAGE), round_up(scratch_bytes, _PAGE))


def _described(
    preparations: Sequence[tuple[str | None, Sequence[Step]]], *tables: Sequence[Buffer]
) -> Iterable[Preparation]:
    """`tables` are the constants, the prepare phase's slots, and the prepared buffers."""
    constants, slots, prepared = ({b: n for n, b in enumerate(table)} for table in tables)
    first = 0
    for recipe, steps in preparations:
        used, own = buffers_of(steps), range(first, first + len(steps))
        if results := {prepared[buffer]: buffer.nbytes for buffer in used if buffer in prepared}:
            read = (tuple(table[b] for b in used if b in table) for table in (constants, slots))
            yield Preparation(recipe, own, next(read), next(read), results)
        first = own.stop


class _Encoder:
    """Writes the words that `entry.py` describes. One refers to another by their distance."""

    def __init__(self, phases: int) -> None:
        self.kernels: dict[Source, int] = {}
        self.interludes: list[Callable[[Array], None]] = []
        self._words: list[Any] = [0] * (len(HEADER) + phases * len(PHASE))
        self._phases = 0
        self._places: _Places = {}
        self._used: set[int] = set()
        """The numbers of the present phase's kernels."""

    def add_phase(self, draft: Draft, places: _Places, arena: int, scratch: int) -> Phase:
        (steps, ports), number = draft, self._phases
        slots = {p.region.buffer: (base(Table.CALL, i), 0) for i, p in enumerate(ports, FIRST_SLOT)}
        self._places, self._phases, self._used = places | slots, number + 1, set()
        at = len(HEADER) + number * len(PHASE)
        self._words[at : at + len(PHASE)] = self._add_records(steps, rounds=1), len(steps)
        pauses = {}
        for done, step in enumerate(steps, 1):
            if step.interlude:
                function, tensor = step.interlude
                offset = places[tensor.buffer][1]
                pauses[done] = Pause(
                    len(self.interludes), _number(offset), pinned(tensor.shape), tensor.dtype
                )
                self.interludes.append(function)
        memory, kernels = (_number(arena), _number(scratch)), tuple(sorted(self._used))
        return Phase(number, len(steps), tuple(map(_slot, ports)), *memory, pauses, kernels)

    def finish(self, trace: SizeTrace | None, faults: int) -> bytes:
        """Call it last, since all that computes with a size may add a guard to the trace."""
        self._close(0, trace, faults)
        return np.array([*map(value_of, self._words)], np.int64).tobytes()

    def _close(self, first: int, trace: SizeTrace | None, faults: int = 0) -> None:
        """End the words from `first` on with the arithmetic of `trace`, and fill their header."""
        words, patches = self._words, list[int]()
        for position, word in enumerate(words[first:] if trace else ()):
            if type(word) is Size and word.trace is trace and not word.is_pinned:
                patches += position, word.row
                words[first + position] = word.value
        rows = trace.rows if trace else []
        words[first : first + len(HEADER)] = (
            len(words) - first,
            len(rows),
            len(patches) // 2,
            faults,
        )
        words += (*chain.from_iterable(rows), *patches)

    def _add_loop(self, body: Step, trace: SizeTrace, turns: int) -> int:
        first = len(self._words)
        self._words += (*[0] * len(HEADER), turns)
        self._add_records([body], rounds=1)
        self._close(first, trace)
        return first

    def _add_records(self, steps: Sequence[Step], rounds: int) -> int:
        first = len(self._words)
        for step in steps:
            kernel = self.kernels.setdefault(step.source, len(self.kernels))
            self._used.add(kernel)
            flags = int(step.flushes), int(bool(step.interlude))
            self._words += (kernel, 0, step.items // rounds, step.grain, *flags)
        for record, step in zip(range(first, len(self._words), len(RECORD)), steps, strict=True):
            arguments = self._add_bands(step) if step.bands else self._add_arguments(step)
            self._words[record + RECORD.arguments] = arguments - record
        return first

    def _add_arguments(self, step: Step) -> int:
        first = len(self._words)
        self._words += step.words
        for position, buffer in step.buffers:
            self._words[first + position], offset = self._places[buffer]
            self._words[first + position + 1] += offset
        for position, subroutine in step.subroutines:
            if subroutine.loop:
                start = self._add_loop(subroutine, *subroutine.loop)
                assert 8 * sum(self._words[start : start + 2]) <= step.buffers[0][1].nbytes
            else:
                start = self._add_records([subroutine], rounds=1)
            self._words[first + position] = start - first
        return first

    def _add_bands(self, step: Step) -> int:
        bounds = [self._add_records([part for band in step.bands for part in band], step.rounds)]
        for band in step.bands:
            bounds.append(bounds[-1] + len(band) * len(RECORD))
        first = len(self._words)
        self._words += (len(step.bands), *(bound - first for bound in bounds))
        return first


def _slot(port: Port) -> Slot:
    region, name, role, is_output, position = port
    shape, strides = (tuple(map(_number, sizes)) for sizes in (region.shape, region.strides))
    return Slot(name, role, is_output, position, region.dtype, shape, strides)


def _number(size: Any) -> int | OpenSize:
    return OpenSize(size.row) if is_open(size) else int(size)
