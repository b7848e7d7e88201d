"""Schedules any convolution on AMX: stage a block's inputs, then multiply them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import FLOAT32, DType
from weldnn.core.integers import ceil_div, round_up
from weldnn.core.sizes.size import in_loop
from weldnn.core.sizes.symbolic import known, typical
from weldnn.core.target import CACHE_LINE, Target
from weldnn.core.window import Window, make_window
from weldnn.jit.amx import ROWS
from weldnn.kernels.amx.blocks import (
    SIDE,
    STEP_BYTES,
    Axis,
    Product,
    choose_cut,
    odd,
    plane_cells,
    planes,
    positions,
)
from weldnn.kernels.amx.packing import MatrixPacking
from weldnn.kernels.amx.product import ADDRESSES, Pacing, Tables, multiply_blocks
from weldnn.kernels.amx.staging import Runs, stage_inputs
from weldnn.kernels.common.prefetch import Streams
from weldnn.kernels.common.schedule import (
    Algorithm,
    ConvOperands,
    Declined,
    ImageSchedule,
    InputPart,
    Packing,
)
from weldnn.kernels.common.windows import Sliding, padding_run
from weldnn.kernels.conv.direct import as_pixel_rows, by_group, product_kind
from weldnn.kernels.gemm.dot import Dot, matrix_dot
from weldnn.kernels.gemm.microkernel import Panels
from weldnn.kernels.gemm.packing import panel_packing
from weldnn.kernels.pointwise.elementwise import WIDEST_SPACING
from weldnn.runtime import Region, Step, fuse, scratch

_LEAST_PREFETCHED = 2**16  # bytes of weights


@dataclass(frozen=True)
class OnMatrixUnit(ImageSchedule):
    dot: Dot
    as_runs: bool = False
    """For few channels: whether the pixels under one filter row count as one run of inputs."""
    input_dtype = None

    @property
    def name(self) -> str:
        kind = product_kind(self.problem.window)
        return f"{kind}, AMX{' by rows' * self.as_runs}{self.dot.suffix}"

    @property
    def packings(self) -> list[Packing]:
        plain = panel_packing(self.problem.weight_shape, self.problem.groups, SIDE, SIDE)
        return [MatrixPacking(plain, self._depth, self.dot.terms)]

    @property
    def packed_dtype(self) -> DType:
        return self.dot.weights

    @property
    def cycles(self) -> float:
        product = self._product(with_batch(self.problem))
        return choose_cut(product, self.target._replace(threads=1))[0]

    @property
    def reads_planes(self) -> bool:  # type: ignore[override]
        return self.as_runs

    def reads(self, src: Region) -> bool:
        if not self.as_runs or _has_few_planes(src):
            return self.as_runs or src.has_adjacent_last_axis
        return src.has_adjacent_last_axis and (
            src.shape[-2] == 1 or src.strides[-2] == src.shape[-1]
        )

    def takes_parts(self, channels: Sequence[int]) -> bool:
        is_whole = not any(count % self._chunk for count in channels[:-1])
        is_pointwise = self.problem.window.is_pointwise
        return is_whole and self.problem.groups == 1 and not (self.as_runs or is_pointwise)

    def steps(self, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        return self.steps_from([InputPart(operands.src)], operands, rounds=rounds)

    def steps_from(
        self, sources: Sequence[InputPart], operands: ConvOperands, rounds: int = 1
    ) -> list[Step]:
        """As `steps`, for an input that is the concatenation of `sources`."""
        problem, (_, (packed,), epilogue, dst) = self.problem, operands
        window, images = as_blocks(
            problem, [*(s.image for s in sources), *epilogue.images(dst)], rounds
        )
        is_rows = window.rank == 2 and window.is_pointwise and not in_loop(window.size[1])
        is_rows = is_rows and window.size[1] >= SIDE
        is_whole = images[0].dtype == self.dot.inputs and not self._depth % self._chunk
        product = self._product(window)._replace(is_in_place=is_rows and is_whole)
        _, cut = choose_cut(product, self.target, by_image=known(rounds) != 1)
        axes = product.axes(cut)
        blocks = [
            ceil_div(size, axis.block) for size, axis in zip(window.output, axes, strict=True)
        ]
        items, steps = (*blocks, problem.groups, cut.shares), list[Step]()
        if product.is_in_place and known(axes[0].block) == 1 and axes[1].block >= SIDE:
            inputs = self._in_place(images[0], axes[1].block, blocks)
        else:
            inputs = chunks = staging_area(product.chunks, axes, self.dot)
            for src, part in zip(images, sources, strict=False):
                steps.append(self._staging(src, part.zoom, chunks, window, axes, items))
                chunks = chunks[src.shape[-1] // self._chunk :]
            for size in reversed(items[:-1]):
                inputs = inputs.new_axis(0, size)
        epilogue = epilogue.with_vectors(lambda vector: by_group(vector, problem.groups))
        tables = Tables(
            scratch((product.steps,), np.int64),
            scratch((2, round_up(positions(axes), ADDRESSES)), np.int64),
            scratch((problem.group_outputs,), FLOAT32),
        )
        multiplying = multiply_blocks(
            inputs,
            packed,
            epilogue._replace(add=epilogue.add and images[-2]),
            images[-1],
            axes,
            cut.shares,
            _pacing(product, axes),
            tables,
            dot=self.dot,
            panels=Panels(SIDE, (problem.group_outputs - 1) % SIDE + 1),
            is_staged=bool(steps),
        )
        steps = [step.over(math.prod(items)) for step in (*steps, multiplying)]
        return [fuse([steps], math.prod(items))] if steps[1:] else steps

    @property
    def _depth(self) -> int:
        return self.problem.group_inputs * (self.problem.window.kernel[-1] if self.as_runs else 1)

    @property
    def _chunk(self) -> int:
        return ROWS * self.dot.terms

    def _product(self, window: Window) -> Product:
        if self.as_runs:  # each output then has a cell of its own along the last axis
            window = window.with_last_axis(window.output[-1])
        panels = ceil_div(self.problem.group_outputs, SIDE)
        return Product(window, self.problem.groups, ceil_div(self._depth, self._chunk), panels)

    def _staging(
        self, src: Region, zoom: int, chunks: Region, window: Window, axes: list[Axis], items: Shape
    ) -> Step:
        length = axes[-1].block * window.stride[-1] * src.shape[-1] + self._depth + self._chunk
        return stage_inputs(
            src,
            chunks,
            axes,
            window.output,
            Sliding.of(window, padding_run(self._depth, self.problem.fill, src.dtype)),
            zoom,
            Runs(scratch((length,), self.dot.inputs), self._depth) if self.as_runs else None,
            items,
            rest=(self._depth if self.as_runs else src.shape[-1]) % self._chunk,
            planes=0 if src.has_adjacent_last_axis else src.shape[-1],
        )

    def _in_place(self, src: Region, block: int, blocks: list[int]) -> Region:
        """View `src` as if staged. That needs rows of whole chunks, already in the right type."""
        image, pixel, group, _ = src.strides
        shape = *blocks, self.problem.groups, self._depth // self._chunk, 1, block, self._chunk
        return src.restrided(shape, (image, block * pixel, group, self._chunk, 0, pixel, 1))


def _has_few_planes(src: Region) -> bool:
    return src.strides[-2] == 1 and src.shape[-1] <= WIDEST_SPACING


def staging_area(chunks: int, axes: list[Axis], dot: Dot) -> Region:
    """Scratch for a block's inputs, as [chunk, plane, position, element]."""
    cells = odd(plane_cells(axes))
    return scratch((chunks, planes(axes), cells, ROWS * dot.terms), dot.inputs)


