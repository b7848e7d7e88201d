"""Repeats some steps natively, with arguments that are computed anew for each turn."""

from weldnn.core.sizes.trace import SizeTrace
from weldnn.jit import I64, Kernel, Value, View
from weldnn.runtime.regions import scratch
from weldnn.runtime.sizing import fit_to_sizes
from weldnn.runtime.steps import Step, Subroutine, fuse, kernel
from weldnn.runtime.words import HEADER, RECORD


def looping(steps: list[Step], trace: SizeTrace, turns: int, parts: int, rounds: int) -> Step:
    """As `fuse` of so many parts, each of which runs `steps` for `turns` turns, at least one.

    The symbols of `trace` are the numbers of the part and of the turn.
    """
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
