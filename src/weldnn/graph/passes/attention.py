"""Recognizes attention: a product, formulas that scale or mask it, a softmax, and a product."""

from dataclasses import replace
from itertools import dropwhile, pairwise

from weldnn.core.arrays import Shape
from weldnn.core.expression import Expression, Operand, substitute
from weldnn.core.sizes.symbolic import same_shape
from weldnn.graph.compose import reshape
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.ops.elementwise import Elementwise, function_of
from weldnn.graph.ops.matmul import MatMul
from weldnn.graph.ops.movement import Expand, Reshape, Transpose
from weldnn.graph.ops.sequence.attention import SCORES, Attention
from weldnn.graph.ops.softmax import Softmax
from weldnn.graph.passes.formulas import uniform_number
from weldnn.graph.passes.rewrite import Dataflow, Rewriter, contains, rewrite

_MOST_NODES = 8  # between the first product and the softmax
_SCALE_RANGE = 2.0**-20, 2.0**20  # moving such a factor leaves the scores most of float32's range
_WHERE, _IS_NAN = Elementwise.of("where", 3), Elementwise.of("is_nan")


def recognize_attention(graph: Graph) -> Graph:
    return rewrite(graph, _attention_ending_at, MatMul) if contains(graph, Softmax) else graph


def _attention_ending_at(graph: Rewriter, product: Node) -> Node | None:
    """The replacement for a product of softmax weights and values, or for its transpose."""
    (weights, values), swap = product.operands, _swap_last_axes(len(product.output.shape))
    producer = graph.original.fusable_producer(values)
    is_transposed = producer is not None and producer.op == swap
    if (
        producer
        and is_transposed
        and (found := _match_softmax(graph.original, producer.operands[0]))
    ):
        weights, values = values, graph.add(_swap_last_axes(len(weights.shape)), weights)
    else:
        is_transposed, found = False, _match_softmax(graph.original, weights)
    batch = product.output.shape[:-2]
    if not found or weights.shape[:-2] != batch:
        return None
    y = _add_attention(graph, *found, values, batch, product.name)
    y = reshape(graph, y, *batch, *y.shape[-2:])
    if is_transposed:
        graph.add(swap, y)
    return replace(graph.nodes.pop(), outputs=product.outputs)


def _match_softmax(flow: Dataflow, weights: Value) -> tuple[list[Node], bool] | None:
    """If `weights` come from a softmax over a product: the nodes that compute its scores.

    The flag says whether `where(is_nan(y), 0, y)` follows the softmax.
    """
    node, zeroes_nan = flow.fusable_producer(weights), False
    if node and _reshapes_only_batch(node):
        node = flow.fusable_producer(weights := node.operands[0])
    if node and node.op == _WHERE:
        test, fill, kept = node.operands
        check = flow.fusable_producer(test)
        if check and (check.op, check.inputs, uniform_number(fill)) == (_IS_NAN, (kept,), 0):
            node, zeroes_nan = flow.fusable_producer(kept, uses=2), True
    if not node or node.op != Softmax(len(weights.shape) - 1):
        return None
    path = (
        _path_from_product(flow, node.operands[0]) if node.output.shape == weights.shape else None
    )
    return (path, zeroes_nan) if path else None


def _path_from_product(flow: Dataflow, scores: Value, most: int = _MOST_NODES) -> list[Node] | None:
    """A product, and the formulas and reshapes from there to `scores`, if there are few enough."""
    if most < 0 or not (node := flow.fusable_producer(scores)):
        return None
    if isinstance(node.op, MatMul):
        return None if 0 in (*scores.shape, *node.operands[0].shape) else [node]
    if isinstance(node.op, Elementwise) or _reshapes_only_batch(node):
        for x in node.operands:
            fits = isinstance(node.op, Reshape) or same_shape(x.shape, scores.shape)
            if fits and (path := _path_from_product(flow, x, most - 1)):
                return [*path, node]
    return None


def _unscaled(flow: Dataflow, x: Value) -> tuple[Value, float]:
    """`x` as a tensor and a constant factor."""
    node = flow.producers.get(x)
    return (node and _as_scaling(node)) or (x, 1.0)


def _add_attention(
    graph: Rewriter, path: list[Node], zeroes_nan: bool, values: Value, batch: Shape, name: str
) -> Value:
    """Add one node that computes the scores on `path`, their softmax, and that times `values`."""
    # Models split the batch axis to add a mask. The kernel takes the shape with the most axes.
    finest = max(batch, *(node.output.shape[:-2] for node in path), key=len)
    (queries, first), (keys, second) = (_unscaled(graph.original, x) for x in path[0].operands)
    scale, masks = first * second, list[Value]()
    formula: Expression = SCORES
    for earlier, node in pairwise(path):
        if formula == SCORES and (scaling := _as_scaling(node)):
            scale *= scaling[1]
        elif isinstance(node.op, Elementwise):
            operands: list[Expression] = []
            for x in node.operands:
                known = formula if x is earlier.output else uniform_number(x)
                if known is None:
                    masks.append(_rebatched(graph, x, node.output.shape[:-2], finest))
                operands.append(Operand(len(masks)) if known is None else known)
            formula = substitute(node.op.expression, operands)
    sides = [_rebatched(graph, x, path[0].output.shape[:-2], finest) for x in (queries, keys)]
    sides.append(_rebatched(graph, values, batch, finest))
    y = graph.add(Attention(scale, formula, zeroes_nan), *sides, *masks, name=name)
    graph.nodes[-1].fused = (() if formula == SCORES else (str(formula),)) + ("softmax",)
    return y


def _swap_last_axes(rank: int) -> Transpose:
    return Transpose((*range(rank - 2), rank - 1, rank - 2))


def _reshapes_only_batch(node: Node) -> bool:
    return isinstance(node.op, Reshape) and node.operands[0].shape[-2:] == node.output.shape[-2:]


def _rebatched(graph: Graph, x: Value, old: Shape, new: Shape) -> Value:
    """`x`, which broadcasts to the `old` batch axes, reshaped to broadcast to the `new` ones."""
    own, matrix = tuple(dropwhile(lambda size: size == 1, x.shape[:-2])), x.shape[-2:]
    if same_shape(old, new):
        return x
    if not own or same_shape(old[-len(own) :], new[-len(own) :]):
        return reshape(graph, x, *own, *matrix)
    return reshape(graph, graph.add(Expand((*old, *matrix)), x), *new, *matrix)


def _as_scaling(node: Node) -> tuple[Value, float] | None:
    """The operand and the factor, if the node multiplies or divides by one number."""
    function = function_of(node)
    if function not in {"multiply", "divide"}:
        return None
    for x, other in (node.operands, node.operands[::-1])[: 2 if function == "multiply" else 1]:
        number = uniform_number(other)
        if (
            number
            and _SCALE_RANGE[0] <= abs(number) <= _SCALE_RANGE[1]
            and x.shape == node.output.shape
        ):
            return x, number if function == "multiply" else 1 / number
    return None
