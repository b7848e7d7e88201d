"""Gradients are Keras's own, however the back end is asked for them, or there is an error."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops
from twins import (
    assert_close,
    assert_fits_alike,
    functional,
    gradients,
    noise,
    only_on,
    quick,
    running_on_weldnn,
    twins,
)

IMAGE = 8, 8, 3
X = noise(4, *IMAGE)


def critic():
    block = L.Conv2D(4, 3, 2, "same", use_bias=False), L.BatchNormalization(), L.Activation("tanh")
    return functional(IMAGE, *block, L.Flatten(), L.Dense(2))


def pure(model, training=True):
    """The model as a function of its input and its trainable weights."""
    others = [v.value for v in model.non_trainable_variables]
    return lambda x, *weights: model.stateless_call(weights, others, x, training=training)[0]


def values(variables):
    return [v.numpy() for v in variables]


def assert_alike(compute, make=critic):
    """`compute` gives the same for the plain model as for the accelerated one."""
    plain, fast = twins(make)
    with running_on_weldnn():
        ours = compute(fast)
    assert_close(ours, compute(plain))


@pytest.mark.parametrize("training", [False, True])
def test_the_input_and_the_weights_get_gradients(training):
    def compute(model):
        weights = values(model.trainable_variables)
        return gradients(lambda *xs: ops.square(pure(model, training)(*xs)), X, *weights)

    assert_alike(compute)


@pytest.mark.parametrize("first", [L.Conv2D, L.AveragePooling2D])
def test_frozen_statistics_get_gradients_if_asked(first):
    def compute(model):
        weights = [v.value for v in model.trainable_variables]

        def loss(*statistics):
            return ops.square(model.stateless_call(weights, statistics, X)[0])

        return gradients(loss, *values(model.non_trainable_variables))

    assert_alike(compute, lambda: functional(IMAGE, first(2, 2), L.BatchNormalization()))


@quick
@pytest.mark.parametrize("training", [False, True])
def test_a_gradient_penalty_has_its_gradient(training):
    def compute(model):
        def penalty(x, *weights):
            (dx,) = gradients(lambda x: pure(model, training)(x, *weights), x)
            return ops.square(dx) + ops.sum(pure(model, training)(x, *weights)) / 100

        return gradients(penalty, X, *values(model.trainable_variables))

    assert_alike(compute)


def test_rematerialized_functions_and_layers_have_their_gradients():
    def compute(model):
        weights = values(model.trainable_variables)
        return gradients(lambda *xs: ops.square(keras.remat(pure(model))(*xs)), X, *weights)

    def make():
        with keras.RematScope("full"):
            conv = L.Conv2D(4, 3)
        return functional(IMAGE, conv, L.Flatten(), L.Dense(2))

    assert_alike(compute)
    assert_fits_alike(*twins(make), X)


def test_vectorized_calls_have_their_gradients():
    def compute(model):
        def loss(xs):
            return ops.square(ops.vectorized_map(lambda x: model(x, training=False), xs))

        return gradients(loss, noise(3, *X.shape))

    plain, fast = twins(critic)
    assert_close(compute(fast), compute(plain))


def in_tensorflow(mode, function):
    import tensorflow as tf

    return tf.function(function) if mode == "graph" else function


@only_on("tensorflow")
@pytest.mark.parametrize("mode", ["eager", pytest.param("graph", marks=quick)])
def test_a_persistent_tape_gives_each_gradient(mode):
    import tensorflow as tf

    def compute(model):
        def step():
            with tf.GradientTape(persistent=True) as tape:
                y = model(X, training=True)
                losses = [tf.reduce_sum(y**power) for power in (1, 2, 3)]
            return [tape.gradient(loss, model.trainable_weights) for loss in losses]

        return in_tensorflow(mode, step)()

    assert_alike(compute)


@only_on("tensorflow")
@pytest.mark.parametrize("order", [1, 2])
def test_a_tape_can_differentiate_a_finished_graph(order):
    import tensorflow as tf

    def compute(model):
        @tf.function(input_signature=[tf.TensorSpec((None, *IMAGE))])
        def loss(x):
            y = model(x, training=True)
            return tf.square(y if order == 1 else gradients(model, x)[0])

        x = tf.constant(X)
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = loss(x)
        sources = [x, *(v.value for v in model.trainable_weights)]
        return tape.gradient(total, sources, unconnected_gradients="zero")

    assert_alike(compute)


@only_on("tensorflow")
def test_jacobians_and_forward_mode_are_right():
    import tensorflow as tf

    def compute(model):
        x = tf.constant(X)
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            pushed = model(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return accumulator.jvp(pushed), tape.jacobian(y, x)

    assert_alike(compute)


@only_on("tensorflow", "torch")
def test_an_inner_output_gets_the_gradient_of_a_later_one():
    """As in Grad-CAM."""

    def make():
        model = critic()
        return keras.Model(model.input, [model.layers[3].output, model.output])

    def compute(model):
        if keras.config.backend() == "torch":
            import torch

            features, y = model(X)
            return torch.autograd.grad(y[:, 0].sum(), features)
        import tensorflow as tf

        with tf.GradientTape() as tape:
            features, y = model(X)
            score = y[:, 0]
        return tape.gradient(score, features)

    assert_alike(compute, make)


@only_on("jax")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=quick)])
def test_a_vjp_can_be_repeated_and_mapped(compiled):
    import jax

    def compute(model):
        def step(x, *weights):
            y, pull = jax.vjp(pure(model), x, *weights)
            return pull(y), pull(y * y), jax.vmap(pull)(jax.numpy.stack([y, -2 * y]))

        return (jax.jit(step) if compiled else step)(X, *values(model.trainable_variables))

    assert_alike(compute)


@only_on("jax")
def test_each_example_gets_its_own_gradient():
    import jax

    def compute(model):
        each = jax.grad(lambda weights, x: pure(model, False)(x[None], *weights).sum())
        return jax.vmap(each, (None, 0))(values(model.trainable_variables), X)

    assert_alike(compute)


@only_on("jax")
def test_forward_mode_raises():
    import jax

    _, fast = twins(critic)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(fast, [X], [X])


@only_on("jax")
def test_an_executable_outlives_its_model():
    import gc

    import jax

    plain, fast = twins(critic)
    weights = values(fast.trainable_variables)
    executable = jax.jit(pure(fast)).lower(X, *weights).compile()
    del fast
    jax.clear_caches()
    gc.collect()
    assert_close(executable(X, *weights), pure(plain)(X, *weights))


@only_on("torch")
def test_a_graph_can_be_kept_for_another_backward_pass():
    import torch

    def compute(model):
        y, weights = model(X, training=True), [v.value for v in model.trainable_weights]
        return [torch.autograd.grad((y**n).sum(), weights, retain_graph=True) for n in (1, 2)]

    assert_alike(compute)


def test_a_gan_trains_alike_in_a_loop_of_its_own():
    def make():
        layers = L.Dense(48), L.Reshape((4, 4, 3)), L.Conv2DTranspose(3, 4, 2, "same")
        return keras.Sequential([functional((5,), *layers, L.BatchNormalization()), critic()])

    def compute(gan):
        generator, judge = gan.layers
        for step in range(4):
            learner = (generator, judge)[step % 2]
            generator.trainable, judge.trainable = learner is generator, learner is judge
            variables = gan.trainable_variables
            found = gradients(
                lambda *ws, step=step: ops.square(pure(gan)(noise(4, 5, seed=step), *ws)),
                *values(variables),
            )
            for variable, gradient in zip(variables, found, strict=True):
                variable.assign_sub(0.01 * gradient)
        return [np.array(w) for w in gan.get_weights()]

    assert_alike(compute, make)
