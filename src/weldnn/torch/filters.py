"""Lets the tensors that a segment gets for filters restrict its convolutions' algorithms.

They are judged whenever they are packed, since modules of one class share their segments.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from weldnn.core.arrays import Array
from weldnn.core.filters import Restriction
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.passes.filters import judge, may_be_inexact, restricted

MOVEMENTS = Concat | Expand | Pad | Reshape | Slice | Transpose

Restrictions = tuple[tuple[Node, Restriction], ...]


class Filters(NamedTuple):
    conv: Node
    making: Graph
    """What computes them. It has no nodes if they are given."""
    positions: list[int]
    """Of its inputs, among the segment's."""


def find_filters(graph: Graph) -> Iterator[Filters]:
    """Those that can be known before a run, with about as little work as packing them takes."""
    producers, places = graph.producers(), {node: i for i, node in enumerate(graph.nodes)}
    positions = {value: i for i, value in enumerate(graph.inputs)}
    for conv in filter(may_be_inexact, graph.nodes):
        weight = conv.operands[1]
        if (values := _origins(weight, producers)) is not None:
            given = [value for value in values if value in positions]
            nodes = sorted({producers[v] for v in values if v in producers}, key=places.__getitem__)
            yield Filters(conv, Graph(given, nodes, [weight]), [positions[v] for v in given])


def _origins(weight: Value, producers: dict[Value, Node]) -> set[Value] | None:
    found, pending = set(), [weight]
    while pending:
        if (value := pending.pop()) not in found and (node := producers.get(value)):
            is_small = all(math.prod(v.shape) <= math.prod(weight.shape) for v in node.operands)
            if not isinstance(node.op, Elementwise | Reduce | MOVEMENTS if is_small else Slice):
                return None
            pending += node.operands
        found.add(value)
    return found


def judge_all(filters: Iterable[Filters], inputs: Sequence[Tensor], learning: bool) -> Restrictions:
    """Each convolution's restriction. Filters that are being trained get none."""
    found = []
    for conv, making, positions in filters:
        if learning and any(inputs[i].requires_grad for i in positions):
            continue
        with np.errstate(all="ignore"):
            weight = making.evaluate(*(_as_array(inputs[i]) for i in positions))[making.outputs[0]]
        if restriction := judge(conv, weight):
            found.append((conv, restriction))
    return tuple(found)


def _as_array(x: Tensor) -> Array:
    """`Tensor.numpy` would forbid its owner ever to resize it."""
    return np.from_dlpack(x.detach().float())


def with_restrictions(graph: Graph, restrictions: Restrictions) -> Graph:
    changed = {node: restricted(node, restriction) for node, restriction in restrictions}
    return graph.with_nodes([changed.get(node, node) for node in graph.nodes])
