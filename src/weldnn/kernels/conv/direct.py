"""Schedules the general kernel: any convolution, and any batch of matrix products."""

import math
from dataclasses import dataclass, replace
from operator import attrgetter, methodcaller

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import DType
from weldnn.core.integers import round_up
from weldnn.core.sizes.symbolic import known
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.kernels.common.schedule import Algorithm, ConvOperands, Declined, ImageSchedule, Packing
from weldnn.kernels.gemm.blocking import Zeros, product_step
from weldnn.kernels.gemm.dot import FMA, WIDENING_FMA, fitting_dots
from weldnn.kernels.gemm.microkernel import Microtile, choose_split_microtile
from weldnn.kernels.gemm.packing import CheckedPacking, interleaved, panel_packing
from weldnn.kernels.gemm.paired_packing import QUAD, PairedPacking
from weldnn.kernels.gemm.pairing import IN_PAIRS, PAIRED_MICROTILE, paired_cycles
from weldnn.kernels.gemm.skipping import (
    SKIPS_ZEROS,
    Strips,
    Walk,
    choose_strips,
    fit_strips,
)
from weldnn.runtime import Region, Step
from weldnn.runtime.regions import viewed

_LEAST_PAIRED_PIXELS = 24  # fewer wait for their weights anyway


@dataclass(frozen=True)
class Direct(ImageSchedule):
    microtile: Microtile
    is_paired: bool = False

    @property
    def name(self) -> str:
        form = IN_PAIRS if self.is_paired else SKIPS_ZEROS * bool(self.strips)
        return f"{product_kind(self.problem.window)}, {self.microtile.name}{form}"

    @property
    def strips(self) -> Strips | None:
        """Those in which it skips zeros, or None if it does not."""
        return self._fitting_strips if self.target.skips_zeros else None

    @property
    def _fitting_strips(self) -> Strips | None:
        problem = self.problem
        sizes = problem.group_outputs, problem.group_inputs
        return choose_strips(self.microtile, *sizes, self.target) if problem.density < 1 else None

    @property
    def packings(self) -> list[Packing]:
        problem, lanes, terms = self.problem, self.target.lanes, self.microtile.terms
        width = self.microtile.width(lanes)
        plain = panel_packing(problem.weight_shape, problem.groups, width, round_up(width, lanes))
        if self.is_paired:
            return [PairedPacking(plain)]
        return [CheckedPacking(plain) if self.strips else interleaved(plain, terms, width)]

    @property
    def packed_dtype(self) -> DType:
        return self.microtile.dot.weights

    @property
    def cycles(self) -> float:
        problem = self.problem
        nbytes = math.prod(problem.weight_shape) * self.packed_dtype.itemsize
        terms = problem.group_inputs * problem.window.taps
        each = self.microtile.cycles(problem.group_outputs, terms, self.target)
        if strips := self.strips:
            walk = Walk(strips.run, strips.panels * self.microtile.vectors)
            each *= walk.relative_time(problem.density, self.target)
        return max(problem.pixels * problem.groups * each, nbytes / self.target.costs.cold_bytes)

    def with_float16_weights(self) -> "Direct | None":
        """The same schedule with half the bytes of weights, unless it would be slower."""
        is_free = self.target.widens_float16 and self.target.costs.widens_beside_fma
        if not (is_free and self.microtile.dot == FMA):
            return None
        return replace(self, microtile=self.microtile._replace(dot=WIDENING_FMA))

    def in_pairs(self) -> "Direct | None":
        problem, target = self.problem, self.target
        is_plain = self.microtile.dot == FMA and problem.groups == 1 and not self._fitting_strips
        if not (is_plain and target.costs.adds_beside_fma) or problem.in_channels % QUAD:
            return None
        sums = problem.out_channels, problem.in_channels * problem.window.taps, target
        share = paired_cycles(*sums) / self.microtile.cycles(*sums)
        if share > target.costs.pairing_margin or problem.of_class().pixels < _LEAST_PAIRED_PIXELS:
            return None
        return replace(self, microtile=PAIRED_MICROTILE, is_paired=True)

    def steps(self, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        problem, (src, (packed,), epilogue, dst) = self.problem, operands
        window: Window | None = problem.window
        lead = (rounds,) if known(rounds) != 1 else ()
        (packing,), zeros, pairs = self.packings, None, None
        if isinstance(packing, PairedPacking):
            packed, pairs = packing.parts(packed)
        if self.strips and isinstance(packing, CheckedPacking):
            packed, checks = packing.parts(packed)
            strips = fit_strips(self.strips, self.microtile, problem, self.target)
            zeros = Zeros(strips, checks.broadcast_to((*lead, *checks.shape)))
        groups, panels, *_, depth, width = packed.shape

        images = [by_group(image, groups) for image in (src, *epilogue.images(dst))]
        if rows := as_pixel_rows(problem, images, lead):
            images, window = rows, None
        weights = viewed(packed, groups, panels, problem.window.taps, depth, width)
        epilogue = epilogue.with_vectors(lambda vector: by_group(vector, groups))
        if lead:
            repeated = methodcaller("new_axis", 0, rounds)
            weights, epilogue = repeated(weights), epilogue.with_vectors(repeated)
        elif window and (problem.batch > 1 or not window.rank):
            window = window.with_leading_axis(problem.batch)
        elif window:
            images = [image[0] for image in images]
        epilogue = epilogue._replace(add=epilogue.add and images[1])
        operands = ConvOperands(images[0], [weights], epilogue, images[-1])
        step = product_step(
            operands,
            window,
            self.microtile,
            self.target,
            fill=problem.fill,
            zeros=zeros,
            pairs=pairs,
            drops_sign_of_zero=bool(self._fitting_strips),  # so that the switch changes no bits
        )
        return [step]


def schedule_direct(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> Direct | Declined:
    outputs, depth, taps = problem.group_outputs, problem.group_inputs, problem.window.taps
    if not (dots := fitting_dots(*problem.dtypes, target)):
        return Declined("no instruction multiplies {} by {}".format(*problem.dtypes))
    schedules = [
        Direct(problem, target, choose_split_microtile(outputs, depth, taps, target, dot))
        for dot in dots
        if depth % dot.terms == 0
    ]
    if not schedules:
        return Declined(f"a group's input channels, {depth}, do not fill whole dot products")
    return min(schedules, key=attrgetter("cycles")) if schedules[1:] else schedules[0]


def direct_cycles(problem: ConvProblem, target: Target) -> float:
    schedule = schedule_direct(problem, target, Algorithm())
    return schedule.cycles if isinstance(schedule, Direct) else math.inf


def by_group(tensor: Region, groups: int) -> Region:
    """Split the last axis into (group, channel)."""
    return tensor.split_axis(-1, groups, tensor.shape[-1] // groups)


def as_pixel_rows(problem: ConvProblem, images: list[Region], lead: Shape) -> list[Region] | None:
    """A pointwise problem's images as [*lead, pixel, group, channel], if their strides allow."""
    if not problem.window.is_pointwise:
        return None
    pixels = problem.pixels // math.prod(lead)
    rows = [image.reshape(*lead, pixels, *image.shape[-2:]) for image in images]
    return [*filter(None, rows)] if all(rows) else None


def product_kind(window: Window) -> str:
    return "dense" if not window.rank else "1×1" if window.taps == 1 else "direct"
