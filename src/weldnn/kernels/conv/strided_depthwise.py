"""The data gradient of a strided depthwise convolution, in one pass.

It is bound by memory. One convolution for each phase would write the result in several passes, with
gaps. Here each pixel is written once, in order, as a sum over the windows that cover it.
"""

import math

from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import INT64
from weldnn.core.epilogue import Epilogue
from weldnn.core.integers import round_up
from weldnn.core.target import Target
from weldnn.jit import F32, Kernel, Value, View, fma
from weldnn.kernels.common.epilogue import Destination
from weldnn.kernels.common.schedule import Algorithm, ConvOperands, Declined, ImageSchedule, Packing
from weldnn.kernels.common.windows import VECTORS, Axis, covering_windows, vector_runs
from weldnn.kernels.gemm.packing import panel_packing
from weldnn.runtime import Step, kernel, scratch
from weldnn.runtime.regions import viewed

GRADIENT, FILTER = range(2)  # the columns of the table


@kernel
def gather_depthwise(
    k: Kernel,
    src: View,
    weights: View,
    epilogue: Epilogue[View],
    dst: View,
    before: tuple[Value, ...],
    table: View,
    *,
    axes: tuple[Axis, ...],
    last_channels: int,
) -> None:
    """An item is one pixel of the result.

    src, add, dst: [image, *spatial, channel]
    weights:       [tap, channel]
    """
    table = table.with_rows_of(2)
    for image, *position in k.work(*dst.shape[:-1]):
        found, padded = k.var(0), [at + b for at, b in zip(position, before, strict=True)]
        for window, tap in covering_windows(k, padded, src.shape[1:-1], axes):
            table[found.value, GRADIENT].store(src[image, *window].address)
            table[found.value, FILTER].store(weights[tap].address)
            found.value += 1
        for pieces in vector_runs(k, dst.shape[-1], last_channels):
            totals = [k.var(k.zeros(F32)) for _ in pieces]
            for entry in k.loop(found.value):
                gradient = table[entry, GRADIENT].follow(src.element)
                taps = table[entry, FILTER].follow(F32)
                for (c, count), total in zip(pieces, totals, strict=True):
                    total.value = fma(
                        gradient[c].load(count).widened(), taps[c].load(), total.value
                    )
            pixels = [[t[image, *position]] for t in epilogue.images(dst)]
            for (c, count), total in zip(pieces, totals, strict=True):
                Destination(epilogue, pixels).store([total.value], c, count)


class StridedDepthwise(ImageSchedule):
    name = "transposed depthwise, one pass"
    input_dtype = None

    @property
    def packings(self) -> list[Packing]:
        width = round_up(self.problem.groups, self.target.lanes)
        return [panel_packing(self.problem.weight_shape, 1, width, width)]

    def steps(self, operands: ConvOperands, rounds: int = 1) -> list[Step]:
        src, (packed,), epilogue, dst = operands
        window, channels, lanes = self.problem.window, self.problem.groups, self.target.lanes
        step = gather_depthwise(
            src,
            viewed(packed, window.taps, packed.shape[-1]),
            epilogue,
            dst,
            window.before,
            scratch((window.taps, 2), INT64),
            axes=tuple(map(Axis, window.kernel, window.stride, window.dilation)),
            last_channels=channels % (VECTORS * lanes),
        )
        cycles = (1 + window.taps / math.prod(window.stride)) * (8 + 2 * channels / lanes)
        return [step.over(dst.size // channels, cycles=cycles)]


def schedule_strided_depthwise(
    problem: ConvProblem, target: Target, algorithm: Algorithm
) -> StridedDepthwise | Declined:
    is_depthwise = 1 < problem.groups == problem.in_channels == problem.out_channels
    if not is_depthwise or math.prod(problem.window.stride) == 1:
        return Declined("it takes strided depthwise filters")
    return StridedDepthwise(problem, target)
