"""The public graph builder."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, signed

import weldnn

rng = np.random.default_rng(0)
X, W, V = signed(rng, 2, 8, 6, 10), signed(rng, 8, 4, 3, 3), signed(rng, 8)
ROW, MATRIX = signed(rng, 10), signed(rng, 5, 10)
w, v, row, matrix = (torch.tensor(array).double() for array in (W, V, ROW, MATRIX))

LAYERS = {
    "conv": (
        lambda g, x: g.conv(x, W, V, stride=(2, 1), padding=2, dilation=2, groups=2),
        lambda x: F.conv2d(x, w, v, (2, 1), 2, 2, 2),
    ),
    "conv_transpose": (
        lambda g, x: g.conv_transpose(x, W, V, stride=2, padding=1, output_padding=1, groups=2),
        lambda x: F.conv_transpose2d(x, w, v, 2, 1, 1, 2),
    ),
    "dense": (lambda g, x: g.dense(x, MATRIX, V[:5]), lambda x: F.linear(x, matrix, v[:5])),
    "matmul": (
        lambda g, x: MATRIX @ g.transpose(x, (0, 1, -1, 2)) @ x,
        lambda x: matrix @ x.mT @ x,
    ),
    "batch_norm": (
        lambda g, x: g.batch_norm(x, V, -V, 2 * V, abs(V), epsilon=0.1),
        lambda x: F.batch_norm(x, 2 * v, abs(v), v, -v, eps=0.1),
    ),
    "group_norm": (lambda g, x: g.group_norm(x, 2, V), lambda x: F.group_norm(x, 2, v)),
    "layer_norm": (lambda g, x: g.layer_norm(x, ROW), lambda x: F.layer_norm(x, [10], row)),
    "activation": (
        lambda g, x: g.activation(x, weldnn.Activation("elu", 2)),
        lambda x: F.elu(x, 2),
    ),
    "operators": (
        lambda g, x: (1 - x) * ROW / (2 + x**2) - ROW * -x + 2**x,
        lambda x: (1 - x) * row / (2 + x**2) - row * -x + 2**x,
    ),
    "prelu": (lambda g, x: g.elementwise("prelu", x, V[:, None, None]), lambda x: F.prelu(x, v)),
    "softmax": (lambda g, x: g.softmax(x, 1, log=True), lambda x: x.log_softmax(1)),
    "max_pool": (
        lambda g, x: g.max_pool(x, 3, stride=2, ceil_mode=True),
        lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
    ),
    "average_pool": (
        lambda g, x: g.average_pool(x, 3, padding=1, count_padding=True),
        lambda x: F.avg_pool2d(x, 3, padding=1),
    ),
    "global_average_pool": (lambda g, x: g.global_average_pool(x), lambda x: x.mean((2, 3))),
    "reduce": (lambda g, x: g.reduce(x, "max", (0, -1)), lambda x: x.amax((0, -1))),
    "nearest": (lambda g, x: g.resize(x, (9, 7)), lambda x: F.interpolate(x, (9, 7))),
    "linear": (
        lambda g, x: g.resize(x, scale=1.75, mode="linear"),
        lambda x: F.interpolate(x, scale_factor=1.75, mode="bilinear"),
    ),
    "cubic": (
        lambda g, x: g.resize(x, scale=(1.75, 0.5), mode="cubic", align_corners=True),
        lambda x: F.interpolate(x, None, (1.75, 0.5), "bicubic", align_corners=True),
    ),
    "pad": (lambda g, x: g.pad(x, [(1, 2), 3], fill=5), lambda x: F.pad(x, (3, 3, 1, 2), value=5)),
    "reflect": (lambda g, x: g.pad(x, 2, mode="reflect"), lambda x: F.pad(x, (2,) * 4, "reflect")),
    "concat": (lambda g, x: g.concat([x, x[:, 1::3]]), lambda x: torch.cat([x, x[:, 1::3]], 1)),
    "reshape": (lambda g, x: g.reshape(x, (-1, 12)), lambda x: x.reshape(-1, 12)),
    "flatten": (lambda g, x: g.flatten(x), lambda x: x.flatten(1)),
    "pixel_shuffle": (lambda g, x: g.pixel_shuffle(x, 2), lambda x: F.pixel_shuffle(x, 2)),
    "pixel_unshuffle": (lambda g, x: g.pixel_unshuffle(x, 2), lambda x: F.pixel_unshuffle(x, 2)),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_layers_agree_with_pytorch_at_any_batch(layer):
    build, by_torch = LAYERS[layer]
    g = weldnn.GraphBuilder()
    y = build(g, g.input("x", X.shape, varying=0))
    model = g.compile(y)
    assert y.shape == model(X).shape
    for x in (X, X[:1]):
        expected = by_torch(torch.tensor(x).double()).numpy()
        assert_close(model(x), expected)
        assert_close(g.evaluate(y, x), expected, 1e-7)


def test_a_model_has_names_and_owns_its_weights():
    g, weight, stride = weldnn.GraphBuilder(), W.copy(), [1, 1]
    x = g.input("image", (1, 4, 8, 8), varying=(2, 3))
    features = g.activation(g.conv(x, weight, stride=stride, name="stem"), "relu")
    weight[:], stride[0] = 0, 2
    model = pickle.loads(pickle.dumps(g.compile({"image": x, "features": features})))
    image = X[:1, :4]
    features, copy = model.run(["features", "image"], {"image": image})
    assert_close(features, weldnn.conv(image, W, activation="relu"))
    assert_close(copy, image, 0)
    assert not np.shares_memory(copy, image)
    assert model.get_inputs()[0].shape == [1, 4, None, None]
    assert any("stem" in line and "relu" in line for line in model.explain().splitlines())
    with pytest.raises(weldnn.ArgumentError, match="input 'image' must have shape"):
        model(X[:, :4])


def test_a_reshape_that_only_the_example_does_not_need():
    g = weldnn.GraphBuilder()
    x = g.input("x", (2, 3), varying=1)
    flat, same = g.compile([g.reshape(x, (-1, 3)), x + 0])(np.ones((2, 6)))
    assert (flat.shape, same.shape) == ((4, 3), (2, 6))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.input("x", (1,)), "name must be new"),
        (lambda g, x: g.input("y", (1, None)), "shape must be a whole number"),
        (lambda g, x: g.input("y", (2**20, 2**20)), "past the limit"),
        (lambda g, x: g.input("y", (1,), varying=1), "varying must be from -1 to 0"),
        (lambda g, x: g.conv(x, W), "x must have 4 channels"),
        (lambda g, x: g.conv(x, V), "weight must have 4 axes"),
        (lambda g, x: g.conv(x, W, ROW, groups=2), "bias must have shape"),
        (lambda g, x: g.conv(x, "weights"), "weight must be an array"),
        (lambda g, x: g.conv(x, None), "weight must be an array"),
        (lambda g, x: g.conv(g.flatten(x), W), "x must be .batch, channels"),
        (lambda g, x: g.dense(x, W), "weight must be .out, in."),
        (lambda g, x: x @ MATRIX, "as many rows"),
        (lambda g, x: g.batch_norm(x, V, V, V, ROW), "variance must have shape"),
        (lambda g, x: g.batch_norm(x, V, V, V, V, epsilon=-1), "epsilon must be"),
        (lambda g, x: g.group_norm(x, 3), "multiple of 3 channels"),
        (lambda g, x: g.layer_norm(x, V), "scale must broadcast"),
        (lambda g, x: x + V, "must broadcast together"),
        (lambda g, x: g.elementwise("add", x), "must number 2"),
        (lambda g, x: g.elementwise("cbrt", x), "function must be one of"),
        (lambda g, x: g.activation(x, None), "activation must be"),
        (lambda g, x: g.softmax(x, 4), "axis must be from -4 to 3"),
        (lambda g, x: g.max_pool(x, 7), "must fit the padded input"),
        (lambda g, x: g.resize(x), "either size or scale"),
        (lambda g, x: g.resize(x, scale=np.nan), "scale must be finite"),
        (lambda g, x: g.pad(x, -1), "padding must be from 0"),
        (lambda g, x: g.concat([x, x[:1]]), "must differ only along axis 1"),
        (lambda g, x: g.reshape(x, (-1, 7)), "cannot take the shape"),
        (lambda g, x: g.transpose(x, (0, 0, 1, 2)), "axes must be an order"),
        (lambda g, x: x[0], "must be slices"),
        (lambda g, x: g.pixel_shuffle(x, 3), "multiple of 9 channels"),
        (lambda g, x: weldnn.GraphBuilder().softmax(x), "x must come from this builder"),
        (lambda g, x: g.compile([]), "outputs must be one or more"),
        (lambda g, x: g.compile(x, disable="everything"), "disable takes names"),
    ],
)
def test_bad_arguments_are_refused_at_once_and_lose_nothing(build, message):
    g = weldnn.GraphBuilder()
    x = g.input("x", X.shape)
    with pytest.raises((weldnn.ArgumentError, weldnn.ArgumentTypeError), match=message):
        build(g, x)
    assert_close(g.compile(-x)(X), -X, 0)


@pytest.mark.parametrize("shape", [(0, 2, 3, 3), (1, 0, 3, 3), (2, 3, 0, 3), (1, 1, 1)])
def test_empty_and_tiny_tensors(shape):
    g, image = weldnn.GraphBuilder(), np.ones(shape)
    x = g.input("x", shape)
    outputs = [g.softmax(x), g.group_norm(x, 1), g.pad(-x, 1), g.global_average_pool(x)]
    for actual, expected in zip(g.compile(outputs)(image), g.evaluate(outputs, image), strict=True):
        np.testing.assert_allclose(actual, expected)
        assert actual.shape == expected.shape
