"""No result of Winograd's algorithm is spoilt by what lies outside its own window."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, signed

import weldnn
from tests.onnx_models import parse
from weldnn.core.window import make_window
from weldnn.kernels.winograd import forward
from weldnn.reference.conv import conv
from weldnn.runtime import constant, fuse, kernel

BOUND = 2e-4
"""Of the window's largest input times the sum of the filter's magnitudes, as the manual states."""

LAYERS = {
    "F(4,3)": ((1, 24, 13, 18), (21, 24, 3, 3), {"algorithm": "winograd_f4"}),
    "F(2,3)": ((2, 16, 7, 9), (16, 16, 3, 3), {"algorithm": "winograd_f2"}),
    "few tiles": ((1, 160, 7, 7), (128, 160, 3, 3), {"algorithm": "winograd_f4"}),
    "strided groups": ((1, 32, 17, 14), (64, 16, 3, 3), {"stride": 2, "groups": 2}),
    "dilated 5×5": ((1, 16, 19, 16), (16, 16, 5, 5), {"dilation": 2}),
    "1-D": ((2, 16, 61), (16, 16, 7), {}),
    "3-D": ((1, 16, 4, 9, 10), (16, 16, 3, 3, 3), {}),
    "first layer": ((1, 3, 61, 56), (32, 3, 7, 7), {"stride": 2, "algorithm": "auto"}),
}


def one_count_of_a_channel(w):
    w[3] = 0
    w[3, 1] = 1
    return w


FILTERS = {
    "ordinary": lambda w: w,
    "positive": np.exp,
    "counts": np.ones_like,
    "one count of a channel": one_count_of_a_channel,
    "differences of channels": lambda w: w - w.mean(1, keepdims=True),
}
FAULTS = [0.0, np.nan, np.inf, -np.inf, 30.0, -300.0, -9999.0, -1e9, -3.4e38]


def by_model(x, weight, *, stride=1, dilation=1, groups=1, **_):
    """The weight is an input, so nothing can be known about it beforehand."""
    rank = x.ndim - 2
    geometry = f"pads={[1] * 2 * rank}, strides={[stride] * rank}, dilations={[dilation] * rank}"
    signature = f"(float{list(x.shape)} x, float{list(weight.shape)} w, float[n] b) => (float[] y)"
    return weldnn.load(parse(signature, f"y = Conv<{geometry}, group={groups}>(x, w, b)"))


def exactly(x, weight, *, stride=1, dilation=1, groups=1, **_):
    window = make_window(x.shape[2:], weight.shape[2:], stride, 1, dilation)
    with np.errstate(all="ignore"):
        return conv(x, weight, None, window, groups)


def largest_in_windows(x, shape, *, stride=1, dilation=1, **_):
    """Over all channels, with NaN as infinity."""
    sizes = np.nan_to_num(abs(x), nan=np.inf, posinf=np.inf).max(1, keepdims=True).astype(float)
    padded = np.pad(sizes, [(0, 0)] * 2 + [(1, 1)] * (x.ndim - 2))
    reach = [(taps - 1) * dilation + 1 for taps in shape[2:]]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, range(2, x.ndim))
    steps = [slice(None, None, step) for step in (stride, dilation) for _ in reach]
    return windows[:, :, *steps].max(tuple(range(x.ndim, windows.ndim)))


@pytest.mark.parametrize("name", LAYERS)
def test_a_result_depends_on_its_window_alone(name, target):
    x_shape, weight_shape, options = LAYERS[name]
    options = {"algorithm": "winograd", **options}
    if name == "first layer":
        run = by_model(np.empty(x_shape), np.empty(weight_shape), **options)
        explained = run.explain(*(np.ones(s) for s in (x_shape, weight_shape, weight_shape[:1])))
    else:
        explained = weldnn.Conv(np.ones(weight_shape), padding=1, **options).explain(
            np.ones(x_shape)
        )

        def run(x, weight, bias):
            return weldnn.conv(x, weight, bias, padding=1, **options)

    assert "Winograd F" in explained

    @settings(max_examples=40)
    @given(
        filters=st.sampled_from([*FILTERS]),
        fault=st.sampled_from(FAULTS),
        share=st.sampled_from([0.01, 0.1, 0.95]),
        channels=st.sampled_from([np.s_[:], np.s_[1:2]]),
        scale=st.sampled_from([1.0, 1e-20, 1e24]),
        seed=st.integers(0, 99),
    )
    def check(filters, fault, share, channels, scale, seed):
        rng = np.random.default_rng(seed)
        weight = FILTERS[filters](signed(rng, *weight_shape)) / np.float32(2**14)
        bias = signed(rng, len(weight)) * np.float32(scale / 2**14)
        x = (1 + rng.random(x_shape, np.float32)) * np.float32(scale)
        x[:, channels, rng.random(x_shape[2:]) < share] = np.clip(fault * scale, -3.4e38, None)
        y, sums = run(x, weight, bias), exactly(x, weight, **options)

        by_channel = (-1, *(1,) * (x.ndim - 2))
        bias, norms = bias.reshape(by_channel), abs(weight).sum(tuple(range(1, x.ndim)))
        largest = np.broadcast_to(largest_in_windows(x, weight_shape, **options), y.shape)
        is_empty = exactly(x != 0, weight != 0, **options) == 0
        assert (y == bias)[is_empty & np.isfinite(largest)].all()
        assert np.isfinite(y[np.isfinite(largest)]).all()
        assert not np.isfinite(y[np.isnan(sums)]).any()
        with np.errstate(invalid="ignore"):
            error = abs(y - bias.astype(float) - sums)
            allowed = BOUND * largest * norms.reshape(by_channel) + 2**-23 * abs(bias)
        assert (error <= allowed)[np.isfinite(sums) & np.isfinite(largest)].all()

    check()


@pytest.fixture
def direct_rows(monkeypatch):
    """Counts the rows that plans made from now on compute directly, if they run on one thread."""
    count, uncounted = np.zeros(1, np.int64), forward.direct_row

    def counted(*arguments):
        row = uncounted(*arguments)
        return row._replace(step=fuse([[row.step, add_one(constant(count))]]))

    monkeypatch.setattr(forward, "direct_row", counted)
    return count


@kernel
def add_one(k, count):
    count.store(count.scalar() + 1)


def test_only_the_tiles_around_a_fault_are_computed_directly(direct_rows, set_threads, target):
    set_threads(1)
    rng = np.random.default_rng(0)
    x, weight = signed(rng, 1, 64, 53, 54).clip(0), signed(rng, 64, 64, 3, 3)
    model, rows_of_tile = by_model(x, weight), 4 * 64 // target.lanes
    model(x, weight, np.zeros(64))
    by_chance = int(direct_rows[0])
    assert by_chance < 14 * 14 * rows_of_tile / 200
    x[..., 21, 21] = -9999
    model(x, weight, np.zeros(64))
    assert rows_of_tile / 2 <= direct_rows[0] - 2 * by_chance <= rows_of_tile


@pytest.mark.parametrize("fault", [np.nan, np.inf, -9999, -1e9])
def test_a_missing_pixel_spoils_nine_results_in_each_layer(fault):
    rng = np.random.default_rng(0)
    x, weight = signed(rng, 1, 64, 56, 56), signed(rng, 64, 64, 3, 3) / 24
    layer = weldnn.Conv(weight, padding=1)
    assert "Winograd F(4,3)" in layer.explain(x)
    clean = layer(x), layer(layer(x))
    x[..., 20, 27] = fault
    for side, before, after in zip((3, 5), clean, (layer(x), layer(layer(x))), strict=True):
        assert (~(abs(after - before) < 2e-4)).any(1).sum() == side**2


def test_an_infinity_keeps_its_sign():
    x, weight = np.ones((1, 32, 16, 16), np.float32), np.ones((32, 32, 3, 3), np.float32)
    x[0, 5, 6, 6] = -np.inf
    y = weldnn.conv(x, weight, activation="relu", algorithm="winograd_f4")
    assert not y[..., 4:7, 4:7].any()


def test_a_partial_convolution_with_filters_that_are_fed():
    rng = np.random.default_rng(0)
    x, weight = 1 + rng.random((1, 32, 40, 40)), np.exp(signed(rng, 32, 32, 3, 3))
    known = np.broadcast_to(rng.random((40, 40)) < 0.05, x.shape)
    model, zeros = by_model(x, weight), np.zeros(32)
    assert "Winograd F" in model.explain(x, weight, zeros)
    means = model(x * known, weight, zeros) / (model(known * 1.0, weight, zeros) + 1e-8)
    assert ((means == 0) | (means > 0.9999) & (means < 2.0001)).all()


def test_an_outlier_in_a_small_channel_beside_a_large_one():
    rng = np.random.default_rng(0)
    x, weight = signed(rng, 1, 32, 24, 24), signed(rng, 32, 32, 3, 3)
    x[:, 0], weight[:, 0] = x[:, 0] * 1e4, weight[:, 0] / 1e4
    x[0, 1, 10, 10] = -99999
    y = weldnn.conv(x, weight, padding=1, algorithm="winograd_f4")
    expected = exactly(x, weight)
    y[..., 9:12, 9:12] = expected[..., 9:12, 9:12] = 0
    assert_close(y, expected)


def test_fused_neighbours_and_a_residual_in_place():
    rng, g = np.random.default_rng(0), weldnn.GraphBuilder()
    small, large = signed(rng, 1, 33, 12, 12), signed(rng, 1, 31, 24, 24)
    small[0, 32, 3, 3], large[0, :, 17, 18] = np.nan, -1e9
    joined = g.concat([g.resize(g.input("a", small.shape), scale=2), g.input("b", large.shape)])
    weight = signed(rng, 64, 64, 3, 3)
    pooled = g.max_pool(g.conv(joined, weight, padding=1), 2)
    model, expected = g.compile(pooled), g.evaluate(pooled, small, large)
    (step,) = (line for line in model.explain().splitlines() if "Winograd F" in line)
    assert "pool" in step
    y, is_clean = model(small, large), abs(expected).max(1, keepdims=True) < 1e3
    np.testing.assert_array_equal(np.isnan(y), np.isnan(expected))
    assert_close(np.where(is_clean, y, 0), np.where(is_clean, expected, 0))

    x, total = signed(rng, 1, 24, 24, 64), signed(rng, 1, 24, 24, 64)
    x[0, 4:12, 4:12], before = 0, total.copy()
    weldnn.conv(x, weight, padding=1, add=total, out=total, channel_axis=-1, algorithm="winograd")
    np.testing.assert_array_equal(total[0, 5:11, 5:11], before[0, 5:11, 5:11])


def test_bfloat16_keeps_a_huge_input_finite(bfloat16_target):
    rng = np.random.default_rng(0)
    x, weight = signed(rng, 1, 64, 12, 12), signed(rng, 32, 64, 3, 3) / 1000
    x[..., 5, 5:7] = -3e38
    y = weldnn.conv(x, weight, padding=1, algorithm="winograd", precision="bfloat16")
    assert_close(y, exactly(x, weight), 2e-2)


GRADIENTS = {
    "2-D": ((2, 20, 13, 18), (24, 20, 3, 3), {}),
    "strided": ((1, 16, 21, 22), (16, 16, 5, 5), {"stride": 2}),
    "1-D": ((2, 16, 61), (16, 16, 3), {"dilation": 2}),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_depend_on_their_own_terms_alone(name, target, monkeypatch, capsys):
    x_shape, weight_shape, options = GRADIENTS[name]
    monkeypatch.setenv("WELDNN_VERBOSE", "1")
    weldnn.primitive_cache.clear()

    @settings(max_examples=30)
    @given(
        fault=st.sampled_from(FAULTS),
        place=st.sampled_from([0, 5, -1]),
        channels=st.sampled_from([np.s_[:], np.s_[1:2]]),
        in_x=st.booleans(),
    )
    def check(fault, place, channels, in_x):
        rng = np.random.default_rng(0)
        x, weight = signed(rng, *x_shape), np.exp(signed(rng, *weight_shape)) / 2**14
        dy = signed(rng, *exactly(x, weight, **options).shape)
        pixel = (0, channels, *(place,) * (x.ndim - 2))
        if in_x:  # as a loss does that leaves out the results which a missing pixel spoils
            x[pixel] = np.nan
            dy[np.isnan(exactly(x, weight, **options))] = 0
        (x if in_x else dy)[pixel] = fault
        dy /= 16
        actual, expected = (
            weldnn.conv_backward(dy, x, weight, padding=1, algorithm=algorithm, **options)
            for algorithm in ("winograd", "direct")
        )
        terms = np.ceil(abs(dy)), np.ceil(abs(x))
        sizes = weldnn.conv_backward(*terms, weight, padding=1, algorithm="direct", **options)
        for got, right, size in zip(actual[:2], expected, sizes, strict=False):
            is_finite = np.isfinite(right)
            assert np.isfinite(got[is_finite]).all()
            assert (got[size == 0] == 0).all()
            with np.errstate(invalid="ignore"):
                assert (abs(got - right) <= BOUND * size)[is_finite].all()

    check()
    lines = capsys.readouterr().err.splitlines()
    assert any("Winograd F" in line and "weight gradient" in line for line in lines)
    assert any("transposed Winograd" in line for line in lines)


def test_a_weight_gradient_is_zero_where_inputs_and_gradients_never_meet():
    rng = np.random.default_rng(0)
    x, dy = signed(rng, 2, 32, 16, 16), signed(rng, 2, 32, 16, 16)
    x[..., 6:], dy[..., :6] = 0, 0
    weight = np.ones((32, 32, 3, 3))
    dweight = weldnn.conv_backward(dy, x, weight, padding=1, algorithm="winograd_f4").dweight
    assert dweight[..., 0].all()
    assert not dweight[..., 1:].any()


def test_sparse_gradients_keep_their_exact_zeros(target):
    rng = np.random.default_rng(0)
    x, dy = (signed(rng, 2, 40, 16, 16) * (rng.random((2, 40, 16, 16)) < 0.02) for _ in range(2))
    actual, expected = (
        weldnn.conv_backward(dy, x, np.ones((40, 40, 3, 3)), padding=1, algorithm=algorithm).dweight
        for algorithm in ("winograd_f4", "direct")
    )
    assert not actual[expected == 0].any()
    assert_close(actual, expected)


def test_faults_give_the_same_bits_at_any_thread_count(set_threads):
    rng = np.random.default_rng(0)
    x, weight = signed(rng, 1, 96, 14, 14), signed(rng, 160, 96, 3, 3)
    x[..., 3, 4], x[:, 7, 13, 13], x[..., 8:12, 2:7] = -1e9, np.nan, 0
    dy, results = signed(rng, 1, 160, 14, 14), []
    dy[..., 2:5, 3:6] = 0
    for threads in 1, 2, 3, 16:
        set_threads(threads)
        y = weldnn.conv(x, weight, padding=1, algorithm="winograd_f4")
        results.append([y, *weldnn.conv_backward(dy, x, weight, padding=1, algorithm="winograd")])
        np.testing.assert_equal(results[-1], results[0])


@pytest.mark.parametrize(("planes", "taps", "stride"), [(16, 3, 1), (9, 2, 1), (12, 3, 2)])
def test_the_planes_of_a_volume_share_their_transforms(target, planes, taps, stride):
    rng, options = np.random.default_rng(planes), {"stride": (stride, 1, 1), "padding": 1}
    x, weight = signed(rng, 2, 10, planes, 30, 41), signed(rng, 12, 10, taps, 3, 3)
    x[1, 3, 5, 7, 9] = np.nan
    window = make_window(x.shape[2:], weight.shape[2:], **options)
    add = signed(rng, 2, 12, *window.output)
    layer = weldnn.Conv(weight, algorithm="winograd_f4", **options)
    assert "planes at once" in layer.explain(x)
    actual, expected = layer(x, add=add), conv(x, weight, None, window, 1, add)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert_close(np.nan_to_num(actual), np.nan_to_num(expected))
