"""Merges into each convolution the padding before it and the pointwise work after it."""

from dataclasses import replace
from typing import Any

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.dtype import FLOAT32
from weldnn.core.expression import Operand, applied, cast, multiply_add, negative
from weldnn.graph.ir import Graph, Node, Value, constant_value
from weldnn.graph.ops.conv import Conv, ConvInputs, Convolution, ConvTranspose
from weldnn.graph.ops.elementwise import (
    NORMALIZE,
    BatchNorm,
    Elementwise,
    as_vector,
    is_per_channel,
)
from weldnn.graph.ops.movement import Pad
from weldnn.graph.ops.quantized.conv import IntegerConv
from weldnn.graph.passes.constants import Constants
from weldnn.graph.passes.rewrite import Rewriter, rewrite

_LARGEST_FOLDED_ADDEND = 1024  # models add and subtract larger numbers in order to round
_TO_FLOAT = Elementwise.of(cast(FLOAT32))
_SHIFT_WITHOUT_BIAS = multiply_add(negative(Operand(0)), Operand(1), Operand(2))


def fuse_epilogues(
    graph: Graph, disabled: frozenset[str], constants: Constants, *, transposed: bool = True
) -> Graph:
    """Fuse padding, norms, per-channel arithmetic, sums and activations into convolutions.

    A fused convolution takes the place of the last node that it absorbs, where all its inputs
    exist. `transposed` says whether to include transposed convolutions.
    """

    def rule(new: Rewriter, node: Node) -> Node | None:
        if isinstance(node.op, Conv):
            pad = new.original.producers.get(node.operands[0])
            return None if "fuse_pad" in disabled else _absorb_pad(node, pad)
        # The latest convolution is tried first, since its result would be the one just written.
        latest = new.nodes[-1].output if new.nodes else None
        for value in sorted(node.operands, key=lambda v: v is not latest):
            conv = new.producer(value) if new.original.uses[value] == 1 else None
            if not conv or (isinstance(conv.op, ConvTranspose) and not transposed):
                continue
            if merged := _absorb(new, constants, conv, node, disabled):
                return replace(merged, outputs=node.outputs, fused=(*merged.fused, node.op.label))
        return None

    return rewrite(graph, rule, Conv | BatchNorm | Elementwise, constants.compute)


def _absorb_pad(conv: Node, pad: Node | None) -> Node:
    assert isinstance(conv.op, Conv)
    if not (pad and isinstance(pad.op, Pad)) or pad.op.fill != conv.op.fill:
        return conv
    (x,), old = pad.operands, conv.op.window
    if any(pad.op.before[:2] + pad.op.after[:2]):
        return conv
    window = old._replace(
        size=x.shape[2:],
        before=tuple(map(sum, zip(old.before, pad.op.before[2:], strict=True))),
        after=tuple(map(sum, zip(old.after, pad.op.after[2:], strict=True))),
    )
    op = replace(conv.op, window=window)
    return replace(conv, op=op, inputs=(x, *conv.inputs[1:]), fused=(*conv.fused, "pad"))


def _absorb(
    graph: Graph, constants: Constants, conv: Node, node: Node, disabled: frozenset[str]
) -> Node | None:
    """One node for `conv` and for `node`, which reads its result. None if they cannot be fused."""
    if not isinstance(conv.op, Convolution) or conv.op.activation:
        return None
    is_integer = isinstance(conv.op, IntegerConv)
    if conv.output.dtype != FLOAT32:
        return _with_float_result(conv) if is_integer and node.op == _TO_FLOAT else None
    may_fold = "fold_norm" not in disabled and ConvInputs.of(conv).add is None
    if isinstance(node.op, BatchNorm) and node.inputs[0] is conv.output:
        return _fold_norm(graph, constants, conv, node) if may_fold else None
    if not isinstance(node.op, Elementwise) or node.output.shape != conv.output.shape:
        return None
    function = node.op.function
    if isinstance(function, Activation) and "fuse_activation" not in disabled:
        return replace(conv, op=replace(conv.op, activation=function))
    if function == "prelu" and "fuse_activation" not in disabled:
        return _with_slopes(graph, conv, node.operands[1])
    if function not in {"add", "subtract", "multiply", "divide"}:
        return None
    first, second = node.operands
    other = second if first is conv.output else first
    if other is first and function in {"subtract", "divide"}:
        return None
    # Packing needs a float gain when planning. An integer epilogue applies its gain in the run.
    is_known_early = other.data is not None or (is_integer and function == "multiply")
    may_fold &= is_known_early and is_per_channel(other, conv.output)
    if may_fold and (folded := _fold_arithmetic(graph, constants, conv, function, other)):
        return folded
    if function == "add" and ConvInputs.of(conv).add is None and "fuse_add" not in disabled:
        return _with_inputs(conv, add=other)
    return None


