"""Cuts the packing of weights into work items, and picks how to read them."""

import math

from weldnn.core.integers import ceil_div
from weldnn.kernels.pack import Reading, pack_weights, transform_filters
from weldnn.kernels.winograd import Axes
from weldnn.runtime import Region, Step
from weldnn.runtime.regions import Home

_LEAST_ELEMENTS = 2**15  # a smaller weight is not worth compiling a kernel for
_MOST_LANES = 16
_BLOCK = 9216  # elements of a weight in an item
_MOST_CACHED = 2**22


def panel_step(weight: Region, gain: Region | None, packed: Region, step: int) -> Step:
    """The regions are those of `pack_weights`, but may have no taps."""
    if weight.rank == 3:
        weight, packed = weight.new_axis(3).new_axis(3), packed.new_axis(3).new_axis(3)
    groups, panels, inputs, *rest = packed.shape
    block = _MOST_LANES * ceil_div(_BLOCK, _MOST_LANES * max(math.prod(rest), 1))
    reading = _reading(weight[0]) if step == rest[-1] else Reading()
    items = groups * panels * ceil_div(inputs, block)
    packing = pack_weights(weight, gain, packed, step, block, reading=reading)
    return packing.over(items, cycles=packed.size / max(items, 1))


def filter_step(weight: Region, gain: Region | None, packed: Region, axes: Axes) -> Step:
    slices, _, _, panels, inputs, width = packed.shape
    fitting = _BLOCK // (math.prod(weight.shape[2:]) * width)  # they wait on the stack
    reading = _reading(weight)
    if reading.adjacent == "inputs" and fitting < _MOST_LANES:
        reading = Reading()
    block = _MOST_LANES if reading.adjacent == "inputs" else min(max(fitting, 1), 8)
    # What is packed for one use, and is too large for the caches, need not be read before writing.
    streams = packed.buffer.home is Home.TEMPORARY and packed.size > _MOST_CACHED
    step = transform_filters(
        weight, gain, packed, axes=axes, block=block, width=width, reading=reading, streams=streams
    )
    items = slices * panels * ceil_div(inputs, block)
    return step.over(items, cycles=packed.size / items)


def _reading(weight: Region) -> Reading:
    """`weight` is [output, input, *taps]."""
    (outputs, inputs, *kernel), strides = weight.shape, weight.strides
    if weight.size < _LEAST_ELEMENTS or outputs % _MOST_LANES:
        return Reading()
    if strides[0] == 1:
        return Reading("outputs")
    if strides[1] == 1 and inputs % _MOST_LANES == 0:
        return Reading("inputs")
    steps = tuple(stride * (size > 1) for size, stride in zip(kernel, strides[2:], strict=True))
    span = 1 + sum(abs(step) * (size - 1) for size, step in zip(kernel, steps, strict=True))
    is_compact = span <= _MOST_LANES and math.prod(kernel) >= 4
    return Reading("taps", tuple(kernel), steps) if is_compact else Reading()
