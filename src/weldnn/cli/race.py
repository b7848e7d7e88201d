"""Times engines against each other fairly.

Each engine lives in a process of its own, because thread pools that spin disturb each other. The
engines take turns, so that a drifting clock or a noisy neighbour falls on all of them alike.
"""

import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

Call = Callable[..., Any]
_LEAST_ROUNDS, _OVERTIME = 5, 3


@dataclass(frozen=True)
class Entrant:
    """One engine in a race.

    `prepare` runs in the engine's process, so it must pickle: a module's function, or a
    `functools.partial` of one. It returns the call to time, whose result must pickle too.
    """

    name: str
    prepare: Callable[[], Call]
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Finish:
    """An entrant's median time for one call, and what its first call returned."""

    seconds: float
    output: Any


class StartError(Exception):
    """An entrant could not be prepared, or failed in its first call."""

    def __init__(self, entrant: str, cause: BaseException) -> None:
        super().__init__(f"{entrant} cannot run this: {cause}")
        self.entrant = entrant


def race(entrants: Sequence[Entrant], rounds: int, turn: float) -> dict[str, Finish]:
    """Time each entrant in `rounds` turns of `turn` seconds. Slow calls get fewer turns."""
    with started(entrants, _start) as (processes, outputs):
        medians: dict[str, list[float]] = {name: [] for name in processes}
        deadline = time.perf_counter() + _OVERTIME * rounds * turn * len(processes)
        for done in range(rounds):
            if done >= _LEAST_ROUNDS and time.perf_counter() > deadline:
                break
            for name, process in processes.items():
                medians[name].append(process.submit(_take_turn, turn).result())
    return {name: Finish(statistics.median(medians[name]), outputs[name]) for name in medians}


@contextmanager
def started(
    entrants: Sequence[Entrant], start: Callable[[Callable[[], Call]], Any]
) -> Iterator[tuple[dict[str, ProcessPoolExecutor], dict[str, Any]]]:
    """Run `start(entrant.prepare)` in a new process for each. Yield the processes and results."""
    with ExitStack() as stack:
        processes = {e.name: stack.enter_context(own_process(e.environment)) for e in entrants}
        futures = {e.name: processes[e.name].submit(start, e.prepare) for e in entrants}
        for name, future in futures.items():
            if error := future.exception():
                raise StartError(name, error) from error
        yield processes, {name: future.result() for name, future in futures.items()}


@contextmanager
def own_process(environment: Mapping[str, str]) -> Iterator[ProcessPoolExecutor]:
    """A new interpreter that starts with these variables set, as allocators and OpenMP need."""
    spawn = multiprocessing.get_context("spawn")
    # Ctrl-C then ends it at once, and without a traceback of its own.
    with ProcessPoolExecutor(1, spawn, signal.signal, (signal.SIGINT, signal.SIG_DFL)) as process:
        before = dict(os.environ)
        os.environ.update(environment)
        try:
            process.submit(os.getpid)  # the first task starts the process
        finally:
            os.environ.clear()
            os.environ.update(before)
        yield process


def median_seconds(call: Call, duration: float) -> float:
    """The median time of a call that is repeated for `duration` seconds, and at least once."""
    times = []
    stop = time.perf_counter() + duration
    while True:
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        times.append(end - start)
        if end >= stop:
            return statistics.median(times)


_call: Call  # what this process times, if it is an entrant's


def _start(prepare: Callable[[], Call]) -> Any:
    global _call
    _call = prepare()
    output = _call()
    wait_until_idle()
    return output


def _take_turn(duration: float) -> float:
    seconds = median_seconds(_call, duration)
    wait_until_idle()
    return seconds


def wait_until_idle(interval: float = 0.01, tries: int = 50) -> None:
    """Wait until this process's threads stop spinning, so the next entrant has the cores."""
    for _ in range(tries):
        before = time.process_time()
        time.sleep(interval)
        if time.process_time() - before < interval / 10:
            return
