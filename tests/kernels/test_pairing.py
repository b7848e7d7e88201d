"""Products in pairs are as right as plain ones, whatever the sizes of their operands."""

from functools import cache

import numpy as np
import pytest
from conftest import targets_to_test, with_usual_core
from graphs import channels_last, check, graph_of, kernels, plan_for
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, signed, small_integers

import weldnn
from tests.onnx_models import parse
from weldnn.core.conv import parse_conv
from weldnn.graph.ir import constant_value
from weldnn.graph.ops.conv import Conv, ConvTranspose
from weldnn.graph.ops.conv_backward import WeightGradient
from weldnn.jit.host import using_target

TARGET = with_usual_core(targets_to_test()["avx512"], adds_beside_fma=True)
PLAIN = "conv x=1x300x5x7 weight=200x300x1x1"  # two chunks, a short vector and a narrow panel
PROBLEMS = [
    PLAIN,
    "conv x=29x128 weight=256x128 bias add activation=relu",
    "conv x=2x36x13x12 weight=192x36x3x3 stride=3 padding=1 bias",
]


@pytest.fixture(autouse=True)
def pairing_target():
    with using_target(TARGET):
        yield


def planned(text, weight, disable=()):
    """The graph of a problem with this constant weight, and its program."""
    problem, rng = parse_conv(text), np.random.default_rng(0)
    bias = [signed(rng, problem.out_channels)] * problem.has_bias
    add = [signed(rng, *problem.output_shape)] * problem.has_add
    op = Conv(problem.window, activation=problem.activation)
    x = channels_last(signed(rng, *problem.input_shape))
    graph = graph_of(lambda g, x: g.add(op, x, *map(constant_value, [weight, *bias, *add])), x)
    return graph, plan_for(graph, x, disable=disable)


@cache
def with_noise(text):
    weight = signed(np.random.default_rng(1), *parse_conv(text).weight_shape) / 16
    return weight, *planned(text, weight)


def results(graph, program, x):
    """What the program finds, which must multiply in pairs, and what is right."""
    assert any("in pairs" in name for name in kernels(program))
    x = channels_last(np.float32(x))
    with np.errstate(all="ignore"):
        return program.run(x)[0], graph.evaluate(x)[graph.outputs[0]]


def image(rng):
    return signed(rng, *parse_conv(PLAIN).input_shape)


@pytest.mark.parametrize("text", PROBLEMS)
@settings(max_examples=15)
@given(seed=st.integers(0, 2**16), mean=st.sampled_from([0, 1, 100]), tails=st.integers(1, 5))
def test_pairs_are_about_as_exact_as_plain_sums(text, seed, mean, tails):
    x = signed(np.random.default_rng(seed), *parse_conv(text).input_shape)
    assert_close(*results(*with_noise(text)[1:], x * abs(x) ** (tails - 1) + mean), 2e-6)


def test_each_pixel_and_filter_is_exact_at_its_own_scale():
    rng = np.random.default_rng(0)
    pixels, filters = 10 ** rng.uniform(-30, 30, (5, 7)), 10 ** rng.uniform(-4, 4, (200, 1, 1))
    weight = np.float32(with_noise(PLAIN)[0] * filters[..., None])
    found, expected = results(*planned(PLAIN, weight), image(rng) * pixels)
    assert_close(found / pixels / filters, expected / pixels / filters)


def test_large_inputs_with_small_weights_neither_spoil_sums_nor_have_them_repeated():
    rng, (weight, *usual) = np.random.default_rng(0), with_noise(PLAIN)
    x, scales = image(rng), np.float32(2.0 ** rng.integers(-20, 20, (300, 1, 1)))
    found, _ = results(*planned(PLAIN, weight / scales), x * scales)
    np.testing.assert_array_equal(found, results(*usual, x)[0])
    plain = planned(PLAIN, weight, ["winograd"])[1].run(channels_last(x))[0]
    assert (found != plain).mean() > 0.5


@pytest.mark.parametrize("contrast", [30, 100, 300, 1e6])
def test_sums_far_below_their_operands_are_computed_again(contrast):
    """Half of the filters ignore the large inputs."""
    x, weight = image(np.random.default_rng(0)), with_noise(PLAIN)[0].copy()
    x[:, :30] *= contrast
    weight[:96, :30] = 0
    found, expected = results(*planned(PLAIN, weight), x)
    assert_close(found[:, :96], expected[:, :96])


def test_zeros_give_exactly_zero():
    x, weight = image(np.random.default_rng(0)), with_noise(PLAIN)[0].copy()
    x[..., 2, :], weight[7] = 0, 0
    found, expected = results(*planned(PLAIN, weight), x)
    np.testing.assert_array_equal(found == 0, expected == 0)


