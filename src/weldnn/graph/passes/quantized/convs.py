"""Builds `IntegerConv` nodes, in the shapes that the target's dot products take."""

import math
from dataclasses import replace

import numpy as np

from weldnn.core.arrays import Array
from weldnn.core.conv import ConvProblem
from weldnn.core.dtype import FLOAT32, INT16, INT32
from weldnn.core.expression import (
    Operand,
    applied,
    cast,
    multiply,
    negative,
    subtract,
)
from weldnn.core.target import Target
from weldnn.graph.compose import reshape
from weldnn.graph.ir import Graph, Node, Op, Value, make_node
from weldnn.graph.lowering import channels_last
from weldnn.graph.ops.conv import Conv, ConvInputs
from weldnn.graph.ops.elementwise import Elementwise, as_vector
from weldnn.graph.ops.movement import Pad, Reshape, Transpose
from weldnn.graph.ops.quantized.codes import Coding, DequantizeWeight
from weldnn.graph.ops.quantized.conv import ConvWithZeroPoints, IntegerConv
from weldnn.graph.passes.constants import Constants
from weldnn.graph.passes.rewrite import Rewriter
from weldnn.kernels.common.schedule import Algorithm, Declined
from weldnn.kernels.conv.first_layer import MOST_CHANNELS, schedule_first_layer
from weldnn.kernels.conv.narrow import schedule_narrow
from weldnn.kernels.gemm.dot import fitting_dots, storage_type
from weldnn.reference.quantized import centred, filter_sums

_X, _Y = Operand(0), Operand(1)
_CENTRED = Elementwise(subtract(applied(cast(INT16), _X), applied(cast(INT16), _Y)))


