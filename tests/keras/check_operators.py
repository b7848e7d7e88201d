"""`weldnn.tf` on TensorFlow's tensors: results, gradients and errors, eagerly and in graphs."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from twins import BACKEND, assert_close, noise, quick

import weldnn
import weldnn.tf as ours

if BACKEND != "tensorflow":
    pytest.skip("these need no other back end", allow_module_level=True)

import tensorflow as tf

from weldnn.tf import registration

X, FILTER, BIAS = noise(2, 7, 6, 4), noise(3, 3, 4, 5, seed=1), noise(5, seed=2)
VECTORS = [np.abs(noise(4, seed=seed)) + 0.5 for seed in range(4)]
PADDINGS = [[0, 0], [2, 1], [0, 1], [0, 0]]
CASES = {
    "conv": (
        lambda x, w: ours.conv2d(x, w, 2, "SAME"),
        lambda x, w: tf.nn.conv2d(x, w, 2, "SAME"),
        [X, FILTER],
    ),
    "fused": (
        lambda x, w, *args: ours.pad_with_fused_conv2d(
            x, w, args, PADDINGS, 1, ["BiasAdd", "Add", "Elu"]
        ),
        lambda x, w, b, add: tf.nn.elu(tf.nn.conv2d(x, w, 1, PADDINGS) + b + add),
        [X, FILTER, BIAS, noise(8, 1, 5)],
    ),
    "planar": (
        lambda x, w: ours.conv2d(tf.transpose(x, (0, 3, 1, 2)), w, 1, "VALID", data_format="NCHW"),
        lambda x, w: tf.transpose(tf.nn.conv2d(x, w, 1, "VALID"), (0, 3, 1, 2)),
        [X, FILTER],
    ),
    "norm": (
        lambda *xs: ours.fused_batch_norm(*xs, epsilon=0.01).y,
        lambda *xs: tf.compat.v1.nn.fused_batch_norm(*xs, epsilon=0.01)[0],
        [X, *VECTORS[:2]],
    ),
    "frozen norm": (
        lambda *xs: ours.fused_batch_norm(*xs, is_training=False).y,
        lambda x, scale, offset, *old: tf.nn.batch_normalization(x, *old, offset, scale, 1e-4),
        [X, *VECTORS],
    ),
}


def derivatives(function, variables, order):
    """The result, and the gradients of its cube or of their squares."""
    with tf.GradientTape() as outer:
        with tf.GradientTape() as tape:
            y = function(*variables)
            total = tf.reduce_sum(y**3)
        found = tape.gradient(total, variables)
        penalty = tf.add_n([tf.reduce_sum(g**2) for g in found])
    return y, found if order == 1 else outer.gradient(penalty, variables)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("mode", ["eager", "graph", "tape around a graph"])
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_tensorflows(case, mode, order):
    function, plain, arrays = CASES[case]
    variables = [*map(tf.Variable, arrays)]
    function = tf.function(function) if mode == "tape around a graph" else function
    compute = tf.function(derivatives) if mode == "graph" else derivatives
    with mock.patch.object(registration, "operator", wraps=registration.operator) as operator:
        y, gradients = compute(function, variables, order)
    assert operator.called
    assert isinstance(y, tf.Tensor)
    assert_close((y, gradients), derivatives(plain, variables, order))


@quick
def test_one_graph_serves_open_sizes_and_changing_filters():
    weights = tf.Variable(FILTER)

    @tf.function(input_signature=[tf.TensorSpec((None, None, None, 4))])
    def layer(x):
        y = ours.fused_conv2d(x, weights, [BIAS], 1, "SAME", ["BiasAdd", "Relu"])
        assert y.shape == (None, None, None, 5)
        return y

    operators = {op.type for op in layer.get_concrete_function().graph.get_operations()}
    assert registration.OPERATOR in operators
    assert not operators & {"Conv2D", "EagerPyFunc", "PyFunc"}
    for x in X, X[:1, :5], X:
        weights.assign(weights * 2)
        assert_close(layer(x), tf.nn.relu(tf.nn.conv2d(x, weights, 1, "SAME") + BIAS))
    assert layer(X[:0]).shape == ours.conv2d(X[:0], weights, 1, "SAME").shape == (0, 7, 6, 5)


def test_arrays_still_give_arrays():
    assert type(ours.conv2d(X, FILTER, 1, "SAME")) is np.ndarray
    assert isinstance(ours.conv2d(X, tf.constant(FILTER), 1, "SAME"), tf.Tensor)


def test_statistics_alone_may_be_tensors():
    update = tf.function(
        lambda old: ours.fused_batch_norm(X, *VECTORS[:2], old, old, exponential_avg_factor=0.5)
    )
    assert_close(update(tf.ones(4)).batch_mean, (1 + X.mean((0, 1, 2))) / 2)


def test_paddings_may_be_a_constant_tensor():
    def conv(paddings):
        return ours.pad_with_conv2d(tf.constant(X), FILTER, tf.convert_to_tensor(paddings), 1)

    expected = tf.nn.conv2d(tf.pad(X, PADDINGS), FILTER, 1, "VALID")
    assert_close(tf.function(conv)(PADDINGS), expected)
    with pytest.raises(weldnn.ArgumentError, match="must be constants"):
        tf.function(conv, autograph=False)(tf.constant(PADDINGS))


def test_constant_filters_are_told_apart():
    for factor in range(1, 5):
        weights = tf.constant(FILTER * factor)
        y = ours.conv2d(X, weights, 1, "SAME", is_filter_const=True)
        assert_close(y, tf.nn.conv2d(X, weights, 1, "SAME"))


def test_bad_shapes_are_named_when_they_are_known():
    with pytest.raises(weldnn.ArgumentError, match="channels"):
        ours.conv2d(tf.zeros((1, 5, 5, 3)), FILTER, 1, "SAME")
    anything = tf.TensorSpec([None] * 4)
    conv = tf.function(lambda x: ours.conv2d(x, FILTER, 1, "SAME"), input_signature=[anything])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"weldnn: .*channels"):
        conv(tf.zeros((1, 5, 5, 3)))
    norm = tf.function(lambda x: ours.fused_batch_norm(x, *VECTORS[:2]), input_signature=[anything])
    with pytest.raises(tf.errors.InvalidArgumentError, match="weldnn: "):
        norm(tf.zeros((1, 5, 5, 3)))


def test_xla_is_refused_with_the_way_out():
    compiled = tf.function(lambda x: ours.conv2d(x, FILTER, 1, "SAME"), jit_compile=True)
    with pytest.raises(weldnn.WeldnnError, match="jit_compile=False"):
        compiled(tf.constant(X))


def test_an_unknown_interface_is_refused(monkeypatch):
    with pytest.raises(weldnn.WeldnnError, match="lacks TF_NoSuchFunction"):
        registration._function("TF_NoSuchFunction")
    monkeypatch.setattr(tf, "__version__", "3.0.0")
    with pytest.raises(weldnn.WeldnnError, match=r"not of 3\.0\.0"):
        registration.operator.__wrapped__()


def test_a_saved_model_runs_without_weldnn(tmp_path):
    module = tf.Module()
    module.run = tf.function(lambda x: ours.conv2d(x, FILTER, 1, "SAME"))
    expected, finished = (
        module.run(tf.constant(X)),
        module.run.get_concrete_function(tf.constant(X)),
    )
    with pytest.raises(ValueError, match="only in this process"):
        tf.saved_model.save(module, tmp_path, signatures=finished)
    tf.saved_model.save(module, tmp_path)
    np.save(tmp_path / "x.npy", X)
    program = (
        "import os, sys, numpy as np, tensorflow as tf; os.chdir(sys.argv[1]); "
        "np.save('y', tf.saved_model.load('.').run(np.load('x.npy')))"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert_close(np.load(tmp_path / "y.npy"), expected)
