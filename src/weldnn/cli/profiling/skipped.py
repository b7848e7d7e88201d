"""Counts the multiplications that each step of a model skips because their input is zero."""

from dataclasses import replace
from itertools import accumulate, pairwise

from weldnn.api.model.plans import Part
from weldnn.cli.job import Job
from weldnn.core.arrays import Array
from weldnn.core.dtype import UINT8
from weldnn.kernels.gemm.skip_counter import counting_skips
from weldnn.runtime.memory import Slabs, address_of


def skipped_products(job: Job) -> list[int]:
    """One count for each entry of the model's plans. It plans anew, with kernels that count."""
    with counting_skips() as counter:
        model, feeds = replace(job, disable=[*job.disable, "saved_plans"]).load()
        return [count for part in model._parts(feeds) for count in _counts(part, counter)]


def _counts(part: Part, counter: Array) -> list[int]:
    program, counts = part.program, []
    arena, outputs = Slabs().empty([program.arena_bytes], UINT8), program.new_outputs()
    addresses = [*map(address_of, (*part.inputs, *outputs))]
    bounds = accumulate((entry.steps for entry in program.plan.entries), initial=0)
    for start, stop in pairwise(bounds):
        counter[0] = 0
        program.run_at(addresses, arena=address_of(arena), steps=range(start, stop))
        counts.append(int(counter[0]))
    return counts
