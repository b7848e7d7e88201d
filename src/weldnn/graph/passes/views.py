"""Moves transposes and reshapes past elementwise nodes, so that convolutions can fuse those.

They are views, so this saves no step by itself. Channels-last models wrap each convolution in
transposes, and a dense layer over several leading axes stands between reshapes.
"""

import math
from dataclasses import replace
from types import UnionType

from weldnn.core.arrays import Shape
from weldnn.core.sizes.symbolic import is_open, same_shape
from weldnn.graph.ir import Graph, Node, Op, Value, make_node
from weldnn.graph.ops.conv import Convolution
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.movement import Concat, Pad, Reshape, Slice, Transpose
from weldnn.graph.ops.quantized.conv import ConvWithZeroPoints
from weldnn.graph.passes.rewrite import Rewriter, Values, contains, rewrite

_MOST_MOVES = 8  # of one node, which bounds the recursion and the time on many views in a row
_ALL_CELLS = {(None, None, None), (None, None, 1)}


def move_views(graph: Graph, toward: type | UnionType = Convolution | ConvWithZeroPoints) -> Graph:
    """The elementwise nodes move `toward` these operations."""
    return rewrite(graph, _ViewMover(toward)) if contains(graph, Reshape | Transpose) else graph


def rejoin_slices(graph: Graph) -> Graph:
    """Where a concatenation has all the slices of a tensor in order, let it take that tensor.

    The tensor can then be written in its place, whereas the slices would have to be copied.
    """

    def rule(new: Rewriter, node: Node) -> Node | None:
        assert isinstance(node.op, Concat)
        parts, position = node.operands, 0
        while position < len(parts):
            if found := _split_tensor(new, parts[position:], node.op.axis):
                whole, count = found
                parts[position : position + count] = [whole]
            position += 1
        return None if parts == node.operands else replace(node, inputs=tuple(parts))

    return rewrite(graph, rule, Concat)


def _split_tensor(graph: Graph, parts: list[Value], axis: int) -> tuple[Value, int] | None:
    """The tensor that the first few parts make up along the axis, and how many they are."""
    whole, stop = None, 0
    for count, part in enumerate(parts, 1):
        node = graph.producer(part)
        if not node or not (cells := _cells_along(node, axis)):
            return None
        whole = whole or node.operands[0]
        if node.operands[0] is not whole or cells != range(stop, cells.stop):
            return None
        if (stop := cells.stop) == whole.shape[axis]:
            return whole, count
    return None


def _cells_along(node: Node, axis: int) -> range | None:
    """The cells that the node picks, if it is a fixed slice along this axis alone."""
    if not isinstance(node.op, Slice) or is_open([node.op, size := node.operands[0].shape[axis]]):
        return None
    others = {*node.op.bounds[:axis], *node.op.bounds[axis + 1 :]}
    return range(size)[node.op.key[axis]] if others <= _ALL_CELLS else None


class _ViewMover:
    """A rule that is also applied to the nodes that it adds, so that views move on and merge."""

    def __init__(self, toward: type | UnionType) -> None:
        self._toward = toward
        self._conv_places: dict[Value, int] = {}
        """For a value, the position of the latest convolution behind its formulas and views."""
        self._depth = 0

    def __call__(self, graph: Rewriter, node: Node) -> Values | None:
        self._depth += 1
        result = self._rewritten(graph, node) if self._depth <= _MOST_MOVES else None
        self._depth -= 1
        if result:
            return (result,)
        if isinstance(node.op, self._toward):
            self._conv_places[node.output] = len(graph.nodes) + 1
        elif isinstance(node.op, Elementwise | Reshape | Transpose):
            self._conv_places[node.output] = max(map(self._conv_place, node.operands), default=0)
        return None

    def _conv_place(self, value: Value) -> int:
        return self._conv_places.get(value, 0)

    def _rewritten(self, graph: Rewriter, node: Node) -> Value | None:
        if isinstance(node.op, Elementwise):
            shape = node.output.shape
            places = [self._conv_place(v) * same_shape(v.shape, shape) for v in node.operands]
            return _before_view(graph, node, places.index(max(places))) if any(places) else None
        return _merged_view(graph, node) if isinstance(node.op, Reshape | Transpose) else None


def _add(graph: Rewriter, op: Op, *inputs: Value, name: str = "") -> Value:
    return graph.visit(make_node(op, *inputs, name=name))[0]


def _merged_view(graph: Rewriter, node: Node) -> Value | None:
    """A simpler form of a view that changes nothing, or that follows a view or a padding."""
    (x,) = node.operands
    if node.op in {Reshape(x.shape), Transpose(tuple(range(len(x.shape))))}:
        return x
    if not (earlier := graph.producer(x)):
        return None
    match earlier.op, node.op:
        case Reshape(), Reshape():
            return _add(graph, node.op, *earlier.operands, name=node.name)
        case Transpose(first), Transpose(second):
            return _add(graph, Transpose(_permuted(first, second)), *earlier.operands, name=x.name)
        case Pad(before, after, fill), Transpose(axes):
            pad = Pad(_permuted(before, axes), _permuted(after, axes), fill)
            return _add(graph, pad, _add(graph, node.op, *earlier.operands), name=earlier.name)
    return None


def _before_view(graph: Rewriter, node: Node, position: int) -> Value | None:
    """If the operand at `position` is a view, apply the formula first and the view after it."""
    shape, view = node.output.shape, graph.producer(node.operands[position])
    assert view
    source = view.operands[0]
    if isinstance(view.op, Transpose):
        back = view.op.inverse
        full = [Reshape((1,) * (len(shape) - len(v.shape)) + v.shape) for v in node.operands]
        operands = [
            _add(graph, back, _add(graph, op, v)) for op, v in zip(full, node.operands, strict=True)
        ]
    elif isinstance(view.op, Reshape) and _fits_before_reshape(source.shape, node, position):
        operands = [
            _add(graph, Reshape(source.shape if v.shape == shape else v.shape[-1:]), v)
            for v in node.operands
        ]
    else:
        return None
    operands[position] = source
    inner = replace(make_node(node.op, *operands, name=node.name), fused=node.fused)
    return _add(graph, view.op, graph.visit(inner)[0], name=node.name)


def _fits_before_reshape(source: Shape, formula: Node, position: int) -> bool:
    """Whether the other operands fit `source`, this operand's shape before its reshape.

    Single numbers always do. If `source` is a matrix and the reshape keeps its last axis, so do a
    row and an operand of the full shape.
    """
    shape, x = formula.output.shape, formula.operands[position]
    others = [value.shape for value in formula.operands if value is not x]
    if source[1:] == shape[-1:] != ():
        return all(other == shape or math.prod(other[:-1]) == 1 for other in others)
    return all(math.prod(other) == 1 and len(other[-1:]) <= len(source) for other in others)


def _permuted(entries: Shape, axes: Shape) -> Shape:
    return tuple(entries[axis] for axis in axes)
