"""Repeats some steps natively, with arguments that are computed anew for each turn."""

from collections.abc import Callable

from weldnn.core.sizes.size import Probes
from weldnn.core.sizes.symbolic import is_open
from weldnn.core.sizes.trace import SizeTrace
from weldnn.jit import I64, Kernel, Value, View
from weldnn.runtime.regions import scratch
from weldnn.runtime.sizing import fit_to_sizes
from weldnn.runtime.steps import Step, Subroutine, fuse, kernel
from weldnn.runtime.words import HEADER, RECORD

_MOST_UNROLLED_TURNS = 32


def repeated(
    steps: Callable[[int, int], list[Step]],
    turns: Callable[[int], int],
    parts: int,
    rounds: int,
    *,
    is_fixed: bool,
) -> Step:
    """As `fuse` of so many parts, each of which runs `steps(part, turn)` for its `turns`.

    A part has at least one turn. If their shapes are fixed, a few turns get steps of their own,
    whose kernels fit them exactly. Otherwise `steps` is called once, with symbols, and raises
    GuardInLoop if it branches on them.
    """
    if is_fixed and not is_open(parts):
        counts = [*map(turns, range(parts))]
        if sum(counts) <= _MOST_UNROLLED_TURNS:
            return unrolled(steps, counts, rounds)
    trace = SizeTrace(is_loop=True)
    part, turn = (trace.counter(0, Probes(0, 0, 0), least=0) for _ in range(2))
    count = turns(part)
    return _looping(steps(part, turn), trace, count, parts, rounds)


def unrolled(steps: Callable[[int, int], list[Step]], turns: list[int], rounds: int) -> Step:
    """As `repeated`, with steps for each turn. `turns` has the count for each part."""
    bands = [
        [step for turn in range(count) for step in steps(part, turn)]
        for part, count in enumerate(turns)
    ]
    return fuse(bands, rounds)


def _looping(steps: list[Step], trace: SizeTrace, turns: int, parts: int, rounds: int) -> Step:
    """The symbols of `trace` are the numbers of the part and of the turn."""
    body = fuse([steps], rounds)
    body.loop = trace, turns
    # Assembly adds a few rows for each region and step.
    words = sum(3 * (len(leaf.words) + len(RECORD)) for leaf in body.leaves())
    sized = scratch([len(trace.rows) + words], "int64")
    return run_loop(body, sized, rounds, parts).over(rounds * parts)


@kernel
def run_loop(k: Kernel, body: Subroutine, sized: View, rounds: Value, parts: Value) -> None:
    """The body is encoded like a plan: a header, the count of turns, and one fused step."""
    counters = k.local(2, element=I64)
    for round_, part in k.work(rounds, parts):
        counters[0].store(part)
        counters[1].store(0)
        with k.repeat() as leave_if:
            fit_to_sizes(k, body.record, counters, sized)
            body._replace(record=sized[len(HEADER) + 1 :]).run(round_, round_ + 1)
            counters[1].store(turn := counters[1].scalar() + 1)
            leave_if(turn >= sized[len(HEADER)].scalar())
