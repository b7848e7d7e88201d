"""A program: a plan that has been given code and memory, and that Python can call."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from operator import attrgetter
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.dtype import UINT8
from weldnn.core.errors import ArgumentError
from weldnn.core.integers import round_up
from weldnn.core.target import CACHE_LINE
from weldnn.jit.compiler import stored_form
from weldnn.runtime.assembly import Assembly, Draft, Port, assemble
from weldnn.runtime.loading import load_kernels, native_entry
from weldnn.runtime.memory import Recycler, Slabs, address_of, array_at, shared_recycler
from weldnn.runtime.openmp import borrowed_team
from weldnn.runtime.plan import FORWARD, PREPARE, OpenSize, Phase, Plan, Preparation
from weldnn.runtime.pool import Team, pool
from weldnn.runtime.regions import Region
from weldnn.runtime.stopping import stop_if_requested, stop_request
from weldnn.runtime.store import Derived, Named, Store, allocations
from weldnn.runtime.words import BAD_DATA, CALL, DONE, HEADER, PHASE, RECORD

if TYPE_CHECKING:  # it needs the kernel language, which a saved plan does not
    from weldnn.runtime.steps import Step

# Nanoseconds after which Python gets a turn between two steps, to notice Ctrl-C or a request to
# stop. Each turn may have to wait for the GIL, so only runs that can be stopped take many.
_TIME_SLICE, _STOPPABLE_TIME_SLICE = 250_000_000, 20_000_000
_SMALL_WORKSPACE = 2**14  # bytes
_BRIEF_RUN = 200e-6  # seconds
_BYTES_PER_ENTRY = 1024  # about what Python's objects take
_ALL_STEPS, _NO_WORKSPACE = range(2**62), (np.empty(0, UINT8), 0)


class Prepared(NamedTuple):
    """What the prepare phase has made of one set of weights. It never changes."""

    address: int
    """Of `table`, which has the address of each prepared buffer."""
    table: Array
    entries: Sequence[Derived]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for entry in self.entries for array in entry.arrays)


@dataclass(slots=True)
class _SizedPhase:
    """What each run of a phase needs, worked out once for the sizes at hand."""

    phase: Phase
    arena_bytes: int
    scratch_bytes: int
    is_parallel: bool
    outputs: list[Callable[[], Array]]
    """Each makes a new array."""
    is_small: bool
    """Whether it runs on one thread in one call, in a workspace that is not worth giving back."""
    idle_calls: list[tuple[Callable[..., bytes], bytes, Array]] = field(default_factory=list)
    """If it is small: a packer, the entry's arguments that never change, and their workspace."""
    is_brief: bool = False
    """Whether its latest run was too short to be worth waiting for a team."""