def with_batch(problem: ConvProblem) -> Window:
    """The window with the batch as its first axis. A pointwise one goes over one row of pixels."""
    if problem.window.is_pointwise:
        return make_window((1, problem.pixels), 1)
    return problem.window.with_leading_axis(problem.batch)


def as_blocks(
    problem: ConvProblem, images: list[Region], rounds: int = 1
) -> tuple[Window, list[Region]]:
    """The window of `with_batch` if strides allow, and the images as [*spatial, group, channel]."""
    images = [by_group(image, problem.groups) for image in images]
    if rows := as_pixel_rows(problem, images, (rounds,)):
        size = rounds, problem.pixels // rounds
        return Window(size, (1, 1), (1, 1), (1, 1), (0, 0), (0, 0)), rows
    return problem.window.with_leading_axis(problem.batch), images


def has_few_channels(problem: ConvProblem, dot: Dot) -> bool:
    """Whether several pixels under a row of the filter fit a row of a register."""
    window, is_few = problem.window, 2 * problem.in_channels <= ROWS * dot.terms
    return is_few and problem.groups == 1 and window.dilation[-1:] == (1,) and window.kernel[-1] > 1


def _pacing(product: Product, axes: list[Axis]) -> Pacing:
    """Spread a panel's prefetches over all the microtiles of the panel before."""
    nbytes = ceil_div(STEP_BYTES // Streams.COUNT, ceil_div(typical(positions(axes)), SIDE))
    prefetches = ceil_div(nbytes, CACHE_LINE)
    is_worthwhile = product.groups * product.panels * product.steps * STEP_BYTES > _LEAST_PREFETCHED
    return Pacing(
        ceil_div(SIDE, product.steps), prefetches * is_worthwhile, ceil_div(nbytes, prefetches)
    )


def schedule_on_matrix_unit(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> OnMatrixUnit | Declined:
    if not (dot := matrix_dot(*problem.dtypes, target)):
        return Declined(f"no matrix unit multiplies {' by '.join(map(str, problem.dtypes))}")
    if 0 in problem.input_shape or not problem.pixels:
        return Declined("it takes images with pixels")
    schedules = [OnMatrixUnit(problem, target, dot)]
    if has_few_channels(problem, dot):
        schedules.append(OnMatrixUnit(problem, target, dot, as_runs=True))
    return min(schedules, key=attrgetter("cycles"))
