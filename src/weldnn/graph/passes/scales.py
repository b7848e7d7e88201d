"""Folds a scale and shift that follow a convolution's activation into the next convolution.

A shift would not reach that one's padding, so it must be unpadded. A depthwise layer can instead be
padded with the number that the scale and shift turn into zero, if all channels share those.
"""

from dataclasses import replace

import numpy as np

from weldnn.core.expression import Expression, Operand, call, multiply, negative
from weldnn.graph.compose import reshape
from weldnn.graph.ir import Graph, Node, Value, constant_value
from weldnn.graph.ops.conv import Conv, ConvInputs
from weldnn.graph.ops.elementwise import (
    NORMALIZE,
    BatchNorm,
    Elementwise,
    as_vector,
    is_per_channel,
)
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.passes.constants import MOST_CANCELLATION, Constants
from weldnn.graph.passes.formulas import norm_as_formula
from weldnn.graph.passes.rewrite import Rewriter, rewrite

_X, _Y = Operand(0), Operand(1)
_LINEAR_PARTS: dict[tuple[Expression, int], Expression] = {
    (call("add", 2), 0): _X,
    (call("add", 2), 1): _Y,
    (call("subtract", 2), 0): _X,
    (call("subtract", 2), 1): negative(_Y),
    (call("multiply", 2), 0): call("multiply", 2),
    (call("multiply", 2), 1): call("multiply", 2),
    (call("divide", 2), 0): call("divide", 2),
    (NORMALIZE, 0): multiply(_X, Operand(2)),
}
"""For a formula and the position of its variable: the formula without its shift."""
_ZERO, _ONE = (constant_value(np.array(number, np.float32)) for number in (0, 1))


def fold_scales_forward(graph: Graph, constants: Constants) -> Graph:
    def rule(new: Rewriter, conv: Node) -> Node | None:
        if not _may_take_scales(conv):
            return None
        path: list[tuple[Node, int]] = []
        x = conv.operands[0]
        while (earlier := new.original.fusable_producer(x)) and (
            at := _variable_position(earlier)
        ) is not None:
            x = earlier.operands[at]
            path.append((earlier, at))
        if not (path and (first := new.original.producers.get(x)) and isinstance(first.op, Conv)):
            return None
        scales = _scale_and_shift(new, constants, path[::-1])
        if not scales or constants.is_ternary(conv.operands[1]):
            return None
        assert isinstance(conv.op, Conv)
        if conv.op.window.is_padded:
            if (fill := _root(*scales)) is None:
                return None
            conv = replace(conv, op=replace(conv.op, fill=fill))
        return _with_scales(new, conv, x, *scales)

    return rewrite(graph, rule, Conv, constants.compute)


def _may_take_scales(node: Node) -> bool:
    """Whether it is an unpadded or depthwise convolution with constant weights and no restriction.

    Filters with a restriction depend on exact zeros or zero sums, which scaling would lose.
    """
    if type(node.op) is not Conv or node.op.restriction:
        return False
    x, weight, bias, _, gain, *_ = ConvInputs.of(node)
    if node.op.window.is_padded and not 1 < node.op.groups == x.shape[1] == weight.shape[0]:
        return False
    return all(value is None or value.data is not None for value in (weight, bias, gain))


def _variable_position(node: Node) -> int | None:
    """The position of the one computed operand, if the node only scales or shifts its channels."""
    if isinstance(node.op, BatchNorm):
        return 0 if all(value.data is not None for value in node.operands[1:]) else None
    found = [i for i, value in enumerate(node.operands) if value.data is None]
    if not isinstance(node.op, Elementwise) or len(found) != 1:
        return None
    fits = all(
        value.shape == node.output.shape
        if value.data is None
        else is_per_channel(value, node.output)
        for value in node.operands
    )
    return found[0] if fits and (node.op.expression, found[0]) in _LINEAR_PARTS else None


def _scale_and_shift(
    graph: Graph, constants: Constants, path: list[tuple[Node, int]]
) -> tuple[Value, Value] | None:
    """The one scale and shift that equal the nodes on `path`, if they can be folded accurately.

    The sums must not have to cancel a large shift. Results are taken to be of order 1.
    """
    scale, shift = _ONE, _ZERO
    for step, position in path:
        if isinstance(step.op, BatchNorm) and not constants.may_fold_norm(step, None):
            return None
        node = norm_as_formula(graph, step)
        assert isinstance(node.op, Elementwise)
        before, after = node.operands[:position], node.operands[position + 1 :]
        linear_part = Elementwise(_LINEAR_PARTS[node.op.expression, position])
        scale = graph.add(linear_part, *before, scale, *after)
        shift = graph.add(node.op, *before, shift, *after)
        if not (
            constants.is_safe_gain(scale)
            and constants.largest_magnitude(shift) <= MOST_CANCELLATION
        ):
            return None
    return scale, shift


def _root(scale: Value, shift: Value) -> float | None:
    """The one number that they turn into zero, if there is one of moderate size."""
    assert scale.data is not None
    assert shift.data is not None
    with np.errstate(all="ignore"):
        roots = np.unique(-shift.data / scale.data)
    return float(roots[0]) if roots.size == 1 and abs(roots[0]) <= MOST_CANCELLATION else None


def _with_scales(graph: Graph, conv: Node, x: Value, scale: Value, shift: Value) -> Node:
    """The convolution of `x * scale + shift`, as one of `x` with another weight and bias."""
    assert isinstance(conv.op, Conv)

    def by_group(vector: Value) -> Value:
        return reshape(graph, as_vector(graph, vector, x.shape[1]), groups, 1, inputs, 1)

    _, weight, bias, _, gain, *_ = old = ConvInputs.of(conv)
    assert weight
    groups, (outputs, inputs, *_) = conv.op.groups, weight.shape
    grouped = reshape(graph, weight, groups, outputs // groups, inputs, conv.op.window.taps)
    sums = graph.add(Reduce("sum", (2, 3), call("multiply", 2)), grouped, by_group(shift))
    sums = reshape(graph, sums, outputs)
    bias = graph.add(Elementwise.of("multiply_add", 3), sums, gain or _ONE, bias or _ZERO)
    scaled = graph.add(Elementwise.of("multiply", 2), grouped, by_group(scale))
    operands = old._replace(x=x, weight=reshape(graph, scaled, *weight.shape), bias=bias)
    return replace(conv, inputs=operands, fused=("input scale", *conv.fused))
