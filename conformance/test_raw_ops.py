"""`weldnn.tf` against `tf.raw_ops`. docs/tensorflow.md lists the deliberate differences."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import weldnn.tf as ours
from weldnn import ArgumentError

raw = tf.raw_ops
FORMATS = ["NHWC", "NCHW", "NDHWC", "NCDHW"]
SIZES = {"N": 3, "D": 2, "H": 5, "W": 7, "C": 19}


@pytest.fixture
def signed():
    rng = np.random.default_rng(0)
    return lambda *shape: tf.constant(rng.standard_normal(shape, np.float32))


@pytest.fixture(autouse=True, params=["tensors", "arrays"])
def _route(request, monkeypatch):
    """Each test runs on weldnn's operator, and on its NumPy functions, which can read tensors."""
    for module in ("conv", "norm") * (request.param == "arrays"):
        monkeypatch.setattr(f"weldnn.tf.{module}.has_tensors", lambda _: False)


def assert_same(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    assert_allclose(found, expected, rtol=0, atol=1e-5 * largest, strict=True)


def norm_inputs(signed, shape, channels):
    vectors = {name: signed(channels) for name in ("scale", "offset", "mean")}
    return {"x": signed(*shape) * 2 + 1, **vectors, "variance": tf.abs(signed(channels)) + 0.1}


def in_format(nhwc, data_format):
    return tf.transpose(nhwc, ["NHWC".index(axis) for axis in data_format])


def ordered(nhwc, data_format):
    return [nhwc["NHWC".index(axis)] for axis in data_format]


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("factor", [1.0, 0.25, 2.0])
def test_batch_norm(signed, data_format, is_training, factor):
    inputs = norm_inputs(signed, [SIZES[axis] for axis in data_format], SIZES["C"])
    options = {"data_format": data_format, "is_training": is_training}
    expected = raw.FusedBatchNormV3(**inputs, **options, exponential_avg_factor=factor)
    found = ours.fused_batch_norm(**inputs, **options, exponential_avg_factor=factor)
    for name in found._fields[: 5 if is_training else 3]:  # the others are uninitialized
        assert_same(getattr(found, name), getattr(expected, name))


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("is_training", [True, False])
def test_batch_norm_gradient(signed, data_format, is_training):
    inputs = norm_inputs(signed, [SIZES[axis] for axis in data_format], SIZES["C"])
    options = {"data_format": data_format, "is_training": is_training}
    x, scale, dy = inputs["x"], inputs["scale"], signed(*inputs["x"].shape)
    with tf.GradientTape() as tape:  # it calls FusedBatchNormGradV3 in a format that works
        tape.watch(inputs)
        y = raw.FusedBatchNormV3(**inputs, **options).y
    expected = tape.gradient(y, [x, scale, inputs["offset"]], dy)
    saved = ours.fused_batch_norm(**inputs, **options)[3:]
    found = ours.fused_batch_norm_grad(dy, x, scale, *saved, **options)
    for gradient, wanted in zip(found[:3], expected, strict=True):
        assert_same(gradient, wanted)


@pytest.mark.parametrize("shape", [(3, 5, 7, 4), (1, 1, 1, 4), (0, 5, 7, 4)])
@pytest.mark.parametrize("is_training", [True, False])
def test_batch_norm_edges_and_the_raw_gradient(signed, shape, is_training):
    inputs = norm_inputs(signed, shape, 4) | {"is_training": is_training}
    expected, found = raw.FusedBatchNorm(**inputs), ours.fused_batch_norm(**inputs)
    for i in range(3):
        assert_same(found[i], expected[i])
    arguments = {name: inputs[name] for name in ("x", "scale", "is_training")}
    arguments |= {"reserve_space_1": inputs["mean"], "reserve_space_2": inputs["variance"]}
    arguments["y_backprop"] = signed(*shape)
    expected, found = raw.FusedBatchNormGrad(**arguments), ours.fused_batch_norm_grad(**arguments)
    assert found._fields == expected._fields
    for gradient, wanted in zip(found, expected, strict=True):
        assert_same(gradient, wanted)


def test_nan_spoils_one_channel(signed):
    inputs = norm_inputs(signed, (2, 3, 3, 4), 4)
    inputs["x"] = tf.tensor_scatter_nd_update(inputs["x"], [[1, 1, 1, 2]], [np.nan])
    for pair in zip(ours.fused_batch_norm(**inputs), raw.FusedBatchNorm(**inputs), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("data_format", FORMATS[:2])
@pytest.mark.parametrize("padding", ["SAME", "VALID", "EXPLICIT"])
@pytest.mark.parametrize("groups", [1, 2])
def test_conv2d(signed, data_format, padding, groups):
    x = signed(2, 11, 12, 6)
    pads = [[0, 0], [4, 1], [0, 2], [0, 0]] if padding == "EXPLICIT" else None
    for kernel, stride, dilation in itertools.product([(1, 1), (3, 2)], [(1, 1), (2, 3)], [1, 2]):
        weights = signed(*kernel, 6 // groups, 10)

        def options(data_format, stride=stride, dilation=dilation):
            return {
                "strides": ordered([1, *stride, 1], data_format),
                "dilations": ordered([1, dilation, dilation, 1], data_format),
                "explicit_paddings": np.ravel(ordered(pads, data_format)).tolist() if pads else [],
                "padding": padding,
                "data_format": data_format,
            }

        expected = raw.Conv2D(input=x, filter=weights, **options("NHWC"))
        found = ours.conv2d(input=in_format(x, data_format), filter=weights, **options(data_format))
        assert_same(found, in_format(expected, data_format))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_output_sizes_and_refusals(signed, padding):
    for batch, height, stride, outputs in itertools.product([0, 1], range(6), [1, 2, 3], [0, 2]):
        arguments = {"input": signed(batch, height, 5, 2), "filter": signed(5, 1, 2, outputs)}
        arguments |= {"strides": [1, stride, 1, 1], "padding": padding}
        try:
            expected = raw.Conv2D(**arguments)
        except tf.errors.InvalidArgumentError:
            with pytest.raises(ArgumentError):
                ours.conv2d(**arguments)
        else:
            assert_same(ours.conv2d(**arguments), expected)


@pytest.mark.parametrize("data_format", FORMATS[:2])
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("activation", [None, "Relu", "Relu6", "Elu", "LeakyRelu"])
def test_fusions(signed, data_format, size, adds, activation):
    x, weights, bias = signed(2, 6, 7, 5), signed(size, size, 5, 9) * 2 / size, signed(9)
    paddings, strides = [[0, 0], [2, 1], [0, 3], [0, 0]], [1, 1, 1, 1]
    padded = raw.Pad(input=x, paddings=paddings)
    plain = raw.Conv2D(input=padded, filter=weights, strides=strides, padding="VALID")
    addend, y = signed(*plain.shape), raw.BiasAdd(value=plain, bias=bias)
    y = raw.AddV2(x=y, y=addend) if adds else y
    y = getattr(raw, activation)(features=y) if activation else y

    ops = ["BiasAdd", *["Add"] * adds, *filter(None, [activation])]
    x, padded, plain, addend, y = (in_format(t, data_format) for t in (x, padded, plain, addend, y))
    args, paddings = [bias, *[addend] * adds], tf.constant(ordered(paddings, data_format))
    options = {"data_format": data_format, "is_filter_const": adds}
    assert_same(ours.pad_with_conv2d(x, weights, paddings, strides, **options), plain)
    assert_same(ours.fused_conv2d(padded, weights, args, strides, "VALID", ops, **options), y)
    assert_same(ours.pad_with_fused_conv2d(x, weights, args, paddings, strides, ops, **options), y)


def test_variables_are_read_as_they_are_now(signed):
    x, weights = signed(1, 4, 4, 2), tf.Variable(signed(3, 3, 2, 2))
    for _ in range(2):
        assert_same(ours.conv2d(x, weights, 1, "SAME"), tf.nn.conv2d(x, weights, 1, "SAME"))
        weights.assign(weights * 2)


def test_tensorflow_is_never_imported():
    check = "import sys, weldnn.tf; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


class TestDeliberateDifferences:
    @pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
    def test_an_arrays_results_are_float32(self, signed, dtype):
        inputs = norm_inputs(signed, (2, 3, 3, 4), 4)
        narrow = tf.cast(inputs.pop("x"), dtype)
        assert raw.FusedBatchNormV3(x=narrow, **inputs).y.dtype == dtype
        expected = raw.FusedBatchNormV3(x=tf.cast(narrow, tf.float32), **inputs).y
        y = ours.fused_batch_norm(narrow, **inputs).y
        assert y.dtype == (dtype if tf.is_tensor(y) else np.float32)
        arrays = {name: vector.numpy() for name, vector in inputs.items()}
        assert_same(ours.fused_batch_norm(narrow.numpy(), **arrays).y, expected)

    def test_a_large_mean_costs_no_accuracy(self, signed):
        x = signed(8, 16, 16, 4).numpy() + np.float32(1e4)
        exact = x.astype(np.float64)
        exact = (exact - exact.mean((0, 1, 2))) / np.sqrt(exact.var((0, 1, 2)) + 1e-4)
        inputs = {"x": x, "scale": tf.ones(4), "offset": tf.zeros(4), "mean": [], "variance": []}
        y = ours.fused_batch_norm(**inputs).y
        bound = np.spacing(np.float32(1e4)) if tf.is_tensor(y) else 1e-6
        assert np.abs(np.array(y) - exact).max() < bound
        assert np.abs(raw.FusedBatchNorm(**inputs).y - exact).max() > 1e-4

    def test_a_huge_value_still_normalizes(self):
        x = np.reshape(np.float32([1e30, 0, 0, 0]), (4, 1, 1, 1))
        inputs = {"x": x, "scale": [1.0], "offset": [0.0], "mean": [], "variance": []}
        assert_array_equal(raw.FusedBatchNorm(**inputs).y, 0)
        assert_allclose(np.ravel(ours.fused_batch_norm(**inputs).y) * 3**0.5, [3, -1, -1, -1], 1e-6)

    def test_inference_fills_the_reserve_spaces(self, signed):
        inputs = norm_inputs(signed, (2, 3, 3, 4), 4)
        saved = ours.fused_batch_norm(**inputs, is_training=False)[3:]
        assert_array_equal(saved, [inputs["mean"], inputs["variance"]])

    @pytest.mark.parametrize(
        ("shape", "options"), [((2, 3, 3, 4), {"epsilon": -1e-3}), ((2, 2, 3, 3, 4), {})]
    )
    def test_more_is_refused(self, signed, shape, options):
        inputs = norm_inputs(signed, shape, 4) | options
        assert raw.FusedBatchNormV3(**inputs).y.shape == shape
        with pytest.raises(ArgumentError):
            ours.fused_batch_norm(**inputs)
