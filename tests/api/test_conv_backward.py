"""`conv_backward`, `Conv.backward` and `conv_transpose`, as a user calls them."""

import itertools
import pickle

import numpy as np
import pytest
from support import assert_close, signed, small_integers

import weldnn
from weldnn.core.activation import ACTIVATION_NAMES
from weldnn.reference.elementwise import activate

NAMES = ("dx", "dweight", "dbias")
tiled_channels = pytest.mark.parametrize("channels", [3, 8, 17, 24])


@tiled_channels
def test_each_gradient_is_right_without_the_others(channels):
    x, dy = np.ones((1, channels, 3, 3)), np.ones((1, channels, 2, 2))
    weight = np.ones((channels, channels, 2, 2))
    expected = {"dx": channels * np.outer([1, 2, 1], [1, 2, 1]), "dweight": 4, "dbias": 4}
    shapes = {"dx": x.shape, "dweight": weight.shape, "dbias": (channels,)}
    for only in (names for count in (1, 2, 3) for names in itertools.combinations(NAMES, count)):
        function = weldnn.conv_backward(dy, x, weight, only=only)
        for gradients in (function, weldnn.Conv(weight).backward(dy, x, only=only)):
            for name, actual in zip(NAMES, gradients, strict=True):
                if name in only:
                    np.testing.assert_array_equal(
                        actual, np.broadcast_to(expected[name], shapes[name])
                    )
                else:
                    assert actual is None


@tiled_channels
def test_strided_depthwise_counts_the_last_row(target, channels):
    x, dy = np.ones((1, channels, 6, 6)), np.ones((1, channels, 3, 3))
    weight = np.ones((channels, 1, 3, 3))
    dx, dweight, _ = weldnn.conv_backward(dy, x, weight, stride=2, padding=1, groups=channels)
    assert (dweight == [[4, 6, 6], [6, 9, 9], [6, 9, 9]]).all()
    assert (dx == np.outer(*[[1, 2, 1, 2, 1, 1]] * 2)).all()


@tiled_channels
@pytest.mark.parametrize(("first", "total"), [(0, 20), (1, 40)])
def test_a_weight_that_is_a_view(channels, first, total):
    grid = np.tile(np.arange(16, dtype=np.float32).reshape(4, 4), (channels, channels, 1, 1))
    weight, ones = grid[..., first::2, first::2], np.ones((1, channels, 1, 1))
    dx = weldnn.conv_backward(ones, np.ones((1, channels, 2, 2)), weight, only="dx").dx
    for result in (dx, weldnn.conv_transpose(ones, weight)):
        assert (result == channels * weight[0, 0]).all()
        assert result[0, 0].sum() == channels * total


