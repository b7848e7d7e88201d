"""Permits products in bfloat16, and stores the tensors between them in it.

The operations themselves stay as they are: their kernels widen what they load, compute in float32,
and round what they store.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from weldnn.core.dtype import BFLOAT16, FLOAT32
from weldnn.core.expression import cast
from weldnn.core.functions import Trait, has_trait
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.ops.conv import ConvInputs, Convolution
from weldnn.graph.ops.conv_backward import BiasGradient, WeightGradient
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.movement import Movement, Reshape
from weldnn.graph.ops.norm.backward import NormSums
from weldnn.graph.ops.pool import Pool
from weldnn.graph.ops.pool_backward import MaxPoolWithChoices, PoolGradient
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.ops.resample import Resize
from weldnn.graph.ops.sequence.fourier import FourierBasis
from weldnn.graph.ops.softmax import Softmax
from weldnn.graph.ops.sweep import SweepOp, images_among
from weldnn.graph.passes.norms import is_layer_norm
from weldnn.graph.passes.rewrite import Values, rewrite

NARROW, WIDEN = Elementwise.of(cast(BFLOAT16)), Elementwise.of(cast(FLOAT32))


def permit_bfloat16(graph: Graph) -> Graph:
    """Let convolutions multiply in bfloat16, except on the result of a softmax or a Fourier basis.

    A convolution of probabilities usually gives coordinates, which need all their digits.
    """
    exact = set[Value]()

    def rule(_: Graph, node: Node) -> Node | None:
        is_exact = not exact.isdisjoint(node.operands)
        if isinstance(node.op, Softmax | FourierBasis) or (is_exact and _shares_one_type(node)):
            exact.add(node.output)
        elif isinstance(node.op, Convolution) and not is_exact:
            return replace(node, op=node.op.in_bfloat16())
        return None

    return rewrite(graph, rule)


def store_in_bfloat16(graph: Graph) -> Graph:
    """Store in bfloat16 the tensors that lie between convolutions that may multiply in it.

    A tensor that reaches an output by any other path, as coordinates do, stays in float32. If no
    schedule does multiply in bfloat16, only the tensors that norms keep for their gradients, and
    those that the graph casts anyway, are converted.
    """
    if not any(_may_multiply_in_bfloat16(node) or _is_cast(node) for node in graph.nodes):
        return graph
    support = {node: _support_of(node) for node in graph.nodes}
    narrow = _already_inexact(support) - _needed_exactly(graph, support)
    if not any(node.schedule and node.schedule.problem.dtypes[0] == BFLOAT16 for node in support):
        kept = {node.operands[1] for node in support if isinstance(node.op, NormSums)}
        narrow &= kept | {
            value for node in filter(_is_cast, support) for value in (*node.operands, node.output)
        }
    narrow -= {value for node in support for value in _read_as_float32(node)}
    return _retyped(graph, _consistently_typed(graph, narrow))


class _Support(NamedTuple):
    """Which of a node's tensors can be in bfloat16."""

    may_round: Iterable[Value] = ()
    """Operands that it may round, whatever reads its results."""
    propagates: Iterable[Value] = ()
    """Operands that it can read in bfloat16, but whose errors then reach its results."""
    writes: Iterable[Value] = ()
    """Results that it can store in bfloat16."""


def _may_multiply_in_bfloat16(node: Node) -> bool:
    return isinstance(node.op, Convolution | WeightGradient) and node.op.precision == BFLOAT16


def _is_cast(node: Node) -> bool:
    return node.op == NARROW or (node.op == WIDEN and node.operands[0].dtype == BFLOAT16)


def _shares_one_type(node: Node) -> bool:
    """Whether its operands and its result have one type, as a view's must."""
    return isinstance(node.op, Movement | Resize)


