"""Keras's models and steps, for a process whose KERAS_BACKEND is set."""

from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import numpy as np

CIFAR = "CIFAR"
_CLASSES = 10


def build(name: str, side: int, engine: str) -> Any:
    """With the same random weights in each process. `name` may be that of an application."""
    import keras

    keras.utils.set_random_seed(0)
    if name == CIFAR:
        model = _cifar_network(keras)
    else:
        make = getattr(keras.applications, name)
        model = make(weights=None, input_shape=(side, side, 3), classes=_CLASSES)
    if engine == "weldnn":
        import weldnn.keras

        weldnn.keras.accelerate(model)
    return model


def _cifar_network(keras: Any) -> Any:
    layers = [keras.Input((32, 32, 3))]
    for channels in 32, 64, 128:
        for _ in range(2):
            conv = keras.layers.Conv2D(channels, 3, padding="same", use_bias=False)
            layers += conv, keras.layers.BatchNormalization(), keras.layers.ReLU()
        layers.append(keras.layers.MaxPooling2D())
    head = (
        keras.layers.Flatten(),
        keras.layers.Dense(128, "relu"),
        keras.layers.Dropout(0.5, seed=0),
    )
    return keras.Sequential([*layers, *head, keras.layers.Dense(_CLASSES, "softmax")])


def training_step(name: str, batch: int, side: int, engine: str, jit: Any) -> Callable[[], Any]:
    """`train_on_batch` with SGD and momentum, which gives the loss."""
    import keras

    model, rng = build(name, side, engine), np.random.default_rng(0)
    x, y = rng.random((batch, *model.input_shape[1:]), np.float32), rng.integers(0, _CLASSES, batch)
    optimizer = keras.optimizers.SGD(1e-4, momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=jit)
    return lambda: model.train_on_batch(x, y)


def prediction(name: str, side: int, engine: str, jit: Any) -> Callable[[], Any]:
    """`predict_on_batch` of one image, or the same model under LiteRT."""
    model = build(name, side, engine)
    x = np.random.default_rng(0).random((1, *model.input_shape[1:]), np.float32)
    if engine == "LiteRT":
        return _under_litert(model, x)
    model.compile(jit_compile=jit)
    return lambda: model.predict_on_batch(x)


def _under_litert(model: Any, x: Any) -> Callable[[], Any]:
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    import weldnn

    with redirect_stdout(None):  # it lists every variable
        converted = tf.lite.TFLiteConverter.from_keras_model(model).convert()
    interpreter = Interpreter(model_content=converted, num_threads=weldnn.get_num_threads())
    interpreter.allocate_tensors()
    (given,), (found,) = interpreter.get_input_details(), interpreter.get_output_details()

    def run() -> Any:
        interpreter.set_tensor(given["index"], x)
        interpreter.invoke()
        return interpreter.get_tensor(found["index"])

    return run
