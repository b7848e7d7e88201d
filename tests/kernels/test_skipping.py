"""Products that skip zeros give the bits of those that do not."""

from functools import cache

import numpy as np
import pytest
from conftest import targets_to_test, with_usual_core
from graphs import channels_last, graph_of, kernels, plan_for
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, signed

import weldnn
from tests.onnx_models import parse
from weldnn.core.activation import Activation
from weldnn.core.conv import parse_conv
from weldnn.core.target import AVX2, AVX512
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.conv_backward import WeightGradient
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.jit.host import using_target
from weldnn.kernels.candidates import Direction, choose_schedule
from weldnn.kernels.gemm.skip_counter import counting_skips

TARGETS = {isa: target for isa, target in targets_to_test().items() if target.gains_by_skipping}
RELU = Elementwise.of(Activation("relu"))
PLAIN = "conv x=2x64x5x7 weight=128x64x1x1"
GRADIENT = "conv_backward_weight x=3x72x9x9 weight=136x72x1x1"
PROBLEMS = [
    PLAIN,
    "conv x=1x300x15x15 weight=216x300x1x1 bias add activation=relu",  # chunks and short runs
    "conv x=2x80x9x8 weight=288x40x3x3 stride=2 padding=1 groups=2 bias",  # a narrow last strip
    "conv x=1x2100 weight=64x2100",
    "conv x=1x40x7x37 weight=128x40x1x1 bias add",  # pairs of pixels on a fine map, and an odd one
    "conv x=1x96x3x5 weight=160x96x3x3 padding=1",  # strips narrowed for the threads
    GRADIENT,
    "conv_backward_weight x=2x80x13x15 weight=600x40x3x3 stride=2 padding=1 groups=2",
]


@pytest.fixture(params=TARGETS)
def isa(request):
    with using_target(TARGETS[request.param]):
        yield request.param


def sparse(rng, shape, density):
    """Of these numbers, the share `density` pass a ReLU. Some of the others are zeros."""
    others = rng.choice(np.float32([-1, 0, -0.0]), shape)
    return np.where(rng.random(shape) < density, abs(signed(rng, *shape)), others)


def problem_of(text):
    return parse_conv(text.replace("conv_backward_weight", "conv"))


def operands(text, rng, density):
    """The input, and what multiplies it: a weight, or the gradient of the result."""
    problem = problem_of(text)
    x = channels_last(sparse(rng, problem.input_shape, density))
    result = channels_last(signed(rng, *problem.output_shape))
    if "backward" in text:
        return [x, result]
    bias = [signed(rng, problem.out_channels)] * problem.has_bias
    return [x, signed(rng, *problem.weight_shape), *bias, *[result] * problem.has_add]


@cache
def planned(text, isa, threads, *disable):
    """The graph of a ReLU and the problem, its program, and that one's count of skips."""
    problem, arrays = problem_of(text), operands(text, np.random.default_rng(0), 1)

    def build(g, x, *others):
        x, window, groups = g.add(RELU, x), problem.window, problem.groups
        if "backward" in text:
            return g.add(WeightGradient(window, groups, "direct"), *others, x)
        return g.add(Conv(window, groups, problem.activation, "direct"), x, *others)

    graph = graph_of(build, *arrays)
    with using_target(TARGETS[isa]._replace(threads=threads)), counting_skips() as counter:
        return graph, plan_for(graph, *arrays, disable=disable), counter


def compare(text, isa, arrays, threads=2):
    """Check that skipping changes no bit. Return the result, and the share that was skipped."""
    _, program, counter = planned(text, isa, threads)
    counter[0] = 0
    (y,), (dense,) = program.run(*arrays), planned(text, isa, 2, "skip_zeros")[1].run(*arrays)
    assert np.array_equal(np.isnan(y), np.isnan(dense))
    assert y[~np.isnan(y)].tobytes() == dense[~np.isnan(y)].tobytes()
    return y, 2 * counter[0] / problem_of(text).flops


@pytest.mark.parametrize("text", PROBLEMS)
def test_the_bits_are_the_same_at_any_density_and_thread_count(isa, text, set_threads):
    @settings(max_examples=15)
    @given(st.floats(0, 1), st.sampled_from([1, 2, 5]), st.integers(0, 99))
    def check(density, threads, seed):
        set_threads(threads)
        arrays = operands(text, np.random.default_rng(seed), density)
        y, skipped = compare(text, isa, arrays, threads)
        graph = planned(text, isa, threads)[0]
        assert_close(y, graph.evaluate(*arrays)[graph.outputs[0]])
        if density < 0.3:
            assert skipped > 0.4  # a pair of pixels skips only the zeros that both have
        if density > 0.9 and "padding" not in text:
            assert skipped == 0

    check()


def test_each_block_chooses_from_its_own_inputs(isa):
    text = "conv x=8x64x16x16 weight=128x64x1x1"
    arrays = operands(text, np.random.default_rng(0), 1)
    arrays[0][:4] = 0
    assert 0.4 < compare(text, isa, arrays)[1] <= 0.5


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_weight_that_is_not_finite_keeps_its_nan(isa, bad):
    text = PROBLEMS[1]
    arrays = operands(text, np.random.default_rng(0), 0.2)
    arrays[0][:, -1], arrays[1][-1, -1] = 0, bad
    y, skipped = compare(text, isa, arrays)
    assert np.isnan(y[:, -1]).all()
    assert np.isfinite(y[:, :-1]).all()
    assert skipped > 0.3  # in the other strips


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_gradient_that_is_not_finite_keeps_its_nan(isa, bad):
    x, dy = operands(GRADIENT, np.random.default_rng(0), 0.2)
    x[2, :, 8, 8], dy[2, 135, 8, 8] = 0, bad
    dweight, skipped = compare(GRADIENT, isa, [x, dy])
    assert np.isnan(dweight[135]).all()
    assert np.isfinite(dweight[:135]).all()
    assert skipped > 0.4  # in the other chunks


