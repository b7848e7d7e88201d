"""Times the work items of a program for many threads on one core.

The core plays one thread at a time, through its share of every step. Its own caches thus hold
what that thread's would: its last results and its scratch, but not the weights that another read.
Steps run before their inputs are whole, so the results mean nothing.
"""

import ctypes
import time
from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.harness.simulator.replay import Deal
from weldnn.core.arrays import Array
from weldnn.core.integers import ceil_div
from weldnn.jit import I64, Kernel, Value, View
from weldnn.jit.code import Source
from weldnn.jit.compiler import load
from weldnn.jit.host import host_targets
from weldnn.jit.system import standard_float_state
from weldnn.kernels.winograd import recompute
from weldnn.runtime import Program
from weldnn.runtime.memory import Pages, address_of
from weldnn.runtime.plan import PREPARE, Slot
from weldnn.runtime.words import HEADER, PHASE, RECORD

_CODE, _ARGUMENTS, _TABLES, _BEGIN, _END, _NANOSECONDS = range(_FIELDS := 6)
_TURN = 250_000_000  # nanoseconds, after which the plans that are compared change places
_EMPTY_CALLS = 64
_NOISE = np.random.default_rng(0).uniform(0.01, 0.02, 4099).astype(np.float32)


class Memory:
    """One arena, scratch and set of slots for programs of the same graph, full of noise."""

    def __init__(self, programs: Sequence[Program]) -> None:
        slots = [
            (p, slot) for p in programs for phase in p.plan.phases.values() for slot in phase.slots
        ]
        self._arrays = {
            "arena": _noise(max(program.arena_bytes for program in programs)),
            "scratch": _noise(
                max(p._sized_phase(n).scratch_bytes for p in programs for n in p.plan.phases)
            ),
            **{_identity(slot): _noise(_span(program, slot)) for program, slot in slots},
        }
        self.arena, self.scratch = (address_of(self._arrays[name]) for name in ("arena", "scratch"))
        self.prepared = {
            program: program.prepare(self.slots(program, PREPARE), [*map(_identity, slots)])
            if (slots := program.plan.phases[PREPARE].slots)
            else program.prepared
            for program in programs
        }

    def slots(self, program: Program, phase: str) -> list[int]:
        slots = program.plan.phases[phase].slots
        return [address_of(self._arrays[_identity(slot)]) for slot in slots]


def running_phases(program: Program) -> list[str]:
    return [name for name in program.plan.phases if name != PREPARE]


class Timer:
    """Makes the calls that `threads` threads would make of a program's kernels, and times each."""

    def __init__(self, program: Program, threads: int, memory: Memory) -> None:
        self._program, self._memory, self._tables = program, memory, list[Array]()
        self._nothing = load(Source(_do_nothing), host_targets()["generic"])
        # Winograd's check fails on products that other threads have yet to write. Real ones pass.
        kernels = zip(program.plan.kernels, program._code, strict=True)
        self._code = np.array(
            [(self._nothing if _recomputes(source) else code).address for source, code in kernels]
        )
        steps = [step for name in running_phases(program) for step in self._steps(name)]
        self.items: list[int] = [items for *_, items, _ in steps]
        self._claims = [*_all_claims([step[-2:] for step in steps], threads)]
        # Calls without items come first, to tell what the clock itself takes.
        calls = [(0,) * _FIELDS] * _EMPTY_CALLS
        calls += [(*steps[step][:3], own.start, own.stop, 0) for step, _, own in self._claims]
        self._calls = np.array(calls, np.int64)
        self._rounds: list[Array] = []

    def _steps(self, phase: str) -> Iterator[tuple[int, int, int, int, int]]:
        """For each step: the addresses of its code, arguments and tables, its items and grain."""
        program, memory = self._program, self._memory
        words, (start, _, constants) = program._words, program._addresses
        own = [memory.scratch, memory.arena, memory.scratch, *memory.slots(program, phase)]
        call = np.array(own, np.int64)  # faults, which nobody reads, go to the scratch
        prepared = memory.prepared[program].address
        tables = np.array([address_of(call), address_of(self._code), constants, prepared])
        self._tables += call, tables
        position = len(HEADER) + program.plan.phases[phase].number * len(PHASE)
        first, count = words[position : position + len(PHASE)].tolist()
        for record in range(first, first + count * len(RECORD), len(RECORD)):
            kernel, distance, items, grain = words[record : record + 4].tolist()
            arguments = start + 8 * (record + distance)
            yield self._code[kernel], arguments, address_of(tables), items, grain

    def time_once(self) -> Iterator[int]:
        """Pauses after each turn."""
        code = load(Source(_time_calls), host_targets()["generic"])
        run = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(code.address)
        clock = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value
        cursor = address_of(self._calls)
        end = cursor + self._calls.nbytes
        while cursor < end:
            cursor = run(cursor, end, self._memory.scratch, clock)
            yield cursor
        empty, real = np.split(self._calls[:, _NANOSECONDS] * 1e-9, [_EMPTY_CALLS])
        self._rounds.append(np.maximum(real - np.median(empty), 1e-9))

    def grain_seconds(self) -> list[list[float]]:
        """For each step. A call's time is spread evenly over its grains."""
        steps: list[list[float]] = [[] for _ in self.items]
        times = steadied(np.array(self._rounds), np.array([step for step, *_ in self._claims]))
        for (step, grains, _), seconds in zip(self._claims, times.tolist(), strict=True):
            steps[step] += [seconds / grains] * grains
        return steps


