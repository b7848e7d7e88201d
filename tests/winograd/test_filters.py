"""Filters that Winograd's rounding would spoil restrict it, on every route that knows them."""

import pickle

import numpy as np
import pytest
from support import assert_close, signed

import weldnn
from tests.onnx_models import parse
from weldnn import tf
from weldnn.api import conv_program
from weldnn.core.filters import ONE_SIGN, ZERO_SUM, judge_filters
from weldnn.graph.passes import filters

rng = np.random.default_rng(0)
BLUR = np.outer([1, 2, 1], [1, 2, 1]) / 16


def ordinary(outputs=64, inputs=64, size=3):
    return signed(rng, outputs, inputs, size, size)


def with_filter(taps, where=np.s_[:]):
    """An ordinary weight, but for one filter, which has these taps in some of its channels."""
    weight = ordinary()
    weight[37] = 0
    weight[37, where] = taps
    return weight


def centred(weight, axes):
    return weight - weight.mean(axes, keepdims=True)


def holed_mask(channels):
    mask = np.ones((1, channels, 28, 28), np.float32)
    mask[..., 7:21, 6:21] = 0
    return mask


VERDICTS = {
    "count": (np.ones((64, 64, 3, 3)), ONE_SIGN),
    "negative weights": (-abs(ordinary(8, 3)), ONE_SIGN),
    "a blur of each channel": (np.eye(64)[..., None, None] * BLUR, ONE_SIGN),
    "one count among many": (with_filter(1), ONE_SIGN),
    "one blur of a late channel": (with_filter(BLUR, 50), ONE_SIGN),
    "one copy of a channel": (with_filter(BLUR.max() == BLUR, 50), ONE_SIGN),
    "one wide filter with gaps": (with_filter(ordinary()[0].clip(max=0)), ONE_SIGN),
    "centred filters": (centred(ordinary(), (1, 2, 3)), ZERO_SUM),
    "centred in half precision": (centred(ordinary(), (2, 3)).astype(np.float16), ZERO_SUM),
    "ordinary": (ordinary(), None),
    "one dead filter": (with_filter(0), None),
    "one centred filter": (with_filter(centred(ordinary()[0], (1, 2))), None),
    "one small filter by chance": (with_filter(abs(ordinary()[0, :3]), np.s_[:3]), None),
    "many small filters": (ordinary(4096, 1), None),
    "a count of one tap": (np.ones((64, 64, 1, 1)), None),
    "infinities": (with_filter([np.inf, -np.inf, np.nan])[37:], None),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_verdicts(name):
    weight, verdict = VERDICTS[name]
    weight = weight.astype(np.float32)
    assert judge_filters(weight) == verdict
    assert judge_filters(weight.swapaxes(0, 1), transposed_groups=1) == verdict


def by_function(x, weight, padding):
    return weldnn.conv(x, weight, padding=padding)


def by_layer(x, weight, padding):
    return pickle.loads(pickle.dumps(weldnn.Conv(weight, padding=padding)))(x)


def transposed(weight):
    return weight.swapaxes(0, 1)[..., ::-1, ::-1]


def by_transposed_function(x, weight, padding):
    return weldnn.conv_transpose(x, transposed(weight), padding=2 - padding)


def by_builder(x, weight, padding):
    g = weldnn.GraphBuilder()
    return g.compile(g.conv(g.input("x", x.shape), weight, padding=padding))(x)


def by_transposed_builder(x, weight, padding):
    g = weldnn.GraphBuilder()
    y = g.conv_transpose(g.input("x", x.shape), transposed(weight), padding=2 - padding)
    return g.compile(y)(x)


def by_onnx(x, weight, padding):
    body = f"w = Neg(negated) y = Conv<pads={[padding] * 4}>(x, w)"
    model = parse(f"(float{list(x.shape)} x) => (float[] y)", body, negated=-weight)
    return weldnn.load(model, strict=True)(x)


def by_descriptor(x, weight, padding, layout=None):
    data = weldnn.TensorDescriptor(x.shape, "nhwc")
    descriptor = weldnn.ConvDescriptor("forward_inference", data, weight.shape, padding=padding)
    weight = weldnn.Tensor(weight, layout) if layout else weight
    return np.asarray(weldnn.Primitive(descriptor).execute(x=x, weight=weight)["y"])


def by_descriptor_of_blocks(x, weight, padding):
    return by_descriptor(x, weight, padding, "nChw8c")


def by_tf(x, weight, padding, **options):
    sides, taps = ("VALID", "SAME")[padding], weight.transpose(2, 3, 1, 0).copy()
    return tf.conv2d(x, taps, 1, sides, data_format="NCHW", **options)


def by_tf_with_a_constant(x, weight, padding):
    return by_tf(x, weight, padding, is_filter_const=True)


ROUTES = [by_function, by_layer, by_transposed_function, by_builder, by_transposed_builder, by_onnx]
ROUTES += [by_descriptor, by_descriptor_of_blocks, by_tf, by_tf_with_a_constant]


def exactly(x, weight, padding):
    g = weldnn.GraphBuilder()
    return g.evaluate(g.conv(g.input("x", x.shape), weight, padding=padding), x)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("channels", [64, 67])
def test_a_count_is_zero_in_a_hole(route, channels):
    mask, ones = holed_mask(channels), np.ones((channels, channels, 3, 3), np.float32)
    counts = route(mask, ones, 1)
    assert not counts[..., 8:20, 7:20].any()
    np.testing.assert_array_equal(counts, exactly(mask, ones, 1))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("channels", "axes"), [(64, (1, 2, 3)), (67, (2, 3))])
