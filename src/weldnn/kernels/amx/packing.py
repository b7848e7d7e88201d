"""Lays weights out as whole matrix registers, in the order of their use."""

import math
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.jit import Kernel, View, constant, minimum, select, shuffle
from weldnn.jit.amx import ROWS
from weldnn.jit.vectors import concatenate
from weldnn.kernels.amx.blocks import SIDE
from weldnn.kernels.gemm.packing import PanelPacking
from weldnn.runtime import Region, Step, fuse, kernel, scratch
from weldnn.runtime.regions import viewed


@kernel
def interleave_rows(k: Kernel, src: View, dst: View, *, terms: int) -> None:
    """An item is a panel. Inputs past the last get weights of zero.

    src: [tap, input, channel]
    dst: [panel, chunk, tap, row, channel × term]
    """
    panels, chunks, taps, _, _ = dst.shape
    depth, zeros = src.shape[1], constant(0, src.element.times(SIDE))
    order = [term * SIDE + channel for channel in range(SIDE) for term in range(terms)]
    for (panel,) in k.work(panels):
        for chunk, tap in k.grid((chunks, taps)):
            for row in k.loop(ROWS):
                inputs = [(chunk * ROWS + row) * terms + term for term in range(terms)]
                vectors = [
                    select(i < depth, src[tap, minimum(i, depth - 1)].load(lanes=SIDE), zeros)
                    for i in inputs
                ]
                dst[panel, chunk, tap, row].store(shuffle(concatenate(vectors), order))


class MatrixPacking(NamedTuple):
    """Weights as [group, panel, chunk, tap, row, channel × term]."""

    plain: PanelPacking
    depth: int
    """The adjacent inputs that chunks are cut from: those of a pixel, or of a filter's row."""
    terms: int

    @property
    def shape(self) -> Shape:
        chunks, taps = ceil_div(self.depth, ROWS * self.terms), self._taps
        return (*self.plain.shape[:2], chunks, taps, ROWS, SIDE * self.terms)

    @property
    def _taps(self) -> int:
        return math.prod(self.plain.reduction) // self.depth

    def steps(
        self, weight: Region, gain: Region | None, packed: Region, *, target: Target
    ) -> list[Step]:
        groups, panels, *panel_shape = self.plain.shape
        panel = scratch(panel_shape, packed.dtype)
        every = panel.new_axis(0, panels).new_axis(0, groups)
        interleaving = interleave_rows(
            viewed(panel, self._taps, self.depth, SIDE),
            viewed(packed, groups * panels, *packed.shape[2:]),
            terms=self.terms,
        )
        steps = self.plain.steps(weight, gain, every, target=target)
        return [fuse([[*steps, interleaving.over(groups * panels)]], groups * panels)]