@pytest.mark.parametrize("inputs", [3, 24])
def test_strides_and_types_do_not_change_the_gradients(inputs):
    rng = np.random.default_rng(0)
    x, weight = small_integers(rng, 2, inputs, 9, 16), small_integers(rng, 17, inputs, 3, 3)
    x, dy = x[::-1, :, ::-1, ::2], np.broadcast_to(small_integers(rng, 17, 1, 1), (2, 17, 5, 4))
    clean = weldnn.conv_backward(dy.copy(), x.copy(), weight, stride=2, padding=1)
    given = weldnn.conv_backward(dy, x, np.asfortranarray(weight, np.int64), stride=2, padding=1)
    for actual, expected in zip(given, clean, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("x_shape", [(0, 8, 5), (2, 8, 0)])
def test_an_empty_input_gives_zeros(x_shape):
    dy = np.ones((x_shape[0], 4, x_shape[2] + 2))
    dx, dweight, dbias = weldnn.conv_backward(dy, np.ones(x_shape), np.ones((4, 8, 3)), padding=2)
    assert dx.shape == x_shape
    np.testing.assert_array_equal(dweight, np.zeros((4, 8, 3)))
    np.testing.assert_array_equal(dbias, dy.sum(axis=(0, 2)))


@pytest.mark.parametrize(("inputs", "groups"), [(3, 1), (24, 1), (24, 24)])
def test_a_nan_reaches_its_own_gradients_only(inputs, groups):
    x, dy = np.ones((2, inputs, 5, 5)), np.ones((2, 24, 3, 3))
    dy[1, 7, 1, 1] = np.nan
    weight = np.ones((24, inputs // groups, 3, 3))
    dx, dweight, dbias = weldnn.conv_backward(dy, x, weight, groups=groups, algorithm="direct")
    assert np.isnan(dx[1, 7 % inputs, 1:4, 1:4]).all()
    assert not np.isnan(dx[0]).any()
    for gradient in (dweight, dbias):
        assert np.isnan(gradient[7]).all()
        assert not np.isnan(np.delete(gradient, 7, axis=0)).any()


@pytest.mark.parametrize("name", [None, *ACTIVATION_NAMES])
def test_a_layer_goes_back_through_its_activation(name):
    """Against central differences of the float64 definition."""
    rng, options = np.random.default_rng(1), {"stride": 2, "padding": 1, "channel_axis": -1}
    x, weight, bias = signed(rng, 2, 7, 6, 8), signed(rng, 17, 8, 3, 3) / 3, signed(rng, 17)
    dy, add = signed(rng, 2, 2, 4, 3, 17)
    layer = weldnn.Conv(weight, bias, activation=name, **options)
    sums = weldnn.conv(x, weight, bias, add=add, **options).astype(np.float64)
    above, below = (activate(sums + h, name and weldnn.Activation(name)) for h in (1e-7, -1e-7))
    dsums = dy * (above - below) / 2e-7
    gradients = layer.backward(dy, x, add)
    expected = weldnn.conv_backward(dsums, x, weight, **options)
    for actual, wanted in zip((*gradients, gradients.dadd), (*expected, dsums), strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("options", [{}, {"stride": (2, 3), "padding": 1, "output_padding": 1}])
def test_transposed_convolution_agrees_with_pytorch(options):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    arrays = signed(rng, 2, 6, 5, 4), signed(rng, 6, 4, 3, 4), signed(rng, 8)
    options = {**options, "groups": 2, "dilation": (2, 1)}
    expected = torch.nn.functional.conv_transpose2d(*map(torch.tensor, arrays), **options)
    assert_close(weldnn.conv_transpose(*arrays, **options), expected.numpy())


@pytest.mark.parametrize("kernel", [1, 2, 3, 4])
def test_transposed_same_padding_multiplies_the_size(kernel):
    y = weldnn.conv_transpose(np.ones((1, 2, 5)), np.ones((2, 3, kernel)), stride=3, padding="same")
    assert y.shape == (1, 3, 15)


def test_a_layer_follows_changes_of_layout_and_survives_pickling():
    rng = np.random.default_rng(0)
    x, weight, bias = (small_integers(rng, *s) for s in [(2, 8, 6, 6), (8, 8, 3, 3), (8,)])
    layer = weldnn.Conv(weight, bias)
    for image in (x, x + 1, x.swapaxes(2, 3), x[:1], x.astype(np.int32), x):
        np.testing.assert_array_equal(layer(image), weldnn.conv(image, weight, bias))
    assert not np.shares_memory(layer(x), layer(x))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(layer))(x), layer(x))


X, WEIGHT, DY = np.ones((1, 2, 5, 5)), np.ones((4, 2, 3, 3)), np.ones((1, 4, 3, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: weldnn.conv_backward(X, X, WEIGHT), r"dy must have shape \(1, 4, 3, 3\), got"),
        (lambda: weldnn.conv_backward(None, X, WEIGHT), "dy must be an array"),
        (lambda: weldnn.conv_backward(DY, DY, WEIGHT), "x must have 2 channels"),
        (lambda: weldnn.conv_backward(DY, X, WEIGHT, only="dw"), "only must be one of dx, dweight"),
        (lambda: weldnn.conv_backward(DY, X, WEIGHT, only=1), "only must be a name"),
        (lambda: weldnn.Conv(WEIGHT).backward(DY, X, only="dadd"), "only must be one of"),
        (lambda: weldnn.conv_transpose(X, WEIGHT), "x must have 4 channels"),
        (lambda: weldnn.conv_transpose(DY, WEIGHT, np.ones(4)), r"bias must have shape \(2,\)"),
        (lambda: weldnn.conv_transpose(DY, WEIGHT, padding=3), "must leave a result"),
        (lambda: weldnn.conv_transpose(DY, WEIGHT, output_padding=-1), "output_padding must be"),
        (lambda: weldnn.conv_transpose(DY, WEIGHT, output_padding=[1]), "output_padding must be"),
        (lambda: weldnn.conv_transpose(DY, WEIGHT, stride=2**30), "past the limit"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(weldnn.WeldnnError, match=message):
        call()
