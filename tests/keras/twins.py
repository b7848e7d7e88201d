"""Builds a model twice, accelerates one of the two, and compares them."""

from contextlib import contextmanager
from unittest import mock

import keras
import numpy as np
import pytest

import weldnn.keras
from weldnn.keras.segment import LayerSegment

BACKEND = keras.config.backend()
quick = pytest.mark.quick


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"not for {BACKEND}")


def twins(make):
    """The plain model, and the accelerated one. Both have the same weights and seeds."""
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(1)
        models.append(make())
    rng = np.random.default_rng(2)
    weights = [w + rng.uniform(0, 0.1, w.shape).astype(w.dtype) for w in models[0].get_weights()]
    for model in models:
        model.set_weights(weights)
    return models[0], weldnn.keras.accelerate(models[1])


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def functional(shape, *layers):
    x = y = keras.Input(shape)
    for layer in layers:
        y = layer(y)
    return keras.Model(x, y)


@contextmanager
def running_on_weldnn(expected=True):
    """Asserts that a segment ran, or was traced, within this. Yields a list of those that did."""
    ran, run = [], LayerSegment.run

    def counted(segment, known):
        reason = run(segment, known)
        ran.extend([] if reason else [segment])
        return reason

    with mock.patch.object(LayerSegment, "run", counted):
        yield ran
    assert bool(ran) == expected


def assert_close(ours, theirs, tolerance=1e-4):
    ours, theirs = keras.tree.flatten(ours), keras.tree.flatten(theirs)
    assert len(ours) == len(theirs)
    for a, b in zip(ours, theirs, strict=True):
        a, b = (np.float64(keras.ops.convert_to_numpy(x)) for x in (a, b))
        assert a.shape == b.shape
        scale = max(abs(b).max(initial=0), 1e-2)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=False)


def assert_predicts_alike(plain, fast, x, tolerance=1e-4):
    with running_on_weldnn():
        ours = fast.predict_on_batch(x)
    assert_close(ours, plain.predict_on_batch(x), tolerance)


def assert_fits_alike(plain, fast, x, y=None, tolerance=1e-4, loss="mse", runs=True, **options):
    """Two epochs, which end in a short batch, give the same losses, weights and statistics."""
    if y is None:
        y = keras.tree.map_structure(lambda y: noise(*y.shape, seed=3), plain(x))
    before, losses = plain.get_weights(), []
    for model in plain, fast:
        keras.utils.set_random_seed(4)
        model.compile(keras.optimizers.SGD(0.02), loss, **options)
        with running_on_weldnn(runs and model is fast):
            history = model.fit(x, y, batch_size=4, epochs=2, shuffle=False, verbose=0)
        losses.append(np.array(history.history["loss"]))
    assert_close(losses[1], losses[0], tolerance)
    assert_close(fast.get_weights(), plain.get_weights(), tolerance)
    assert any((a != b).any() for a, b in zip(before, plain.get_weights(), strict=True))


def gradients(function, *tensors):
    """Those of the sum of a function's result, by the back end's own means. They can be nested."""
    tensors = [*map(keras.ops.convert_to_tensor, tensors)]
    if BACKEND == "jax":
        import jax

        return jax.grad(lambda xs: keras.ops.sum(function(*xs)))(tensors)
    if BACKEND == "torch":
        import torch

        is_nested = any(x.requires_grad for x in tensors)
        tensors = [x if x.requires_grad else x.clone().requires_grad_() for x in tensors]
        return torch.autograd.grad(function(*tensors).sum(), tensors, create_graph=is_nested)
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(tensors)
        total = tf.reduce_sum(function(*tensors))
    return tape.gradient(total, tensors)
