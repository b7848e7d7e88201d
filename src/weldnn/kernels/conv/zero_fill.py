"""Empty sums: cells that no tap of a transposed convolution reaches, and empty images."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from weldnn.core.conv import ConvProblem
from weldnn.core.epilogue import Epilogue
from weldnn.core.sizes.symbolic import Span, at_least, at_most, known
from weldnn.core.target import Target
from weldnn.jit import Kernel, View
from weldnn.kernels.common.epilogue import Destination
from weldnn.kernels.common.schedule import Algorithm, Declined, GradientSchedule
from weldnn.kernels.movement.reorder import zero_steps
from weldnn.runtime import Region, Step, kernel


@kernel
def fill_zero_sums(k: Kernel, epilogue: Epilogue[View], dst: View) -> None:
    """An item is one pixel, which gets the epilogue alone. Channels are the last axis."""
    for pixel in k.work(*dst.shape[:-1]):
        destination = Destination(epilogue, [[t[*pixel]] for t in epilogue.images(dst)])
        for c, count in k.vectors(dst.shape[-1]):
            destination.store([k.zeros(dst.element.computed)], c, count)


def zero_fill_steps(
    epilogue: Epilogue[Region], dst: Region, reached: Sequence[Sequence[Span]]
) -> list[Step]:
    """Steps that apply the epilogue to zero, in the cells of `dst` that lie in no phase.

    `reached` has the cells of each phase, for each spatial axis.
    """
    steps = []
    for *addend, gap in zip(*(_gaps(t, reached) for t in epilogue.images(dst)), strict=True):
        if known(pixels := math.prod(gap.shape[:-1])) != 0 and epilogue != Epilogue(add=dst):
            step = fill_zero_sums(epilogue._replace(add=addend[0]) if addend else epilogue, gap)
            steps.append(step.over(pixels, cycles=4 + dst.shape[-1] / 2))
    return steps


def _gaps(image: Region, reached: Sequence[Sequence[Span]]) -> Iterator[Region]:
    """Views that together hold the cells outside all phases. `reached` is for the last axes."""
    if not reached:
        return
    axis, (phases, *later) = image.rank - 1 - len(reached), reached
    if not phases:
        yield image
        return
    if len(phases) < (stride := phases[0].step):
        periods, rest = divmod(image.shape[axis], stride)
        whole, firsts = image.split_axis(axis, periods, stride), sorted(p.start for p in phases)
        for previous, following in pairwise([-1, *firsts, stride]):
            if following > (start := previous + 1):
                yield whole.spanned(axis + 1, Span(start, following - start))
                length = at_least(at_most(following, rest) - start, 0)
                yield image.spanned(axis, Span(periods * stride + start, length))
    for cells in phases:
        yield from _gaps(image.spanned(axis, cells), later)


class EmptyGradient(GradientSchedule):
    name = "zeros"

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        return zero_steps(dst, self.target)


def schedule_empty_gradient(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> EmptyGradient | Declined:
    return EmptyGradient(problem, target) if 0 in problem.input_shape else Declined("it has terms")
