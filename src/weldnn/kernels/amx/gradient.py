"""Schedules a weight gradient on the matrix unit, with split-K over blocks of pixels."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import BFLOAT16, FLOAT32
from weldnn.core.integers import ceil_div, even_share
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.jit.amx import ROW_BYTES, ROWS
from weldnn.kernels.amx.blocks import (
    SIDE,
    Axis,
    Product,
    choose_cut,
    odd,
    plane_cells,
    planes,
    positions,
)
from weldnn.kernels.amx.forward import as_blocks, has_few_channels, with_batch
from weldnn.kernels.amx.outer_products import Operand, Shares, sum_outer_products
from weldnn.kernels.common.schedule import Algorithm, Declined, GradientBand
from weldnn.kernels.common.windows import Sliding, padding_run
from weldnn.kernels.conv.direct import product_kind
from weldnn.kernels.conv.direct_gradient import OuterProductGradient
from weldnn.kernels.gemm.dot import Dot, matrix_dot
from weldnn.kernels.gemm.split_k import summed_shares
from weldnn.kernels.movement.adjacent import with_adjacent_channels, zero_padded
from weldnn.runtime import Region, Step, scratch

_MOST_POSITIONS = 512
_USUAL_CHUNKS = 4
_ENOUGH_SHARES = 64
_IMAGES_TO_SUMS = 16  # the images are at least this many times larger than all shares' sums
_PREPARING = 250  # cycles to pair and transpose 32 positions of a chunk


@dataclass(frozen=True)
class GradientOnMatrixUnit(OuterProductGradient):
    dot: Dot
    input_dtype = None

    @property
    def name(self) -> str:
        return f"{product_kind(self.problem.window)} weight gradient, AMX{self.dot.suffix}"

    @property
    def runs_on_bands(self) -> bool:
        return not self._as_runs

    @property
    def cycles(self) -> float:
        problem = _runs_as_channels(self.problem) if self._as_runs else self.problem
        (outputs, inputs), costs = _chunks(problem), self.target.costs
        microtiles = outputs * inputs * problem.window.taps
        axes, blocks = self._cut(problem, with_batch(problem))
        steps = math.prod(blocks) * ceil_div(positions(axes), SIDE)
        step = microtiles * costs.matrix_step + (outputs + inputs * planes(axes)) * _PREPARING
        return problem.groups * (steps * step + microtiles * costs.matrix_epilogue)

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        problem, target, steps = self.problem, self.target, list[Step]()
        dy = with_adjacent_channels(dy, steps, target)
        if self._as_runs:
            problem, x = _runs_as_channels(problem), _runs(x, problem.window, steps, target)
        window, images = as_blocks(problem, [dy, with_adjacent_channels(x, steps, target)])
        axes, blocks = self._cut(problem, window)
        affordable = (dy.size + x.size) // (_IMAGES_TO_SUMS * dst.size)
        share_blocks = ceil_div(math.prod(blocks), min(max(affordable, 1), _ENOUGH_SHARES))
        make_step = partial(
            self._step, window, images, axes, Shares(blocks, share_blocks, 0), target
        )
        shares, ordered = ceil_div(math.prod(blocks), share_blocks), dst.move_axis(1, -1)
        return steps + summed_shares(make_step, shares, self.sums_shape, ordered, target)

    def band_step(self, band: GradientBand, sums: Region) -> Step:
        problem = self.problem._replace(window=band.window)
        window, images = as_blocks(problem, [band.dy, band.x], problem.batch)
        axes, blocks = self._cut(problem, window, by_image=True)
        split = Shares(blocks, math.prod(blocks[1:]), band.adds)
        return self._step(window, images, axes, split, self.target._replace(threads=1), sums)

    @property
    def _as_runs(self) -> bool:
        return has_few_channels(self.problem, self.dot)

    def _cut(
        self, problem: ConvProblem, window: Window, *, by_image: bool = False
    ) -> tuple[list[Axis], Shape]:
        """A block's axes and the block counts. They order the sums, so threads play no part."""
        outputs, inputs = (min(count, _USUAL_CHUNKS) for count in _chunks(problem))
        product = Product(window, 1, inputs, outputs, most_positions=_MOST_POSITIONS)
        _, cut = choose_cut(product, self.target._replace(threads=1), by_image=by_image)
        axes = product.axes(cut)
        return axes, tuple(map(ceil_div, window.output, (axis.block for axis in axes)))

    def _step(
        self,
        window: Window,
        images: list[Region],
        axes: list[Axis],
        split: Shares,
        target: Target,
        sums: Region,
    ) -> Step:
        dy, x = images
        (shares, groups, _, _), taps = sums.shape, window.taps
        chunks = [ceil_div(image.shape[-1], SIDE) for image in images]
        outputs, inputs = _runs_of_chunks(chunks, axes, shares * groups, target)
        steps, cells = ceil_div(positions(axes), SIDE), plane_cells(axes)
        step = sum_outer_products(
            dy,
            x,
            sums.split_axis(-1, taps, x.shape[-1]),
            axes,
            Sliding.of(window, padding_run(max(dy.shape[-1], x.shape[-1]))),
            split,
            Operand(
                scratch((1, (steps + 1) * SIDE), np.int64),
                scratch((outputs, steps, SIDE, SIDE), BFLOAT16),
            ),
            Operand(
                scratch((planes(axes), cells + ROWS), np.int64),
                scratch((inputs, planes(axes), odd(cells - steps * ROWS), 2 * SIDE), BFLOAT16),
            ),
            scratch((taps,), np.int64),
            scratch((inputs, outputs, taps, SIDE, SIDE), FLOAT32),
            dot=self.dot,
        )
        return step.over(shares * groups * math.prod(map(ceil_div, chunks, (outputs, inputs))))


