"""A known call skips its checks, and no other call is taken for it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import weldnn
from weldnn import ArgumentError, ArgumentTypeError, tf
from weldnn.api import calls

rng = np.random.default_rng(0)
X, WEIGHT, VECTOR = (
    rng.integers(1, 5, shape).astype(np.float32) for shape in [(2, 3, 3, 3), (3, 3, 1, 1), (3,)]
)
CALLS = {
    "conv": lambda x: weldnn.conv(x, WEIGHT, VECTOR, stride=[1, 2], padding=np.int64(1)),
    "conv with out": lambda x: weldnn.conv(x, WEIGHT, out=np.empty_like(X)),
    "conv_transpose": lambda x: weldnn.conv_transpose(x, WEIGHT),
    "conv_backward": lambda x: weldnn.conv_backward(x, x, WEIGHT, only=["dweight"]).dweight,
    "Conv": lambda x: weldnn.Conv(WEIGHT, VECTOR)(x, add=x),
    "batch_norm": lambda x: weldnn.batch_norm(x, activation=weldnn.Activation("relu")).mean,
    "batch_norm of a Tensor": lambda x: weldnn.batch_norm(weldnn.Tensor(x, "nChw8c")).mean,
    "batch_norm_backward": lambda x: weldnn.batch_norm_backward(x, x, None, VECTOR, VECTOR).dscale,
    "BatchNorm": lambda x: weldnn.BatchNorm(3)(x, training=False),
    "tf.conv2d": lambda x: tf.conv2d(x, WEIGHT.T, [1, 1, 1, 1], b"SAME"),
    "tf.fused_batch_norm": lambda x: tf.fused_batch_norm(x, VECTOR, VECTOR).batch_mean,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_known_call_is_not_planned_again(name, monkeypatch):
    expected = CALLS[name](X + 1)
    weldnn.primitive_cache.clear()
    first = CALLS[name](X)
    monkeypatch.delattr(calls.Call, "__init__")
    assert_array_equal(CALLS[name](X + 1), expected)
    assert not np.array_equal(first, expected)


@pytest.mark.parametrize("name", ["stride", "dilation", "groups", "channel_axis"])
def test_an_equal_argument_of_another_type_is_checked(name):
    weldnn.conv(X, WEIGHT, **{name: 1})
    with pytest.raises(ArgumentTypeError, match=name):
        weldnn.conv(X, WEIGHT, **{name: 1.0})


def test_a_list_counts_as_it_is_now():
    stride = [1, 1]
    assert weldnn.conv(X, WEIGHT, stride=stride).shape == (2, 3, 3, 3)
    stride[1] = 2
    assert weldnn.conv(X, WEIGHT, stride=stride).shape == (2, 3, 3, 2)
    stride[1] = 2.0
    with pytest.raises(ArgumentTypeError, match="stride"):
        weldnn.conv(X, WEIGHT, stride=stride)


def test_a_generator_is_read_in_each_call():
    for name in "dx", "dbias":
        gradients = weldnn.conv_backward(X, X, WEIGHT, only=(n for n in [name]))
        assert [n for n, g in gradients._asdict().items() if g is not None] == [name]


def test_arrays_of_a_known_shape_may_lie_in_other_ways():
    expected = weldnn.conv(X, WEIGHT, VECTOR)
    unaligned = np.zeros(X.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(X.shape)
    unaligned[...] = X
    for x in X.copy("F"), X.astype(np.int32), X.astype(">f4"), unaligned:
        assert_array_equal(weldnn.conv(x, WEIGHT, VECTOR.repeat(2)[::2]), expected)


def test_a_bad_call_raises_each_time_and_leaves_no_entry():
    weldnn.primitive_cache.clear()
    for _ in range(2):
        with pytest.raises(ArgumentError, match="out must have shape"):
            weldnn.conv(X, WEIGHT, out=np.empty(3, np.float32))
    assert not len(weldnn.primitive_cache)
