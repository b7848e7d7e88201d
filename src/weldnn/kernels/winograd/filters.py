"""Transforms filters, and packs them in the order of use."""

import math
from itertools import product
from typing import NamedTuple

from weldnn.core.arrays import Shape
from weldnn.core.dtype import FLOAT32
from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.jit import Kernel, View, minimum
from weldnn.kernels.gemm.packing import (
    ITEM_ELEMENTS,
    MOST_LANES,
    Reading,
    choose_reading,
    gather_filters,
)
from weldnn.kernels.winograd.linear import transform
from weldnn.kernels.winograd.matrices import Axes
from weldnn.runtime import Region, Step, fuse, kernel
from weldnn.runtime.regions import Storage


@kernel
def transform_filters(
    k: Kernel,
    weight: View,
    gain: View | None,
    packed: View,
    *,
    axes: Axes,
    block: int,
    width: int,
    reading: Reading,
    streams: bool,
) -> None:
    """Winograd's filter transform. An item is a `block` of inputs in one panel.

    The positions lie a large power of two apart, so only one row of them is written at a time.

    weight: [output, input, y, x]
    packed: [slice, row, column, panel in slice, input, width]
    """
    tall, wide = axes
    slices, _, _, panels, inputs, _ = packed.shape
    filters = k.local(block, tall.taps, wide.taps, width, element=packed.element.computed)
    for part, panel, chunk in k.work(slices, panels, (inputs + block - 1) // block):
        span = slice(chunk * block, minimum((chunk + 1) * block, inputs))
        gather_filters(k, weight[:, span], gain, (part * panels + panel) * width, filters, reading)
        for i, factors in enumerate(tall.filter_matrix):
            vectors = (span.stop - span.start) * width // k.lanes
            for c, v in k.grid((0, width // k.lanes), 0, vectors):
                cells = [
                    [filters[c, y, x, v * k.lanes].load() for y in range(tall.taps)]
                    for x in range(wide.taps)
                ]
                row = [transform((factors,), column)[0] for column in cells]
                for j, value in enumerate(transform(wide.filter_matrix, row)):
                    place = packed[part, i, j, panel, span.start + c, v * k.lanes]
                    (place.stream if streams else place.store)(value.to(packed.element))
    if streams:
        k.fence()


def filter_step(weight: Region, gain: Region | None, packed: Region, axes: Axes) -> Step:
    slices, _, _, panels, inputs, width = packed.shape
    fitting = ITEM_ELEMENTS // (
        math.prod(weight.shape[2:]) * width
    )  # they are gathered on the stack
    reading = choose_reading(weight)
    if reading.adjacent == "inputs" and fitting < MOST_LANES:
        reading = Reading()
    block = MOST_LANES if reading.adjacent == "inputs" else min(max(fitting, 1), 8)
    # Weights that are packed for one use, and outgrow the caches, get non-temporal stores.
    streams = packed.buffer.storage is Storage.TEMPORARY and packed.size > _MOST_CACHED
    streams &= packed.dtype == FLOAT32
    step = transform_filters(
        weight, gain, packed, axes=axes, block=block, width=width, reading=reading, streams=streams
    )
    items = slices * panels * ceil_div(inputs, block)
    return step.over(items, cycles=packed.size / items)


_MOST_CACHED = 2**22


class FilterPacking(NamedTuple):
    """Transformed filters as [slice, row, column, panel in slice, input, width].

    No slice spans two groups. The planes of a 3-D filter count as further inputs.
    """

    axes: Axes
    shape: Shape
    groups: int

    def steps(
        self, weight: Region, gain: Region | None, packed: Region, *, target: Target
    ) -> list[Step]:
        while weight.rank < 5:
            weight = weight.new_axis(2)
        weight, packed = (
            r.split_axis(0, self.groups, r.shape[0] // self.groups) for r in (weight, packed)
        )
        gain = gain and gain.split_axis(0, *weight.shape[:2])
        packed = packed.split_axis(-2, weight.shape[3], weight.shape[2]).move_axis(-3, 1)
        steps = [
            filter_step(weight[group, :, :, z], gain and gain[group], packed[group, z], self.axes)
            for group, z in product(*map(range, packed.shape[:2]))
        ]
        return steps if self.groups == 1 else [fuse([[step] for step in steps])]