def _chunks(problem: ConvProblem) -> tuple[int, int]:
    return ceil_div(problem.group_outputs, SIDE), ceil_div(problem.group_inputs, SIDE)


def _runs_of_chunks(chunks: list[int], axes: list[Axis], others: int, target: Target) -> list[int]:
    """A work item's chunks of outputs and inputs: all that fit L2 and leave each thread work."""
    runs, taps = [*chunks], math.prod(axis.taps for axis in axes)
    least = 4 * target.threads if target.threads > 1 else 1
    while max(runs) > 1:
        lines = runs[0] * positions(axes) + runs[1] * planes(axes) * plane_cells(axes)
        nbytes = lines * ROW_BYTES + math.prod(runs) * taps * SIDE * SIDE * FLOAT32.itemsize
        if (
            nbytes <= target.l2 * 3 // 4
            and others * math.prod(map(ceil_div, chunks, runs)) >= least
        ):
            break
        side = runs.index(max(runs))
        runs[side] = even_share(chunks[side], runs[side] - 1)
    return runs


def _runs_as_channels(problem: ConvProblem) -> ConvProblem:
    """The same problem, with all the pixels under one filter row as one pixel's channels."""
    window = problem.window
    channels = problem.in_channels * window.kernel[-1]
    return problem._replace(in_channels=channels, window=window.with_last_axis(window.output[-1]))


def _runs(x: Region, window: Window, steps: list[Step], target: Target) -> Region:
    """The input of `_runs_as_channels`: a padded copy of `x`, viewed with overlapping pixels."""
    *outer, _, channels = x.shape
    sides = {x.rank - 2: (window.before[-1], window.after[-1])}
    padded = zero_padded(x, sides, range(x.rank), steps, target)
    shape = *outer, window.output[-1], window.kernel[-1] * channels
    return padded.restrided(shape, (*padded.strides[:-2], window.stride[-1] * channels, 1))


def schedule_gradient_on_matrix_unit(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> GradientOnMatrixUnit | Declined:
    if not (dot := matrix_dot(*problem.dtypes, target)) or 0 in problem.input_shape:
        return Declined("it takes pixels, and a matrix unit for bfloat16")
    return GradientOnMatrixUnit(problem, target, dot)
