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
from weldnn.jit.compiler import Source, load
from weldnn.jit.host import host_targets
from weldnn.jit.system import standard_float_state
from weldnn.runtime import Program
from weldnn.runtime.memory import Pages, address_of
from weldnn.runtime.steps import RECORD

_CODE, _ARGUMENTS, _BEGIN, _END, _NANOSECONDS = range(_FIELDS := 5)
_TURN = 250_000_000  # nanoseconds, after which the plans that are compared change places
_EMPTY_CALLS = 64
_NOISE = np.random.default_rng(0).uniform(0.01, 0.02, 4099).astype(np.float32)


class Memory:
    """One arena, scratch and set of arrays for programs of the same graph, full of noise."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self._arrays = [
            _noise(max(program.arena_bytes for program in programs)),
            _noise(max(program.scratch_bytes for program in programs)),
            *map(_noise, programs[0].external_bytes),
        ]
        self.arena, self.scratch, *self.externals = map(address_of, self._arrays)


class Timer:
    """Makes the calls that `threads` threads would make of a program's kernels, and times each."""

    def __init__(self, program: Program, threads: int, memory: Memory) -> None:
        self._program, self._memory = program, memory
        records, self._bases = program.native_view(memory.externals, memory.arena)
        self.items: list[int] = records[:, RECORD.items].tolist()
        self._claims = [*_all_claims(records, threads)]
        # Calls without items come first, to tell what the clock itself takes.
        calls = [(0,) * _FIELDS] * _EMPTY_CALLS
        for step, _, items in self._claims:
            code, arguments = records[step, [RECORD.code, RECORD.arguments]]
            calls.append((code, arguments, items.start, items.stop, 0))
        self._calls = np.array(calls, np.int64)
        self._rounds: list[Array] = []

    def time_once(self) -> Iterator[int]:
        """Pauses after each turn."""
        code = load(Source(_time_calls), host_targets()["generic"])
        run = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(code.address)
        clock = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value
        cursor = address_of(self._calls)
        end = cursor + self._calls.nbytes
        while cursor < end:
            cursor = run(cursor, end, address_of(self._bases), self._memory.scratch, clock)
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


def _all_claims(records: Array, threads: int) -> Iterator[tuple[int, int, range]]:
    """The step, the count of grains and the items of each call, thread after thread."""
    sizes = records[:, [RECORD.items, RECORD.grain]].tolist()
    for thread in range(threads):
        for step, (items, grain) in enumerate(sizes):
            if threads > 1 and items > grain:
                for own in Deal(ceil_div(items, grain), threads).calls(thread):
                    yield step, len(own), range(items)[own.start * grain : own.stop * grain]
            elif thread == 0 and items:
                yield step, 1, range(items)


def _time_calls(
    k: Kernel, first: Value, end: Value, bases: Value, scratch: Value, clock_gettime: Value
) -> Value:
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
        code, arguments, begin, stop = (
            call[field].scalar() for field in (_CODE, _ARGUMENTS, _BEGIN, _END)
        )
        with k.when(stop > begin):
            k.call(code, arguments, bases, begin, stop, scratch)
        finished = now()
        call[_NANOSECONDS].store(finished - clock.value)
        clock.value = finished
        cursor.value += 8 * _FIELDS
    return cursor.value


def _noise(nbytes: int) -> Array:
    """Every page is touched, so that no kernel's time includes a fault."""
    array = Pages(max(nbytes, 1)).new_array().view(np.float32)
    for start in range(0, array.size, _NOISE.size):
        part = array[start : start + _NOISE.size]
        part[:] = _NOISE[: part.size]
    return array
