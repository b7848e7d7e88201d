"""Quantized layers equal an integer reference bit for bit, however the target multiplies."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import weldnn
from tests.quantized_models import (
    F32,
    Qdq,
    by_channel,
    integer_conv,
    multiplies_integers,
    quantized,
    random_codes,
)
from weldnn.kernels import candidates

TYPES = np.uint8, np.int8


class Layer:
    """A random convolution between conversions, with the right result."""

    def __init__(self, rng, x_shape, weight_shape, *, symmetric=True, residual=False, **window):
        self.g = g = Qdq()
        dtype, self.window = TYPES[rng.integers(2)], window
        x, self.x_zero = random_codes(rng, dtype, x_shape), random_codes(rng, dtype)
        weight = random_codes(rng, np.int8 if symmetric else TYPES[rng.integers(2)], weight_shape)
        weight_zero = random_codes(rng, weight.dtype, len(weight)) * (not symmetric)
        self.weight = weight.astype(int) - by_channel(weight_zero, weight.ndim + 1)
        self.bias = rng.integers(-5000, 5000, len(weight), np.int32)
        x_scale, weight_scale = F32(0.02), rng.uniform(0.01, 0.02, len(weight)).astype(F32)
        self.gain, self.zero = x_scale * weight_scale, random_codes(rng, dtype)
        self.scale = F32(self.sums(x).std() * self.gain.mean() / 60 + 1e-3)
        y = g(
            "Conv",
            g.real(g.input(x), x_scale, self.x_zero),
            g.real(weight, weight_scale, weight_zero),
            g.real(self.bias, self.gain, np.zeros_like(self.bias)),
            **window,
        )
        self.output, self.expected = g.codes(y, self.scale, self.zero), self.result(x)
        if residual:
            other, zero = random_codes(rng, dtype, self.expected.shape), random_codes(rng, dtype)
            scales = self.scale * F32([1, 0.7, 1.3])
            terms = (
                g.real(self.output, scales[0], self.zero),
                g.real(g.input(other), scales[1], zero),
            )
            self.output = g.codes(g("Relu", g("Add", *terms)), scales[2], zero)
            steps = (self.expected.astype(F32) - self.zero) * (scales[0] / scales[2])
            steps += (other.astype(F32) - zero) * (scales[1] / scales[2])
            self.expected = quantized(np.maximum(steps, 0), zero)

    def sums(self, x):
        sums = integer_conv(x.astype(int) - self.x_zero, self.weight, **self.window)
        return sums + by_channel(self.bias, x.ndim)

    def result(self, x):
        return quantized(
            self.sums(x).astype(F32) * by_channel(self.gain / self.scale, x.ndim), self.zero
        )

    def check(self):
        found, entries = self.g.run(self.output)
        np.testing.assert_array_equal(found, self.expected, strict=True)
        assert multiplies_integers(entries)
        return " ".join(entry.kernel for entry in entries)


KINDS = {
    "direct": ((2, 22, 7, 9), (19, 22, 3, 2), {"pads": [1, 0, 2, 1], "dilations": [1, 2]}),
    "1×1": ((1, 1301, 5, 5), (40, 1301, 1, 1), {}),  # several chunks, and channels to pad
    "split over": ((1, 64, 6, 6), (2, 64, 1, 1), {}),
    "depthwise": ((1, 21, 9, 10), (21, 1, 3, 3), {"group": 21, "pads": [1] * 4, "strides": [2, 1]}),
    "narrow groups": ((1, 10, 6, 9), (10, 2, 3, 3), {"group": 5, "pads": [1] * 4}),
    "direct, tile": ((1, 26, 5, 5), (36, 13, 1, 3), {"group": 2, "pads": [0, 1, 0, 1]}),
    "first layer": ((2, 3, 11, 37), (20, 3, 3, 5), {"strides": [2, 2], "pads": [1, 2, 1, 2]}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kernel_is_exact(integer_target, kind):
    x, weight, window = KINDS[kind]
    rng = np.random.default_rng(len(kind))
    assert kind in Layer(rng, x, weight, residual=kind in {"direct", "depthwise"}, **window).check()


def test_weights_that_need_nine_bits_are_exact(integer_target):
    x, weight, window = KINDS["direct"]
    Layer(np.random.default_rng(0), x, weight, symmetric=False, **window).check()


@pytest.fixture
def winograd_tiles(monkeypatch):
    """Forces tiles of so many outputs."""

    def force(outputs):
        monkeypatch.setitem(candidates.ALGORITHMS, "auto", candidates.Algorithm((outputs,), True))
        candidates.choose_schedule.cache_clear()

    yield force
    candidates.choose_schedule.cache_clear()


@pytest.mark.parametrize(
    ("outputs", "kernel", "stride"),
    [(4, (3, 3), 1), (2, (3, 3), 1), (3, (3, 3), 2), (2, (1, 7), 1)],
)
def test_winograd_is_exact(integer_target, winograd_tiles, outputs, kernel, stride):
    winograd_tiles(outputs)
    window = {"pads": [1, 2, 0, 1], "strides": [stride] * 2}
    rng, shapes = np.random.default_rng(outputs), ((2, 20, 11, 13), (24, 20, *kernel))
    layer = Layer(rng, *shapes, symmetric=outputs != 4, residual=outputs == 4, **window)
    assert f"F({outputs},{kernel[1]})" in layer.check()


def test_winograd_holds_the_largest_transforms_and_sums(integer_target, winograd_tiles):
    """Inputs in the pattern that grows most, and sums just under 2**25."""
    winograd_tiles(4)
    signs = np.resize([1, 0, -1, 0], 12)
    x = np.stack([np.outer(signs, signs) > 0, np.outer(signs, signs) < 0, np.ones((12, 12))])
    x = np.repeat(255 * x[:, None], 112, axis=1).astype(np.uint8)
    weight = np.stack([np.full((112, 3, 3), w, np.int8) for w in (127, -128)])
    g = Qdq()
    found, entries = g.run(g("ConvInteger", g.input(x), weight))
    np.testing.assert_array_equal(found, integer_conv(x, weight))
    assert abs(found).max() > 0.98 * 2**25
    assert any("F(4,3)" in entry.kernel for entry in entries)


@st.composite
def layers(draw):
    rank, groups = draw(st.sampled_from([1, 2, 2, 3])), draw(st.sampled_from([1, 1, 2, 9]))

    def each(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    inputs, outputs = each(1, 40 // groups, 2)
    kernel, dilations = each(1, 3), each(1, 2)
    size = [(n - 1) * d + extra for n, d, extra in zip(kernel, dilations, each(1, 9), strict=True)]
    return Layer(
        np.random.default_rng(draw(st.integers(0, 2**16))),
        (draw(st.integers(1, 2)), groups * inputs, *size),
        (groups * outputs, inputs, *kernel),
        symmetric=draw(st.booleans()),
        residual=draw(st.booleans()),
        group=groups,
        strides=each(1, 3),
        dilations=dilations,
        pads=each(0, 2, 2 * rank),
    )


@settings(max_examples=6)
@given(layer=layers())
def test_random_layers_are_exact(integer_target, layer):
    layer.check()


@pytest.mark.parametrize("kind", ["direct", "depthwise", "first layer"])
def test_open_sizes_share_a_plan(kind):
    (batch, channels, *_), weight, window = KINDS[kind]
    rng = np.random.default_rng(1)
    layer = Layer(rng, (batch, channels, 20, 20), weight, **window)
    model = weldnn.load(layer.g.model(layer.output, open_axes=(2, 3)), strict=True)
    for size in (20, 20), (21, 27), (25, 19), (23, 29), (31, 22):
        x = random_codes(rng, layer.x_zero.dtype, (batch, channels, *size))
        np.testing.assert_array_equal(model(x), layer.result(x))
    assert model._plans.misses <= 3


def block(g, rng, x, channels):
    """MobileNet's, with SiLU as quantizers write it, a gate, and a pool."""
    zero = np.uint8(100)

    def conv(x, outputs, inputs, size, **window):
        weight = random_codes(rng, np.int8, (outputs, inputs, size, size))
        real = g.real(weight, 2.0 ** -(7 + size // 2 + inputs.bit_length() // 2), np.int8(0))
        return g.rounded(g("Conv", x, real, pads=[size // 2] * 4, **window), 2.0**-5, zero)

    wide = conv(x, 4 * channels, channels, 1)
    wide = g.rounded(
        g("Mul", wide, g.rounded(g("Sigmoid", wide), 2.0**-8, np.uint8(0))), 2.0**-6, np.uint8(20)
    )
    wide = g.rounded(g("Relu", conv(wide, 4 * channels, 1, 3, group=4 * channels)), 2.0**-5, zero)
    y = g.rounded(g("Add", conv(wide, channels, 4 * channels, 1), x), 2.0**-4, zero)
    pooled = g("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2])
    grown = g("Resize", pooled, "", F32([1, 1, 2, 2]))
    return g.codes(
        conv(g.rounded(g("Concat", grown, x, axis=1), 2.0**-3, zero), 8, 2 * channels, 3),
        2.0**-5,
        zero,
    )


def test_a_network_stays_on_integers_in_chains(integer_target):
    """Its scales are powers of two, so that float32 kernels are exact too."""
    g, rng = Qdq(), np.random.default_rng(0)
    x = g.real(g.input(random_codes(rng, np.uint8, (1, 16, 96, 96))), 2.0**-6, np.uint8(128))
    y = block(g, rng, x, 16)
    found, entries = g.run(y)
    expected, plain = g.run(y, disable=["integers", "winograd"])
    np.testing.assert_array_equal(found, expected)
    assert len(np.unique(found)) > 100
    assert not multiplies_integers(plain)
    assert not any("float" in entry.types for entry in entries)
    assert any("table → depthwise" in entry.kernel for entry in entries)
