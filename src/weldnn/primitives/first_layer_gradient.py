"""Schedules the weight gradient for images of very few channels."""

import math
from typing import NamedTuple

import numpy as np

from weldnn.core.conv import ConvProblem
from weldnn.core.integers import ceil_div, even_share
from weldnn.core.target import Target
from weldnn.kernels.first_layer_gradient import sum_first_layer_gradient
from weldnn.primitives.adjacent import with_adjacent_channels
from weldnn.primitives.outer_products import (
    Limits,
    by_tap,
    cut_sum,
    lookahead_table,
    spread_scratch,
    summed_shares,
)
from weldnn.primitives.reorder import reorder_steps
from weldnn.primitives.row_sums import zero_steps
from weldnn.primitives.schedule import Declined
from weldnn.runtime import Region, Step, constant, temporary
from weldnn.runtime.regions import strides_in_order

_PIECE = 64  # pixels
_LIMITS = Limits(rows=512, columns=256, chunk=1, share=8)  # terms are pieces


class FirstLayerGradient(NamedTuple):
    problem: ConvProblem
    target: Target
    name: str = "first layer weight gradient"

    def steps(self, dy: Region, x: Region, dst: Region) -> list[Step]:
        window, outputs = self.problem.window, self.problem.out_channels
        steps: list[Step] = []
        dy, x = with_adjacent_channels(dy, steps, self.target), self._padded(x, steps)
        image, *spatial, channel = x.strides
        windows = x.restrided(dy.shape[:-1], (image, *np.multiply(spatial, window.stride).tolist()))
        cells = np.indices((*window.kernel, x.shape[-1]), np.int64).reshape(window.rank + 1, -1)
        offsets = np.multiply((*spatial, channel), (*window.dilation, 1)) @ cells
        piece = even_share(window.output[-1], _PIECE)
        per_row = ceil_div(window.output[-1], piece)
        pieces = math.prod(dy.shape[:-2]) * per_row
        cut = cut_sum(pieces, len(offsets), outputs, 1, _LIMITS, self.target)

        def make_step(shares: Region) -> Step:
            step = sum_first_layer_gradient(
                dy,
                windows,
                constant(offsets),
                shares,
                cut.blocking,
                (pieces, per_row),
                spread_scratch(piece, cut.block_columns),
                spread_scratch(cut.block_rows, cut.block_columns),
                lookahead_table(cut, piece),
                tiling=cut.tiling,
            )
            return step.over(cut.items, cycles=self.problem.flops / cut.items / self.target.lanes)

        shape = (len(offsets), outputs)
        return steps + summed_shares(make_step, cut.shares, shape, by_tap(dst), self.target)

    def _padded(self, x: Region, steps: list[Step]) -> Region:
        """In the image's own layout, which makes it a plain copy."""
        window = self.problem.window
        if not window.is_padded:
            return x
        sides = list(zip(window.before, window.size, window.after, strict=True))
        shape = (x.shape[0], *(b + size + max(a, 0) for b, size, a in sides), x.shape[-1])
        inner = padded = temporary(shape).restrided(shape, strides_in_order(shape, x.axis_order))
        for axis, (before, size, _) in enumerate(sides, 1):
            steps += zero_steps(inner.narrow(axis, 0, before), self.target)
            steps += zero_steps(inner.narrow(axis, before + size, shape[axis]), self.target)
            inner = inner.narrow(axis, before, before + size)
        steps += reorder_steps(x, inner, self.target)
        return padded


def schedule_first_layer_gradient(
    problem: ConvProblem, target: Target
) -> FirstLayerGradient | Declined:
    window = problem.window
    if problem.in_channels >= target.lanes or problem.groups > 1 or not window.rank:
        return Declined("it takes images whose channels do not fill a vector, in one group")
    if any(
        b + a > size for b, size, a in zip(window.before, window.size, window.after, strict=True)
    ):
        return Declined("the padding is larger than the image")
    return FirstLayerGradient(problem, target)
