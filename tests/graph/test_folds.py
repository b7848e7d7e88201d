"""A fold that would cancel, overflow, divide by zero or move a rounding is not made."""

import math

import numpy as np
import pytest
from support import assert_close, signed

import weldnn
from tests.onnx_models import parse

rng = np.random.default_rng(0)
ROUNDER = 1.5 * 2**23
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=[3, 32, 37])
def channels(request):
    return request.param


def weight(channels, size=1):
    return signed(rng, channels, channels, size, size) / math.sqrt(channels) / size


def both_ways(build, x):
    """The result, its definition, and what the convolutions took in."""
    g = weldnn.GraphBuilder()
    y = build(g, g.input("x", x.shape))
    model = g.compile(y)
    entries = model._parts({"x": x})[0].program.plan.entries
    taken = {label for e in entries if not e.kernel.startswith("elementwise") for label in e.fused}
    return model(x), g.evaluate(y, x), taken


@pytest.mark.parametrize("spelled_out", [False, True])
@pytest.mark.parametrize("saturated", [0, 2])
def test_a_norm_after_a_saturated_activation(channels, saturated, spelled_out):
    x, first, last = signed(rng, 1, channels, 12, 13), weight(channels), weight(channels)
    bias = np.where(np.arange(channels) < saturated, 100, 1)
    inner = weldnn.conv(x, first, bias.astype(np.float32), activation="relu6")
    mean, variance = inner.mean((0, 2, 3)), inner.var((0, 2, 3))

    def build(g, x):
        y = g.activation(g.conv(x, first, bias), "relu6")
        if spelled_out:
            y = (y - mean[:, None, None]) / np.sqrt(variance + 1e-8)[:, None, None]
        else:
            y = g.batch_norm(y, np.ones(channels), np.zeros(channels), mean, variance, epsilon=1e-8)
        return g.conv(y, last)

    actual, expected, taken = both_ways(build, x)
    assert_close(actual, expected)
    assert ("input scale" in taken) == (not saturated)


def test_a_norm_that_removes_a_large_mean_from_exact_sums(channels):
    x = rng.integers(0, 2, (1, channels, 9, 10)).astype(np.float32) + 10_000
    whole, ones = rng.integers(1, 4, (channels, channels, 1, 1)), np.ones(channels)
    mean = whole.sum((1, 2, 3)) * 10_000

    def build(g, x):
        return g.batch_norm(g.conv(x, whole), ones, 0 * ones, mean, ones * 3)

    assert_close(*both_ways(build, x)[:2])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("number", [0.0, -0.0, 1e-44, 1e-38])
def test_a_division_by_next_to_nothing(channels, number, transposed):
    x, filters = signed(rng, 1, channels, 9, 10), weight(channels, 3) * 100
    divisor = np.where(np.arange(channels) == 1, number, 100)[:, None, None]

    def build(g, x):
        conv = g.conv_transpose if transposed else g.conv
        return g.activation(conv(x, filters, padding=1) / divisor, "tanh")

    actual, expected, _ = both_ways(build, x)
    assert_close(actual, expected)
    assert set(actual[:, 1].flat) == {-1, 1}


SPOILERS = {
    "a norm of no variance": lambda g, y, c: g.batch_norm(y, c + 1, c, c, c, epsilon=0),
    "an infinite factor": lambda g, y, c: y * math.inf,
    "factors whose product overflows": lambda g, y, c: y * 1e20 * 1e20,
    "a division by zero": lambda g, y, c: y / 0.0,
}


@pytest.mark.parametrize("name", SPOILERS)
def test_infinite_gains_stay_out_of_the_weights(channels, name):
    x, filters, zeros = signed(rng, 1, channels, 9, 10), weight(channels), np.zeros(channels)

    def build(g, x):
        return g.activation(SPOILERS[name](g, g.conv(x, filters), zeros), "tanh")

    np.testing.assert_array_equal(both_ways(build, x)[0], np.sign(weldnn.conv(x, filters)))


@pytest.mark.parametrize("name", SPOILERS)
def test_infinite_gains_stay_out_of_the_next_weights(channels, name):
    x, filters, zeros = signed(rng, 1, channels, 9, 10), weight(channels), np.zeros(channels)
    each = signed(rng, channels, 1, 1, 1) + 9

    def build(g, x):
        y = SPOILERS[name](g, g.activation(g.conv(x, filters), "tanh") - 2, zeros)
        return g.conv(y, each, groups=channels)

    assert (both_ways(build, x)[0] == -math.inf).all()


def test_factors_whose_product_vanishes(channels):
    x, filters = signed(rng, 1, channels, 9, 10) * 1e30, weight(channels)
    assert_close(*both_ways(lambda g, x: g.conv(x, filters) * 1e-25 * 1e-25, x)[:2])


ROUNDINGS = {
    "subtracted": lambda y: y + ROUNDER - ROUNDER,
    "negative": lambda y: y + ROUNDER + -ROUNDER,
    "scaled between": lambda y: (y + ROUNDER) * 0.5 * 2 - ROUNDER,
}


@pytest.mark.parametrize("name", ROUNDINGS)
@pytest.mark.parametrize("before", ["nothing", "pointwise", "winograd", "bias", "activation"])
def test_adding_a_large_number_and_taking_it_away_rounds(name, before):
    x, bias = signed(rng, 1, 64, 28, 28) * 3, signed(rng, 64) if before == "bias" else None
    filters, last = weight(64, 3 if before == "winograd" else 1), weight(64)

    def start(g, x):
        y = x if before == "nothing" else g.conv(x, filters, bias, padding="same")
        return g.activation(y, "leaky_relu") if before == "activation" else y

    def rounded(g, x):
        return ROUNDINGS[name](start(g, x))

    whole = np.rint(both_ways(start, x)[0])
    actual = both_ways(lambda g, x: g.activation(rounded(g, x), "relu"), x)[0]
    np.testing.assert_array_equal(actual, whole.clip(0))
    actual = both_ways(lambda g, x: g.conv(rounded(g, x), last), x)[0]
    assert_close(actual, weldnn.conv(whole, last))


def test_a_count_that_is_divided_stays_whole():
    x, ones = np.ones((1, 49, 9, 10), np.float32), np.ones((32, 49, 3, 3))
    assert (both_ways(lambda g, x: g.conv(x, ones) / 441, x)[0] == 1).all()


@pytest.mark.parametrize("length", [1, 16, 37])
@pytest.mark.parametrize("body", ["y = Exp(x)", "y = Pow(e, x)"])
def test_exponentials_reach_the_largest_float(body, length):
    model = parse(f"(float[{length}] x) => (float[] y)", body, e=np.float32(math.e))
    model = weldnn.load(model, strict=True)
    for x in np.float32([87.9, 88, 88.3, 88.4, 88.7, 88.72, 88.73, 89.5, 200, math.inf]):
        np.testing.assert_allclose(model(np.full(length, x)), np.exp(x), rtol=2e-5)
