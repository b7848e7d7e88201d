"""Convolutions take a cheaper geometry where they may, and keep their results."""

import numpy as np
import pytest
from support import assert_close, signed

import weldnn
from weldnn.jit.host import active_target

rng = np.random.default_rng(0)


def entries_of(build, x, disable=()):
    """The plan's entries other than copies, once the results agree with float64."""
    g = weldnn.GraphBuilder()
    y = build(g, g.input("x", x.shape))
    model = g.compile(y, disable=disable)
    assert_close(model(x), g.evaluate(y, x))
    (part,) = model._parts({"x": x})
    return [entry for entry in part.program.plan.entries if entry.kernel != "reorder"]


def saved_flops(build, x):
    plans = (entries_of(build, x, disable) for disable in ("reshape_layers", ()))
    before, after = (sum(entry.flops for entry in entries) for entries in plans)
    return 1 - after / before


@pytest.mark.parametrize(
    ("size", "geometry", "share"),
    [
        ((1, 1), {"padding": 1}, 8 / 9),
        ((2, 1), {"padding": 1, "stride": 2}, 7 / 9),
        ((5, 9), {"padding": 6, "dilation": 6}, 2 / 3),
        ((1, 2), {"padding": [(4, 0), (1, 1)], "stride": 3}, 7 / 9),
        ((2, 2), {"padding": 1}, 0),
    ],
)
def test_taps_that_only_meet_padding_are_dropped(size, geometry, share):
    weight, x = signed(rng, 8, 6, 3, 3), signed(rng, 2, 6, *size)
    assert saved_flops(lambda g, x: g.conv(x, weight, **geometry), x) == pytest.approx(share)


def test_an_infinite_tap_in_the_padding_stays():
    weight, x = signed(rng, 8, 6, 3, 3), signed(rng, 1, 6, 1, 1)
    weight[3, 2, 0, 0] = np.inf
    g = weldnn.GraphBuilder()
    y = g.compile(g.conv(g.input("x", x.shape), weight, padding=1))(x)
    assert np.flatnonzero(np.isnan(y)).tolist() == [3]


@pytest.mark.parametrize("order", ["u", "ua", "aub", "uu"])
def test_a_pointwise_layer_moves_before_an_upsampling(order):
    x, vector = signed(rng, 2, 48, 6, 4), signed(rng, 20)
    weight = signed(rng, 20, 48 * len(order), 1, 1) / 8

    def build(g, x):
        parts = [
            g.resize(g.max_pool(x, 2), scale=2) if name == "u" else x * ord(name) / 90
            for name in order
        ]
        y = g.conv(g.concat(parts) if order[1:] else parts[0], weight, vector)
        return g.activation(y * vector[:, None, None], "silu")

    assert saved_flops(build, x) > 0.6 / len(order)


@pytest.mark.parametrize(
    ("outputs", "kernel", "geometry"),
    [
        (1, (2, 2), {"stride": 2}),
        (1, (4, 2), {"stride": 2, "padding": (1, 0), "output_padding": 1}),
        (3, (3, 6), {"stride": (1, 3), "padding": [(1, 1), (2, 1)]}),
    ],
)
@pytest.mark.parametrize("has_addend", [False, True])
def test_a_narrow_transposed_layer_has_one_phase(outputs, kernel, geometry, has_addend):
    weight, vector = signed(rng, 9, outputs, *kernel), signed(rng, outputs)
    x = signed(rng, 2, 9, 5, 7)

    def build(g, x):
        y = g.conv_transpose(x, weight, vector, **geometry) * vector[:, None, None]
        return g.activation(y + np.ones(y.shape[2:]) if has_addend else y, "sigmoid")

    (layer, *rest), (plain,) = entries_of(build, x), entries_of(build, x, "reshape_layers")
    assert "phases" in plain.kernel
    assert "phases" not in layer.kernel
    assert len(rest) == has_addend


@pytest.mark.parametrize("length", [96, 203])
def test_a_long_stride_on_one_channel_becomes_channels(length):
    stride, x = 2 * active_target().lanes, signed(rng, 3, 1, length)
    weight, bias = signed(rng, 21, 1, stride), signed(rng, 21)
    (layer,) = entries_of(lambda g, x: g.conv(x, weight, bias, stride=stride), x)
    assert layer.kernel.startswith("1×1")
    overlapping = signed(rng, 21, 1, 3 * stride)
    entries_of(lambda g, x: g.conv(x, overlapping, stride=stride), x)
