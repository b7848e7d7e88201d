"""Fuses into each integer convolution the quantizations, sum and activation that follow it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.dtype import FLOAT32
from weldnn.core.epilogue import Requantization
from weldnn.core.expression import (
    Operand,
    divide,
)
from weldnn.graph.ir import Graph, Node, Value, constant_value
from weldnn.graph.ops.conv import ConvInputs
from weldnn.graph.ops.elementwise import Elementwise, function_of
from weldnn.graph.ops.quantized.codes import Coding, Conversion, Dequantize, Quantize
from weldnn.graph.ops.quantized.conv import IntegerConv
from weldnn.graph.passes.constants import Constants
from weldnn.graph.passes.rewrite import Rewriter, rewrite
from weldnn.reference.quantized import bias_in_steps, joined_offset

_ADD = Elementwise.of("add", 2)


@dataclass(frozen=True)
class _Epilogue:
    """What follows a convolution's sums: a rounding, an addend, an activation, another rounding.

    Each is optional. `nodes` has the convolution and all that these stand for.
    """

    inner: Coding | None
    add: Value | None
    activation: Activation | None
    outer: Coding | None = None
    nodes: tuple[Node, ...] = ()


def fuse_requantization(graph: Graph, disabled: frozenset[str], constants: Constants) -> Graph:
    """Give each integer convolution the longest epilogue that it can run."""
    uses = graph.use_counts()
    readers = {x: node for node in graph.nodes for x in node.operands if uses[x] == 1}
    merged: dict[Node, tuple[Node, _Epilogue]] = {}
    for conv in reversed(graph.nodes):  # of two that are added, only the later can take the sum
        if isinstance(conv.op, IntegerConv) and conv.op.result == FLOAT32:
            *_, epilogue = _growing_epilogues(conv, readers, disabled)
            merged[epilogue.nodes[-1]] = _with_integer_bias(conv, constants), epilogue
            readers.pop(epilogue.add or conv.output, None)  # a sum is fused only once
    return rewrite(graph, lambda new, node: _merged(new, *merged[node]) if node in merged else None)


def _growing_epilogues(
    conv: Node, readers: dict[Value, Node], disabled: frozenset[str]
) -> Iterator[_Epilogue]:
    """The convolution's present epilogue, and then each longer one that it could have."""
    assert isinstance(conv.op, IntegerConv)
    epilogue: _Epilogue | None = _Epilogue(
        None, ConvInputs.of(conv).add, conv.op.activation, nodes=(conv,)
    )
    while epilogue:
        yield epilogue
        value = epilogue.nodes[-1].output
        node = readers.get(value)
        if node and epilogue.outer:
            if not (isinstance(node.op, Dequantize) and node.op.coding[:2] == epilogue.outer[:2]):
                return
            value, epilogue = node.output, replace(epilogue, nodes=(*epilogue.nodes, node))
            node = readers.get(value)
        fits = node and node.output.shape == conv.output.shape
        epilogue = _followed_by(epilogue, node, value, disabled) if node and fits else None


def _followed_by(
    epilogue: _Epilogue, node: Node, value: Value, disabled: frozenset[str]
) -> _Epilogue | None:
    """The epilogue extended by `node`, which reads its result `value`. None if it cannot be."""
    epilogue, outer = replace(epilogue, nodes=(*epilogue.nodes, node)), epilogue.outer
    if outer and isinstance(node.op, Quantize) and node.op.coding.scale == outer.scale:
        low, high = (steps * outer.scale for steps in outer.bounds)
        return replace(epilogue, outer=node.op.coding.clamped(low, high))
    if outer:
        if epilogue.inner or epilogue.add or epilogue.activation:
            return None
        epilogue = replace(epilogue, inner=outer, outer=None)
    if isinstance(node.op, Quantize):
        return replace(epilogue, outer=node.op.coding)
    if epilogue.activation:
        return None
    if node.op == _ADD and not epilogue.add and "fuse_add" not in disabled:
        return replace(epilogue, add=next(x for x in node.operands if x is not value))
    if isinstance(function := function_of(node), Activation) and "fuse_activation" not in disabled:
        return replace(epilogue, activation=function)
    return None


def _with_integer_bias(conv: Node, constants: Constants) -> Node:
    """Move the bias into the integer offset, if it is a multiple of the gain, as is usual."""
    assert isinstance(conv.op, IntegerConv)
    _, _, bias, _, gain, offset, _ = inputs = ConvInputs.of(conv)
    vectors = [*filter(None, (bias, gain, offset))]
    if not bias or any(vector.data is None for vector in vectors):
        return conv
    steps = constants.apply(bias_in_steps, *vectors[:2])
    # Grouped convolutions may sum in float32, where the sums must stay exact.
    most = 2**23 if conv.op.groups > 1 else 2**31 - 2 ** (conv.op.sum_bits - 1)
    if not constants.largest_magnitude(steps) < most:
        return conv
    joined = constants.apply(joined_offset, steps, *vectors[2:])
    return replace(conv, inputs=inputs._replace(bias=None, offset=joined))


def _merged(graph: Rewriter, conv: Node, epilogue: _Epilogue) -> Node:
    """The one node for a convolution and its epilogue.

    Without an activation, the result's scale is divided out of the gain and the bias beforehand.
    """
    assert isinstance(conv.op, IntegerConv)
    inner, add, outer, last = epilogue.inner, epilogue.add, epilogue.outer, epilogue.nodes[-1]
    unit = outer.scale if outer and not epilogue.activation else 1.0
    add_scale, add_zero = 1.0, 0
    source = graph.original.producers.get(add) if add else None
    if source and isinstance(source.op, Dequantize):
        (add,), (add_scale, add_zero, *_) = source.operands, source.op.coding
    numbers = Requantization(
        inner and inner.bounds,
        inner and _ratio(inner.scale, unit),
        float(add_zero) or None,
        add and _ratio(add_scale, unit),
        _ratio(1.0, outer.scale) if outer and epilogue.activation else None,
        outer and outer.bounds,
        (outer and outer.zero) or None,
    )
    in_steps = Elementwise(divide(Operand(0), inner.scale if inner else unit))
    inputs = ConvInputs.of(conv)
    gain, bias = (
        graph.add(in_steps, vector) if vector and (inner or unit != 1) else vector
        for vector in (inputs.gain, inputs.bias)
    )
    op = replace(
        conv.op, activation=epilogue.activation, requantization=numbers, result=last.output.dtype
    )
    fused = (
        *conv.fused,
        *(n.op.label for n in epilogue.nodes[1:] if not isinstance(n.op, Dequantize)),
    )
    return Node(op, inputs._replace(add=add, gain=gain, bias=bias), last.outputs, conv.name, fused)


def _ratio(scale: float, unit: float) -> float | None:
    """`scale / unit` in float32, or None if both are 1 and the kernel need not multiply."""
    return None if scale == unit == 1 else float(np.float32(scale / unit))


def conversions_to_formulas(graph: Graph) -> Graph:
    """Replace the remaining `Quantize` and `Dequantize` nodes by elementwise formulas."""

    def rule(_: Graph, node: Node) -> Node:
        assert isinstance(node.op, Conversion)
        formula, numbers = node.op.formula()
        inputs = *node.inputs, *map(constant_value, numbers)
        return replace(node, op=Elementwise(formula), inputs=inputs, fused=(node.op.label,))

    return rewrite(graph, rule, Conversion)
