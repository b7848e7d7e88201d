"""Merges into each integer convolution the roundings that follow it, and what lies between them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from weldnn.core.activation import Activation
from weldnn.core.arrays import Array
from weldnn.core.dtype import FLOAT32, INT32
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

_ADD = Elementwise.of("add", 2)


@dataclass(frozen=True)
class _Tail:
    """What an epilogue has taken in so far, in this order."""

    inner: Coding | None
    add: Value | None
    activation: Activation | None
    outer: Coding | None = None
    nodes: tuple[Node, ...] = ()


def fuse_requantization(graph: Graph, disabled: frozenset[str], constants: Constants) -> Graph:
    """A merged convolution takes the place of the last node that it absorbs."""
    uses = graph.use_counts()
    readers = {x: node for node in graph.nodes for x in node.operands if uses[x] == 1}
    merged: dict[Node, tuple[Node, _Tail]] = {}
    for conv in reversed(graph.nodes):  # of two that are added, the later has the other at hand
        if isinstance(conv.op, IntegerConv) and conv.op.result == FLOAT32:
            *_, tail = _tails(conv, readers, disabled)
            merged[tail.nodes[-1]] = _with_whole_bias(conv, constants), tail
            readers.pop(tail.add or conv.output, None)  # no other may take the same sum in
    return rewrite(graph, lambda new, node: _merged(new, *merged[node]) if node in merged else None)


def _tails(conv: Node, readers: dict[Value, Node], disabled: frozenset[str]) -> Iterator[_Tail]:
    """Ever longer ones."""
    assert isinstance(conv.op, IntegerConv)
    tail: _Tail | None = _Tail(None, ConvInputs.of(conv).add, conv.op.activation, nodes=(conv,))
    while tail:
        yield tail
        value = tail.nodes[-1].output
        node = readers.get(value)
        if node and tail.outer:
            if not (isinstance(node.op, Dequantize) and node.op.coding[:2] == tail.outer[:2]):
                return
            value, tail = node.output, replace(tail, nodes=(*tail.nodes, node))
            node = readers.get(value)
        fits = node and node.output.shape == conv.output.shape
        tail = _followed_by(tail, node, value, disabled) if node and fits else None


def _followed_by(tail: _Tail, node: Node, value: Value, disabled: frozenset[str]) -> _Tail | None:
    tail, outer = replace(tail, nodes=(*tail.nodes, node)), tail.outer
    if outer and isinstance(node.op, Quantize) and node.op.coding.scale == outer.scale:
        low, high = (steps * outer.scale for steps in outer.bounds)
        return replace(tail, outer=node.op.coding.clamped(low, high))
    if outer:
        if tail.inner or tail.add or tail.activation:
            return None
        tail = replace(tail, inner=outer, outer=None)
    if isinstance(node.op, Quantize):
        return replace(tail, outer=node.op.coding)
    if tail.activation:
        return None
    if node.op == _ADD and not tail.add and "fuse_add" not in disabled:
        return replace(tail, add=next(x for x in node.operands if x is not value))
    if isinstance(function := function_of(node), Activation) and "fuse_activation" not in disabled:
        return replace(tail, activation=function)
    return None


def _with_whole_bias(conv: Node, constants: Constants) -> Node:
    """A bias that counts in the steps of the sums, as is usual, joins them as an integer."""
    assert isinstance(conv.op, IntegerConv)
    _, _, bias, _, gain, offset, _ = inputs = ConvInputs.of(conv)
    vectors = [*filter(None, (bias, gain, offset))]
    if not bias or any(vector.data is None for vector in vectors):
        return conv
    steps = constants.apply(_whole_steps, *vectors[:2])
    # Sums of groups may be kept in floats, and must then come out the same.
    most = 2**23 if conv.op.groups > 1 else 2**31 - 2 ** (conv.op.sum_bits - 1)
    if not constants.largest(steps) < most:
        return conv
    joined = constants.apply(_joined, steps, *vectors[2:])
    return replace(conv, inputs=inputs._replace(bias=None, offset=joined))


def _whole_steps(bias: Array, gain: Array) -> Array:
    """NaN where the bias is further from them than its own rounding explains."""
    with np.errstate(all="ignore"):
        steps = bias.astype(np.float64) / gain
        return np.where(abs(np.rint(steps) - steps) <= abs(steps) * 2**-22, np.rint(steps), np.nan)


def _joined(steps: Array, offset: Array | int = 0) -> Array:
    return np.asarray(steps.astype(INT32) + offset)


def _merged(graph: Rewriter, conv: Node, tail: _Tail) -> Node:
    """Without an activation, all is counted in the result's steps from the start."""
    assert isinstance(conv.op, IntegerConv)
    inner, add, outer, last = tail.inner, tail.add, tail.outer, tail.nodes[-1]
    unit = outer.scale if outer and not tail.activation else 1.0
    add_scale, add_zero = 1.0, 0
    source = graph.original.producers.get(add) if add else None
    if source and isinstance(source.op, Dequantize):
        (add,), (add_scale, add_zero, *_) = source.operands, source.op.coding
    numbers = Requantization(
        inner and inner.bounds,
        inner and _ratio(inner.scale, unit),
        float(add_zero) or None,
        add and _ratio(add_scale, unit),
        _ratio(1.0, outer.scale) if outer and tail.activation else None,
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
        conv.op, activation=tail.activation, requantization=numbers, result=last.output.dtype
    )
    fused = (*conv.fused, *(n.op.label for n in tail.nodes[1:] if not isinstance(n.op, Dequantize)))
    return Node(op, inputs._replace(add=add, gain=gain, bias=bias), last.outputs, conv.name, fused)


def _ratio(scale: float, unit: float) -> float | None:
    return None if scale == unit == 1 else float(np.float32(scale / unit))


def spell_out_conversions(graph: Graph) -> Graph:
    def rule(_: Graph, node: Node) -> Node:
        assert isinstance(node.op, Conversion)
        formula, numbers = node.op.formula()
        inputs = *node.inputs, *map(constant_value, numbers)
        return replace(node, op=Elementwise(formula), inputs=inputs, fused=(node.op.label,))

    return rewrite(graph, rule, Conversion)
