"""Cuts an elementwise formula into work items."""

import math
from collections.abc import Sequence

from weldnn.core.expression import Expression
from weldnn.core.integers import ceil_div
from weldnn.kernels.elementwise import map_elements, spacing_of
from weldnn.runtime import Region, Step
from weldnn.runtime.regions import merge_axes

_BLOCK = 4096  # elements in an item
_LEAST_RANK = 3  # lower ranks are padded, so that they share kernels


def elementwise_steps(
    expression: Expression, operands: Sequence[Region], dst: Region, *, rounds: int = 1
) -> list[Step]:
    """Operands broadcast to `dst`, which has an adjacent axis. It may be one of them.

    With `rounds`, the first axis has that size, and items go through it in order.
    """
    if not dst.size:
        return []
    whole = [region.broadcast_to(dst.shape) for region in (dst, *operands)]
    regions = in_memory_order(*(region[0] if rounds > 1 else region for region in whole))
    for _ in range(regions[0].rank, _LEAST_RANK - (rounds > 1)):
        regions = [region.new_axis(0) for region in regions]
    if rounds > 1:
        regions = [
            part.restrided((rounds, *part.shape), (region.strides[0], *part.strides))
            for part, region in zip(regions, whole, strict=True)
        ]
    target, *sources = regions
    assert target.has_adjacent_last_axis
    *outer, height, width = target.shape
    run = min(width, _BLOCK)
    rows = min(height, _BLOCK // run)
    spacings = tuple(map(spacing_of, sources))
    step = map_elements(sources, target, (rows, run), expression=expression, spacings=spacings)
    items = math.prod(outer) * ceil_div(height, rows) * ceil_div(width, run)
    return [step.over(items, cycles=10 + rows * run / 2)]


def in_memory_order(lead: Region, *others: Region) -> list[Region]:
    """All with the shape of `lead`, walked as it lies in memory, on as few axes as possible."""
    order = lead.axis_order
    return merge_axes(*(r.broadcast_to(lead.shape).transpose(*order) for r in (lead, *others)))