def steadied(rounds: Array, steps: Array) -> Array:
    """One time for each call, from [round, call] and the step of each call.

    A step waits for its slowest call, so noise would pass for imbalance unless calls count at their
    quickest. But minima flatter a plan of short calls, so a step's sum is scaled to its median.
    """
    quickest = rounds.min(axis=0)
    usual = np.median([np.bincount(steps, times) for times in rounds], axis=0)
    return quickest * usual[steps] / np.bincount(steps, quickest)[steps]


def time_in_turns(timers: Sequence[Timer]) -> None:
    """One round, in which a change of the machine's speed meets all timers alike."""
    running = [timer.time_once() for timer in timers]
    while running:
        running = [turns for turns in running if next(turns, None)]


def _all_claims(sizes: Sequence[Sequence[int]], threads: int) -> Iterator[tuple[int, int, range]]:
    """The step, the count of grains and the items of each call, thread after thread."""
    for thread in range(threads):
        for step, (items, grain) in enumerate(sizes):
            if threads > 1 and items > grain:
                for own in Deal(ceil_div(items, grain), threads).calls(thread):
                    yield step, len(own), range(items)[own.start * grain : own.stop * grain]
            elif thread == 0 and items:
                yield step, 1, range(items)


def _time_calls(k: Kernel, first: Value, end: Value, scratch: Value, clock_gettime: Value) -> Value:
    """Make calls until they or the turn end. Returns the address of the next."""
    timespec = k.local(2, element=I64)

    def now() -> Value:  # this clock stands still while another process has the core
        k.call(clock_gettime, time.CLOCK_THREAD_CPUTIME_ID, timespec.address)
        return timespec[0].scalar() * 10**9 + timespec[1].scalar()

    cursor, started = k.var(first), now()
    clock = k.var(started)
    with standard_float_state(k), k.repeat() as leave_if:
        leave_if((cursor.value >= end) | (clock.value - started > _TURN))
        call = View.at(cursor.value, I64)
        code, arguments, tables, begin, stop = (
            call[field].scalar() for field in (_CODE, _ARGUMENTS, _TABLES, _BEGIN, _END)
        )
        with k.when(stop > begin):
            k.call(code, arguments, tables, begin, stop, scratch)
        finished = now()
        call[_NANOSECONDS].store(finished - clock.value)
        clock.value = finished
        cursor.value += 8 * _FIELDS
    return cursor.value


def _do_nothing(_: Kernel) -> None:
    pass


def _recomputes(source: Source) -> bool:
    return getattr(dict(source.constants).get("emit"), "__module__", None) == recompute.__name__


def _identity(slot: Slot) -> tuple:
    return slot.role, slot.is_output, slot.position


def _span(program: Program, slot: Slot) -> int:
    """In bytes, from its first element to past its last."""
    axes = zip(program.sized(slot.shape), program.sized(slot.strides), strict=True)
    last = sum((size - 1) * stride for size, stride in axes)
    return (last + 1) * slot.dtype.itemsize


def _noise(nbytes: int) -> Array:
    """Every page is touched, so that no kernel's time includes a fault."""
    array = Pages(max(nbytes, 1)).new_array().view(np.float32)
    for start in range(0, array.size, _NOISE.size):
        part = array[start : start + _NOISE.size]
        part[:] = _NOISE[: part.size]
    return array
