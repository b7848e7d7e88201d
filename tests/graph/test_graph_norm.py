"""Norms and their gradients inside graphs."""

import numpy as np
import pytest

from tests.support import assert_close, signed
from weldnn.core.activation import ACTIVATION_NAMES, Activation
from weldnn.core.dtype import FLOAT32
from weldnn.graph.autodiff.joint import differentiate
from weldnn.graph.autodiff.pullbacks import pull_back
from weldnn.graph.autodiff.tape import Tape
from weldnn.graph.compose import Composer
from weldnn.graph.ir import Graph, Value
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.norm.forward import Normalize, Statistics
from weldnn.graph.passes.norms import fuse_norm_epilogues
from weldnn.graph.plan.planner import load_graph


def norm_with_gradients(shape, activation, frozen):
    """From x, scale, shift, any statistics, add and dy to y and the gradients of the others."""
    inputs = x, scale, shift, add, dy = [
        Value(shape[1:2] if i in (1, 2) else shape, FLOAT32) for i in range(5)
    ]
    graph = Graph(inputs)
    if frozen:
        graph.inputs[3:3] = statistics = [Value(shape[1:2], FLOAT32), Value(shape[1:2], FLOAT32)]
    else:
        graph.add(Statistics(), x)
        statistics = graph.nodes[-1].outputs
    y = graph.add(Normalize(1e-5, frozen=frozen), x, scale, shift, *statistics)
    y = graph.add(Elementwise.of("add", 2), add, y)
    graph.outputs = [graph.add(Elementwise.of(activation), y)]
    graph = fuse_norm_epilogues(graph)
    norm = graph.nodes[-1]
    graph.outputs += filter(None, pull_back(norm.op, norm, dy, Tape(graph, ())))
    return graph


def arrays_for(graph):
    rng = np.random.default_rng(0)
    arrays = [3 * signed(rng, *value.shape) for value in graph.inputs]
    return [np.abs(array) if array.ndim == 1 else array for array in arrays]


def assert_plan_is_right(graph, **options):
    arrays, plan = arrays_for(graph), load_graph(graph, **options)
    expected = graph.evaluate(*arrays)
    for value, actual in zip(graph.outputs, plan.run(*arrays), strict=True):
        assert_close(actual, expected[value])
    return plan


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("shape", "activation"),
    [
        ((3, 40, 15, 14), Activation("relu")),
        ((9, 3), Activation("relu6")),
        ((2, 1100, 5), Activation("leaky_relu", 0.2)),
    ],
)
def test_plans_follow_the_definitions(shape, activation, frozen):
    assert_plan_is_right(norm_with_gradients(shape, activation, frozen))


@pytest.mark.parametrize("frozen", [False, True])
def test_the_definitions_agree_with_finite_differences(frozen):
    assert_gradients_are_right(norm_with_gradients((3, 10, 4), Activation("relu6"), frozen), dy=-1)


def assert_gradients_are_right(graph, dy):
    """`dy` is the position of that input."""
    arrays = [array.astype(np.float64) for array in arrays_for(graph)]
    known = graph.evaluate(*arrays)
    for index, gradient in enumerate(graph.outputs[1:]):
        step = 1e-7 * np.random.default_rng(1).standard_normal(gradient.shape)
        moved = [array + step if i == index else array for i, array in enumerate(arrays)]
        change = graph.evaluate(*moved)[graph.outputs[0]] - known[graph.outputs[0]]
        assert (change * arrays[dy]).sum() == pytest.approx((known[gradient] * step).sum(), 1e-4)


NORMS = {
    "batch": lambda g, x, *vectors: g.training_norm(x, *vectors, 1e-5)[0],
    "instance": lambda g, x, *vectors: g.group_norm(x, x.shape[1], *vectors, 1e-5),
    "group": lambda g, x, *vectors: g.group_norm(x, 2, *vectors, 1e-5),
    "layer": lambda g, x, *vectors: g.layer_norm(x, -1, *vectors, 1e-5),
}


def activated_norm(kind, shape, activation):
    """From x, scale, shift and dy to y and the gradients of the first three."""
    vector = shape[-1:] if kind == "layer" else shape[1:2]
    g = Composer(Graph([Value(own, FLOAT32) for own in (shape, vector, vector)]))
    g.graph.outputs = [g.apply(Activation(activation), NORMS[kind](g, *g.graph.inputs))]
    return differentiate(fuse_norm_epilogues(g.graph), range(3)).graph


@pytest.mark.parametrize(
    ("kind", "shape", "activation"),
    [
        ("batch", (3, 20, 9), "hard_swish"),
        ("instance", (2, 20, 40, 50), "leaky_relu"),
        ("group", (3, 38, 4, 3, 5), "silu"),
        ("group", (2, 1100, 5), "relu"),
        ("layer", (3, 30, 37), "gelu"),
        ("layer", (2, 3, 2, 5, 1100), "relu"),
        ("layer", (16,), "silu"),
    ],
)
def test_every_norm_takes_its_activation_forward_and_backward(target, kind, shape, activation):
    plan = assert_plan_is_right(activated_norm(kind, shape, activation))
    assert not [entry for entry in plan.plan.entries if "elementwise" in entry.kernel]


@pytest.mark.parametrize("kind", NORMS)
def test_every_norms_gradient_adds_that_of_a_shortcut(kind):
    g = Composer(Graph([Value(shape, FLOAT32) for shape in ((3, 20, 20), (20,), (20,))]))
    x = g.graph.inputs[0]
    g.graph.outputs = [g.apply("subtract", x, NORMS[kind](g, *g.graph.inputs))]
    graph = differentiate(g.graph, range(3)).graph
    assert_gradients_are_right(graph, dy=3)
    assert not [e for e in assert_plan_is_right(graph).plan.entries if "add" in e.kernel]


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("activation", ACTIVATION_NAMES)
def test_every_norms_definitions_agree_with_finite_differences(kind, activation):
    assert_gradients_are_right(activated_norm(kind, (3, 6, 17), activation), dy=3)
