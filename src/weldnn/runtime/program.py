"""A list of steps, compiled, given addresses and run in one native call."""

import ctypes
import operator
import struct
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import cache
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.concurrency.imports import import_whole
from weldnn.core.integers import round_up
from weldnn.core.sizes.symbolic import typical
from weldnn.core.system import system
from weldnn.jit.compiler import Code, Source, load, loading_ahead
from weldnn.jit.host import active_target, host_targets
from weldnn.runtime import executor
from weldnn.runtime.arena import plan_arena
from weldnn.runtime.encoding import Encoder, Encoding, Places
from weldnn.runtime.memory import Recycler, address_of, shared_recycler
from weldnn.runtime.openmp import borrowed_team
from weldnn.runtime.pool import Team, pool
from weldnn.runtime.regions import Buffer, Region, Storage
from weldnn.runtime.steps import RECORD, SCRATCH_SLOT, Step
from weldnn.runtime.stopping import stop_if_requested, stop_request

_ABSOLUTE_SLOT, _ARENA_SLOT, _FIRST_EXTERNAL_SLOT = range(3)
_PAGE = 4096
_RECORD_BYTES = 8 * len(RECORD)
_PROGRESS_DELAY = 0.5  # seconds
# Nanoseconds after which Python gets a turn between two steps, to notice Ctrl-C or a request to
# stop. Each turn may have to wait for the GIL, so only runs that can be stopped take many.
_TIME_SLICE, _STOPPABLE_TIME_SLICE = 250_000_000, 20_000_000


class Outline(NamedTuple):
    """All of a program but its code and its constants. It is plain data."""

    encoding: Encoding
    steps: int
    externals: int
    is_parallel: bool
    arena_bytes: int
    scratch_bytes: int
    addresses: list[int]
    """Where the code and the constants were."""


