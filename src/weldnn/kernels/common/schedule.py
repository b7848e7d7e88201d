"""The interfaces of schedules, which are the ways to run a convolution or one of its gradients."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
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
    """Which Winograd tiles the caller and the filters allow, and whether they must be used."""

    tiles: tuple[int, ...] = (4, 3, 2)
    """The allowed tile sizes, in outputs along one axis. If empty, Winograd is off."""
    is_forced: bool = False
    is_compact: bool = False
    """Whether to take the form with the smallest packed weights, and not the quickest."""

    def prefers(self, winograd_cycles: float, direct_cycles: float, costs: Costs) -> bool:
        return self.is_forced or winograd_cycles < costs.winograd_margin * direct_cycles


class Declined(NamedTuple):
    """A candidate's reason for not taking a problem. The text calls the candidate "it"."""

    reason: str


class Packing(Hashable, Protocol):
    """A layout of weights. Equal packings of one weight give equal arrays."""

    @property
    def shape(self) -> Shape: ...

    def steps(
        self, weight: Region, gain: Region | None, packed: Region, *, target: Target
    ) -> list[Step]:
        """Pack `weight * gain[out]`. `weight` is (out, in / groups, *kernel), with any strides."""


Pack = Callable[[Packing, Region], list[Step]]
"""Gives the steps that fill a region with the weight at hand, in some packing."""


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
        """The type that its input images must have, or None if it converts them as it reads."""
        return self.problem.dtypes[0]

    @property
    def cycles(self) -> float:
        """The estimated time on one core, with the weights not in cache."""
        return self.problem.flops / 2 / self.target.lanes / self.target.costs.fma_rate


def cycles_of_class(schedule: Schedule) -> float:
    """The estimated time at the size class's representative, so that a class chooses alike."""
    if is_open(schedule.problem):
        schedule = replace(schedule, problem=schedule.problem.of_class())
    return schedule.cycles


class ConvOperands(NamedTuple):
    """A convolution's regions. Images are (batch, *spatial, channels), with adjacent channels."""

    src: Region
    packed: Sequence[Region]
    """One for each of the schedule's `packings`."""
    epilogue: Epilogue[Region]
    dst: Region


class InputPart(NamedTuple):
    """Some channels of a concatenated input, read as if upsampled by 2 ** `zoom`."""

    image: Region
    zoom: int = 0
    planes: tuple[int, int] | None = None
    """If the images are the planes of a volume: the stride between planes, and the first."""


class ImageSchedule(Schedule):
    """A schedule whose result is an image: a convolution or a transposed convolution."""

    reads_planes = False
    """Whether it is for few channels, which it reads planar or as dense channels-last pixels."""

    @property
    @abstractmethod
    def packings(self) -> Sequence[Packing]: ...

    @property
    def packed_dtype(self) -> DType:
        return FLOAT32

    @abstractmethod
    def steps(self, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        """The steps. With `rounds` set to the batch size, work items go image by image."""

    @property
    def packs_in_items(self) -> bool:
        """Whether weights that must be packed in each run had best go to `steps_that_pack`."""
        return False

    def steps_that_pack(self, operands: ConvOperands, pack: Pack) -> list[Step]:
        """As `steps`, but each work item packs its own weights, so `operands` has none."""
        raise NotImplementedError

    @property
    def band_grain(self) -> int:
        """Bands must start at a multiple of this row count, or results' bits would change."""
        return 1

    def reads(self, src: Region) -> bool:
        """Whether it can read an image with these strides without a copy. Dense ones it can."""
        return src.has_adjacent_last_axis

    def takes_parts(self, channels: Sequence[int]) -> bool:
        """Whether its `steps_from` accepts `InputPart`s with these channel counts."""
        return False

    def in_pairs(self) -> "ImageSchedule | None":
        """The same product in the microkernel's paired form, if that is clearly quicker."""
        return None

    def for_band(self, window: Window) -> "ImageSchedule":
        """The schedule for one band, which runs on one thread and so is not cut for more."""
        problem, target = self.problem._replace(window=window), self.target._replace(threads=1)
        return replace(self, problem=problem, target=target)


class UnpackedSchedule(Schedule):
    """A forward convolution in float32 that reads its weight as it lies."""

    is_planar = False
    """Whether its images are (batch, channels, *spatial), of which only `dst` needs adjacent
    columns. Otherwise they are channels-last."""

    @abstractmethod
    def steps(
        self, src: Region, weight: Region, epilogue: Epilogue[Region], dst: Region
    ) -> list[Step]: ...


class GradientSchedule(Schedule):
    """A schedule that computes the weight's gradient from `dy` and `x`."""

    @abstractmethod
    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        """Images are (batch, *spatial, channels), and `dst` is shaped like the weight.

        All may have any strides.
        """

    @property
    def runs_on_bands(self) -> bool:
        return False


class GradientBand(NamedTuple):
    """Some rows of every image. Their pixels lie at one pitch, and have adjacent channels."""

    window: Window
    dy: Region
    x: Region
    adds: int
    """1 if it adds to the sums, and 0 if it overwrites them."""
    from_memory: Sequence[Region] = ()
    """This band's rows of the images that are not in cache. The next band's are prefetched."""


class BandedGradient(GradientSchedule):
    """A weight gradient that can be summed band by band."""

    @property
    def runs_on_bands(self) -> bool:
        return True

    @property
    @abstractmethod
    def sums_shape(self) -> Shape: ...

    @abstractmethod
    def band_step(self, band: GradientBand, sums: Region) -> Step:
        """Add each image's band to its entry of `sums`, which is (batch, *sums_shape).

        Work items go image by image.
        """

    @abstractmethod
    def finish_steps(self, sums: Region, dst: Region) -> list[Step]:
        """Add up dense `sums` of shape (any number, *sums_shape) into `dst`."""
