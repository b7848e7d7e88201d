"""Elementwise formulas over operands that broadcast."""

import math
from collections.abc import Iterator, Sequence

from weldnn.core.expression import Expression
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import at_most, known
from weldnn.jit import I64, Index, Kernel, Value, View, constant, minimum, shuffle
from weldnn.kernels.common.formula import compute
from weldnn.runtime import Region, Step, kernel
from weldnn.runtime.regions import merge_axes

Spacing = int | None
"""An operand's stride along the last axis, if it is small enough to load whole vectors."""
WIDEST_SPACING = 4


@kernel
def map_elements(
    k: Kernel,
    operands: tuple[View, ...],
    dst: View,
    block: tuple[Value, Value],
    *,
    expression: Expression,
    spacings: tuple[Spacing, ...],
) -> None:
    """Store the formula of `operands` in `dst`. A work item is a `block` of the last two axes."""
    for (*sources, target), length in runs_of_blocks(k, (*operands, dst), block):
        repeated = {n: sources[n].broadcast() for n, spacing in enumerate(spacings) if spacing == 0}
        for i, count in k.vectors(length):
            loaded = load_operands(k, sources, spacings, i, count)
            vectors = [repeated.get(n, vector) for n, vector in enumerate(loaded)]
            target[i].store(compute(k, expression, vectors, dst.element).to(dst.element), count)


def runs_of_blocks(
    k: Kernel, views: Sequence[View], block: tuple[Value, Value]
) -> Iterator[tuple[list[View], Index]]:
    """Loop over the rows of this call's blocks. Yields the row in each view, and its length."""
    *outer, height, width = views[-1].shape
    rows, run = block
    for *index, down, across in k.work(
        *outer, (height + rows - 1) // rows, (width + run - 1) // run
    ):
        for row in k.loop(down * rows, minimum((down + 1) * rows, height)):
            runs = [view[*index, row, across * run :] for view in views]
            yield runs, minimum(runs[-1].shape[0], run)


def spacing_of(region: Region) -> Spacing:
    return stride if (stride := known(region.strides[-1])) in range(WIDEST_SPACING + 1) else None


def load_operands(
    k: Kernel, runs: Sequence[View], spacings: Sequence[Spacing], start: Index, count: Index
) -> list[Value]:
    """One vector from each row, with its `count` elements from `start` on."""
    return [
        _load_spaced(k, run, spacing, start, count)
        for run, spacing in zip(runs, spacings, strict=True)
    ]


def _load_spaced(k: Kernel, run: View, spacing: Spacing, start: Index, count: Index) -> Value:
    if spacing is None:
        return run[start].gather(constant(range(k.lanes), I64) * run.strides[0], count)
    if spacing == 0:
        return run.broadcast()
    vectors = load_span(k, run.shifted(start * spacing), spacing, (count - 1) * spacing + 1)
    return pick_lanes(vectors, range(0, spacing * k.lanes, spacing))


def load_span(k: Kernel, first: View, vectors: int, elements: Index) -> list[Value]:
    """Load adjacent vectors, without reading past their first `elements` elements."""
    return [first.shifted(at).load(elements - at) for at in range(0, vectors * k.lanes, k.lanes)]


def pick_lanes(vectors: Sequence[Value], lanes: Sequence[int]) -> Value:
    """A vector of these lanes, which are numbered through all of `vectors`."""
    width = len(lanes)
    result = shuffle(vectors[0], [lane % width for lane in lanes])
    for v, vector in enumerate(vectors[1:], 1):
        sources = [
            width + lane % width if lane // width == v else i for i, lane in enumerate(lanes)
        ]
        result = shuffle(result, sources, vector)
    return result


_BLOCK = 4096  # elements in an item
_LEAST_RANK = 3  # lower ranks are padded, so that they share kernels


def elementwise_steps(
    expression: Expression, operands: Sequence[Region], dst: Region, *, rounds: int = 1
) -> list[Step]:
    """The steps that store a formula in `dst`, which must have an axis of stride 1.

    The operands broadcast to `dst`, and may include it. Unless `rounds` is 1, it is the size of
    the first axis, which the work items then go through in order.
    """
    if not dst.size:
        return []
    (target, *sources), block, items = cut_into_blocks(dst, operands, rounds)
    spacings = tuple(map(spacing_of, sources))
    step = map_elements(sources, target, block, expression=expression, spacings=spacings)
    return [step.over(items, cycles=10 + math.prod(block) / 2)]


def cut_into_blocks(
    dst: Region, operands: Sequence[Region], rounds: int
) -> tuple[list[Region], tuple[int, int], int]:
    """The regions and the block for `runs_of_blocks`, and the count of its items."""
    whole = [region.broadcast_to(dst.shape) for region in (dst, *operands)]
    has_rounds = known(rounds) != 1
    regions = in_memory_order(*(region[0] if has_rounds else region for region in whole))
    for _ in range(regions[0].rank, _LEAST_RANK - has_rounds):
        regions = [region.new_axis(0) for region in regions]
    if has_rounds:
        regions = [
            part.restrided((rounds, *part.shape), (region.strides[0], *part.strides))
            for part, region in zip(regions, whole, strict=True)
        ]
    assert regions[0].has_adjacent_last_axis
    *outer, height, width = regions[0].shape
    run = at_most(width, _BLOCK)
    rows = at_most(height, _BLOCK // run)
    return regions, (rows, run), math.prod(outer) * ceil_div(height, rows) * ceil_div(width, run)


def in_memory_order(lead: Region, *others: Region) -> list[Region]:
    """The regions broadcast to `lead`, in its order in memory, on as few axes as possible."""
    order = lead.axis_order
    return merge_axes(*(r.broadcast_to(lead.shape).transpose(*order) for r in (lead, *others)))