def test_tiny_pixels_stay_in_pairs_and_tinier_ones_are_not_taken_for_zeros():
    x, (_, *usual) = image(np.random.default_rng(0)), with_noise(PLAIN)
    found, expected = results(*usual, x)
    np.testing.assert_array_equal(results(*usual, x * 2.0**-48)[0] * 2.0**48, found)
    assert_close(results(*usual, x * 2.0**-90)[0] * 2.0**90, expected)


def test_a_pixel_of_zeros_keeps_the_nan_of_an_infinite_weight():
    x, weight = image(np.random.default_rng(0)), with_noise(PLAIN)[0].copy()
    x[..., 2, :], weight[50, 4] = 0, np.inf
    found, expected = results(*planned(PLAIN, weight), x)
    np.testing.assert_array_equal(found[..., 2, :], expected[..., 2, :])


@pytest.mark.parametrize(("batch", "learns", "paired"), [(4, True, 2), (4, False, 0), (1, True, 0)])
def test_weights_that_learn_are_paired_where_many_pixels_repay_it(batch, learns, paired):
    problem = parse_conv(f"conv x={batch}x280x16x16 weight=280x280x1x1")
    rng, window = np.random.default_rng(0), problem.window
    x, dy = (channels_last(signed(rng, *problem.input_shape)) for _ in range(2))
    dy *= 1e-14
    dy[:, :, 3] = 0

    def step(g, x, dy, weight):
        images = [g.add(Conv(window), x, weight), g.add(ConvTranspose(window), dy, weight)]
        return [*images, g.add(WeightGradient(window), dy, x)] if learns else images

    program = check(step, x, dy, signed(rng, *problem.weight_shape), tolerance=2e-6)
    assert sum("in pairs" in name for name in kernels(program)) == paired


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e38])
@pytest.mark.parametrize("channel", [4, 5, 6])
def test_a_bad_number_reaches_only_its_own_sums(bad, channel):
    clean, (weight, *usual) = image(np.random.default_rng(0)), with_noise(PLAIN)
    x, spoilt = clean.copy(), weight.copy()
    x[0, channel, 1, 3], spoilt[50, channel] = bad, bad / 8
    for found, expected in results(*usual, x), results(*planned(PLAIN, spoilt), clean):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-5)
    is_changed = results(*usual, x)[0] != results(*usual, clean)[0]
    assert is_changed.any(axis=1).sum() == 1


@pytest.mark.parametrize("text", PROBLEMS)
def test_any_threads_give_the_same_bits(text, set_threads):
    rng, found = np.random.default_rng(0), set()
    x, other = signed(rng, 2, *parse_conv(text).input_shape)
    for threads in 1, 2, 3, 7:
        set_threads(threads)
        with using_target(TARGET._replace(threads=threads)):
            both = planned(text, with_noise(text)[0])
        for _ in range(5):  # each run finds the other input in scratch
            results(*both, other)
            found.add(results(*both, x)[0].tobytes())
    assert len(found) == 1


def test_pairs_serve_open_sizes_in_a_chain():
    rng = np.random.default_rng(0)
    weights = {"w": signed(rng, 192, 160, 1, 1) / 10, "d": signed(rng, 192, 1, 3, 3)}
    file = parse(
        "(float[n, 160, h, v] x) => (float[n, 192, ?, ?] y)",
        "wide = Conv(x, w) y = Conv<group = 192, pads = [1, 1, 1, 1]>(wide, d)",
        **weights,
    )
    model, plain = weldnn.load(file), weldnn.load(file, disable="winograd")
    for shape in (1, 160, 70, 61), (2, 160, 33, 40), (1, 160, 1, 1):
        feeds = {"x": signed(rng, *shape)}
        assert_close(model.run(None, feeds)[0], plain.run(None, feeds)[0])
    feeds = {"x": signed(rng, 1, 160, 70, 61)}
    assert "in pairs → depthwise" in model.explain(**feeds)
    assert "in pairs" not in plain.explain(**feeds)


def test_weights_that_count_or_select_keep_their_exact_sums():
    rng, shape = np.random.default_rng(0), parse_conv(PLAIN).weight_shape
    noise = signed(rng, *shape)
    for weight in small_integers(rng, *shape) / 8, abs(noise), noise * (noise > 1):
        assert not any("in pairs" in name for name in kernels(planned(PLAIN, weight)[1]))


@pytest.mark.parametrize("pixels", [64, 256])
def test_weights_that_fit_float16_are_not_widened_for_pairs(pixels):
    weight = np.float32(signed(np.random.default_rng(0), 192, 192).astype(np.float16))
    with using_target(TARGET._replace(costs=TARGET.costs._replace(widens_beside_fma=True))):
        names = kernels(planned(f"conv x={pixels}x192 weight=192x192", weight)[1])
    assert any("float16 weights" in name for name in names) or not TARGET.widens_float16
