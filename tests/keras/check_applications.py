"""Every family of `keras.applications` predicts as before, with nothing left to Keras."""

import keras
import numpy as np
import pytest
from twins import assert_close, running_on_weldnn

import weldnn.keras

FAMILIES = {
    "convnext": "ConvNeXtTiny",
    "densenet": "DenseNet121",
    "efficientnet": "EfficientNetB0",
    "efficientnet_v2": "EfficientNetV2B0",
    "inception_resnet_v2": "InceptionResNetV2",
    "inception_v3": "InceptionV3",
    "mobilenet": "MobileNet",
    "mobilenet_v2": "MobileNetV2",
    "mobilenet_v3": "MobileNetV3Small",
    "nasnet": "NASNetMobile",
    "resnet": "ResNet50",
    "resnet_v2": "ResNet50V2",
    "vgg16": "VGG16",
    "vgg19": "VGG19",
    "xception": "Xception",
}


def test_no_family_is_missing():
    makers = filter(callable, vars(keras.applications).values())
    assert {maker.__module__.rpartition(".")[2] for maker in makers} == FAMILIES.keys()


@pytest.mark.parametrize("name", FAMILIES.values())
def test_a_family_predicts_alike(name):
    """With fresh statistics the signal would die away, so they are those of one batch.

    Without a shift, random weights would magnify Keras's own rounding errors beyond the tolerance.
    """
    keras.utils.set_random_seed(0)
    options = {"input_shape": (97, 80, 3), "classes": 50, "classifier_activation": None}
    model = getattr(keras.applications, name)(weights=None, **options)
    x = np.random.default_rng(0).uniform(0, 255, (8, 97, 80, 3)).astype(np.float32)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum, layer.epsilon = 0.0, 0.1
            layer.beta.assign(np.full(layer.beta.shape, 0.7))
        elif type(layer).__name__ == "LayerScale":
            layer.gamma.assign(np.full(layer.gamma.shape, 0.5))
    model(x, training=True)
    expected = keras.ops.convert_to_numpy(model(x[:2]))
    with running_on_weldnn():
        found = weldnn.keras.accelerate(model).predict_on_batch(x[:2])
    size = abs(expected).max()
    assert_close(found / size, expected / size)
    assert abs(found - expected).max() < abs(expected[0] - expected[1]).max() / 20  # inputs count
    explanation = weldnn.keras.explain(model)
    assert (len(explanation.plans), explanation.fallbacks) == (1, [])