class Program:
    """Steps ready to run, any number of times and from any thread.

    Each run brings one array for each of `externals`, laid out as that region says. Nothing
    here checks that: it is the front ends' duty.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        externals: Sequence[Region] = (),
        recycler: Recycler = shared_recycler,
        shown: Sequence[Region] = (),
    ) -> None:
        """Of the `shown` temporaries, `offsets` has the places in the arena."""
        moments = [(time, parts) for time, step in enumerate(steps) for parts in step.moments()]
        leaves = [
            (time, moment, leaf) for moment, (time, parts) in enumerate(moments) for leaf in parts
        ]
        uses = [(time, moment, b) for time, moment, leaf in leaves for _, b in leaf.buffers]
        code = load_all(leaf for *_, leaf in leaves)
        constants = {buffer: buffer.array for *_, buffer in uses if buffer.array is not None}
        places = self._place(uses, constants, externals)
        self.offsets = [places[region.buffer][1] for region in shown]
        self.external_bytes = [region.buffer.nbytes for region in externals]
        self.code, self.constants = [*code.values()], [*constants.values()]
        self._encoding = Encoder(code, [*constants], places).encode(steps)
        is_parallel = any(typical(step.items) > step.grain for step in steps)
        self._prepare(len(steps), len(externals), is_parallel, recycler)

    @classmethod
    def from_outline(
        cls, outline: Outline, code: list[Code], constants: list[Array], recycler: Recycler
    ) -> "Program":
        """The same code, and constants with the same bytes around their first."""
        program = cls.__new__(cls)
        program.code, program.constants = code, constants
        program.arena_bytes, program.scratch_bytes = outline.arena_bytes, outline.scratch_bytes
        shifts = [*map(operator.sub, program._addresses(), outline.addresses)]
        program._encoding = outline.encoding.moved(shifts)
        program._prepare(outline.steps, outline.externals, outline.is_parallel, recycler)
        return program

    def outline(self) -> Outline:
        counts = len(self._all_steps), self._externals
        memory = self.arena_bytes, self.scratch_bytes
        return Outline(self._encoding, *counts, self._is_parallel, *memory, self._addresses())

    @property
    def nbytes(self) -> int:
        """What the program itself occupies between runs, apart from shared code and constants."""
        arrays = sum(getattr(part, "nbytes", 0) for part in self._encoding)
        return arrays + sys.getsizeof(self.constants) + sys.getsizeof(self.code)

    def bound(self, results: Array) -> "Program":
        """A copy for other sizes, given the results of replaying their trace."""
        program, (positions, rows) = copy(self), self._encoding.open_sizes
        program._encoding = self._encoding.moved()
        program._encoding.words[positions] = results[rows]
        return program

    def run(self, *arrays: Array) -> None:
        self.run_at([*map(address_of, arrays)])

    def run_at(
        self,
        addresses: Sequence[int],
        timestamps: int = 0,
        *,
        steps: range | None = None,
        arena: int = 0,
    ) -> None:
        """Run on memory given by the address of each external's first element.

        To run in parts, name some of the `steps` each time, and bring the same `arena`: the
        address of `arena_bytes`, aligned to a cache line.
        """
        steps = self._all_steps if steps is None else steps
        if self._is_parallel and pool.allowed_threads() > 1:
            team = borrowed_team() or pool.team()
            with team.lock:
                self._run(team, addresses, timestamps, steps, arena)
        else:
            self._run(None, addresses, timestamps, steps, arena)

    def time_steps(self, *arrays: Array) -> Array:
        """Run once, and return the seconds that each step took."""
        elapsed = np.zeros(len(self._all_steps), np.int64)
        self.run_at([*map(address_of, arrays)], elapsed.ctypes.data)
        return elapsed * 1e-9

    def native_view(self, addresses: Sequence[int], arena: int) -> tuple[Array, Array]:
        """The steps' records and the slots' addresses, for a tool that calls kernels itself."""
        records = self._encoding.words[: len(self._all_steps) * len(RECORD)].reshape(
            -1, len(RECORD)
        )
        return records, np.array([0, arena, *addresses], np.int64)

    def _prepare(self, steps: int, externals: int, is_parallel: bool, recycler: Recycler) -> None:
        self._all_steps, self._externals, self._is_parallel = range(steps), externals, is_parallel
        self._pack_call = struct.Struct(f"{len(executor.Call()) + 2 + externals}q").pack
        self._execute, self._lend = _native_executor()[0], recycler.lend

    def _addresses(self) -> list[int]:
        return [*(code.address for code in self.code), *map(address_of, self.constants)]

    def _run(
        self,
        team: Team | None,
        addresses: Sequence[int],
        timestamps: int,
        steps: range,
        arena: int,
    ) -> None:
        workers, threads = (team.address, team.threads) if team else (0, 1)
        own_arena = 0 if arena else self.arena_bytes
        nbytes = own_arena + threads * self.scratch_bytes
        _workspace, start = self._lend(nbytes) if nbytes else (None, 0)
        scratch, arena = (start + own_arena, self.scratch_bytes), arena or start
        first = self._encoding.start
        record, end = first + steps.start * _RECORD_BYTES, first + steps.stop * _RECORD_BYTES
        limit = _STOPPABLE_TIME_SLICE if stop_request.get() else _TIME_SLICE
        while record < end:
            done = (record - first) // _RECORD_BYTES
            clock = timestamps and timestamps + 8 * done
            call = self._pack_call(
                workers, record, end, *scratch, clock, limit, 0, arena, *addresses
            )
            record = team.run(self._execute, call) if team else self._execute(call)
            if record < end:
                stop_if_requested()

    def _place(
        self,
        uses: list[tuple[int, int, Buffer]],
        constants: dict[Buffer, Array],
        externals: Sequence[Region],
    ) -> Places:
        """Threads run a step's parts at different times, so only scratch is shared among those."""
        arena, arena_bytes = plan_arena(
            (t, b) for t, _, b in uses if b.storage is Storage.TEMPORARY
        )
        scratch, scratch_bytes = plan_arena(
            (m, b) for _, m, b in uses if b.storage is Storage.SCRATCH
        )
        self.arena_bytes = round_up(arena_bytes, _PAGE)
        self.scratch_bytes = round_up(scratch_bytes, _PAGE)
        return {
            **{b: (_ARENA_SLOT, offset) for b, offset in arena.items()},
            **{b: (SCRATCH_SLOT, offset) for b, offset in scratch.items()},
            **{b: (_ABSOLUTE_SLOT, address_of(array)) for b, array in constants.items()},
            **{r.buffer: (slot, 0) for slot, r in enumerate(externals, _FIRST_EXTERNAL_SLOT)},
        }


def buffers_of(steps: Iterable[Step]) -> dict[Buffer, None]:
    """All that these steps read or write, in the order of first use."""
    return {buffer: None for step in steps for leaf in step.leaves() for _, buffer in leaf.buffers}


def load_all(leaves: Iterable[Step]) -> dict[Source, Code]:
    """What has to be compiled is compiled on as many threads as the kernels may use."""
    sources, target = {leaf.source: None for leaf in leaves}, active_target()
    with loading_ahead(sources, target, min(pool.allowed_threads(), system.allowed_cpus()) - 1):
        return {source: load(source, target) for source in _with_progress(sources, len(sources))}


def _with_progress(sources: Iterable[Source], total: int) -> Iterator[Source]:
    """Show a bar on a terminal once loading proves slow, and spare quick loads the import."""
    started, left = time.monotonic(), iter(sources)
    for done, source in enumerate(left, 1):
        yield source
        if time.monotonic() - started > _PROGRESS_DELAY and sys.stderr and sys.stderr.isatty():
            import_whole("tqdm")
            from tqdm import tqdm

            yield from tqdm(left, "Compiling", total, initial=done, unit="kernel", leave=False)


@cache
def _native_executor() -> tuple["ctypes._CFunctionType", Code]:
    """ctypes releases the GIL for the length of the call."""
    code = load(Source(executor.execute), host_targets()["generic"])
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(code.address), code