def test_filters_that_sum_to_zero_remove_a_large_mean(route, channels, axes):
    x, weight = signed(rng, 1, channels, 30, 30) * 2 + 200, ordinary(64, channels)
    weight = centred(weight, axes)
    assert_close(route(x, weight, 0), exactly(x, weight, 0))


def test_a_first_layer_counts_exactly():
    mask, ones = np.tile(holed_mask(3), (2, 2)), np.ones((64, 3, 7, 7), np.float32)
    np.testing.assert_array_equal(by_builder(mask, ones, 3), exactly(mask, ones, 3))


def test_the_reason_is_told_and_a_named_algorithm_is_kept(monkeypatch, capsys):
    mask, ones = holed_mask(64), np.ones((48, 64, 3, 3), np.float32)
    assert "Winograd F(4,3)" in weldnn.Conv(ordinary(48)).explain(mask)
    assert "Winograd F(4,3)" in weldnn.Conv(ones, algorithm="winograd").explain(mask)
    assert "Winograd F(2,3)" in weldnn.Conv(centred(ordinary(48), (2, 3))).explain(mask)
    assert ONE_SIGN.reason in weldnn.Conv(ones).explain(mask)
    monkeypatch.setenv("WELDNN_VERBOSE", "1")
    weldnn.conv(mask, ones)
    assert ONE_SIGN.reason in capsys.readouterr().err.splitlines()[-1]


def test_a_model_judges_its_filters_once(monkeypatch):
    judged = []
    monkeypatch.setattr(filters, "judge_filters", lambda *_: judged.append(_) or ONE_SIGN)
    g = weldnn.GraphBuilder()
    model = g.compile(g.conv(g.input("x", (1, 64, 28, 28), varying=(2,)), ordinary()))
    for height in (28, 20, 12):
        assert ONE_SIGN.reason in model.explain(holed_mask(64)[:, :, :height])
    assert len(judged) == 1


def test_a_constant_of_tf_is_judged_once(monkeypatch):
    judged, ones = [], np.ones((3, 3, 64, 64), np.float32)
    monkeypatch.setattr(conv_program, "judge_filters", lambda *_: judged.append(_) or ONE_SIGN)
    for _ in range(3):
        tf.conv2d(holed_mask(64), ones, 1, "SAME", data_format="NCHW", is_filter_const=True)
    assert len(judged) == 1
