"""A transposed convolution with few outputs, as in an inverse STFT or at the end of a decoder.

Each phase of the stride would be a convolution that leaves lanes idle, and that writes parts of
cache lines. Here the phases become the channels of one.
"""

import math
from dataclasses import replace

from weldnn.core.arrays import Shape
from weldnn.core.integers import ceil_div
from weldnn.core.sizes.symbolic import always_equal, known
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.graph.compose.basics import Basics
from weldnn.graph.ir import Value
from weldnn.graph.ops.conv import ConvInputs, Convolution


def axes_to_merge(op: Convolution, weight: Shape, target: Target) -> int:
    """Of how many axes, counted from the last, the phases had best become channels.

    The last axis's are neighbours in a channels-last result. Those of other axes cost a copy.
    """
    outputs, window, count = weight[1], op.window, 0
    is_narrow = outputs < 2 * target.lanes and outputs % target.lanes
    if not (op.flows_backward and op.groups == 1 and is_narrow):
        return 0
    for axis in reversed(range(window.rank)):
        stride = window.stride[axis]
        has_equal_phases = window.dilation[axis] == 1 and window.kernel[axis] % stride == 0
        if not has_equal_phases or stride == 1 or (count and outputs * stride > target.lanes):
            break
        outputs, count = outputs * stride, count + 1
    return count


def with_merged_phases(g: Basics, op: Convolution, inputs: ConvInputs, axes: int) -> Value:
    """Append nodes that give the result of `op`, with the phases of the last `axes` as channels."""
    x, weight, bias, add, gain, *_ = inputs
    fields = [*zip(*op.window, strict=True)]
    outer, inner = fields[:-axes], fields[-axes:]
    strides, merged = op.window.stride[-axes:], []
    for sources, (size, kernel, stride, _, before, _) in zip(x.shape[-axes:], inner, strict=True):
        taps, length = kernel // stride, ceil_div(before + size, stride)
        merged.append((length, taps, 1, 1, 0, sources + taps - 1 - length))
    window = Window(*zip(*outer, *merged, strict=True))

    (channels, outputs), kept, phases = weight.shape[:2], 2 + len(outer), math.prod(strides)
    pairs = (n for pair in zip(window.kernel[-axes:], strides, strict=True) for n in pair)
    filters, end = g.reshape(weight, (*weight.shape[:kept], *pairs)), kept + 2 * axes
    filters = g.transpose(
        filters, (0, *range(kept + 1, end, 2), *range(1, kept), *range(kept, end, 2))
    )
    filters = g.reshape(filters, (channels, phases * outputs, *window.kernel))
    bias, gain = (vector and g.tile(vector, [phases]) for vector in (bias, gain))
    whole = replace(op, window=window, activation=None if add else op.activation)
    y = _interleaved(g, g.add(whole, x, filters, bias, None, gain), strides)

    for axis, (size, *_, before, _) in enumerate(inner, kept):
        if known(before) != 0 or not always_equal(size, y.shape[axis]):
            y = g.narrow(y, axis, before, before + size)
    if not add:
        return y
    y = g.apply("add", y, add)
    return g.apply(op.activation, y) if op.activation else y


def _interleaved(g: Basics, y: Value, strides: Shape) -> Value:
    """Move the phases from the front of the channels to their places along the last axes."""
    (batch, channels, *size), axes = y.shape, len(strides)
    outputs, first = channels // math.prod(strides), len(y.shape)
    y = g.reshape(y, (batch, *strides, outputs, *size))
    pairs = (n for axis in range(axes) for n in (first + axis, 1 + axis))
    y = g.transpose(y, (0, *range(1 + axes, first), *pairs))
    wide = (n * stride for n, stride in zip(size[-axes:], strides, strict=True))
    return g.reshape(y, (batch, outputs, *size[:-axes], *wide))
