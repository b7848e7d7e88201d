"""Packs weights in the order that the microkernel reads them. Training repeats it every step."""

import math
from collections.abc import Sequence
from itertools import product
from operator import mul
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.jit import (
    Index,
    Kernel,
    Value,
    View,
    minimum,
    select,
    transpose,
)
from weldnn.jit.vectors import first_lanes, from_scalars
from weldnn.kernels.common.schedule import Packing
from weldnn.kernels.gemm.skipping import FiniteCheck
from weldnn.kernels.movement.reorder import reorder_steps
from weldnn.runtime import Region, Step, kernel, temporary
from weldnn.runtime.regions import viewed

_AHEAD = 64  # elements


class Reading(NamedTuple):
    """How packing reads a weight: by vectors along the `adjacent` axis, or singly with "none"."""

    adjacent: str = "none"
    kernel: Shape = ()
    strides: Shape = ()
    """For "taps": the shape of a filter, and its strides, which may be negative."""
    is_ragged: bool = False
    """Whether the last vector of outputs or of inputs may be short."""


def gather_filters(
    k: Kernel, weight: View, gain: View | None, first: Index, dst: View, reading: Reading
) -> None:
    """Copy `weight * gain` from the output `first` on. Lanes past the last output repeat others.

    weight: [output, input, *taps]
    dst:    [input, *taps, width]
    """
    (outputs, inputs, *taps), lanes = weight.shape, k.lanes
    for v in k.loop(0, dst.shape[-1], lanes):
        if reading.adjacent == "none" or reading.is_ragged:
            chosen = [minimum(first + v + lane, outputs - 1) for lane in range(lanes)]
            rows = [weight[output] for output in chosen]
        else:
            start = minimum(first + v, outputs - lanes)
            chosen, rows = [start + lane for lane in range(lanes)], weight[start:].rows(lanes)
        factors = gain and from_scalars([gain[output].scalar() for output in chosen])

        def put(vector: Value, *index: Index, v: Value = v, by: Value | None = factors) -> None:
            dst[*index, v].store((vector if by is None else vector * by).to(dst.element))

        if reading.adjacent == "taps":
            cells = [*product(*map(range, reading.kernel))]
            offsets = [sum(map(mul, cell, reading.strides)) for cell in cells]
            for c in k.loop(inputs):
                columns = _columns(k, [row[c] for row in rows], min(offsets), max(offsets) + 1)
                for cell, offset in zip(cells, offsets, strict=True):
                    put(columns[offset], c, *cell)
                for row in rows:
                    row[c + inputs].prefetch(level=2)
            continue
        in_squares = inputs // lanes * lanes if reading.adjacent == "inputs" else 0
        for tap in k.grid(taps):
            for c in k.loop(0, in_squares, lanes) if reading.adjacent == "inputs" else ():
                for i, column in _columns(k, [row[c, *tap] for row in rows], 0, lanes).items():
                    put(column, c + i, *tap)
                    rows[i][c + _AHEAD, *tap].prefetch(level=2)
            is_done = reading.adjacent == "inputs" and not reading.is_ragged
            for c in () if is_done else k.loop(in_squares, inputs):
                if reading.adjacent == "outputs":
                    put(_outputs_of(k, weight[:, c, *tap], chosen[0], reading), c, *tap)
                    rows[0][c + inputs, *tap].prefetch(level=2)
                else:
                    put(from_scalars([row[c, *tap].scalar() for row in rows]), c, *tap)


def _outputs_of(k: Kernel, adjacent: View, first: Index, reading: Reading) -> Value:
    """A vector of the outputs from `first` on, in which the last stands in for those past it."""
    if not reading.is_ragged:
        return adjacent[first].load()
    count = minimum(adjacent.shape[0] - first, k.lanes)
    last = adjacent[first + count - 1].scalar().splat(k.lanes)
    return select(first_lanes(count, k.lanes), adjacent[first].load(count), last)


def _columns(k: Kernel, rows: Sequence[View], start: int, stop: int) -> dict[int, Value]:
    """Transpose: for each offset from `start` to `stop`, a vector of every row's element there."""
    columns: dict[int, Value] = {}
    for first in range(start, stop, k.lanes):
        square = transpose([row.shifted(first).load(stop - first) for row in rows])
        columns.update(zip(range(first, stop), square, strict=False))
    return columns