def _support_of(node: Node) -> _Support:
    op, operands = node.op, node.operands
    if isinstance(op, Convolution) and _may_multiply_in_bfloat16(node):
        x, weight, _, add, *_ = ConvInputs.of(node)
        return _Support({x} - {weight}, {add} - {weight} if add else (), node.outputs)
    if _may_multiply_in_bfloat16(node) or isinstance(op, BiasGradient) or op == NARROW:
        return _Support(may_round=operands)
    if is_layer_norm(node):  # it reads a residual stream, whose small updates would be lost
        return _Support()
    if isinstance(op, SweepOp):  # a sweep for statistics writes no image, so errors stop there
        return _Support((), images_among(operands), images_among(node.outputs))
    if isinstance(op, Elementwise | Reduce) and has_trait(op.expression, Trait.TOLERATES_BFLOAT16):
        return _Support((), operands, () if isinstance(op, Reduce) else node.outputs)
    if _shares_one_type(node) or isinstance(op, Pool | MaxPoolWithChoices | PoolGradient):
        return _Support((), operands, node.outputs)
    return _Support()


def _already_inexact(support: dict[Node, _Support]) -> set[Value]:
    """The float32 tensors that already carry the rounding errors of bfloat16."""
    inexact = set[Value]()
    for node, (_, propagates, writes) in support.items():
        if _may_multiply_in_bfloat16(node) or any(
            v in inexact or v.dtype == BFLOAT16 for v in propagates
        ):
            inexact.update(value for value in writes if value.dtype == FLOAT32)
    return inexact


def _needed_exactly(graph: Graph, support: dict[Node, _Support]) -> set[Value]:
    """The tensors whose rounding would reach an output, or a node that does not tolerate it."""
    exact = {value for value in graph.outputs if value.dtype != BFLOAT16}
    for node, (may_round, propagates, _) in reversed(support.items()):
        results = images_among(node.outputs) if isinstance(node.op, SweepOp) else node.outputs
        is_result_exact = any(value in exact and value.dtype == FLOAT32 for value in results)
        exact.update(set(node.operands) - {*may_round, *propagates})
        exact.update(propagates if is_result_exact else ())
    return exact


def _read_as_float32(node: Node) -> list[Value]:
    """The images that its schedule multiplies, if that can read only float32."""
    if not node.schedule or node.schedule.input_dtype != FLOAT32:
        return []
    return node.operands[: 2 if isinstance(node.op, WeightGradient) else 1]


def _consistently_typed(graph: Graph, narrow: set[Value]) -> set[Value]:
    """`narrow`, without the tensors that must have the same type as one that stays float32."""
    neighbours: dict[Value, list[Value]] = defaultdict(list)
    for node in filter(_shares_one_type, graph.nodes):
        for value in node.operands:
            neighbours[value].append(node.output)
            neighbours[node.output].append(value)
    wide = [value for value in neighbours if value not in narrow]
    for value in wide:
        wide += narrow.intersection(neighbours[value])
        narrow.difference_update(neighbours[value])
    return narrow


def _retyped(graph: Graph, narrow: set[Value]) -> Graph:
    """The graph with the tensors of `narrow` in bfloat16.

    A schedule that can read only bfloat16 gets a rounded copy of an input that stays float32.
    """
    copies: dict[Value, Value] = {}

    def rule(new: Graph, node: Node) -> Values:
        inputs = list(node.inputs)
        outputs = tuple(replace(v, dtype=BFLOAT16) if v in narrow else v for v in node.outputs)
        x = inputs[0] if inputs else None
        if x and node.schedule and node.schedule.input_dtype == BFLOAT16 and x.dtype != BFLOAT16:
            inputs[0] = copies[x] = copies.get(x) or new.add(NARROW, x, name=x.name)
        is_needless_cast = x and node.op in (NARROW, WIDEN) and x.dtype == outputs[0].dtype
        op = Reshape(node.output.shape) if is_needless_cast else node.op
        new.nodes.append(replace(node, op=op, inputs=tuple(inputs), outputs=outputs))
        return outputs

    return rewrite(graph, rule)
