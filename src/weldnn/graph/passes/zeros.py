"""Tells each convolution how many of its inputs to expect to be zero.

Only those that expect some get a kernel that can skip them, which takes longer to compile. The
figures also weigh that kernel against Winograd's. They are typical of trained networks.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

from weldnn.core.activation import Activation
from weldnn.core.expression import Apply, Expression, Operand
from weldnn.core.sizes.symbolic import typical
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.ops.conv import ConvInputs, Convolution
from weldnn.graph.ops.conv_backward import WeightGradient
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.movement import Movement
from weldnn.graph.ops.norm.forward import Normalize
from weldnn.graph.ops.pool import Pool
from weldnn.graph.ops.pool_backward import MaxPoolWithChoices
from weldnn.graph.ops.resample import Resampling
from weldnn.graph.passes.rewrite import rewrite

_AFTER_RELU = 0.4
_AFTER_RESIDUAL = 0.6  # the addend of such a ReLU is seldom negative
_AFTER_POOLING = 0.7
_WIDE = 512  # channels. So many detect rarer features once they are trained.
_OF_WIDE = 0.5
_LEAST_PRODUCTS = 2**17  # fewer take about a microsecond, which is not worth another kernel


def expect_zeros(graph: Graph) -> Graph:
    """The graph with the `density` of each convolution and weight gradient set."""
    densities: dict[Value, float] = {}
    for node in graph.nodes:
        if (density := _density(node, densities)) < 1:
            densities[node.output] = density

    def rule(_: Graph, node: Node) -> Node | None:
        assert isinstance(node.op, Convolution | WeightGradient)
        if isinstance(node.op, Convolution) and _products(node) < _LEAST_PRODUCTS:
            return None
        density = densities.get(node.operands[1 if isinstance(node.op, WeightGradient) else 0])
        return replace(node, op=replace(node.op, density=density)) if density else None

    return rewrite(graph, rule, Convolution | WeightGradient) if densities else graph


def _products(convolution: Node) -> int:
    sizes = *convolution.output.shape, *convolution.operands[1].shape[1:]
    return math.prod(map(typical, sizes))


def _density(node: Node, known: Mapping[Value, float]) -> float:
    """The expected share of the node's result that is not zero."""
    op, operands = node.op, [known.get(value, 1.0) for value in node.operands]
    if isinstance(op, Convolution) and _rectifies(op.activation):
        density = _AFTER_RESIDUAL if ConvInputs.of(node).add else _AFTER_RELU
        return density * _OF_WIDE if typical(node.output.shape[1]) >= _WIDE else density
    if isinstance(op, Normalize) and _rectifies(op.activation):
        return _AFTER_RESIDUAL if any(node.inputs[5:]) else _AFTER_RELU
    if isinstance(op, Elementwise):
        return _formula_density(op.expression, operands)
    if isinstance(op, Pool | MaxPoolWithChoices | Resampling):
        return max(operands[0], _AFTER_POOLING)
    return fmean(operands) if isinstance(op, Movement) else 1.0


def _formula_density(formula: Expression, operands: list[float]) -> float:
    if not isinstance(formula, Apply):
        return operands[formula.position] if isinstance(formula, Operand) else float(formula != 0)
    if _rectifies(formula.function) or (formula.function == "maximum" and 0 in formula.arguments):
        return _AFTER_RESIDUAL
    if formula.function == "multiply":  # as by a gate, or by dropout
        return min(_formula_density(factor, operands) for factor in formula.arguments)
    return 1.0


def _rectifies(function: str | Activation | None) -> bool:
    """Whether it gives zero for all negative numbers."""
    if not isinstance(function, Activation):
        return False
    return function.name in {"relu", "relu6"} or (
        function.name == "clip" and not function.parameters[0]
    )