class IntegerConvs:
    """Makes replacements for convolutions, and adds the nodes that they read to the graph."""

    def __init__(self, target: Target, constants: Constants) -> None:
        self._target, self._constants = target, constants
        self._centred: dict[tuple[Value, Value], Value] = {}

    def from_dequantized(
        self, graph: Rewriter, node: Node, codes: Value, coding: Coding
    ) -> Node | None:
        """Replace a `Conv` of dequantized `codes`, if its weight is quantized by output channel."""
        assert isinstance(node.op, Conv)
        inputs = ConvInputs.of(node)
        if inputs.gain or not (found := self._quantized_weight(graph, inputs.weight)):
            return None
        weight, scale = found
        if (bits := self._sum_bits(weight)) > 32:
            return None
        scales = as_vector(graph, scale, weight.shape[0])
        gain = graph.add(Elementwise(multiply(_X, coding.scale)), scales)
        offset = None
        if coding.zero:
            totals = self._constants.apply(filter_sums, weight)
            offset = graph.add(Elementwise(multiply(_X, float(-coding.zero))), totals)
        op = IntegerConv(
            node.op.window,
            node.op.groups,
            node.op.activation,
            fill=coding.zero,
            sum_bits=bits,
            result=FLOAT32,
        )
        return self._fitted_to_dot(
            graph, node, op, inputs._replace(x=codes, weight=weight, gain=gain, offset=offset)
        )

    def from_conv_integer(self, graph: Rewriter, node: Node) -> Node:
        """Replace a `ConvWithZeroPoints`, whose weight and zero points need not be constants."""
        assert isinstance(node.op, ConvWithZeroPoints)
        (x, zero, weight, weight_zero), offset = node.operands, None
        if weight.data is None or weight_zero.data is None:
            weight, bits = graph.add(_CENTRED, weight, weight_zero), 32
        else:
            weight = self._constants.apply(centred, weight, weight_zero)
            bits = self._sum_bits(weight)
        is_plain = weight.data is not None and math.prod(zero.shape) == 1
        if is_plain and x.dtype == storage_type(self._target) and not node.op.window.is_padded:
            totals = self._constants.apply(filter_sums, weight)
            times = multiply(_X, negative(applied(cast(INT32), _Y)))
            offset = graph.add(Elementwise(times), totals, reshape(graph, zero, 1))
        else:
            x = self._centred_once(graph, x, zero)
        op = IntegerConv(node.op.window, node.op.groups, sum_bits=bits)
        return self._fitted_to_dot(graph, node, op, ConvInputs(x, weight, offset=offset))

    def _centred_once(self, graph: Rewriter, x: Value, zero: Value) -> Value:
        """`x - zero` in int16, shared by all convolutions that read it.

        It comes before any reshape, so that it can merge with the quantization that made `x`.
        """
        shape, node = x.shape, graph.original.producers.get(x)
        if node and isinstance(node.op, Reshape) and not zero.shape:
            (x,) = node.operands
        if (x, zero) not in self._centred:
            self._centred[x, zero] = graph.add(_CENTRED, x, zero)
        return reshape(graph, self._centred[x, zero], *shape)

    def _quantized_weight(self, graph: Rewriter, value: Value) -> tuple[Value, Value] | None:
        """A weight's codes less their zero point, and its scales, if those are by output."""
        views: list[Op] = []
        while (node := graph.original.producers.get(value)) and isinstance(
            node.op, Reshape | Transpose
        ):
            value, views = node.operands[0], [node.op, *views]
        if not (node and isinstance(node.op, DequantizeWeight)):
            return None
        codes, scale, zero = node.operands
        weight = self._constants.apply(centred, codes, zero)
        for view in views:
            viewed = self._constants.compute(make_node(view, weight))
            weight = viewed[0] if viewed else graph.add(view, weight)
            rows = scale.shape[0]
            if isinstance(view, Transpose):
                scale = graph.add(view, scale)
            elif math.prod(scale.shape) in {1, rows} and rows in {1, weight.shape[0]}:
                scale = reshape(graph, scale, rows, *(1 for _ in weight.shape[1:]))
            else:
                return None
        return (weight, scale) if math.prod(scale.shape[1:]) == 1 else None

    def _sum_bits(self, weight: Value) -> int:
        """The bits, with the sign, that any sum of this weight's products fits in."""
        largest = self._constants.largest_magnitude(self._constants.apply(_largest_sum, weight))
        return int(largest).bit_length() + 1

    def _fitted_to_dot(self, graph: Graph, node: Node, op: IntegerConv, inputs: ConvInputs) -> Node:
        """The integer node, with its input channels padded to a multiple of what a `Dot` takes."""
        problem, target = op.typed_problem(inputs), self._target
        terms = fitting_dots(*problem.dtypes, target)[0].terms
        if terms > 1 and (rows := self._with_channels_in_width(graph, op, inputs, terms)):
            op, inputs = rows
        elif (padding := -problem.group_inputs % terms) and not _is_narrow(problem, target):
            batch, _, *size = inputs.x.shape
            grouped = reshape(graph, inputs.x, batch, op.groups, problem.group_inputs, *size)
            x, axis = (grouped, 2) if op.groups > 1 else (inputs.x, 1)
            x = _padded(graph, x, axis, padding)
            x = reshape(graph, x, batch, problem.in_channels + op.groups * padding, *size)
            inputs = inputs._replace(x=x, weight=_padded(graph, inputs.weight, 1, padding))
        return replace(node, op=op, inputs=inputs)

    def _with_channels_in_width(
        self, graph: Graph, op: IntegerConv, inputs: ConvInputs, terms: int
    ) -> tuple[IntegerConv, ConvInputs] | None:
        """A first layer as a convolution of one channel, over channels-last rows.

        A dot product then spans several taps. None if the first-layer kernel cannot run it.
        """
        window, channels = op.window, inputs.x.shape[1]
        if channels > MOST_CHANNELS or op.groups > 1 or window.dilation[-1:] != (1,):
            return None
        padding = -window.kernel[-1] * channels % terms

        def widened(name: str, extra: int = 0) -> tuple[int, ...]:
            *others, last = getattr(window, name)
            return *others, last * channels + extra

        def interleaved(tensor: Value) -> Value:
            count, _, *others, width = tensor.shape
            moved = graph.add(Transpose(channels_last(len(tensor.shape))), tensor)
            return reshape(graph, moved, count, 1, *others, width * channels)

        sizes = {name: widened(name) for name in ("size", "stride", "before")}
        sizes |= {name: widened(name, padding) for name in ("kernel", "after")}
        weight = _padded(graph, interleaved(inputs.weight), window.rank + 1, padding)
        op = replace(op, window=window._replace(**sizes))
        inputs = inputs._replace(x=interleaved(inputs.x), weight=weight)
        schedule = schedule_first_layer(op.typed_problem(inputs), self._target, Algorithm())
        return None if isinstance(schedule, Declined) else (op, inputs)


def _padded(graph: Graph, x: Value, axis: int, count: int) -> Value:
    after = tuple(count * (a == axis) for a in range(len(x.shape)))
    return graph.add(Pad((0,) * len(after), after), x) if count else x


def _is_narrow(problem: ConvProblem, target: Target) -> bool:
    return not isinstance(schedule_narrow(problem, target, Algorithm()), Declined)


def _largest_sum(weight: Array) -> Array:
    """A bound on any filter's sum, for inputs in a range of 255 that includes zero."""
    axes = tuple(range(1, weight.ndim))
    sides = [abs(side(weight, 0).sum(axes, np.int64)) for side in (np.maximum, np.minimum)]
    return np.asarray(255 * np.max(sides, initial=0))
