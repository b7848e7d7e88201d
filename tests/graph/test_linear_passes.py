"""On ten times the nodes, the passes run at most twelve times the lines, and do not recurse."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from support import signed

import weldnn
from tests.runtime.server_scenarios import STRESS
from weldnn.graph.autodiff.joint import differentiate
from weldnn.graph.ir import Graph
from weldnn.graph.lowering import Lowering
from weldnn.graph.passes.pipeline import optimize
from weldnn.graph.passes.training import fuse_norms
from weldnn.jit.host import active_target
from weldnn.runtime.store import Store

rng = np.random.default_rng(0)
SHAPE, LINKS = (1, 32, 24, 24), 100 if STRESS else 10
POINTWISE, SQUARE, ONES = signed(rng, 32, 32, 1, 1), signed(rng, 32, 32, 3, 3), np.ones(32)


def layer(g, x, weight=POINTWISE):
    y = g.batch_norm(g.conv(x, weight, padding="same"), ONES, ONES, ONES, ONES)
    return g.activation(y, "relu")


def results_of(link, g, x, links):
    return [x := link(g, x) for _ in range(links)]


def line(link, last=layer):
    return lambda g, x, n: [last(g, results_of(link, g, layer(g, x), n)[-1])]


def regrouped(g, x):
    return g.reshape(g.transpose(x, (0, 1, 3, 2)), (1, 32, -1, 36 - x.shape[3])) * 1.01


def nested(g, x, n):
    parts = g.resize(x, scale=2)
    for _ in range(n):
        parts = g.concat([parts, g.resize(x[:, :1], scale=2)])
    return [g.conv(parts, signed(rng, 32, parts.shape[1], 3, 3))]


NETWORKS = {
    "layers": line(layer),
    "residuals": line(lambda g, x: x + layer(g, layer(g, x, SQUARE))),
    "scales": line(lambda g, x: x * 1.01),
    "views": line(regrouped),
    "products and group norms": line(lambda g, x: g.group_norm(x @ np.eye(24), 4)),
    "nested concatenations": nested,
    "a wide concatenation": lambda g, x, n: [g.concat([layer(g, x) for _ in range(n)])],
    "a wide sum": lambda g, x, n: [sum((g.conv(x, POINTWISE) for _ in range(n)), x)],
    "many outputs": lambda g, x, n: results_of(layer, g, x, n),
}


def lines_and_depth(network, links, trains):
    lines = depth = deepest = 0

    def trace(frame, event, _):
        nonlocal lines, depth, deepest
        lines, depth = lines + 1, depth + (event == "call") - (event == "return")
        deepest = max(deepest, depth)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        g = weldnn.GraphBuilder()
        outputs = [y._value for y in network(g, g.input("x", SHAPE), links)]
        graph = Graph(g._graph.inputs, g._graph.nodes, outputs)
        if trains:
            graph = with_gradients(graph)
        optimize(graph, Lowering(active_target()._replace(l2=4096), Store(), frozenset()))
    finally:
        sys.settrace(before)
    return lines, deepest


def with_gradients(graph):
    """All its constants become inputs, which are learned."""
    learned = {v: replace(v, data=None) for v in graph.use_counts() if v.data is not None}
    nodes = [replace(n, inputs=tuple(learned.get(v, v) for v in n.inputs)) for n in graph.nodes]
    graph = Graph([*graph.inputs, *learned.values()], nodes, graph.outputs)
    wanted = [i for i, value in enumerate(graph.inputs) if len(value.shape) == 4]
    return differentiate(fuse_norms(graph, frozenset()), wanted).graph


@pytest.mark.parametrize(
    ("kind", "trains"),
    [(kind, False) for kind in NETWORKS]
    + [(kind, True) for kind in ("residuals", "a wide sum", "many outputs")],
)
def test_the_passes_grow_with_the_nodes(kind, trains):
    lines_and_depth(NETWORKS[kind], LINKS, trains)  # fills caches
    (few, shallow), (many, deep) = (
        lines_and_depth(NETWORKS[kind], links, trains) for links in (LINKS, 10 * LINKS)
    )
    assert 5 * few < many <= 12 * few
    assert deep < shallow + LINKS  # a cache miss adds a few frames, and recursion one for each link
