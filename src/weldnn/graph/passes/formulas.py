"""Simplifies and merges elementwise formulas, so that they take few passes over memory."""

from dataclasses import replace

import numpy as np

from weldnn.core.dtype import FLOAT32
from weldnn.core.expression import (
    Expression,
    Operand,
    applied,
    call,
    divide,
    interpret,
    multiply,
    substitute,
)
from weldnn.core.sizes.symbolic import same_shape
from weldnn.graph.ir import Graph, Node, Value, constant_value
from weldnn.graph.ops.elementwise import NORMALIZE, BatchNorm, Elementwise, function_of, per_channel
from weldnn.graph.ops.movement import Reshape, broadcast_shape
from weldnn.graph.ops.norm.backward import NormSums
from weldnn.graph.ops.norm.forward import Normalize
from weldnn.graph.ops.quantized.codes import dequantizing
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.passes.rewrite import Rewriter, contains, rewrite

_MOST_TERMS = 24  # bounds both the registers that a formula needs and its compile time
_DEQUANTIZING = [dequantizing(has_zero=has_zero) for has_zero in (False, True)]
_X, _ONE = Operand(0), constant_value(np.ones((), FLOAT32))
_SQUARE, _ROOT = multiply(_X, _X), applied("sqrt", _X)
_POWERS: dict[float | None, Expression] = {
    -1: divide(1.0, _X),
    -0.5: divide(1.0, _ROOT),
    0.5: _ROOT,
    1: _X,
    2: _SQUARE,
    3: multiply(_SQUARE, _X),
    4: multiply(_SQUARE, _SQUARE),
}


def norms_to_formulas(graph: Graph) -> Graph:
    """Replace by formulas the batch norms that no convolution has absorbed, and the group norms
    of a graph without their gradients. Formulas merge with their neighbours, and join chains."""
    graph = rewrite(graph, norm_as_formula, BatchNorm)
    return graph if contains(graph, NormSums) else rewrite(graph, _group_norm_as_formula, Normalize)


def _group_norm_as_formula(graph: Graph, node: Node) -> Node | None:
    assert isinstance(node.op, Normalize)
    x, (_, scale, shift, mean, variance, *add) = node.operands[0], node.inputs
    if not node.op.group_size or node.op.activation or add:
        return None
    gain = graph.add(Elementwise(BatchNorm(node.op.epsilon).gain), scale or _ONE, variance)
    by_image = Reshape((*x.shape[:2], *(1 for _ in x.shape[2:])))
    vectors = [graph.add(by_image, vector) for vector in (mean, gain, shift) if vector]
    formula = NORMALIZE if shift else multiply(call("subtract", 2), Operand(2))
    return replace(node, op=Elementwise(formula), inputs=(x, *vectors))


def norm_as_formula(graph: Graph, node: Node) -> Node:
    """A batch norm as a formula, with its vectors added to `graph`. Other nodes are unchanged."""
    if not isinstance(node.op, BatchNorm):
        return node
    x, scale, shift, mean, variance = node.operands
    gain = graph.add(Elementwise(node.op.gain), scale, variance)
    vectors = [per_channel(graph, vector, len(x.shape)) for vector in (mean, gain, shift)]
    return replace(node, op=Elementwise(NORMALIZE), inputs=(x, *vectors), fused=(node.op.label,))


def simplify_powers(graph: Graph) -> Graph:
    """Replace common constant powers by products and roots, which are quicker and more exact."""

    def rule(_: Graph, node: Node) -> Node | None:
        if function_of(node) == "power":
            x, exponent = node.operands
            if x.shape == node.output.shape and (formula := _POWERS.get(uniform_number(exponent))):
                return replace(node, op=Elementwise(formula), inputs=(x,))
        return None

    return rewrite(graph, rule, Elementwise)


def uniform_number(value: Value) -> float | None:
    """The value of all elements of a float32 constant, if they are equal."""
    if value.data is None or not value.data.size or value.dtype != FLOAT32:
        return None
    first = float(value.data.flat[0])
    return first if first == value.data.flat[-1] and (value.data == first).all() else None


def merge_formulas(graph: Graph) -> Graph:
    """Inline formulas into the formulas and reductions that read them.

    One with several readers is then computed several times, so it has to be cheap.
    """
    outputs = set(graph.outputs)
    inlinable: dict[Value, Node] = {}

    def rule(new: Rewriter, node: Node) -> Node:
        for value in dict.fromkeys(node.operands):
            node = _inlined(inlinable[value], node) if value in inlinable else node
        if isinstance(node.op, Elementwise) and (y := node.output) not in outputs:
            readers = set(new.original.readers[y])
            may_repeat = len(readers) == 1 or _is_cheap(node)
            if may_repeat and all(_reads_without_broadcast(reader, y) for reader in readers):
                inlinable[y] = node
        return node

    return rewrite(graph, rule, Elementwise | Reduce)


def _reads_without_broadcast(reader: Node, value: Value) -> bool:
    """Whether `reader` has a formula that reads each element of `value` just once."""
    if not isinstance(reader.op, Elementwise | Reduce):
        return False
    return same_shape(value.shape, broadcast_shape(*(x.shape for x in reader.operands)))


def _is_cheap(node: Node) -> bool:
    """Whether the formula is cheap enough to repeat in each of its readers.

    That is one instruction on one large tensor, such as `x - mean`, or a dequantization, which
    takes a few more but reads fewer bytes.
    """
    assert isinstance(node.op, Elementwise)
    if node.op.expression in _DEQUANTIZING:
        return True
    large = [value for value in node.operands if same_shape(value.shape, node.output.shape)]
    return node.op.function in {"add", "subtract", "multiply"} and len(large) == 1


def _inlined(inner: Node, outer: Node) -> Node:
    """`outer` with the formula of `inner` in place of that operand, unless that grows too long."""
    assert isinstance(inner.op, Elementwise)
    assert isinstance(outer.op, Elementwise | Reduce)
    values = [v for v in dict.fromkeys(inner.operands + outer.operands) if v is not inner.output]
    terms: dict[Value, Expression] = {value: Operand(i) for i, value in enumerate(values)}
    terms[inner.output] = substitute(inner.op.expression, [terms[v] for v in inner.operands])
    merged = substitute(outer.op.expression, [terms[v] for v in outer.operands])
    if interpret(merged, [1] * len(values), lambda _: 1, lambda _, *n: 1 + sum(n)) > _MOST_TERMS:
        return outer
    op, fused = replace(outer.op, expression=merged), (*inner.fused, *outer.fused)
    return replace(outer, op=op, inputs=tuple(values), fused=fused)
