"""Recognizes a layer norm that a model spells out, as all ONNX files before opset 17 do."""

from weldnn.core.dtype import FLOAT32
from weldnn.core.sizes.symbolic import same_shape
from weldnn.graph.compose import Composer
from weldnn.graph.compose.basics import SQUARE
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.ops.elementwise import Elementwise, function_of
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.passes.formulas import uniform_number
from weldnn.graph.passes.rewrite import Dataflow, Rewriter, Values, contains, rewrite


def recognize_layer_norms(graph: Graph) -> Graph:
    """Replace `(x - mean) / sqrt(variance + epsilon) * scale + shift` over the last axis."""
    return rewrite(graph, _norm_ending_at, Elementwise) if contains(graph, Reduce) else graph


def _norm_ending_at(new: Rewriter, node: Node) -> Values | None:
    flow = new.original
    scaled, shift = _without_vector(flow, node.output, "add")
    normal, scale = _without_vector(flow, scaled, "multiply")
    if normal.dtype != FLOAT32 or not (found := _standardized(flow, normal)):
        return None
    x, epsilon = new.replacements.get(found[0], found[0]), found[1]
    return (Composer(new, node.name).layer_norm(x, len(x.shape) - 1, scale, shift, epsilon),)


def _without_vector(flow: Dataflow, y: Value, function: str) -> tuple[Value, Value | None]:
    """If `y` is this function of a tensor and a constant row, those two. Otherwise `y` and None."""
    operands = _operands(flow, y, function)
    for x, row in zip(operands, operands[::-1], strict=True):
        is_row = row.data is not None and row.dtype == FLOAT32
        if is_row and flow.uses[x] == 1 and y.shape and same_shape(row.shape, x.shape[-1:]):
            return x, row
    return y, None


def _standardized(flow: Dataflow, y: Value) -> tuple[Value, float] | None:
    """The x and the epsilon, if `y` is x with mean 0 and variance 1 along its last axis."""
    if not (quotient := _operands(flow, y, "divide")) or not (x := _centred(flow, quotient[0])):
        return None
    roots = _operands(flow, quotient[1], "sqrt")
    terms = _operands(flow, roots[0], "add") if roots else []
    for variance, addend in zip(terms, terms[::-1], strict=True):
        squares, epsilon = _averaged(flow, variance), uniform_number(addend)
        squaring = squares and flow.producers.get(squares)
        if not (squaring and _is_square(squaring) and epsilon and epsilon > 0):
            continue
        if _centred(flow, squaring.operands[0]) is x and same_shape(x.shape, y.shape):
            return x, epsilon
    return None


def _centred(flow: Dataflow, y: Value) -> Value | None:
    """The x, if `y` is x less its mean."""
    operands = _operands(flow, y, "subtract")
    return operands[0] if operands and _averaged(flow, operands[1]) is operands[0] else None


def _averaged(flow: Dataflow, mean: Value) -> Value | None:
    """The tensor over whose last axis this is the mean, if it is one."""
    node = flow.producers.get(mean)
    return node.operands[0] if node and node.op == Reduce("mean", (len(mean.shape) - 1,)) else None


def _is_square(node: Node) -> bool:
    is_product = function_of(node) == "multiply" and len({*node.operands}) == 1
    return is_product or node.op == Elementwise(SQUARE)


def _operands(flow: Dataflow, y: Value, function: str) -> list[Value]:
    """Those of the function that gives `y`, or none if something else does."""
    node = flow.producers.get(y)
    return node.operands if node and function_of(node) == function else []
