"""Empty sums: cells that no tap of a transposed convolution reaches, and empty images."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from weldnn.core.conv import ConvProblem
from weldnn.core.epilogue import Epilogue
from weldnn.core.target import Target
from weldnn.core.transposed import Phase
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
    epilogue: Epilogue[Region], dst: Region, by_axis: Sequence[Sequence[Phase]]
) -> list[Step]:
    """Steps that apply the epilogue to zero, in the cells of `dst` that lie in no phase."""
    if epilogue == Epilogue(add=dst):
        return []
    steps, channels = [], dst.shape[-1]
    for *addend, gap in zip(*(_gaps(t, by_axis) for t in epilogue.images(dst)), strict=True):
        if gap.size:
            step = fill_zero_sums(epilogue._replace(add=addend[0]) if addend else epilogue, gap)
            steps.append(step.over(gap.size // channels, cycles=4 + channels / 2))
    return steps


def _gaps(image: Region, by_axis: Sequence[Sequence[Phase]]) -> Iterator[Region]:
    """Views that together hold the cells outside all phases. `by_axis` is for the last axes."""
    if not by_axis:
        return
    axis, (reached, *later) = image.rank - 1 - len(by_axis), by_axis
    if not reached:
        yield image
        return
    size, stride = image.shape[axis], reached[0].cells.step
    firsts = [phase.cells.start for phase in reached]
    periods, rest = divmod(size, stride)
    whole, last = image.split_axis(axis, periods, stride), image.narrow(axis, size - rest, size)
    for previous, following in pairwise([-1, *firsts, stride]):
        yield whole.narrow(axis + 1, previous + 1, following)
        yield last.narrow(axis, previous + 1, following)
    for phase in reached:
        yield from _gaps(image[*(slice(None),) * axis, phase.cells.as_slice], later)


class EmptyGradient(GradientSchedule):
    name = "zeros"

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        return zero_steps(dst, self.target)


def schedule_empty_gradient(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> EmptyGradient | Declined:
    return EmptyGradient(problem, target) if 0 in problem.input_shape else Declined("it has terms")
