"""Gradients and transposed convolution against the reference, on every instruction set."""

import numpy as np
import pytest
from support import assert_close, guarded, signed, small_integers
from test_conv_properties import CHANNELS, random_problem

import weldnn
from weldnn.core.activation import Activation
from weldnn.core.transposed import make_transposed_window
from weldnn.core.window import make_window
from weldnn.reference.gradients import bias_gradient, conv_transpose, conv_weight_gradient


def window_of(x, weight, groups=1, **geometry):
    return make_window(x.shape[2:], weight.shape[2:], **geometry)


def random_arrays(rng, make, x_shape, weight_shape, options):
    x, weight = make(rng, *x_shape), make(rng, *weight_shape)
    return make(rng, len(x), len(weight), *window_of(x, weight, **options).output), x, weight


def run_both(rng, dy, x, weight, options, algorithm):
    """Each gradient from a random layout between guard pages, with the reference's."""
    window, groups = window_of(x, weight, **options), options.get("groups", 1)
    expected = (
        conv_transpose(dy, weight, None, window, groups),
        conv_weight_gradient(dy, x, window, groups),
        bias_gradient(dy),
    )
    axis, at_end = [1, -1][rng.integers(2)], rng.random() < 0.7
    images = (guarded(np.moveaxis(image, 1, axis), at_end=at_end) for image in (dy, x))
    dx, *others = weldnn.conv_backward(
        *images, guarded(weight, at_end=at_end), channel_axis=axis, algorithm=algorithm, **options
    )
    return zip((np.moveaxis(dx, axis, 1), *others), expected, strict=True)


@pytest.mark.parametrize("kind", CHANNELS)
def test_direct_gradients_are_exact_on_small_integers(target, kind):
    rng = np.random.default_rng([target.lanes, len(kind), 1])
    for _ in range(3):
        *shapes, options = random_problem(rng, kind)
        arrays = random_arrays(rng, small_integers, *shapes, options)
        for actual, expected in run_both(rng, *arrays, options, "direct"):
            np.testing.assert_array_equal(actual, expected, err_msg=f"{shapes} {options}")


@pytest.mark.parametrize("algorithm", ["winograd_f4", "winograd_f2"])
def test_winograd_gradients(target, algorithm, monkeypatch, capsys):
    monkeypatch.setenv("WELDNN_VERBOSE", "1")
    rng = np.random.default_rng([target.lanes, ord(algorithm[-1])])
    for kernel in [(3, 3), (3,), (5, 5) if algorithm[-1] == "4" else (3, 1)]:
        inputs, outputs = rng.choice([3, 21, 72, 130]), rng.choice([1, 24, 37, 140])
        x_shape = (rng.integers(1, 4), inputs, *rng.integers(9, 45, len(kernel)))
        options = {"padding": rng.integers(0, 4, (len(kernel), 2)).tolist()}
        options[["stride", "dilation"][rng.integers(2)]] = rng.integers(1, 3, len(kernel)).tolist()
        arrays = random_arrays(rng, signed, x_shape, (outputs, inputs, *kernel), options)
        for actual, expected in run_both(rng, *arrays, options, algorithm):
            assert_close(actual, expected)
        data, weights = capsys.readouterr().err.splitlines()
        assert "Winograd F" in weights
        assert "Winograd F" in data or "stride" in data


def test_winograd_weight_gradient_of_volumes(target, monkeypatch, capsys):
    """Sparse operands fail the check, so the direct repair runs too."""
    monkeypatch.setenv("WELDNN_VERBOSE", "1")
    rng = np.random.default_rng(target.lanes)
    cases = [(21, 3, {}, 1), (72, 2, {"dilation": 2}, 0.02), (16, 3, {"stride": (2, 1, 1)}, 1)]
    for inputs, planes, options, density in cases:
        options |= {"padding": rng.integers(0, 3, (3, 2)).tolist()}
        shapes = (2, inputs, 6, 9, 11), (20, inputs, planes, 3, 3)
        dy, x, weight = random_arrays(rng, signed, *shapes, options)
        dy, x = (guarded(image * (rng.random(image.shape) < density)) for image in (dy, x))
        actual = weldnn.conv_backward(
            dy, x, weight, algorithm="winograd_f4", only="dweight", **options
        ).dweight
        expected = conv_weight_gradient(dy, x, window_of(x, weight, **options))
        assert_close(actual, expected)
        assert not actual[expected == 0].any()
        assert "Winograd F" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((2, 19, 3, 70), (3, 3), {}),
        ((2, 19, 40, 2), (7, 7), {"padding": 3}),
        ((1, 40, 9, 45), (3, 5), {"stride": 2, "padding": 2}),
        ((2, 16, 77), (7,), {"stride": 2, "dilation": 2, "padding": 5}),
        ((1, 8, 3, 5, 9), (2, 3, 3), {"stride": (1, 1, 2), "dilation": (1, 1, 3), "padding": 2}),
    ],
)
def test_depthwise_weight_gradient_with_windows_that_overlap(target, shape, kernel, options):
    rng, options = np.random.default_rng(0), {**options, "groups": shape[1]}
    arrays = random_arrays(rng, small_integers, shape, (shape[1], 1, *kernel), options)
    for actual, expected in run_both(rng, *arrays, options, "direct"):
        np.testing.assert_array_equal(actual, expected)


