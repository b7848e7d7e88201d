"""One training plan serves all sizes of a class, and gives the gradients of the definition."""

from functools import partial

import numpy as np
import pytest
from graphs import kernels
from support import assert_close, guarded, signed

from weldnn.core.activation import Activation
from weldnn.core.dtype import FLOAT32
from weldnn.core.sizes.trace import SizeTrace
from weldnn.graph.autodiff.joint import differentiate
from weldnn.graph.compose import Composer
from weldnn.graph.ir import Value
from weldnn.graph.plan.planner import load_graph
from weldnn.jit.host import active_target, using_target
from weldnn.kernels.gemm.skip_counter import counting_skips
from weldnn.runtime import empty
from weldnn.runtime.memory import address_of
from weldnn.runtime.plan import BACKWARD, Role

LEAKY = Activation("leaky_relu", 0.5)


class Network(Composer):
    """Its layers add their weights to the graph's inputs."""

    def input(self, *shape):
        self.graph.inputs.append(Value(shape, FLOAT32))
        return self.graph.inputs[-1]

    def layer(self, x, outputs, kernel=1, stride=1, groups=1, dilation=1, padding=None):
        weight = self.input(outputs, x.shape[1] // groups, *[kernel] * (len(x.shape) - 2))
        padding = kernel // 2 * dilation if padding is None else padding
        y = self.conv(x, weight, None, stride, padding, dilation, groups)
        scale, shift = self.input(outputs), self.input(outputs)
        return self.apply(LEAKY, self.training_norm(y, scale, shift, 1e-5)[0])


def residual(g, x):
    x = g.pool(g.layer(x, 16, 5, 2), 3, 2, 1, average=False)
    y = g.layer(g.layer(x, 16), 16, 3, 2)
    y = g.apply("add", y, g.layer(x, 16, stride=2))
    return g.dense(g.reduce("mean", range(2, len(y.shape)), y, keepdims=False), g.input(5, 16))


def mobile(g, x, padding=None):
    x = g.layer(x, 16, 3, 2, padding=padding)
    y = g.layer(g.layer(x, 32), 32, 3, 2, 32, padding=padding)
    return g.layer(g.layer(g.layer(y, 32, 3, groups=32), 16), 16, 3, 2, padding=padding)


def wide(g, x):
    return g.layer(g.layer(g.layer(x, 64), 64, 3), 64, 5, 2, padding="same")


def heavy(g, x):
    return g.layer(g.layer(x, 128), 256, 3)


def decoder(g, x):
    x = g.layer(x, 16)
    y = g.layer(g.pool(x, 3, 2, 1, average=True), 16, 3, 2, dilation=2)
    y = g.conv_transpose(y, g.input(16, 16, 2, 2), g.input(16), 2)
    y = g.resize(y, [2 * n for n in y.shape[2:]], "nearest", "pytorch_nearest", [2.0, 2.0])
    y = g.resize(y, x.shape[2:], "linear", "half_pixel", [])
    return g.pad(g.narrow(g.concat(1, x, y), 2, 1, -2), (0, 0, 1, 2), (0, 0, 2, 1), "reflect")


def graph_for(build, batch, *size):
    g = Network()
    g.graph.outputs.append(build(g, g.input(batch, 3, *size)))
    return g.graph


def open_plan(build, sizes, threads=2, **options):
    """With caches so small that layers are cut into slices."""
    trace = SizeTrace()
    graph = graph_for(build, *map(trace.narrow_symbol, sizes))
    trace.finds_constants = False
    with using_target(active_target()._replace(l2=4096, l3=100_000, threads=threads)):
        program = load_graph(graph, gradients=range(len(graph.inputs)), trace=trace, **options)
    assert not trace.pinned_by
    trace.close()
    return program


def operands(graph):
    rng = np.random.default_rng(0)
    return [guarded(signed(rng, *value.shape)) for value in (*graph.inputs, *graph.outputs)]


def step(program, arrays):
    """The output, and the gradient of each input. The last array is the output's gradient."""
    *inputs, dy = map(address_of, arrays)
    arena = empty([max(program.arena_bytes, 2**16)], np.uint8)
    (y,), gradients = program.new_outputs(), program.new_outputs(BACKWARD)
    program.run_at([*inputs, address_of(y)], arena=address_of(arena))
    saved = [inputs[i] for i in program.plan.phases[BACKWARD].positions(Role.ACTIVATION)]
    program.run_at([*saved, dy, *map(address_of, gradients)], BACKWARD, arena=address_of(arena))
    return [y, *gradients]


IMAGES = [(3, 40, 33), (2, 29, 46), (4, 35, 28), (2, 30, 31)]
SLICED = "→ statistics", "weight gradient → transposed"


@pytest.mark.parametrize(
    ("build", "sizes", "expected"),
    [
        (residual, IMAGES, [*SLICED, "first layer weight gradient", "max pool gradient →"]),
        (residual, [(3, 500), (2, 901), (6, 1283)], SLICED),
        (mobile, IMAGES, [*SLICED, "depthwise weight gradient →"]),
        (mobile, [(2, 17, 12, 10), (3, 20, 9, 15)], SLICED),
        (partial(mobile, padding="same"), IMAGES, SLICED),
        (wide, IMAGES[:2], ["Winograd F(4,3) weight gradient", "weight gradient, by phases"]),
        (heavy, [(2, 9, 12), (3, 21, 18), (2, 7, 7)], ["pack → Winograd"]),
        (decoder, IMAGES, ["resize linear gradient", "average pool gradient", "reflect gradient"]),
    ],
    ids=[
        "residual",
        "signals",
        "mobile",
        "volumes",
        "same padding",
        "Winograd",
        "heavy",
        "decoder",
    ],
)
def test_one_plan_gives_the_gradients_at_all_sizes(build, sizes, expected):
    program = open_plan(build, sizes[0])
    assert all(any(words in kernel for kernel in kernels(program)) for words in expected)
    assert not any("no sliced" in note for entry in program.plan.entries for note in entry.notes)
    for own in sizes:
        graph = graph_for(build, *own)
        joint, arrays = differentiate(graph, range(len(graph.inputs))).graph, operands(graph)
        known = joint.evaluate(*arrays)
        assert program.at(own), own
        for actual, value in zip(step(program.at(own), arrays), joint.outputs, strict=True):
            assert_close(actual, known[value], 2e-4)


def test_bits_depend_on_neither_the_first_sizes_nor_the_threads(set_threads):
    arrays, runs = operands(graph_for(mobile, *IMAGES[2])), []
    for first, threads in (IMAGES[0], 1), (IMAGES[1], 3):
        set_threads(threads)
        runs.append(step(open_plan(mobile, first, threads).at(IMAGES[2]), arrays))
    for result, same in zip(*runs, strict=True):
        np.testing.assert_array_equal(result, same)


@pytest.mark.skipif(not active_target().gains_by_skipping, reason="this processor skips no zeros")
def test_slices_skip_zeros_with_the_same_bits():
    def rectified(g, x):
        return g.layer(g.apply(Activation("relu"), g.layer(x, 64)), 64)

    with counting_skips() as counter:
        program = open_plan(rectified, IMAGES[0])
    dense = open_plan(rectified, IMAGES[0], disabled=frozenset(["skip_zeros"]))
    assert any("weight gradient, skips zeros → " in kernel for kernel in kernels(program))
    for sizes in IMAGES[:2]:
        arrays, counter[0] = operands(graph_for(rectified, *sizes)), 0
        arrays[3][:] = -1  # the first norm's shift, so that most inputs of the ReLU are negative
        results = step(program.at(sizes), arrays), step(dense.at(sizes), arrays)
        assert all(a.tobytes() == b.tobytes() for a, b in zip(*results, strict=True))
        assert counter[0] > 1.3 * np.prod(sizes) * 64 * 64  # more than the forward pass has