def test_inputs_that_are_not_finite_are_not_skipped(isa):
    x, weight = operands(PLAIN, np.random.default_rng(0), 0.2)
    x[0, 3, 1, 1], x[1, 63, 4, 6] = np.nan, np.inf
    y, skipped = compare(PLAIN, isa, [x, weight])
    assert np.isnan(y[0, :, 1, 1]).all()
    assert np.isinf(y[1, :, 4, 6]).all()
    assert skipped > 0.6


@pytest.mark.parametrize("scale", [1e-20, 1e-30, 1e-42])
@pytest.mark.parametrize("text", [PLAIN, GRADIENT])
def test_sums_that_underflow_have_the_same_bits(isa, text, scale):
    x, factors = operands(text, np.random.default_rng(0), 0.1)
    x *= np.float32(scale)
    factors *= np.float32(1e-20)
    assert compare(text, isa, [x, factors])[1] > 0.8


def test_a_chain_skips(isa):
    """A depthwise layer hands its bands, with denormals, to a layer with a folded norm."""
    rng, g = np.random.default_rng(0), weldnn.GraphBuilder()
    x, ones = signed(rng, 2, 96, 40, 40), np.ones(128, np.float32)
    y = g.conv(g.input("x", x.shape), signed(rng, 96, 1, 3, 3), padding=1, groups=96)
    y = g.conv(g.activation(y, "relu6"), signed(rng, 128, 96, 1, 1))
    y = g.batch_norm(y, 2 * ones, ones, ones, ones)
    x[0, :48] *= np.float32(1e-40)
    with using_target(with_usual_core(TARGETS[isa])), counting_skips() as counter:
        model = g.compile(y)
        assert model(x).tobytes() == g.compile(y, disable="skip_zeros")(x).tobytes()
        assert "→ 1×1" in model.explain(x)
    assert counter[0] > x.size * 128 // 4


def test_one_plan_skips_at_any_size_with_weights_in_float16(isa):
    rng = np.random.default_rng(0)
    weight = signed(rng, 128, 64, 3, 3).astype(np.float16).astype(np.float32)
    body = "a = Relu(x)  y = Conv<strides=[3,3]>(a, w)"
    proto = parse("(float[N,64,H,W] x) => (y)", body, w=weight)
    with counting_skips() as counter:
        model, dense = weldnn.load(proto), weldnn.load(proto, disable="skip_zeros")
        for batch, height, width in (1, 3, 3), (1, 21, 3), (3, 30, 41), (1, 9, 12):
            x, counter[0] = sparse(rng, (batch, 64, height, width), 0.3), 0
            assert model(x).tobytes() == dense(x).tobytes()
            assert counter[0]


@pytest.mark.parametrize(
    ("activation", "skips"),
    [
        (Activation("relu6"), True),
        (Activation("clip", 0, 1), True),
        (Activation("clip", -1, 1), False),
        (Activation("silu"), False),
    ],
)
def test_only_layers_that_can_meet_zeros_get_the_second_form(isa, activation, skips):
    arrays, op = operands(PLAIN, np.random.default_rng(0), 1), Conv(parse_conv(PLAIN).window)
    before = Elementwise.of(activation)
    graph = graph_of(lambda g, x, weight: g.add(op, g.add(before, x), weight), *arrays)
    assert ("skips zeros" in " ".join(kernels(plan_for(graph, *arrays)))) == skips


@pytest.mark.parametrize(
    ("text", "target", "name"),
    [
        ("x=1x256x28x28 weight=256x256x3x3 stride=2", AVX512, "skips zeros"),
        ("x=1x512x7x7 weight=512x512x3x3", AVX512, "skips zeros"),
        ("x=1x512x7x7 weight=512x512x3x3", AVX2, "skips zeros"),
        ("x=1x128x28x28 weight=128x128x3x3", AVX512, "Winograd"),
    ],
)
def test_skipping_replaces_winograd_on_strided_layers_and_small_maps(text, target, name):
    problem = parse_conv(f"conv {text} padding=1")
    assert "Winograd" in choose_schedule(problem, target).name
    assert name in choose_schedule(problem._replace(density=0.3), target).name


@pytest.mark.parametrize(
    ("text", "density", "name"),
    [
        ("x=16x64x56x56 weight=128x64x3x3 padding=1", 0.6, "by phases"),
        ("x=16x128x28x28 weight=256x128x3x3 padding=1", 0.6, "by phases"),
        ("x=32x32x20x20 weight=64x32x4x4", 0.4, "by phases"),
        ("x=16x256x28x28 weight=256x256x3x3 padding=1", 0.4, "skips zeros"),
    ],
)
def test_a_strided_weight_gradient_skips_only_if_its_outputs_repay_the_copies(text, density, name):
    problem = parse_conv(f"conv {text} stride=2")._replace(density=density)
    schedule = choose_schedule(problem, AVX512, direction=Direction.WEIGHT_GRADIENT)
    assert schedule.name.endswith(name)


def test_a_tiny_layer_gets_no_second_form(isa):
    program = planned("conv x=1x64 weight=128x64", isa, 2)[1]
    assert "skips zeros" not in " ".join(kernels(program))
