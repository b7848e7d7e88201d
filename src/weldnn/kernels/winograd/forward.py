"""Schedules Winograd convolution: transform, multiply and transform back, a block at a time.

After Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016).
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from operator import attrgetter, itemgetter

import numpy as np

from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import BFLOAT16, FLOAT32, INT16, DType
from weldnn.core.integers import ceil_div, round_up, trailing_zeros
from weldnn.core.sizes.symbolic import at_most, is_open, known, typical
from weldnn.core.target import CACHE_LINE, LINE_FLOATS, Target
from weldnn.core.window import Window
from weldnn.kernels.common.schedule import (
    Algorithm,
    ConvOperands,
    Declined,
    ImageSchedule,
    InputPart,
    Pack,
    Packing,
)
from weldnn.kernels.common.windows import padding_run
from weldnn.kernels.conv.direct import direct_cycles
from weldnn.kernels.gemm.dot import FMA, fitting_dots
from weldnn.kernels.winograd.checks import Extremes
from weldnn.kernels.winograd.matrices import Axes, F, Matrix, mix_windows
from weldnn.kernels.winograd.on_the_fly import OnTheFlyProduct
from weldnn.kernels.winograd.prepacked import PrepackedProduct
from weldnn.kernels.winograd.recompute import direct_row
from weldnn.kernels.winograd.sharing import SplitBy, choose_split, has_slices_for_all
from weldnn.kernels.winograd.tiles import CHANNELS_AT_ONCE, TiledInput, Tiles
from weldnn.kernels.winograd.transforms import transform_inputs, transform_outputs
from weldnn.runtime import Region, Step, fuse, scratch, temporary
from weldnn.runtime.regions import viewed

_CYCLES = attrgetter("cycles")
_Multiply = Callable[[Region], list[Step]]
_Finish = Callable[[Region], Step]
_UNROLLED_ROWS = 4  # of weights in the microkernel's loop, so that shorter sums share its code
_MOST_REPEATS = 4  # threads that may each repeat the input transform
_LEAST_SHARE = 64  # output channels for each of those
_LEAST_PACKED_L2S = 4  # smaller transformed filters cost little, wherever they are stored
_TRANSFORM_CYCLES = 12  # roughly, for one channel of a tile
_MOST_STACKED, _MOST_MICROTILES = 8, 8  # planes of a volume in a block, and microtiles in each
_MOST_SPAN = 12  # a column of the tile has to fit the registers
_MOST_BFLOAT16_SPAN = 4  # F(2,3) has 1.7 times the error of a direct product, and F(4,3) 4 times


@dataclass(frozen=True)
class Winograd(ImageSchedule):
    axes: Axes
    product: PrepackedProduct | OnTheFlyProduct
    estimate: float
    is_winograd, input_dtype = True, None

    @property
    def cycles(self) -> float:
        return self.estimate

    @property
    def name(self) -> str:
        on_the_fly = ", on the fly" * isinstance(self.product, OnTheFlyProduct)
        stacked = f", {stack[0]} planes at once" if (stack := self._stack()) else ""
        return winograd_name(self.axes) + on_the_fly + self.product.dot.suffix + stacked

    @property
    def packings(self) -> list[Packing]:
        return [self.product.packing]

    @property
    def packed_size(self) -> int:
        return math.prod(self.product.packing.shape)

    @property
    def packed_dtype(self) -> DType:
        return self.product.dot.weights

    def steps(self, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        assert rounds == 1, "blocks of tiles run on from one image to the next"
        (src, packed, epilogue, dst), window, steps = operands, self.problem.window, []
        if window.rank < 3:
            return self.steps_from([InputPart(src)], operands)
        firsts = [z * window.dilation[0] - window.before[0] for z in range(filter_planes(window))]
        stack = self._stack()
        for n in range(self.problem.batch):
            sources = [InputPart(src[n], planes=(window.stride[0], first)) for first in firsts]
            volume = ConvOperands(src[n], packed, epilogue.with_add(itemgetter(n)), dst[n])
            steps += (
                self._stacked_steps(volume, *stack) if stack else self.steps_from(sources, volume)
            )
        return steps

    @property
    def packs_in_items(self) -> bool:
        """If the transformed filters would go to memory and back, and far outweigh the tiles."""
        problem, target, (slices, _) = self.problem, self.target, self.product.slices
        is_plain = isinstance(self.product, PrepackedProduct) and self.product.dot is FMA
        if not is_plain or problem.groups > 1 or problem.window.rank > 2:
            return False
        tiles = math.prod(tile_grid(problem.batch, planar_window(problem.window), self.axes))
        is_heavy = self.packed_size * FLOAT32.itemsize > _LEAST_PACKED_L2S * target.l2
        has_few_tiles = 2 * typical(tiles) <= problem.out_channels
        return is_heavy and has_few_tiles and has_slices_for_all(slices, target)

    def steps_that_pack(self, operands: ConvOperands, pack: Pack) -> list[Step]:
        """A slice's filters go to scratch that all layers reuse, and so stay in cache."""
        slices, *shape = self.product.packing.shape
        packed = scratch(shape, self.packed_dtype).new_axis(0, slices)
        operands, packing = operands._replace(packed=[packed]), pack(self.product.packing, packed)
        return self.steps_from([InputPart(operands.src)], operands, packing=packing)

    def takes_parts(self, channels: Sequence[int]) -> bool:
        return True

    @property
    def can_pool(self) -> bool:
        """Whether a 2×2 max pool can be fused, which needs tiles made of whole 2×2 squares."""
        is_dilated = max(self.problem.window.dilation) > 1
        return not (is_dilated or any(axis.outputs % 2 for axis in self.axes))

    def steps_from(
        self,
        sources: Sequence[InputPart],
        operands: ConvOperands,
        pooled: Region | None = None,
        packing: Sequence[Step] = (),
    ) -> list[Step]:
        """As `steps`, for an input that is the concatenation of `sources`.

        `pooled` gets the maximum of every 2×2 square of the result. With `packing`, a work item
        runs its slice's share of those steps, and then takes all the tiles.
        """
        problem, window = self.problem, planar_window(self.problem.window)
        grid = tile_grid(operands.dst.shape[0], window, self.axes)
        tiles, count = Tiles(grid, (window.dilation[0], window.dilation[1])), math.prod(grid)
        by, parts = choose_split(problem, self.product, typical(count), self.target)
        block_tiles = self.product.block_tiles(count, parts)
        if packing:
            assert isinstance(self.product, PrepackedProduct)
            by, block_tiles = SplitBy.SLICE, self.product.with_spare_tiles(count)
        blocks = 1 if packing else ceil_div(count, block_tiles)
        depth = problem.in_channels * filter_planes(problem.window)
        is_one_block = by is SplitBy.SLICE and known(blocks) == 1
        repeats = is_one_block and not packing and self._repeats_transform()
        dtype, private = self.product.dot.inputs, by is SplitBy.BLOCK or repeats
        inputs = transformed_tiles(blocks, self.axes, block_tiles, depth, dtype, private=private)
        readers, extremes, input_steps = self._transforms(sources, inputs, tiles, private)

        def finish(products: Region) -> Step:
            by_product = [
                Extremes(*(viewed(r, blocks * block_tiles, 1) for r in magnitudes))
                for magnitudes in extremes
                if by is SplitBy.POSITION
            ]
            return self._finish(tiles, operands, pooled, readers, by_product or extremes, products)

        terms = self._nonzero_terms(sources)
        multiply = partial(self.product.steps, inputs, operands.packed[0], terms=terms)
        if by is SplitBy.POSITION:
            return [*input_steps, *self._multiply_then_finish(inputs, multiply, finish)]
        output_step = self._multiply_and_finish(inputs, multiply, finish)
        if packing:
            return [*input_steps, fuse([[*packing, output_step]], output_step.items)]
        if repeats:
            return [
                fuse(
                    [[fuse([input_steps] * self.target.threads), output_step]], self.target.threads
                )
            ]
        return (
            [fuse([[*input_steps, output_step]], blocks)]
            if by is SplitBy.BLOCK
            else [*input_steps, output_step]
        )

    def _transforms(
        self, sources: Sequence[InputPart], inputs: Region, tiles: Tiles, private: bool
    ) -> tuple[list[TiledInput], list[Extremes], list[Step]]:
        """The steps that transform `sources` into consecutive channels of `inputs`."""
        problem, window = self.problem, planar_window(self.problem.window)
        (blocks, _, _, block_tiles, _), dtype = inputs.shape, inputs.dtype
        readers, extremes, input_steps, first = [], [], [], 0
        for image, zoom, planes in sources:
            channels = image.shape[-1]
            padding = padding_run(CHANNELS_AT_ONCE, problem.fill, image.dtype)
            reader = TiledInput(
                planar_image(image), zoom, planes, window.before, window.dilation, padding
            )
            magnitudes = _extremes(blocks, block_tiles, private) if mix_windows(self.axes) else None
            step = transform_inputs(
                reader,
                inputs.narrow(-1, first, first + channels),
                tiles,
                window.output,
                magnitudes,
                axes=self.axes,
                last_lanes=channels % (self.target.lanes * (2 if dtype == INT16 else 1)),
            )
            input_steps.append(step.over(blocks * block_tiles, cycles=channels * _TRANSFORM_CYCLES))
            readers.append(reader)
            extremes += [magnitudes] if magnitudes else []
            first += channels
        return readers, extremes, input_steps

    def _stack(self) -> tuple[int, int] | None:
        """The planes of a volume that share a block, and its tiles in each. None if L2 lacks room.

        Neighbouring planes read the same inputs, which a block transforms only once.
        """
        problem, window, product = self.problem, self.problem.window, self.product
        taps, stride, planes = window.kernel[0], window.stride[0], window.output[0]
        if not isinstance(product, PrepackedProduct) or product.dot is not FMA:
            return None
        if window.rank < 3 or is_open(window) or window.dilation[0] > 1 or taps <= stride:
            return None
        room = self.target.l2 * 3 // 4 - self.packed_size * FLOAT32.itemsize
        for height in range(_MOST_STACKED, 1, -1):
            channels = ((height - 1) * stride + taps) * problem.in_channels + product.slices[1]
            tile_bytes = math.prod(axis.size for axis in self.axes) * channels * FLOAT32.itemsize
            microtiles = min(room // tile_bytes // product.microtile.pixels, _MOST_MICROTILES)
            count = math.prod(tile_grid(planes // height, planar_window(window), self.axes))
            has_work_for_all = count >= self.target.threads * product.microtile.pixels
            if planes % height == 0 and microtiles > 0 and has_work_for_all:
                return height, microtiles * product.microtile.pixels
        return None

    def _stacked_steps(self, volume: ConvOperands, height: int, most_tiles: int) -> list[Step]:
        """Each input plane is a run of channels, so the runs that the products read overlap."""
        (src, (packed,), epilogue, dst), whole = volume, self.problem.window
        window, taps, stride = planar_window(whole), whole.kernel[0], whole.stride[0]
        grid = tile_grid(dst.shape[0] // height, window, self.axes)
        tiles, count = Tiles(grid, (window.dilation[0], window.dilation[1])), math.prod(grid)
        blocks = round_up(ceil_div(count, most_tiles), self.target.threads)
        sources = [
            InputPart(src, planes=(height * stride, z - whole.before[0]))
            for z in range((height - 1) * stride + taps)
        ]
        shape = ceil_div(count, blocks), len(sources) * (channels := src.shape[-1])
        inputs = transformed_tiles(blocks, self.axes, *shape, FLOAT32, private=True)
        readers, extremes, steps = self._transforms(sources, inputs, tiles, private=True)
        for z in range(height):
            own, planes = slice(z * stride, z * stride + taps), itemgetter(slice(z, None, height))
            operands = ConvOperands(src, [packed], epilogue.with_add(planes), planes(dst))
            finish = partial(self._finish, tiles, operands, None, readers[own], extremes[own])
            read = inputs.narrow(-1, own.start * channels, own.stop * channels)
            multiply = partial(self.product.steps, read, packed)
            steps.append(self._multiply_and_finish(read, multiply, finish))
        return [fuse([steps], blocks)]

    def _nonzero_terms(self, sources: Sequence[InputPart]) -> list[range]:
        """For each position in a tile, the input channels whose transforms may not be zero.

        Those of an upsampled image are zero at 7 of F(2,3)'s 16 positions.
        """
        window, (tall, wide) = self.problem.window, self.axes
        is_plain = self.problem.groups == 1 and max(window.dilation) == 1
        if not (is_plain and any(part.zoom for part in sources)) or is_open(window.before):
            return []
        bounds = [*accumulate((part.image.shape[-1] for part in sources), initial=0)]
        grain, terms = _UNROLLED_ROWS * self.product.dot.terms, []
        for i, j in np.ndindex(tall.size, wide.size):
            kept = [
                number
                for number, (_, zoom, _) in enumerate(sources)
                if i not in tall.vanishing_rows(zoom, window.before[0])
                and j not in wide.vanishing_rows(zoom, window.before[1])
            ]
            start, stop = (bounds[kept[0]], bounds[kept[-1] + 1]) if kept else (0, 1)
            terms.append(range(start // grain * grain, min(round_up(stop, grain), bounds[-1])))
        return terms

    def _repeats_transform(self) -> bool:
        """Whether each core transforms all the inputs for its own share of the output channels.

        That is cheap compared with its products, while fetching them from another core can be slow.
        """
        threads, (slices, width) = self.target.threads, self.product.slices
        is_cheap = threads <= _MOST_REPEATS and slices * width >= threads * _LEAST_SHARE
        return is_cheap and slices % threads == 0

    def _multiply_and_finish(self, inputs: Region, multiply: _Multiply, finish: _Finish) -> Step:
        """One step whose item multiplies and transforms back one slice of channels for a block."""
        (blocks, _, _, block_tiles, _), (slices, _) = inputs.shape, self.product.slices
        products = self._products(blocks, block_tiles, private=True).new_axis(1, slices)
        return fuse(
            [[*multiply(products), finish(products).over(blocks * slices)]], blocks * slices
        )

    def _multiply_then_finish(
        self, inputs: Region, multiply: _Multiply, finish: _Finish
    ) -> list[Step]:
        """Two steps: items multiply at one position, and then transform back one tile's slice."""
        (blocks, _, _, block_tiles, _), (slices, width) = inputs.shape, self.product.slices
        count = blocks * block_tiles
        products = self._products(slices, count, private=False)
        in_blocks = products.split_axis(3, blocks, block_tiles).move_axis(3, 0)
        one_by_one = products.split_axis(3, count, 1).move_axis(3, 0)
        last = finish(one_by_one).over(count * slices, cycles=width * _TRANSFORM_CYCLES)
        return [*multiply(in_blocks), last]

    def _products(self, copies: int, tiles: int, *, private: bool) -> Region:
        """Memory for [copy, row, column, tile, channel in slice], padded to whole vectors."""
        (_, width), dtype = self.product.slices, self.product.dot.sums
        whole_vectors = round_up(width, self.target.lanes)
        room = transformed_tiles(copies, self.axes, tiles, whole_vectors, dtype, private=private)
        return room.narrow(-1, 0, width)

    def _finish(
        self,
        tiles: Tiles,
        operands: ConvOperands,
        pooled: Region | None,
        readers: Sequence[TiledInput],
        extremes: Sequence[Extremes],
        products: Region,
    ) -> Step:
        direct = None
        if not self.problem.is_integer:
            filters = self.product.stored_filters(operands.packed[0])
            direct = direct_row(readers, filters, self.problem.groups, self.axes, self.target.lanes)
        return transform_outputs(
            products,
            operands.epilogue.with_add(planar_image),
            planar_image(operands.dst),
            pooled,
            tiles,
            extremes,
            direct,
            axes=self.axes,
            last_lanes=self.problem.group_outputs % self.target.lanes,
        )


def schedule_winograd(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> Winograd | Declined:
    cost = attrgetter("packed_size") if algorithm.is_compact else _CYCLES
    tilings = [with_tiles_of(outputs, problem, target, cost) for outputs in algorithm.tiles]
    if not (accepted := [tiling for tiling in tilings if isinstance(tiling, Winograd)]):
        return tilings[0] if tilings else Declined("it is switched off")
    best, direct = min(accepted, key=cost), direct_cycles(problem, target)
    is_large = algorithm.is_forced or direct > target.costs.least_winograd
    wins = is_large and algorithm.prefers(best.cycles, direct, target.costs)
    return best if wins else Declined("the direct kernel is about as quick")


def with_tiles_of(
    outputs: int, problem: ConvProblem, target: Target, cost: Callable[[Winograd], float] = _CYCLES
) -> Winograd | Declined:
    """The quickest schedule whose tiles have this many `outputs` along each axis."""
    if problem.window.rank not in range(1, 4 if problem.groups == 1 else 3):
        return Declined("it takes up to three spatial axes, or two with groups")
    window = planar_window(problem.window)
    if max(window.stride) > (2 if max(window.dilation) == 1 else 1):
        return Declined("it takes stride 1, or stride 2 without dilation")
    tall, wide = (
        F(outputs if taps > stride else 1, taps, stride, problem.is_integer)
        for taps, stride in zip(window.kernel, window.stride, strict=True)
    )
    if tall.outputs == wide.outputs == 1 or max(tall.span, wide.span) > _MOST_SPAN:
        taps = "×".join(map(str, problem.window.kernel))
        return Declined(f"a filter of {taps} does not suit its tiles")
    axes, dot = (tall, wide), FMA
    if problem.is_integer:
        dot = fitting_dots(INT16, INT16, target)[0]
        if problem.group_inputs % dot.terms or not _is_exact(axes, problem.sum_bits):
            return Declined("its transforms or sums would not fit their integers")
    elif problem.dtypes[0] == BFLOAT16:
        dots = fitting_dots(*problem.dtypes, target)
        is_small = max(tall.span, wide.span) <= _MOST_BFLOAT16_SPAN and not mix_windows(axes)
        if not dots or problem.group_inputs % 2 or not is_small:
            return Declined("bfloat16 takes pairs of inputs, a dot product for them, and F(2,3)")
        dot = dots[0]
    # Volumes run one after the other, with their planes as the images.
    runs, images = (1, problem.batch, *problem.window.output[:-2])[-2:]
    tiles = math.prod(tile_grid(images, window, axes))

    def estimated(product: PrepackedProduct | OnTheFlyProduct) -> Winograd:
        multiplying = product.operations(tiles) / target.costs.fma_rate
        weight_bytes = math.prod(product.packing.shape) * dot.weights.itemsize
        streaming = weight_bytes / target.costs.cold_bytes
        input_lines = ceil_div(problem.in_channels * dot.inputs.itemsize, CACHE_LINE) + 1
        lines = filter_planes(problem.window) * input_lines
        lines += ceil_div(math.prod(product.slices), LINE_FLOATS) + problem.groups
        lines *= 1 + (problem.groups > 1)  # few panels read a line, so its latency is not hidden
        each = target.costs.bfloat16_transform if dot.inputs == BFLOAT16 else target.costs.transform
        transforming = tiles * tall.size * wide.size * lines * each
        cycles = runs * (max(multiplying, streaming) + transforming)
        return Winograd(problem, target, axes, product, cycles)

    layer = problem.weight_shape, problem.groups, axes, target
    products = [
        PrepackedProduct.of(*layer, dot),
        OnTheFlyProduct.of(*layer) if dot is FMA else None,
    ]
    if not any(products):
        return Declined(f"groups of {problem.group_outputs} outputs do not fill its panels")
    return min(map(estimated, filter(None, products)), key=cost)


def _is_exact(axes: Axes, sum_bits: int) -> bool:
    """Whether both transforms fit 16 bits, and the sums with their divisor's power of two 32."""

    def growth(matrices: Iterable[Matrix]) -> float:
        return math.prod(max(sum(map(abs, row)) for row in matrix) for matrix in matrices)

    largest = 255 * max(growth(f.input_matrix for f in axes), growth(f.filter_matrix for f in axes))
    return largest < 2**15 and sum_bits + sum(trailing_zeros(f.divisor) for f in axes) <= 32


def winograd_name(axes: Axes) -> str:
    return "Winograd " + "×".join(dict.fromkeys(str(axis) for axis in axes if axis.taps > 1))


def transformed_tiles(
    blocks: int, axes: Axes, tiles: int, channels: int, dtype: DType, *, private: bool
) -> Region:
    """Memory for [block, row, column, tile, channel]. `private` blocks reuse a thread's scratch."""
    tall, wide = (axis.size for axis in axes)
    line = CACHE_LINE // dtype.itemsize
    pitch = round_up(channels, line // 2)
    pitch += line * (pitch % (32 * line) == 0)
    # An odd number of lines from one position to the next spreads them over all cache sets.
    plane = (ceil_div(tiles * pitch, line) // 2 * 2 + 1) * line
    block = tall * wide * plane
    buffer = scratch((block,), dtype) if private else temporary((blocks * block,), dtype)
    strides = (0 if private else block, wide * plane, plane, pitch, 1)
    return buffer.restrided((blocks, tall, wide, tiles, channels), strides)


def _extremes(blocks: int, tiles: int, private: bool) -> Extremes:
    if private:
        both = scratch((tiles, 2), FLOAT32).new_axis(0, blocks)
    else:
        both = temporary((blocks, tiles, 2), FLOAT32)
    return Extremes(both[:, :, 0], both[:, :, 1])


def tile_grid(batch: int, window: Window, axes: Axes) -> tuple[int, int, int]:
    """The number of images, and of tiles down and across each."""
    down, across = (
        at_most(step * ceil_div(ceil_div(size, step), axis.outputs), size)
        for size, step, axis in zip(window.output, window.dilation, axes, strict=True)
    )
    return batch, down, across


@lru_cache(maxsize=256)
def planar_window(window: Window) -> Window:
    """The window over the last two axes."""
    return Window(*(field[-2:] for field in window.with_leading_axis(1)))


def planar_image(image: Region) -> Region:
    return image if image.rank == 4 else image.new_axis(1)


def filter_planes(window: Window) -> int:
    """The number of 2-D filters that this one consists of."""
    return math.prod(window.kernel[:-2])
