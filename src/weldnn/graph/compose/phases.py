"""A transposed convolution with few outputs and a long stride, such as an inverse STFT.

Each phase of the stride would be a convolution that leaves most lanes idle. Here the phases of the
last axis become the channels of one.
"""

from dataclasses import replace
from typing import Any

from weldnn.core.arrays import Shape
from weldnn.core.integers import ceil_div
from weldnn.core.target import Target
from weldnn.core.window import Window
from weldnn.graph.compose.basics import Basics
from weldnn.graph.ir import Graph, Value
from weldnn.graph.ops.conv import Convolution
from weldnn.graph.ops.movement import Transpose, slice_along


def has_narrow_phases(op: Convolution, weight: Shape, target: Target) -> bool:
    """Whether only its phases together fill a vector, and all have the same number of taps."""
    outputs, stride = weight[1], op.window.stride[-1]
    is_regular = op.groups == op.window.dilation[-1] == 1 and weight[-1] % stride == 0
    return op.flows_backward and is_regular and 0 < outputs < target.lanes <= outputs * stride


def with_merged_phases(graph: Graph, op: Convolution, *inputs: Any) -> Value:
    """Append nodes that give the result of `op` on x, weight, bias and add."""
    (x, weight, bias, add), g = inputs, Basics(graph)
    *outer, (size, kernel, stride, _, before, _) = zip(*op.window, strict=True)
    taps, length, rank = kernel // stride, ceil_div(before + size, stride), len(x.shape)
    last = length, taps, 1, 1, 0, x.shape[-1] + taps - 1 - length
    merged = replace(op, window=Window(*zip(*outer, last, strict=True)), activation=None)

    split = g.reshape(weight, (*weight.shape[:-1], taps, stride))
    filters = g.add(Transpose((0, rank, *range(1, rank))), split)
    channels, outputs = weight.shape[:2]
    y = g.add(merged, x, g.reshape(filters, (channels, stride * outputs, *filters.shape[3:])))
    y = g.reshape(y, (y.shape[0], stride, outputs, *y.shape[2:]))
    y = g.add(Transpose((0, *range(2, rank + 1), 1)), y)
    y = g.reshape(y, (*y.shape[:-2], length * stride))
    y = g.add(slice_along(rank - 1, rank, before, before + size), y)
    for term in filter(None, [bias and g.reshape(bias, (outputs, *(1,) * (rank - 2))), add]):
        y = g.apply("add", y, term)
    return g.apply(op.activation, y) if op.activation else y