class Program:
    """Ready to run, any number of times and from any thread.

    A run brings one array for each slot of its phase, laid out as that slot says. Nothing here
    checks that: it is the front ends' duty.
    """

    def __init__(self, steps: Sequence[Step], externals: Sequence[Region | Port] = ()) -> None:
        """A plan whose one phase has these steps and slots, loaded. For others, see `load`."""
        ports = [x if isinstance(x, Port) else Port(x) for x in externals]
        self._load(assemble({FORWARD: Draft(steps, ports)}), None, shared_recycler)

    @classmethod
    def load(
        cls, assembly: Assembly, store: Store | None = None, recycler: Recycler = shared_recycler
    ) -> Program:
        """It shares prepared weights through `store`, and takes its arenas from `recycler`.

        Constant weights are prepared at once. If any come in slots, the caller has to `prepare`.
        """
        program = cls.__new__(cls)
        program._load(assembly, store, recycler)
        return program

    def _load(self, assembly: Assembly, store: Store | None, recycler: Recycler) -> None:
        plan, constants, self._interludes, derived = assembly
        self.plan, self._constants, self._store, self._recycler = plan, constants, store, recycler
        self._code, self._entry = load_kernels(plan.kernels), native_entry()
        self._words = np.frombuffer(plan.words, np.int64)
        code = np.array([kernel.address for kernel in self._code], np.int64)
        places = [0 if isinstance(array, Named) else address_of(array) for array in constants]
        self._tables = code, np.array(places, np.int64)
        self._addresses = tuple(map(address_of, (self._words, *self._tables)))
        self._phases: dict[str, _SizedPhase] = {}
        self._latest: tuple[tuple[int, ...], Program] | None = None
        lasting: Any = constants[: plan.lasting_constants]
        self.prepared = None
        """What its constant weights have become, or None if weights come in slots."""
        if not plan.phases[PREPARE].slots:
            self.prepared = self.prepare()
            self._constants, derived = lasting, [*derived, *self.prepared.entries]
        self._derived, self.nbytes = derived, len(plan.words) + _BYTES_PER_ENTRY * len(plan.entries)
        """What it occupies between runs, without `allocations`, which programs may share."""
        self.allocations = allocations([*derived, Derived(lasting)])

    def stored_plan(self) -> Plan:
        """The plan with machine code for its kernels, in which form it can be pickled."""
        return replace(self.plan, kernels=stored_form([code.image for code in self._code]))

    def prepare(
        self,
        weights: Sequence[int] = (),
        versions: Sequence[Hashable] = (),
        slabs: Slabs | None = None,
    ) -> Prepared:
        """Run the prepare phase, given the address of each of its slots.

        A version stands for one slot's contents. What the store has for it is not made again.
        """
        slabs, entries, preparations = slabs or Slabs(), list[Derived](), self.plan.preparations
        table = np.zeros(sum(len(part.results) for part in preparations), np.int64)
        prepared = Prepared(address_of(table), table, entries)

        def make(part: Preparation) -> list[Array]:
            arrays = [slabs.empty([nbytes], UINT8) for nbytes in part.results.values()]
            table[[*part.results]] = [*map(address_of, arrays)]
            sources = {n: self._constants[n] for n in part.constants}
            made = {n: source.make() for n, source in sources.items() if isinstance(source, Named)}
            self._tables[1][[*made]] = [*map(address_of, made.values())]
            self.run_at(weights, PREPARE, prepared, steps=part.steps)
            return arrays

        for part in preparations:
            stop_if_requested()
            if self._store and part.recipe:
                key = part.recipe, *(versions[number] for number in part.slots)
                sources = [self._constants[number] for number in part.constants]
                entries.append(self._store.derive(key, sources, partial(make, part)))
            else:
                entries.append(Derived(make(part)))
            table[[*part.results]] = [*map(address_of, entries[-1].arrays)]
        return prepared

    def at(self, sizes: tuple[int, ...]) -> Program | None:
        """A copy for these open sizes, or None if they fail one of the plan's guards."""
        if (latest := self._latest) and latest[0] == sizes:
            return latest[1]
        words = np.empty(self._words[HEADER.words] + self._words[HEADER.rows], np.int64)
        given, call = np.array(sizes, np.int64), [0] * len(CALL)
        call[CALL.words], call[CALL.sizes] = self._addresses[0], address_of(given)
        call[CALL.sized_words] = address = address_of(words)
        if self._entry(_packer(len(CALL))(*call)) != DONE:
            return None
        program = object.__new__(Program)
        program.__dict__.update(self.__dict__, _words=words, _phases={}, _latest=None)
        program._addresses = address, *self._addresses[1:]
        self._latest = sizes, program
        return program

    @property
    def arena_bytes(self) -> int:
        return self.sized([self.plan.phases[FORWARD].arena_bytes])[0]

    def explain(self) -> str:
        return f"{self.plan.explain()}\narena: {self.arena_bytes / 2**20:.1f} MiB"

    def new_outputs(self, phase: str = FORWARD) -> list[Array]:
        """An array for each of the phase's output slots."""
        return [make() for make in (self._phases.get(phase) or self._sized_phase(phase)).outputs]

    def run(self, *arrays: Array) -> list[Array]:
        """Run the forward phase. If only its inputs are given, this returns new outputs."""
        outputs = self.new_outputs() if len(arrays) < len(self.plan.phases[FORWARD].slots) else []
        self.run_at([*map(address_of, arrays), *map(address_of, outputs)])
        return outputs

    def run_at(
        self,
        addresses: Sequence[int],
        phase: str = FORWARD,
        prepared: Prepared | None = None,
        *,
        arena: int = 0,
        saved_arena: int = 0,
        steps: range = _ALL_STEPS,
        timestamps: int = 0,
    ) -> None:
        """Run a phase on the memory that starts at each slot's address.

        A backward phase needs what the forward one left in its `arena`, which is aligned to a cache
        line. It uses that up, unless it gets it as `saved_arena` and so works on a copy.
        """
        own = self._phases.get(phase) or self._sized_phase(phase)
        prepared = prepared or self.prepared
        assert prepared, "weights that come in slots have to be prepared"
        if own.is_small and steps is _ALL_STEPS and not (arena or saved_arena or timestamps):
            try:
                idle = own.idle_calls.pop()
            except IndexError:
                idle = self._small_call(own)
            self._entry(idle[0](prepared.address, idle[1], *addresses))
            own.idle_calls.append(idle)
            return
        team = _team_for(own) if own.is_parallel else None
        workers, threads = (team.address, team.threads) if team else (0, 1)
        own_arena = 0 if arena else own.arena_bytes
        faults = own_arena + threads * own.scratch_bytes
        nbytes = faults + 16 * len(self.plan.faults)
        workspace, start = (
            self._recycler.lend(nbytes, for_one_run=True) if nbytes else _NO_WORKSPACE
        )
        arena, status = arena or start, steps.start
        if status and self.plan.faults:  # the entry clears them only at a phase's start
            workspace[faults:nbytes] = 0
        limit = _STOPPABLE_TIME_SLICE if stop_request.get() else _TIME_SLICE
        before = prepared.address, *self._addresses, 0, 0, own.phase.number
        after = steps.stop, workers, timestamps, limit, saved_arena, saved_arena and own_arena
        memory = own.scratch_bytes, start + own_arena, arena, start + faults
        while True:
            call = _packer(len(CALL) + len(addresses))(*before, status, *after, *memory, *addresses)
            if team:
                with team.lock:
                    started, status = perf_counter(), team.run(self._entry, call)
                    own.is_brief = perf_counter() - started < _BRIEF_RUN
            else:
                status = self._entry(call)
            if status <= DONE:
                break
            stop_if_requested()
            if pause := own.phase.pauses.get(status):
                address = arena + self.sized([pause.offset])[0]
                self._interludes[pause.interlude](array_at(address, pause.shape, pause.dtype))
        if status == BAD_DATA:
            found = workspace[faults:nbytes].view(np.int64).reshape(-1, 2)
            kind = int(found[:, 0].argmax())
            raise ArgumentError(f"{self.plan.faults[kind]} {found[kind, 1]}")

    def native_call(self, phase: str, team: Team) -> tuple[Array, int]:
        """The entry's arguments for all of a phase, and the bytes of arena that it needs.

        The caller adds the addresses of the slots, the arena and each thread's scratch.
        """
        own = self._phases.get(phase) or self._sized_phase(phase)
        assert not own.phase.pauses, "they need Python"
        assert not self.plan.faults, "they need Python"
        call = np.array(self._whole_call(own) + [0] * len(own.phase.slots), np.int64)
        call[CALL.prepared] = self.prepared.address if self.prepared else 0
        call[CALL.team] = team.address if own.is_parallel and team.threads > 1 else 0
        call[CALL.scratch_bytes] = own.scratch_bytes
        return call, own.arena_bytes

    def time_entries(self, *inputs: Array) -> list[float]:
        """Run the forward phase once, and return the seconds that each of the entries took."""
        elapsed, outputs = np.zeros(self.plan.phases[FORWARD].steps, np.int64), self.new_outputs()
        self.run_at([*map(address_of, (*inputs, *outputs))], timestamps=elapsed.ctypes.data)
        # This is quick, since workers that fell asleep here would slow the next run's first step.
        bounds = np.cumsum([0, *(entry.steps for entry in self.plan.entries)])
        seconds: list[float] = np.diff(np.append(0, elapsed).cumsum()[bounds] * 1e-9).tolist()
        return seconds

    def sized(self, sizes: Sequence[Any], factor: int = 1) -> Shape:
        """Numbers of the plan, such as a slot's shape, at the sizes that this copy is for."""
        results = self._words[self._words[HEADER.words] :]
        return tuple([factor * (results.item(n.row) if type(n) is OpenSize else n) for n in sizes])

    def _sized_phase(self, name: str) -> _SizedPhase:
        phase, outputs = self.plan.phases[name], []
        for slot in filter(attrgetter("is_output"), phase.slots):
            shape, strides = self.sized(slot.shape), self.sized(slot.strides, slot.dtype.itemsize)
            outputs.append(self._recycler.allocator(shape, slot.dtype, strides))
        first = self._words[len(HEADER) + phase.number * len(PHASE) + PHASE.first_record]
        records = self._words[first : first + phase.steps * len(RECORD)].reshape(-1, len(RECORD))
        is_parallel = bool((records[:, RECORD.items] > records[:, RECORD.grain]).any())
        is_parallel &= self.plan.is_worth_sharing
        arena, scratch = self.sized([phase.arena_bytes, phase.scratch_bytes])
        is_plain = not (is_parallel or phase.pauses or self.plan.faults)
        is_small = is_plain and arena + scratch <= _SMALL_WORKSPACE
        sized = self._phases[name] = _SizedPhase(
            phase, arena, scratch, is_parallel, outputs, is_small
        )
        return sized

    def _whole_call(self, own: _SizedPhase) -> list[int]:
        call = [0] * len(CALL)
        call[CALL.words : CALL.sizes], call[CALL.phase] = self._addresses, own.phase.number
        call[CALL.last_step] = call[CALL.time_slice] = _ALL_STEPS.stop
        return call

    def _small_call(self, own: _SizedPhase) -> tuple[Callable[..., bytes], bytes, Array]:
        workspace = np.empty(own.arena_bytes + own.scratch_bytes + CACHE_LINE, UINT8)
        arena, call = round_up(address_of(workspace), CACHE_LINE), self._whole_call(own)
        call[CALL.arena], call[CALL.scratch] = arena, arena + own.arena_bytes
        fixed = _packer(len(call) - 1)(*call[CALL.words :])
        return struct.Struct(f"q{len(fixed)}s{len(own.phase.slots)}q").pack, fixed, workspace


def _team_for(phase: _SizedPhase) -> Team | None:
    team = borrowed_team() or pool.team() if pool.allowed_threads() > 1 else None
    return None if team and team.is_busy and phase.is_brief else team


@cache
def _packer(words: int) -> Any:
    return struct.Struct(f"{words}q").pack
