"""Lets the tensors that a segment gets for filters restrict its convolutions' algorithms.

They are judged whenever they are packed, since modules of one class share their segments.
"""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.filters import Restriction
from weldnn.framework.cutting import MOVEMENTS
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.ops.conv import Convolution
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.movement import Slice
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.passes.filters import judge, may_be_inexact, restricted
from weldnn.runtime.memory import array_at

Restrictions = tuple[tuple[int, Restriction], ...]
"""Each with its convolution's number, which is the same in a graph for other sizes."""


class Filters(NamedTuple):
    number: int
    conv: Node
    making: Graph
    """What computes them. It has no nodes if they are given."""
    positions: list[int]
    """Of its inputs, among the segment's."""


def find_filters(graph: Graph) -> Iterator[Filters]:
    """Those that can be known before a run, with about as little work as packing them takes."""
    producers, places = graph.producers(), {node: i for i, node in enumerate(graph.nodes)}
    positions = {value: i for i, value in enumerate(graph.inputs)}
    for number, conv in enumerate(_convolutions(graph)):
        weight = conv.operands[1]
        if may_be_inexact(conv) and (values := _origins(weight, producers)) is not None:
            given = [value for value in values if value in positions]
            nodes = sorted({producers[v] for v in values if v in producers}, key=places.__getitem__)
            making = Graph(given, nodes, [weight])
            yield Filters(number, conv, making, [positions[v] for v in given])


def _convolutions(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if isinstance(node.op, Convolution)]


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


def judge_all(
    filters: Iterable[Filters],
    addresses: Sequence[int],
    strides: Sequence[Shape],
    learning: Container[int] = (),
) -> Restrictions:
    """Each convolution's restriction. Filters that come from `learning` inputs get none."""
    found = []
    for number, conv, making, positions in filters:
        if any(i in learning for i in positions):
            continue
        given = zip(positions, making.inputs, strict=True)
        arrays = [array_at(addresses[i], x.shape, x.dtype, strides[i]) for i, x in given]
        with np.errstate(all="ignore"):
            values = making.evaluate(*(array.astype(np.float32, copy=False) for array in arrays))
        if restriction := judge(conv, values[making.outputs[0]]):
            found.append((number, restriction))
    return tuple(found)


def with_restrictions(graph: Graph, restrictions: Restrictions) -> Graph:
    convs = _convolutions(graph)
    changed = {convs[n]: restricted(convs[n], restriction) for n, restriction in restrictions}
    return graph.with_nodes([changed.get(node, node) for node in graph.nodes])