@kernel
def pack_weights(
    k: Kernel,
    weight: View,
    gain: View | None,
    packed: View,
    step: Value,
    block: Value,
    *,
    reading: Reading,
) -> None:
    """An item is a `block` of inputs in one panel. Panels start `step` output channels apart.

    weight: [group, output, input, *taps]
    gain:   [group, output]
    packed: [group, panel, input, *taps, width], with any order in memory but for the last axis
    """
    groups, panels, inputs = packed.shape[:3]
    for group, panel, part in k.work(groups, panels, (inputs + block - 1) // block):
        span = slice(part * block, minimum((part + 1) * block, inputs))
        src, dst = weight[group, :, span], packed[group, panel, span]
        gather_filters(k, src, gain and gain[group], panel * step, dst, reading)


_LEAST_ELEMENTS = 2**15  # a smaller weight is not worth compiling a kernel for
MOST_LANES = 16
ITEM_ELEMENTS = 9216  # elements of a weight in an item


def panel_step(weight: Region, gain: Region | None, packed: Region, step: int, lanes: int) -> Step:
    """A step of `pack_weights`, with its regions, which may also have no tap axes."""
    if weight.rank == 3:
        weight, packed = weight.new_axis(3).new_axis(3), packed.new_axis(3).new_axis(3)
    groups, panels, inputs, *rest = packed.shape
    block = MOST_LANES * ceil_div(ITEM_ELEMENTS, MOST_LANES * max(math.prod(rest), 1))
    reading = choose_reading(weight[0], lanes) if step == rest[-1] else Reading()
    items = groups * panels * ceil_div(inputs, block)
    packing = pack_weights(weight, gain, packed, step, block, reading=reading)
    return packing.over(items, cycles=packed.size / max(items, 1))


def choose_reading(weight: Region, lanes: int = MOST_LANES) -> Reading:
    """The quickest way to read a `weight` of [output, input, *taps]."""
    (outputs, inputs, *kernel), strides = weight.shape, weight.strides
    if weight.size < _LEAST_ELEMENTS:
        return Reading()
    may_be_ragged = weight.buffer.array is None  # a constant is packed once, which repays no kernel
    if outputs % lanes and not may_be_ragged:
        return Reading()
    if strides[0] == 1:
        return Reading("outputs", is_ragged=outputs % lanes != 0)
    if strides[1] == 1 and (inputs % lanes == 0 or (may_be_ragged and inputs > lanes)):
        return Reading("inputs", is_ragged=outputs % lanes != 0 or inputs % lanes != 0)
    steps = tuple(stride * (size > 1) for size, stride in zip(kernel, strides[2:], strict=True))
    span = 1 + sum(abs(step) * (size - 1) for size, step in zip(kernel, steps, strict=True))
    is_compact = span <= MOST_LANES and math.prod(kernel) >= 4 and outputs % lanes == 0
    return Reading("taps", tuple(kernel), steps) if is_compact else Reading()


class PanelPacking(NamedTuple):
    """[group, panel, *reduction, width]: the rows that a microkernel reads, one after the other."""

    groups: int
    outputs: int
    """Output channels in each group."""
    step: int
    """Output channels in a panel."""
    width: int
    axes: Shape
    """The weight's axes in the order of the reduction."""
    reduction: Shape

    @property
    def shape(self) -> Shape:
        return (self.groups, ceil_div(self.outputs, self.step), *self.reduction, self.width)

    def steps(
        self, weight: Region, gain: Region | None, packed: Region, *, target: Target
    ) -> list[Step]:
        grouped = weight.split_axis(0, self.groups, self.outputs)
        gain = gain and gain.split_axis(0, self.groups, self.outputs)
        reduction = (2 + self.axes.index(axis) for axis in range(1, weight.rank))
        panels = packed.transpose(0, 1, *reduction, -1)
        return [panel_step(grouped, gain, panels, self.step, target.lanes)]


def panel_packing(
    weight: Shape, groups: int, step: int, width: int, axes: Shape | None = None
) -> PanelPacking:
    """By default the reduction runs over the taps, and within each over the input channels."""
    axes = axes or (*range(2, len(weight)), 1)
    reduction = tuple(weight[axis] for axis in axes)
    return PanelPacking(groups, weight[0] // groups, step, width, axes, reduction)


@kernel
def check_panels(k: Kernel, weights: View, checks: View) -> None:
    """An item is a panel. Its check is zero if all its weights are finite, and otherwise NaN.

    weights: [group, panel, element], in whole vectors
    checks:  [group, panel]
    """
    for panel in k.work(*checks.shape):
        check = FiniteCheck(k)
        for c in k.loop(0, weights.shape[-1], k.lanes):
            check.include(weights[*panel, c].load())
        checks[panel].store(check.result.to(checks.element))


class CheckedPacking(NamedTuple):
    """Panels with one more row each, which starts with the result of `check_panels`."""

    plain: Packing

    @property
    def shape(self) -> Shape:
        groups, panels, *reduction, width = self.plain.shape
        return groups, panels, math.prod(reduction) + 1, width

    def parts(self, packed: Region) -> tuple[Region, Region]:
        """The plain packing's weights, and the checks as [group, panel]."""
        return packed.split_axis(2, *self.plain.shape[2:-1]), packed[:, :, -1, 0]

    def steps(
        self, weight: Region, gain: Region | None, packed: Region, *, target: Target
    ) -> list[Step]:
        weights, checks = self.parts(packed)
        flat = viewed(weights, *checks.shape, weights[0, 0].size)
        checking = check_panels(flat, checks).over(checks.size, cycles=flat.shape[-1] / 8)
        return [*self.plain.steps(weight, gain, weights, target=target), checking]


class InterleavedPacking(NamedTuple):
    """Panels in which each output channel has the weights of `terms` inputs side by side."""

    plain: Packing
    terms: int
    width: int
    """The output channels in a panel."""

    @property
    def shape(self) -> Shape:
        return (*self.plain.shape[:-1], self.width)

    def steps(
        self, weight: Region, gain: Region | None, packed: Region, *, target: Target
    ) -> list[Step]:
        plain, width = temporary(self.plain.shape, packed.dtype), self.width
        rows = packed.size // (width * self.terms)
        src = viewed(plain, rows, self.terms, plain.shape[-1])[:, :, :width]
        dst = viewed(packed, rows, width, self.terms).transpose(0, 2, 1)
        steps = self.plain.steps(weight, gain, plain, target=target)
        return steps + reorder_steps(src, dst, target)


def interleaved(plain: Packing, terms: int, width: int) -> Packing:
    return plain if terms == 1 else InterleavedPacking(plain, terms, width)
