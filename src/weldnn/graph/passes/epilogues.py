"""Merges into each convolution the padding before it and the pointwise work after it."""

import math
from dataclasses import replace

from weldnn.core.activation import Activation
from weldnn.core.conv import broadcasts_to
from weldnn.core.expression import Apply, Operand
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.conv_backward import ConvTranspose
from weldnn.graph.ops.elementwise import NORMALIZE, BatchNorm, Elementwise
from weldnn.graph.ops.movement import Expand, Pad, Reshape

_X, _WEIGHT, _BIAS, _ADD, _GAIN = range(5)
_SHIFT_WITHOUT_BIAS = Apply(
    "multiply_add", (Apply("negative", (Operand(0),)), Operand(1), Operand(2))
)


def fuse_epilogues(graph: Graph, disabled: frozenset[str], *, transposed: bool = True) -> Graph:
    """A merged convolution moves to the place of what it absorbed, where all its inputs exist.

    The one that it replaces stays behind, unused. `transposed` includes transposed convolutions.
    """
    uses, result = graph.use_counts(), graph.with_nodes([])
    producers: dict[Value, Node] = {}
    for node in graph.nodes:
        if isinstance(node.op, Conv | ConvTranspose):
            node = replace(node, inputs=(*node.inputs, None, None, None)[:5])
        if isinstance(node.op, Conv) and "fuse_pad" not in disabled:
            node = _absorb_pad(node, producers.get(node.operands[_X]))
        # The latest convolution is tried first, since its result would be the one just written.
        made = [value for value in node.operands if value in producers]
        for value in sorted(made, key=lambda v: v is not result.nodes[-1].output):
            conv = producers.get(value)
            if merged := conv and uses[value] == 1 and _absorb(result, conv, node, disabled):
                node = replace(merged, outputs=node.outputs, fused=(*merged.fused, node.op.label))
                break
        result.nodes.append(node)
        if transposed or not isinstance(node.op, ConvTranspose):
            producers.update(dict.fromkeys(node.outputs, node))
    return result


def _absorb_pad(conv: Node, pad: Node | None) -> Node:
    assert isinstance(conv.op, Conv)
    if not (pad and isinstance(pad.op, Pad)) or pad.op.fill != 0:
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


def _absorb(graph: Graph, conv: Node, node: Node, disabled: frozenset[str]) -> Node | None:
    """`conv` with the work of `node`, which reads its result. Vector arithmetic joins `graph`."""
    if not isinstance(conv.op, Conv | ConvTranspose) or conv.op.activation:
        return None
    may_fold = "fold_norm" not in disabled and conv.inputs[_ADD] is None
    if isinstance(node.op, BatchNorm) and node.inputs[0] is conv.output:
        return _fold_norm(graph, conv, node) if may_fold else None
    if not isinstance(node.op, Elementwise) or node.output.shape != conv.output.shape:
        return None
    function = node.op.function
    if isinstance(function, Activation) and "fuse_activation" not in disabled:
        return replace(conv, op=replace(conv.op, activation=function))
    if function not in {"add", "subtract", "multiply", "divide"}:
        return None
    first, second = node.operands
    other = second if first is conv.output else first
    if other is first and function in {"subtract", "divide"}:
        return None
    channels = (conv.output.shape[1], *(1,) * conv.op.window.rank)
    if may_fold and other.data is not None and broadcasts_to(other.shape, (1, *channels)):
        flat = graph.add(Reshape((math.prod(other.shape),)), other)
        return _fold_arithmetic(graph, conv, function, graph.add(Expand(channels[:1]), flat))
    if function == "add" and conv.inputs[_ADD] is None and "fuse_add" not in disabled:
        return _with_inputs(conv, {_ADD: other})
    return None


def _fold_norm(graph: Graph, conv: Node, norm: Node) -> Node:
    assert isinstance(norm.op, BatchNorm)
    _, scale, shift, mean, variance = norm.operands
    gain = graph.add(Elementwise(norm.op.gain), scale, variance)
    if bias := conv.inputs[_BIAS]:
        bias = graph.add(Elementwise(NORMALIZE), bias, mean, gain, shift)
    else:
        bias = graph.add(Elementwise(_SHIFT_WITHOUT_BIAS), mean, gain, shift)
    if earlier := conv.inputs[_GAIN]:
        gain = graph.add(Elementwise.of("multiply", 2), earlier, gain)
    return _with_inputs(conv, {_BIAS: bias, _GAIN: gain})


def _fold_arithmetic(graph: Graph, conv: Node, function: str, vector: Value) -> Node:
    def combined(old: Value | None, absent: float) -> Value:
        if old:
            return graph.add(Elementwise.of(function, 2), old, vector)
        return graph.add(Elementwise(Apply(function, (absent, Operand(0)))), vector)

    bias = conv.inputs[_BIAS]
    if function in {"add", "subtract"}:
        return _with_inputs(conv, {_BIAS: combined(bias, 0.0)})
    gain = combined(conv.inputs[_GAIN], 1.0)
    return _with_inputs(conv, {_BIAS: bias and combined(bias, 0.0), _GAIN: gain})


def _with_inputs(node: Node, changes: dict[int, Value | None]) -> Node:
    return replace(node, inputs=tuple(changes.get(i, value) for i, value in enumerate(node.inputs)))
