"""What every way of running a convolution or one of its gradients offers."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import FLOAT32, DType
from weldnn.core.epilogue import Epilogue
from weldnn.core.sizes.symbolic import is_open
from weldnn.core.target import Costs, Target
from weldnn.core.window import Window
from weldnn.runtime import Region, Step


class Algorithm(NamedTuple):
    """How much of Winograd's algorithm the caller and the filters allow."""

    tiles: tuple[int, ...] = (4, 3, 2)
    """The outputs along an axis of a tile."""
    is_forced: bool = False

    def prefers(self, winograd_cycles: float, direct_cycles: float, costs: Costs) -> bool:
        return self.is_forced or winograd_cycles < costs.winograd_margin * direct_cycles


class Declined(NamedTuple):
    """What a candidate returns in place of a schedule. The reason calls the candidate "it"."""

    reason: str


class Packing(Hashable, Protocol):
    """A layout of weights. Equal packings of one weight give equal arrays."""

    @property
    def shape(self) -> Shape: ...

    def steps(
        self, weight: Region, gain: Region | None, packed: Region, *, target: Target
    ) -> list[Step]:
        """`weight` is (out, in / groups, *kernel) with any strides. `gain` scales each output."""


@dataclass(frozen=True)
class Schedule:
    """One way to run a problem. Making one compiles nothing."""

    problem: ConvProblem
    """The forward convolution, also for its gradients."""
    target: Target
    notes: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    """Why candidates that are usually quicker for such a problem were not chosen."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def is_winograd(self) -> bool:
        return False

    @property
    def runs_on_bands(self) -> bool:
        """Whether it can take its images some rows at a time, inside `fuse`."""
        return not self.is_winograd

    @property
    def input_dtype(self) -> DType | None:
        """The type in which it needs its images, unless it converts them as it reads."""
        return self.problem.dtypes[0]

    @property
    def cycles(self) -> float:
        """An estimate for one core, with cold weights."""
        return self.problem.flops / 2 / self.target.lanes / self.target.costs.fma_rate


def cycles_of_class(schedule: Schedule) -> float:
    """An estimate that is the same for all sizes of a class, as a choice of schedule must be."""
    if is_open(schedule.problem):
        schedule = replace(schedule, problem=schedule.problem.of_class())
    return schedule.cycles


class ConvOperands(NamedTuple):
    """Images are (batch, *spatial, channels), with adjacent channels and any other strides."""

    src: Region
    packed: Sequence[Region]
    """One for each of the schedule's `packings`."""
    epilogue: Epilogue[Region]
    dst: Region


class InputPart(NamedTuple):
    """Some of the input's channels, to be read as if upsampled by 2 ** `zoom`."""

    image: Region
    zoom: int = 0
    planes: tuple[int, int] | None = None
    """Where the images are a volume's planes: the stride, and the first one to read."""


class ImageSchedule(Schedule):
    """From an image and weights to an image: a convolution, or its transpose."""

    reads_planes = False
    """Whether it wants few channels close together, in planes or pixels, and not any rows."""

    @property
    @abstractmethod
    def packings(self) -> Sequence[Packing]: ...

    @property
    def packed_dtype(self) -> DType:
        return FLOAT32

    @abstractmethod
    def steps(self, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        """With `rounds`, which is then the batch size, items go through the images in order."""

    @property
    def band_grain(self) -> int:
        """Its bands start at multiples of this, or their bits would depend on where they start."""
        return 1

    def reads(self, src: Region) -> bool:
        """Whether it takes this image as it lies. It takes any dense one."""
        return src.has_adjacent_last_axis

    def takes_parts(self, channels: Sequence[int]) -> bool:
        """Whether it has `steps_from`, for `InputPart`s of so many channels."""
        return False

    def for_band(self, window: Window) -> "ImageSchedule":
        """A band runs on one thread, so nothing in it is cut for more."""
        problem, target = self.problem._replace(window=window), self.target._replace(threads=1)
        return replace(self, problem=problem, target=target)


class GradientSchedule(Schedule):
    """From two images to the gradient of the weight."""

    @abstractmethod
    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        """Images are (batch, *spatial, channels), and `dst` is shaped like the weight.

        All may have any strides.
        """

    @property
    def runs_on_bands(self) -> bool:
        return False


class BandedGradient(GradientSchedule):
    @property
    def runs_on_bands(self) -> bool:
        return True

    @property
    @abstractmethod
    def sums_shape(self) -> Shape: ...

    @abstractmethod
    def band_step(
        self,
        window: Window,
        dy: Region,
        x: Region,
        sums: Region,
        *,
        first: bool,
        banded: Sequence[Region] = (),
    ) -> Step:
        """Adds each image's band to its own `sums`, which are (batch, *sums_shape).

        The `first` band overwrites them. Items go through the images in order. The pixels of a
        band lie at one pitch, and have adjacent channels. `banded` has this band's rows of
        whatever images come from memory. The next band's are prefetched meanwhile.
        """

    @abstractmethod
    def finish_steps(self, sums: Region, dst: Region) -> list[Step]:
        """Adds up dense sums of (any number, *sums_shape)."""
