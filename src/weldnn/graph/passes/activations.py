"""Recognizes activations that a model writes as several nodes, so that they can be fused."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from weldnn.core.activation import Activation
from weldnn.core.dtype import FLOAT32
from weldnn.core.expression import interpret
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.passes.algebra import (
    NoNormalForm,
    Polynomial,
    X,
    apply,
    as_form,
    clip,
    clipped_x,
    erf,
    is_close,
    sigmoid,
    tanh,
)
from weldnn.graph.passes.formulas import uniform_number
from weldnn.graph.passes.rewrite import Rewriter, rewrite

_MOST_NODES = 12  # in one activation
_ARITHMETIC = [Elementwise.of(name, 2) for name in ("add", "subtract", "multiply", "divide")]
_FIXED_FORMS = {
    "relu": clip(X, 0, math.inf),
    "relu6": clip(X, 0, 6),
    "sigmoid": sigmoid(X),
    "tanh": tanh(X),
    "silu": X * sigmoid(X),
    "hard_swish": X * clip(X + 3, 0, 6) * (1 / 6),
    "gelu": X * 0.5 * (erf(X * math.sqrt(0.5)) + 1),
    "gelu_tanh": X * 0.5 * (tanh((X + X * X * X * 0.044715) * math.sqrt(2 / math.pi)) + 1),
}
_POSITIVE_PART, _NEGATIVE_PART = clipped_x(0, math.inf), clipped_x(-math.inf, 0)


def recognize_activations(graph: Graph) -> Graph:
    """Replace each group of formulas that amounts to one activation. The largest group wins."""
    formulas = {node.output: node for node in graph.nodes if _is_float32_formula(node)}
    places = {node.output: place for place, node in enumerate(graph.nodes)}

    def rule(new: Rewriter, node: Node) -> Node | None:
        found = None
        for x, group in _groups_ending_at(node, formulas, new.original.uses, places):
            if x.shape == node.output.shape and (activation := _activation_of(x, group)):
                found = replace(node, op=Elementwise.of(activation), inputs=(x,))
        return found

    return rewrite(graph, rule, Elementwise)


def _is_float32_formula(node: Node) -> bool:
    values = *node.operands, node.output
    return isinstance(node.op, Elementwise) and all(value.dtype == FLOAT32 for value in values)


def _groups_ending_at(
    last: Node, formulas: dict[Value, Node], uses: Counter[Value], places: dict[Value, int]
) -> Iterator[tuple[Value, list[Node]]]:
    """Each group of formulas that is a function of one tensor, with that tensor, smallest first.

    Nothing outside a group reads any of its results but that of `last`.
    """
    nodes, reads = [last], Counter(_variables(last) if last.output in formulas else ())
    while reads and len(nodes) <= _MOST_NODES:
        latest = max(reads, key=lambda value: places.get(value, -1))
        if len(reads) == 1:
            yield latest, nodes
        if latest not in formulas or reads.pop(latest) < uses[latest]:
            return
        nodes = [formulas[latest], *nodes]
        reads.update(_variables(nodes[0]))


def _variables(node: Node) -> list[Value]:
    """The operands that are not constants of one number."""
    return [value for value in node.operands if uniform_number(value) is None]


def _activation_of(x: Value, nodes: list[Node]) -> Activation | None:
    """The activation of `x` that these nodes compute. None if they are one activation already."""
    if all(node.op in _ARITHMETIC for node in nodes):  # a polynomial is no activation
        return None
    forms = {x: X}
    with suppress(NoNormalForm):
        for node in nodes:
            assert isinstance(node.op, Elementwise)
            if len(nodes) == 1 and isinstance(node.op.function, Activation):
                return None
            operands = [forms.get(v) or as_form(uniform_number(v) or 0.0) for v in node.operands]
            forms[node.output] = interpret(node.op.expression, operands, as_form, apply)
        return _matching_activation(forms[nodes[-1].output])
    return None


def _matching_activation(form: Polynomial) -> Activation | None:
    """The activation that has this normal form, if any."""
    for name, fixed in _FIXED_FORMS.items():
        if is_close(form.terms, fixed.terms):
            return Activation(name)
    if form.ramp:
        slope, offset, low, high = form.ramp
        if is_close(slope, 1) and offset == 0 and (low, high) != (-math.inf, math.inf):
            return Activation("clip", low, high)
        if is_close(tuple(sorted([slope * low, slope * high])), (-offset, 1 - offset)):
            return Activation("hard_sigmoid", slope, offset)
        return None
    both, above, below = map(form.coefficient, (X, _POSITIVE_PART, _NEGATIVE_PART))
    piecewise = X * both + _POSITIVE_PART * above + _NEGATIVE_PART * below
    is_leaky_relu = form == piecewise and is_close(both + above, 1)
    return Activation("leaky_relu", both + below) if is_leaky_relu else None