def _with_slopes(graph: Graph, conv: Node, slope: Value) -> Node | None:
    """The convolution with a PReLU, if that has a constant slope for each channel."""
    if (
        not isinstance(conv.op, Conv)
        or slope.data is None
        or not is_per_channel(slope, conv.output)
    ):
        return None
    leaky = replace(conv, op=replace(conv.op, activation=Activation("leaky_relu")))
    return _with_inputs(leaky, slope=as_vector(graph, slope, conv.output.shape[1]))


def _with_float_result(conv: Node) -> Node:
    """An integer convolution that also converts its sums to float32."""
    assert isinstance(conv.op, IntegerConv)
    ones = constant_value(np.ones(conv.output.shape[1], FLOAT32))
    return replace(_with_inputs(conv, gain=ones), op=replace(conv.op, result=FLOAT32))


def _fold_norm(graph: Graph, constants: Constants, conv: Node, norm: Node) -> Node | None:
    assert isinstance(norm.op, BatchNorm)
    if not constants.may_fold_norm(norm, ConvInputs.of(conv).bias):
        return None
    _, scale, shift, mean, variance = norm.operands
    gain = graph.add(Elementwise(norm.op.gain), scale, variance)
    if bias := ConvInputs.of(conv).bias:
        bias = graph.add(Elementwise(NORMALIZE), bias, mean, gain, shift)
    else:
        bias = graph.add(Elementwise(_SHIFT_WITHOUT_BIAS), mean, gain, shift)
    if earlier := ConvInputs.of(conv).gain:
        gain = graph.add(Elementwise.of("multiply", 2), earlier, gain)
    return _if_gain_is_safe(constants, _with_inputs(conv, bias=bias, gain=gain))


def _fold_arithmetic(
    graph: Graph, constants: Constants, conv: Node, function: str, other: Value
) -> Node | None:
    """The convolution with `function(result, other)` folded into its bias and gain."""
    bias, is_shift = ConvInputs.of(conv).bias, function in {"add", "subtract"}
    terms = [bias, other] if bias and is_shift else [bias]
    if not all(constants.largest_magnitude(term) <= _LARGEST_FOLDED_ADDEND for term in terms):
        return None
    vector = as_vector(graph, other, conv.output.shape[1])

    def combined(old: Value | None, absent: float) -> Value:
        """`absent` stands for a bias or a gain that the convolution does not have yet."""
        if old:
            return graph.add(Elementwise.of(function, 2), old, vector)
        return graph.add(Elementwise(applied(function, absent, Operand(0))), vector)

    if is_shift:
        return _with_inputs(conv, bias=combined(bias, 0.0))
    bias, gain = bias and combined(bias, 0.0), combined(ConvInputs.of(conv).gain, 1.0)
    return _if_gain_is_safe(constants, _with_inputs(conv, bias=bias, gain=gain))


def _if_gain_is_safe(constants: Constants, conv: Node) -> Node | None:
    """The convolution, or None if multiplying its weight by its gain would lose accuracy."""
    is_safe = constants.is_safe_gain(ConvInputs.of(conv).gain)
    return conv if is_safe and not constants.is_ternary(ConvInputs.of(conv).weight) else None


def _with_inputs(conv: Node, **changes: Any) -> Node:
    return replace(conv, inputs=ConvInputs.of(conv)._replace(**changes))
