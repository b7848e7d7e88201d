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
from weldnn.graph.passes.rewrite import Values, rewrite

NARROW, WIDEN = Elementwise.of(cast(BFLOAT16)), Elementwise.of(cast(FLOAT32))


def permit_bfloat16(graph: Graph) -> Graph:
    """For all convolutions but Fourier transforms, and those that turn odds into coordinates."""
    exact = set[Value]()

    def rule(_: Graph, node: Node) -> Node | None:
        is_exact = not exact.isdisjoint(node.operands)
        if isinstance(node.op, Softmax | FourierBasis) or (is_exact and _is_tied(node)):
            exact.add(node.output)
        elif isinstance(node.op, Convolution) and not is_exact:
            return replace(node, op=node.op.in_bfloat16())
        return None

    return rewrite(graph, rule)


def store_in_bfloat16(graph: Graph) -> Graph:
    """A tensor is rounded only if it comes from such products, and only such products follow.

    So whatever leads to a result by another way, as coordinates do, keeps all its digits. Where
    nothing multiplies in bfloat16, only what a norm keeps for its gradient is worth converting.
    """
    if not any(_is_permitted(node) or _is_cast(node) for node in graph.nodes):
        return graph
    roles = {node: _role(node) for node in graph.nodes}
    narrow = _coarse(roles) - _needed_exactly(graph, roles)
    if not any(node.schedule and node.schedule.problem.dtypes[0] == BFLOAT16 for node in roles):
        kept = {node.operands[1] for node in roles if isinstance(node.op, NormSums)}
        narrow &= kept | {
            value for node in filter(_is_cast, roles) for value in (*node.operands, node.output)
        }
    narrow -= {value for node in roles for value in _read_as_float32(node)}
    return _retyped(graph, _without_broken_ties(graph, narrow))


class _Role(NamedTuple):
    """What a node can do with tensors in bfloat16."""

    ends: Iterable[Value] = ()
    """Operands whose rounding was permitted."""
    passes: Iterable[Value] = ()
    """Operands whose rounding shows in its results."""
    writes: Iterable[Value] = ()


def _is_permitted(node: Node) -> bool:
    return isinstance(node.op, Convolution | WeightGradient) and node.op.precision == BFLOAT16


def _is_cast(node: Node) -> bool:
    return node.op == NARROW or (node.op == WIDEN and node.operands[0].dtype == BFLOAT16)


def _is_tied(node: Node) -> bool:
    """Whether its operands and its result have one type, as a view's must."""
    return isinstance(node.op, Movement | Resize)


def _role(node: Node) -> _Role:
    op, operands = node.op, node.operands
    if isinstance(op, Convolution) and _is_permitted(node):
        x, weight, _, add, *_ = ConvInputs.of(node)
        return _Role({x} - {weight}, {add} - {weight} if add else (), node.outputs)
    if _is_permitted(node) or isinstance(op, BiasGradient) or op == NARROW:
        return _Role(ends=operands)
    if isinstance(op, SweepOp):  # what only statistics see is an end too, having no image to write
        return _Role((), images_among(operands), images_among(node.outputs))
    if isinstance(op, Elementwise | Reduce) and has_trait(op.expression, Trait.TOLERATES_BFLOAT16):
        return _Role((), operands, () if isinstance(op, Reduce) else node.outputs)
    if _is_tied(node) or isinstance(op, Pool | MaxPoolWithChoices | PoolGradient):
        return _Role((), operands, node.outputs)
    return _Role()


def _coarse(roles: dict[Node, _Role]) -> set[Value]:
    """The tensors that already have the errors of bfloat16."""
    coarse = set[Value]()
    for node, (_, passes, writes) in roles.items():
        if _is_permitted(node) or any(v in coarse or v.dtype == BFLOAT16 for v in passes):
            coarse.update(value for value in writes if value.dtype == FLOAT32)
    return coarse


def _needed_exactly(graph: Graph, roles: dict[Node, _Role]) -> set[Value]:
    exact = {value for value in graph.outputs if value.dtype != BFLOAT16}
    for node, (ends, passes, _) in reversed(roles.items()):
        results = images_among(node.outputs) if isinstance(node.op, SweepOp) else node.outputs
        is_seen = any(value in exact and value.dtype == FLOAT32 for value in results)
        exact.update(set(node.operands) - {*ends, *passes}, passes if is_seen else ())
    return exact


def _multiplied(node: Node) -> list[Value]:
    """The images that its schedule reads."""
    return node.operands[: 2 if isinstance(node.op, WeightGradient) else 1] if node.schedule else []


def _read_as_float32(node: Node) -> list[Value]:
    return _multiplied(node) if node.schedule and node.schedule.input_dtype == FLOAT32 else []


def _without_broken_ties(graph: Graph, narrow: set[Value]) -> set[Value]:
    ties: dict[Value, list[Value]] = defaultdict(list)
    for node in filter(_is_tied, graph.nodes):
        for value in node.operands:
            ties[value].append(node.output)
            ties[node.output].append(value)
    wide = [value for value in ties if value not in narrow]
    for value in wide:
        wide += narrow.intersection(ties[value])
        narrow.difference_update(ties[value])
    return narrow


def _retyped(graph: Graph, narrow: set[Value]) -> Graph:
    """A schedule that takes bfloat16 alone gets a copy of what had to stay float32."""
    copies: dict[Value, Value] = {}

    def rule(new: Graph, node: Node) -> Values:
        inputs = list(node.inputs)
        outputs = tuple(replace(v, dtype=BFLOAT16) if v in narrow else v for v in node.outputs)
        x = inputs[0] if inputs else None
        if x and node.schedule and node.schedule.input_dtype == BFLOAT16 and x.dtype != BFLOAT16:
            inputs[0] = copies[x] = copies.get(x) or new.add(NARROW, x, name=x.name)
        is_idle = x and node.op in (NARROW, WIDEN) and x.dtype == outputs[0].dtype
        op = Reshape(node.output.shape) if is_idle else node.op
        new.nodes.append(replace(node, op=op, inputs=tuple(inputs), outputs=outputs))
        return outputs

    return rewrite(graph, rule)
