"""An accelerated model remains the user's: it is built, trained, changed and stored as before."""

import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops
from twins import (
    BACKEND,
    assert_close,
    assert_fits_alike,
    assert_predicts_alike,
    functional,
    noise,
    only_on,
    quick,
    running_on_weldnn,
    twins,
)

import weldnn
from weldnn.keras import accelerate, explain
from weldnn.runtime import Program

IMAGE = 8, 8, 3
X = noise(6, *IMAGE)
LABELS = np.arange(6) % 3


def block(**options):
    return [L.Conv2D(4, 3, padding="same", **options), L.BatchNormalization(), L.ReLU()]


def head(activation=None):
    return [L.GlobalAveragePooling2D(), L.Dense(3, activation)]


def classifier(*middle):
    return keras.Sequential([keras.Input(IMAGE), *block(), *middle, *head("softmax")])


def left_to_keras(model, **options):
    return {fallback.kind: fallback.reason for fallback in explain(model, **options).fallbacks}


class Residual(L.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = L.Conv2D(4, 3, padding="same"), L.BatchNormalization()

    def call(self, x, training=False):
        return x + ops.sin(self.norm(self.conv(x), training=training))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.stem, self.residual = keras.Sequential(block()), Residual()
        self.pool, self.dense = head()

    def call(self, x):
        return self.dense(self.pool(self.residual(self.stem(x))))


@quick
def test_a_classifier_with_dropout_fits_evaluates_and_predicts_alike():
    plain, fast = twins(lambda: classifier(L.Dropout(0.3, seed=5), L.Conv2D(4, 1)))
    variables = fast.variables
    assert_fits_alike(plain, fast, X, LABELS, loss="sparse_categorical_crossentropy")
    assert_close(*(np.array(m.evaluate(X, LABELS, 4, verbose=0)) for m in (fast, plain)))
    assert_close(*(m.predict(X, 4, verbose=0) for m in (fast, plain)))
    assert all(a is b for a, b in zip(variables, fast.variables, strict=True))
    assert (left_to_keras(fast), [*left_to_keras(fast, training=True)]) == ({}, ["Dropout"])


@pytest.mark.parametrize(
    ("activation", "last"),
    [("softmax", L.Identity), ("sigmoid", L.Identity), ("sigmoid", L.Flatten)],
)
def test_saturated_probabilities_give_the_same_loss(activation, last):
    """On TensorFlow, Keras takes the logits, and on the others it clips the probabilities."""
    plain, fast = twins(lambda: functional(IMAGE, L.Flatten(), L.Dense(3, activation), last()))
    loss = "binary_crossentropy" if activation == "sigmoid" else "categorical_crossentropy"
    assert_fits_alike(plain, fast, 20 * X, np.float32(np.eye(3)[LABELS]), loss=loss)


def test_regularizers_constraints_and_callbacks_work():
    def make():
        first = block(kernel_regularizer="l2", kernel_constraint=keras.constraints.MaxNorm(0.5))
        return functional(IMAGE, *first, *block(activity_regularizer="l1"), *head())

    plain, fast = twins(make)
    assert_fits_alike(plain, fast, X, steps_per_execution=2)
    assert len(explain(fast).plans) == 3
    for model in plain, fast:
        stop = keras.callbacks.EarlyStopping(min_delta=9, restore_best_weights=True)
        data = X, noise(6, 3)
        model.fit(*data, 4, 3, 0, [stop], validation_data=data, shuffle=False)
    assert_close(fast.get_weights(), plain.get_weights())


def test_shared_layers_and_nested_models_are_one_plan():
    def make():
        tower, norm = keras.Sequential([keras.Input(IMAGE), *block()]), L.BatchNormalization()
        inputs = {name: keras.Input(IMAGE, name=name) for name in "ab"}
        joined = L.Subtract()([norm(tower(x)) for x in inputs.values()])
        return keras.Model(inputs, functional((8, 8, 4), *head())(joined))

    plain, fast = twins(make)
    assert_fits_alike(plain, fast, {"a": X, "b": X[::-1] + 1})
    assert (len(explain(fast, training=True).plans), left_to_keras(fast)) == (1, {})


def test_a_head_without_a_loss_gets_no_gradient():
    def make():
        trunk = functional(IMAGE, *block(), L.GlobalAveragePooling2D())
        return keras.Model(trunk.input, [L.Dense(2)(trunk.output), L.Dense(3)(trunk.output)])

    plain, fast = twins(make)
    for model in plain, fast:
        model.compile(keras.optimizers.SGD(0.1, weight_decay=0.5), ["mse", None])
        model.fit(X, [noise(6, 2), noise(6, 3)], shuffle=False, verbose=0)
    assert_close(fast.get_weights(), plain.get_weights())


def test_a_nested_output_that_nothing_reads_still_updates_its_statistics():
    def make():
        inner = functional(IMAGE, lambda x: [L.Dense(2)(x), L.BatchNormalization()(x)])
        return functional(IMAGE, lambda x: inner(x)[0])

    assert_fits_alike(*twins(make), X)


def test_layers_within_subclassed_models_and_custom_layers_run_on_weldnn():
    def make():
        model = Subclassed()
        model(X)
        return model

    plain, fast = twins(make)
    assert_fits_alike(plain, fast, X)
    assert_predicts_alike(plain, fast, X)
    assert [*left_to_keras(fast)] == ["Subclassed", "Residual"]
    assert [len(plan) for plan in explain(fast).plans] == [3, 1, 1, 1, 1]


def test_a_model_may_be_built_and_extended_later():
    model = accelerate(keras.Sequential(block()))
    with running_on_weldnn():
        model(X)
    model.add(L.MaxPooling2D())
    with running_on_weldnn():
        assert model(X).shape == (6, 4, 4, 4)


def test_other_layers_run_between_plans():
    def make():
        middle = L.Lambda(ops.cos), L.Conv2D(4, 1, activation=lambda x: ops.sin(2 * x))
        return functional(IMAGE, *block(), *middle, L.Reshape((-1, 4)), L.GRU(3), L.Dense(2))

    plain, fast = twins(make)
    assert_fits_alike(plain, fast, X)
    assert {"Lambda", "function", "GRU"} <= left_to_keras(fast).keys()
    assert len(explain(fast).plans) == 3
    assert "1 × GRU (gru" in str(explain(fast))


def test_a_mask_reaches_the_layers_that_read_it():
    def make():
        x = keras.Input((5,), dtype="int32")
        y = L.Dense(4, "relu")(L.Embedding(9, 4, mask_zero=True)(x))
        return keras.Model(x, L.Dense(2)(L.GlobalAveragePooling1D()(y)))

    plain, fast = twins(make)
    assert_fits_alike(plain, fast, np.arange(30).reshape(6, 5) % 4)


def test_a_frozen_base_can_be_thawed():
    def make():
        base, x = functional(IMAGE, *block(), *block()), keras.Input(IMAGE)
        base.trainable = False
        y = L.BatchNormalization()(base(x, training=False))
        return keras.Model(x, functional((8, 8, 4), L.Dropout(0.5, seed=1), *head())(y))

    plain, fast = twins(make)
    assert_fits_alike(plain, fast, X)
    for model in plain, fast:
        model.layers[1].trainable = True
    assert_fits_alike(plain, fast, X)


def test_a_layer_can_be_frozen_and_changed_between_calls():
    plain, fast = twins(classifier)
    for change in {}, {"trainable": False}, {"trainable": True}, {"momentum": 0.1}:
        for model in plain, fast:
            for name, value in change.items():
                setattr(model.layers[1], name, value)
            model.layers[-1].activation = None if change else keras.activations.softmax
        assert_close(fast(X, training=True), plain(X, training=True))
        assert_close(fast.get_weights(), plain.get_weights())


CHANGES = {
    "no bias": lambda x: setattr(x["conv"], "use_bias", False),
    "no scale": lambda x: setattr(x["norm"], "scale", False),
    "tied kernels": lambda x: vars(x["conv"]).update(_kernel=x["first"].kernel),
    "another call": lambda x: setattr(x["dropout"], "call", lambda y, training=None: 2 * y),
    "deleted attribute": lambda x: delattr(x["conv"], "note"),
    "constant": lambda x: x["scale"].scale.fill(3),
    "statistics": lambda x: x["standard"].adapt_mean.assign(np.float32([1, 2, 3])),
    "adapted": lambda x: x["standard"].adapt(3 * X + 1),
    "low rank": lambda x: x["conv"].enable_lora(2, b_initializer="ones", a_initializer="ones"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_counts(change):
    def make():
        convs = [L.Conv2D(3, 1, name=name) for name in ("first", "conv")]
        convs[1].note = "the user's"
        before = L.Rescaling(np.ones(3, "float32"), name="scale"), L.Normalization(name="standard")
        after = L.BatchNormalization(name="norm"), L.Dropout(0.5, name="dropout")
        return functional(IMAGE, *before, *convs, *after)

    plain, fast = twins(make)
    fast(X)
    for model in plain, fast:
        CHANGES[change]({layer.name: layer for layer in model.layers})
    with running_on_weldnn():
        assert_close(fast(X), plain(X))


@only_on("torch")
def test_pytorchs_hooks_run_while_they_are_registered():
    plain, fast = twins(classifier)
    fast(X)
    for model in plain, fast:
        hook = model.layers[0].register_forward_hook(lambda layer, x, y: -y)
    assert_close(fast(X), plain(X))
    hook.remove()
    assert not explain(fast).fallbacks


def test_unusual_calls_stay_with_keras():
    def make():
        lazily_built = L.Dense(4, activation=L.BatchNormalization())
        both = L.Identity()
        model = functional(IMAGE, lazily_built, lambda x: both([x, x[..., :0]]), L.Concatenate())
        model(X)
        return model

    assert_fits_alike(*twins(make), X)
    model = accelerate(functional(IMAGE, L.Dense(4, activation=L.BatchNormalization())))
    assert model(X, training=True).shape == (6, 8, 8, 4)


def test_dropout_that_is_always_on_stays_on():
    def make():
        return functional(IMAGE, *block(), lambda x: L.Dropout(0.5, seed=1)(x, training=True))

    assert_predicts_alike(*twins(make), X)


@quick
def test_predictions_follow_new_weights():
    plain, fast = twins(classifier)
    for factor in 1, 2, 0.5:
        for model in plain, fast:
            model.set_weights([w * factor for w in model.get_weights()])
        assert_close(fast.predict_on_batch(X), plain.predict_on_batch(X))
    for model in plain, fast:
        model.layers[0].kernel.assign_add(np.eye(1, 108, dtype="float32").reshape(3, 3, 3, 4))
    assert_close(fast.predict_on_batch(X), plain.predict_on_batch(X))


@only_on("tensorflow")
def test_predictions_follow_each_way_to_write_a_variable():
    import tensorflow as tf

    plain, fast = twins(classifier)
    writes = [
        lambda v: v.assign_sub(v / 3),
        lambda v: v[0].assign(-v[0]),
        lambda v: tf.raw_ops.ResourceApplyGradientDescent(var=v.handle, alpha=0.5, delta=v + 1),
        lambda v: v.scatter_nd_add([[1, 1, 1, 1]], [4.0]),
        lambda v: v.scatter_mul(tf.IndexedSlices(v[:1], [2])),
    ]
    for write in [lambda _: None, *writes, *writes]:
        for model in plain, fast:
            write(model.layers[0].kernel.value)
        for x in X, X[:4], X:
            assert_close(fast.predict_on_batch(x), plain.predict_on_batch(x))


def test_open_sizes_share_their_plans(monkeypatch):
    from weldnn.graph.plan import planner

    def make():
        x = keras.Input((None, None, 3))
        low = L.MaxPooling2D()(skip := functional((None, None, 3), *block())(x))
        return keras.Model(x, L.Conv2D(1, 1)(L.Concatenate()([L.UpSampling2D()(low), skip])))

    (plain, fast), plans, plan_graph = twins(make), [], planner.plan_graph
    monkeypatch.setattr(planner, "plan_graph", lambda *x: plans.append(1) or plan_graph(*x))
    for model in plain, fast:
        model.compile("sgd", "mse")
    for shape in (2, 8, 12), (3, 10, 8), (5, 14, 16), (4, 20, 22), (3, 12, 18), (2, 16, 10):
        x, y = noise(*shape, 3), noise(*shape, 1)
        assert_close(*(np.array(m.train_on_batch(x, y)) for m in (fast, plain)))
        assert_close(fast.predict_on_batch(x), plain.predict_on_batch(x))
    assert 2 <= len(plans) <= 4


@pytest.mark.parametrize("kind", [lambda: keras.Sequential(block()), Subclassed])
def test_sizes_that_were_not_declared_open_come_to_share_their_plans(monkeypatch, kind):
    from weldnn.graph.plan import planner

    def make():
        model = kind()
        model(X)
        return model

    (plain, fast), plans, plan_graph = twins(make), [], planner.plan_graph
    monkeypatch.setattr(planner, "plan_graph", lambda *x: plans.append(1) or plan_graph(*x))
    counts = []
    for size in 10, 11, 13, 18:
        x = noise(6, size, size + 1, 3)
        assert_close(fast(x), plain(x))
        counts.append(len(plans))
    assert 0 < counts[1] == counts[-1]


def test_variables_may_be_bfloat16():
    plain, fast = twins(lambda: functional(IMAGE, L.Conv2D(4, 3, dtype="bfloat16")))
    with running_on_weldnn():
        assert_close(*(ops.cast(m(X), "float32") for m in (fast, plain)), 2e-2)


def test_mixed_bfloat16_trains_as_closely_as_keras_does():
    def make(policy):
        keras.config.set_dtype_policy(policy)
        try:
            last = L.Activation("softmax", dtype="float32")
            return functional(IMAGE, *block(), L.Conv2D(32, 1), *block(), *head(), last)
        finally:
            keras.config.set_dtype_policy("float32")

    plain, fast = twins(lambda: make("mixed_bfloat16"))
    assert_fits_alike(plain, fast, X, LABELS, 2e-2, "sparse_categorical_crossentropy")
    assert not explain(fast, training=True).fallbacks
    assert all(v.dtype == "float32" for v in fast.weights)
    inner = accelerate(keras.Model(fast.input, fast.layers[3].output))
    assert keras.backend.standardize_dtype(inner(X).dtype) == "bfloat16"


def test_other_dtypes_stay_with_keras():
    plain, fast = twins(lambda: functional(IMAGE, L.Dense(2, dtype="mixed_float16"), L.Dense(2)))
    assert_close(fast(X), plain(X))
    assert "float16" in left_to_keras(fast)["Dense"]


def test_bad_shapes_get_the_error_of_keras():
    model = accelerate(functional((None, None, 3), L.Conv2D(2, 5)))
    with pytest.raises(ValueError, match="incompatible"):
        model(noise(1, 8, 8, 4))
    assert accelerate(functional((3,), L.Dense(2)))(noise(0, 3)).shape == (0, 2)
    with pytest.raises(weldnn.ArgumentTypeError, match="Keras 3 model"):
        accelerate(np.ones(1))
    with pytest.raises(weldnn.ArgumentError, match="accelerate"):
        explain(classifier())


def test_threads_may_predict_at_once():
    plain, fast = twins(classifier)
    inputs = [noise(2 + i % 2, *IMAGE, seed=i) for i in range(4)]
    found = {}

    def serve(i):
        found[i] = [fast(inputs[i]) for _ in range(20)]

    threads = [threading.Thread(target=serve, args=[i]) for i in range(4)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    for i, x in enumerate(inputs):
        assert_close(found[i], [plain(x)] * 20)


def test_a_model_that_is_dropped_frees_its_plans(monkeypatch):
    model, programs, load = accelerate(classifier()), weakref.WeakSet(), Program.load

    def noted(*arguments):
        programs.add(program := load(*arguments))
        return program

    monkeypatch.setattr(Program, "load", noted)
    with running_on_weldnn() as segments:
        model.predict_on_batch(X)
    bridge = weakref.ref(segments.pop().bridge)
    assert len(programs) >= 1
    del model
    keras.backend.clear_session()
    gc.collect()
    assert (bridge(), len(programs)) == (None, 0)


def without_weldnn(program, *arguments):
    blocked = f"import sys; sys.modules['weldnn'] = None; import numpy as np; {program}"
    subprocess.run([sys.executable, "-c", blocked, *map(str, arguments)], check=True)


def test_a_saved_model_opens_without_weldnn(tmp_path):
    plain, fast = twins(classifier)
    assert_fits_alike(plain, fast, X)
    fast.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", X)
    program = (
        "import keras, os; os.chdir(sys.argv[1]); "
        "np.save('y', keras.saving.load_model('model.keras').predict(np.load('x.npy')))"
    )
    without_weldnn(program, tmp_path)
    assert_close(np.load(tmp_path / "y.npy"), plain(X))
    for other in pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast):
        with running_on_weldnn(False):
            assert_close(other(X), plain(X))


@only_on("tensorflow", "jax")
def test_an_exported_saved_model_is_plain(tmp_path):
    import tensorflow as tf

    plain, fast = twins(classifier)
    fast.predict_on_batch(X)
    with running_on_weldnn(False):
        fast.export(tmp_path / "model", verbose=False)
    assert b"eldnn" not in (tmp_path / "model/saved_model.pb").read_bytes().replace(
        b"/weldnn/", b""
    )
    loaded = tf.saved_model.load(tmp_path / "model")
    assert_close(loaded.serve(X).numpy(), plain(X))
    assert_predicts_alike(plain, fast, X[:1])


@only_on("tensorflow")
def test_tensorflows_own_exporters_give_plain_models(tmp_path):
    import tensorflow as tf

    plain, fast = twins(classifier)
    fast.predict_on_batch(X)
    with running_on_weldnn(False):
        tf.saved_model.save(fast, tmp_path / "model")
        converted = tf.lite.TFLiteConverter.from_keras_model(fast).convert()
        fast.export(tmp_path / "model.tflite", format="litert", verbose=False)
    for content in converted, (tmp_path / "model.tflite").read_bytes():
        interpreter = tf.lite.Interpreter(model_content=content)
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], X[:1])
        interpreter.invoke()
        found = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        assert_close(found, plain(X[:1]))


@only_on("torch")
def test_pytorchs_exporter_gives_a_plain_model():
    import torch

    plain, fast = twins(classifier)
    with running_on_weldnn(False):
        exported = torch.export.export(fast, (torch.from_numpy(X),))
    assert_close(exported.module()(torch.from_numpy(X)), plain(X))


@only_on("tensorflow")
def test_under_tensorflows_xla_keras_runs_the_model_and_says_so():
    plain, fast = twins(classifier)
    with pytest.warns(UserWarning, match="jit_compile=False"):
        assert_fits_alike(plain, fast, X, runs=False, jit_compile=True)
    assert "jit_compile=False" in str(explain(fast))


@pytest.mark.parametrize("options", [{"run_eagerly": True}, {"jit_compile": False}])
def test_steps_need_not_be_compiled(options):
    assert_fits_alike(*twins(classifier), X, **options)


@only_on("tensorflow", "jax")
def test_distribution_gives_the_results_of_keras():
    if BACKEND == "jax":
        scope = keras.distribution.DataParallel().scope()
    else:
        import tensorflow as tf

        scope = tf.distribute.MirroredStrategy(["CPU:0"]).scope()
    with scope:
        plain, fast = twins(lambda: classifier(L.BatchNormalization(synchronized=BACKEND != "jax")))
        assert_fits_alike(plain, fast, X, noise(6, 3), runs=False)
    assert "distribution" in str(explain(fast))


@only_on("tensorflow")
def test_a_synchronized_norm_stays_with_keras_in_training():
    plain, fast = twins(lambda: classifier(L.BatchNormalization(synchronized=True)))
    assert_fits_alike(plain, fast, X)
    assert (left_to_keras(fast), [*left_to_keras(fast, training=True)]) == (
        {},
        ["BatchNormalization"],
    )
