"""Estimates how a plan would run on more cores than this machine has.

docs/performance.md states the assumptions.
"""

import time
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from itertools import accumulate, pairwise
from typing import NamedTuple

from benchmarks.harness.simulator.replay import Latencies, replay
from benchmarks.harness.simulator.timing import Memory, Timer, running_phases, time_in_turns
from weldnn.runtime import Program
from weldnn.runtime.plan import Plan
from weldnn.runtime.pool import limiting

BANDWIDTH = 250e9
"""Bytes in a second, for all cores together: about what eight channels of DDR5 deliver."""
_SETTLING = 0.1  # seconds


class Layer(NamedTuple):
    """One of a plan's entries, as simulated. Times are in seconds."""

    name: str
    kernel: str
    items: list[int]
    """In each of its steps."""
    nbytes: int
    work: float
    """In its kernels, summed over the threads."""
    seconds: float
    """From its start to its last barrier."""


class Stretch(NamedTuple):
    """The same part of a network in two plans, which may fuse its layers differently."""

    alone: Sequence[Layer]
    shared: Sequence[Layer]

    @property
    def work(self) -> float:
        """As a multiple of one thread's."""
        return sum(layer.work for layer in self.shared) / total_seconds(self.alone)

    @property
    def speed_up(self) -> float:
        return total_seconds(self.alone) / total_seconds(self.shared)

    @property
    def speed_up_from_memory(self) -> float:
        """If every layer's operands and results had to pass through `BANDWIDTH`."""
        bounded = sum(max(layer.seconds, layer.nbytes / BANDWIDTH) for layer in self.shared)
        return total_seconds(self.alone) / bounded

    def lost_seconds(self, threads: int) -> float:
        return total_seconds(self.shared) - total_seconds(self.alone) / threads

    def limits(self, threads: int) -> list["Stretch"]:
        """Its shortest parts that both plans have, from the one that loses the most time."""
        names = ([layer.name for layer in layers] for layers in self)
        matches = SequenceMatcher(None, *names, autojunk=False).get_matching_blocks()
        starts = [(a + i, b + i) for a, b, count in matches for i in range(count)]
        cuts = [(0, 0), *filter(all, starts), (len(self.alone), len(self.shared))]
        parts = [Stretch(self.alone[a:c], self.shared[b:d]) for (a, b), (c, d) in pairwise(cuts)]
        timed = [part for part in parts if all(map(total_seconds, part))]
        return sorted(timed, key=lambda part: -part.lost_seconds(threads))


class Outcome(NamedTuple):
    """Both are by the number of threads."""

    simulated: dict[int, list[Layer]]
    real_seconds: dict[int, list[float]]
    """For each round."""

    def against_one(self, threads: int) -> Stretch:
        return Stretch(self.simulated[1], self.simulated[threads])


def total_seconds(layers: Sequence[Layer]) -> float:
    return sum(layer.seconds for layer in layers)


def simulate(plans: Mapping[int, Program], rounds: int, *, also_real: bool = False) -> Outcome:
    """`plans` are one graph's, by their threads. `also_real` needs as many cores."""
    memory = Memory([*plans.values()])
    timers = {threads: Timer(plan, threads, memory) for threads, plan in plans.items()}
    real: dict[int, list[float]] = {threads: [] for threads in plans if also_real}
    for _ in range(rounds):
        time_in_turns([*timers.values()])
        for threads, times in real.items():
            times.append(_really_run(plans[threads], threads, memory))
    return Outcome(
        {threads: layers_of(p.plan, timers[threads], threads) for threads, p in plans.items()},
        real,
    )


def layers_of(plan: Plan, timer: Timer, threads: int) -> list[Layer]:
    grains = timer.grain_seconds()
    bounds = pairwise(accumulate((entry.steps for entry in plan.entries), initial=0))
    return [
        Layer(
            entry.name,
            entry.kernel,
            timer.items[start:stop],
            entry.nbytes,
            sum(map(sum, grains[start:stop])),
            sum(replay(step, threads, Latencies()) for step in grains[start:stop]),
        )
        for entry, (start, stop) in zip(plan.entries, bounds, strict=True)
        if stop > start
    ]


def _really_run(program: Program, threads: int, memory: Memory) -> float:
    """The last of some runs, since workers that have slept take a while to find their cores."""
    stamps = [time.perf_counter()]
    with limiting(threads):
        while len(stamps) < 2 or stamps[-2] - stamps[0] < _SETTLING * (threads > 1):
            for phase in running_phases(program):
                slots, prepared = memory.slots(program, phase), memory.prepared[program]
                program.run_at(slots, phase, prepared, arena=memory.arena)
            stamps.append(time.perf_counter())
    return stamps[-1] - stamps[-2]
