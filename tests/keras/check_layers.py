"""Each kind of layer trains and predicts as it does in Keras."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops
from keras.src.applications.convnext import LayerScale
from twins import assert_fits_alike, assert_predicts_alike, functional, noise, quick, twins

import weldnn.keras

LINE, IMAGE, VOLUME = (13, 3), (9, 8, 3), (5, 6, 4, 2)
FIRST = {"data_format": "channels_first"}


def side_by_side(*layers):
    """Each layer, or list of layers, gets the input. Their flat results are joined."""

    def apply(x):
        results = []
        for line in layers:
            y = x
            for layer in line if isinstance(line, list) else [line]:
                y = layer(y)
            results.append(L.Flatten()(y))
        return L.Concatenate()(results)

    return apply


def merged(merge):
    return lambda x: merge([L.Conv2D(4, 1)(x), L.Conv2D(4, 3, padding="same")(x)])


def convolutions(kind, **options):
    return side_by_side(
        kind(5, 3, **options),
        kind(4, 2, strides=2, padding="same", activation="relu", **options),
        kind(4, 3, strides=2, padding="same", use_bias=False, **options),
        kind(3, 2, dilation_rate=2, padding="same", **options),
    )


def pools(rank, **options):
    kinds = [getattr(L, f"{name}Pooling{rank}D") for name in ("Max", "Average")]
    whole = [getattr(L, f"Global{name}Pooling{rank}D") for name in ("Max", "Average")]
    return side_by_side(
        *(kind(2, **options) for kind in kinds),
        *(kind(3, step, "same", **options) for kind in kinds for step in (1, 2)),
        *(kind(keepdims=keeps, **options) for kind in whole for keeps in (False, True)),
    )


ACTIVATIONS = [
    *("relu", "relu6", "elu", "gelu", "silu", "swish", "tanh", "leaky_relu", "hard_sigmoid"),
    *("hard_swish", "selu", "softplus", "mish", "sigmoid", "softmax", "log_softmax", "exponential"),
]
KINDS = {
    "conv1d": (LINE, lambda: convolutions(L.Conv1D)),
    "conv2d": (IMAGE, lambda: convolutions(L.Conv2D)),
    "conv3d": (VOLUME, lambda: convolutions(L.Conv3D)),
    "causal and grouped": (
        LINE,
        lambda: side_by_side(
            L.Conv1D(4, 3, padding="causal", dilation_rate=2), L.Conv1D(8, 3, groups=2)
        ),
    ),
    "separable1d": (LINE, lambda: convolutions(L.SeparableConv1D, depth_multiplier=2)),
    "separable2d": (IMAGE, lambda: convolutions(L.SeparableConv2D, depth_multiplier=2)),
    "depthwise1d": (LINE, lambda: L.DepthwiseConv1D(3, 2, "same", depth_multiplier=3)),
    "depthwise2d": (
        IMAGE,
        lambda: side_by_side(L.DepthwiseConv2D(3, 2, "same", 2), L.DepthwiseConv2D((5, 3))),
    ),
    "transposed1d": (
        LINE,
        lambda: side_by_side(
            *(
                L.Conv1DTranspose(2, size, step, padding)
                for size, step in [(3, 1), (4, 2), (3, 2), (1, 2), (2, 3), (5, 3)]
                for padding in ("same", "valid")
            )
        ),
    ),
    "transposed2d": (
        IMAGE,
        lambda: side_by_side(
            L.Conv2DTranspose(3, 4, 2, "same", activation="relu"),
            L.Conv2DTranspose(3, (3, 2), 2),
            L.Conv2DTranspose(3, 3, 2, "same", output_padding=1),
            L.Conv2DTranspose(3, 3, 2, output_padding=1),
        ),
    ),
    "transposed3d": (VOLUME, lambda: L.Conv3DTranspose(3, 2, 2, "same")),
    "dense": (
        IMAGE,
        lambda: side_by_side(L.Dense(5, "relu"), [L.Flatten(), L.Dense(3, use_bias=False)]),
    ),
    "pools1d": (LINE, lambda: pools(1)),
    "pools2d": (IMAGE, lambda: pools(2)),
    "pools3d": (VOLUME, lambda: pools(3)),
    "upsampling1d": (LINE, lambda: L.UpSampling1D(3)),
    "upsampling2d": (
        IMAGE,
        lambda: side_by_side(L.UpSampling2D((3, 2)), L.UpSampling2D(2, interpolation="bilinear")),
    ),
    "upsampling3d": (VOLUME, lambda: L.UpSampling3D((1, 2, 3))),
    "batch norms": (
        IMAGE,
        lambda: side_by_side(
            [L.BatchNormalization(momentum=0.7), L.ReLU(6)],
            L.BatchNormalization(scale=False, epsilon=0.1),
            L.BatchNormalization(center=False, axis=1),
            L.BatchNormalization(trainable=False),
            [L.GlobalAveragePooling2D(), L.BatchNormalization(momentum=0.5)],
        ),
    ),
    "other norms": (
        IMAGE,
        lambda: side_by_side(
            L.GroupNormalization(2),
            L.GroupNormalization(-1, scale=False),
            L.LayerNormalization(),
            L.LayerNormalization(axis=1),
            L.LayerNormalization(axis=[1, 2, 3]),
            [L.Dense(32), L.LayerNormalization(center=False), LayerScale(0.5, 32)],
            L.RMSNormalization(),
            L.UnitNormalization(),
        ),
    ),
    "activations": (IMAGE, lambda: side_by_side(*map(L.Activation, ACTIVATIONS))),
    "activation layers": (
        IMAGE,
        lambda: side_by_side(
            *(L.ReLU(), L.ReLU(1.5), L.ReLU(1, 0.1), L.LeakyReLU(0.1), L.ELU(0.5), L.Softmax(1)),
            *(L.PReLU(), L.PReLU(shared_axes=[1, 2]), L.Dense(3, L.LeakyReLU(0.3))),
        ),
    ),
    "merges": (
        IMAGE,
        lambda: side_by_side(
            *map(merged, [L.Add(), L.Subtract(), L.Multiply(), L.Average(), L.Maximum()]),
            *map(merged, [L.Minimum(), L.Concatenate(), L.Concatenate(1)]),
            lambda x: L.Multiply()([x, L.GlobalAveragePooling2D()(x)]),
        ),
    ),
    "shapes": (
        IMAGE,
        lambda: side_by_side(
            [L.ZeroPadding2D(((0, 1), (2, 1))), L.Conv2D(2, 3)],
            L.Cropping2D(((1, 0), (2, 1))),
            [L.Reshape((-1, 6)), L.ZeroPadding1D((1, 2)), L.Cropping1D((3, 0))],
            [L.Permute((3, 1, 2)), L.Identity()],
        ),
    ),
    "rescaling": (
        IMAGE,
        lambda: side_by_side(
            L.Rescaling(0.5, -1),
            L.Rescaling([1, 2, 3, 4]),
            L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1]),
            L.Normalization(axis=None, mean=1, variance=2, invert=True),
        ),
    ),
    "operations": (
        IMAGE,
        lambda: side_by_side(
            lambda x: (x + 3.0) * x / 6 - np.arange(4, dtype="float32"),
            lambda x: ops.sqrt(ops.square(x) + 1) + ops.abs(-x) + ops.log(ops.exp(x) + 1),
            lambda x: ops.mean(x, (1, 2), keepdims=True) * ops.maximum(x, 0.1),
            lambda x: ops.sum(x, -1) + ops.max(x, 3),
            lambda x: ops.stack([x[..., i] for i in (2, 1, 0)], axis=-1)[:, 1:, :-2],
            lambda x: ops.reshape(ops.transpose(ops.expand_dims(x, 1), (0, 4, 1, 2, 3)), (-1, 288)),
            lambda x: ops.concatenate([ops.gelu(x), ops.relu(x), ops.softmax(x, 2)], axis=2),
        ),
    ),
}
QUICK = {"batch norms", "transposed2d"}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[quick] * (kind in QUICK)) for kind in KINDS]
)
def test_a_kind_of_layer_fits_and_predicts_alike(kind):
    shape, make = KINDS[kind]
    plain, fast = twins(lambda: functional(shape, L.Dense(4), make()))
    assert_fits_alike(plain, fast, noise(6, *shape))
    assert_predicts_alike(plain, fast, noise(1, *shape))
    for training in False, True:
        explanation = weldnn.keras.explain(fast, training=training)
        assert (len(explanation.plans), explanation.fallbacks) == (1, [])


def test_channels_first_gives_what_channels_last_does():
    """Keras on TensorFlow has few kernels for channels first, so that is no reference."""

    def make(shape, axis, **options):
        return functional(
            shape,
            L.ZeroPadding2D(1, **options),
            L.Conv2D(8, 3, **options),
            L.BatchNormalization(axis),
            L.UpSampling2D(**options),
            L.MaxPooling2D(3, **options),
            L.Flatten(**options),
        )

    last, first = make((7, 6, 3), -1), weldnn.keras.accelerate(make((3, 7, 6), 1, **FIRST))
    first.set_weights(last.get_weights())
    x = noise(4, 7, 6, 3)
    ours, theirs = first(x.transpose(0, 3, 1, 2), training=True), last(x, training=True)
    np.testing.assert_allclose(*map(keras.ops.convert_to_numpy, (ours, theirs)), atol=1e-4)
    assert not weldnn.keras.explain(first).fallbacks