def test_winograd_weight_gradient_with_every_overhang_of_its_tiles():
    rng, options = np.random.default_rng(0), {"padding": 1}
    for size in np.ndindex(7, 7):
        x_shape = (3, 16, size[0] + 1, size[1] + 1)
        dy, x, weight = random_arrays(rng, signed, x_shape, (16, 16, 3, 3), options)
        actual = weldnn.conv_backward(
            dy, x, weight, algorithm="winograd_f4", only="dweight", **options
        )
        assert_close(actual.dweight, conv_weight_gradient(dy, x, window_of(x, weight, **options)))


@pytest.mark.parametrize("kind", [kind for kind in CHANNELS if kind != "deep"])
def test_transposed_convolution_is_exact_on_small_integers(target, kind):
    rng = np.random.default_rng([target.lanes, len(kind), 2])
    for _ in range(2):
        (batch, _, *size), weight_shape, options = random_problem(rng, kind)
        groups, size = options.pop("groups"), tuple(n // 3 + 9 for n in size)
        options["output_padding"] = rng.integers(0, 3, len(size)).tolist()
        window = make_transposed_window(size, weight_shape[2:], **options)
        x = small_integers(rng, batch, weight_shape[0], *size)
        weight, channels = small_integers(rng, *weight_shape), weight_shape[1] * groups
        bias, add = small_integers(rng, channels), small_integers(rng, channels, *window.size)
        clip = Activation("clip", -20, 30)
        expected = conv_transpose(x, weight, bias, window, groups, add, clip)
        axis = [1, -1][rng.integers(2)]
        x, add, out = (guarded(np.moveaxis(a, 1, axis)) for a in (x, add[None], expected))
        out = guarded(np.full(out.shape, np.nan, np.float32))
        options |= {"groups": groups, "channel_axis": axis, "algorithm": "direct", "out": out}
        weldnn.conv_transpose(
            x, guarded(weight), guarded(bias), add=add, activation=clip, **options
        )
        np.testing.assert_array_equal(np.moveaxis(out, axis, 1), expected, err_msg=str(window))


# For each kernel: x, weight, options. Their sums are cut into several shares, chunks and blocks.
LARGE = {
    "1×1": ((64, 16, 56, 56), (8, 16, 1, 1), {}),
    "blocks": ((4, 270, 24, 24), (530, 270, 1, 1), {}),
    "direct": ((32, 16, 56, 56), (8, 16, 3, 3), {"stride": 3}),
    "first layer": ((16, 3, 150, 150), (8, 3, 3, 3), {"padding": 1}),
    "depthwise": ((32, 8, 80, 80), (8, 1, 3, 3), {"groups": 8, "padding": 1}),
    "Winograd": ((32, 32, 40, 40), (32, 32, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize("kind", LARGE)
@pytest.mark.parametrize("spread", [0, 1])
def test_long_sums_are_accurate_and_the_same_on_any_threads(kind, spread, set_threads):
    """Terms that are all alike make rounding errors add up instead of cancelling."""
    rng, options = np.random.default_rng(0), LARGE[kind][2]
    dy, x, weight = random_arrays(rng, signed, *LARGE[kind])
    dy, x = dy * spread + np.float32(0.1), x * spread + np.float32(0.7)
    for actual, expected in run_both(rng, dy, x, weight, options, "auto"):
        assert_close(actual, expected)
    results = []
    for threads in (1, 2, 3):
        set_threads(threads)
        results.append([g.tobytes() for g in weldnn.conv_backward(dy, x, weight, **options)])
    assert results[0] == results[1] == results[2]
