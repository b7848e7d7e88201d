"""Each rewrite of a graph happens where it may, keeps the results, and has its switch."""

import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close, signed

import weldnn
from weldnn import Activation
from weldnn.graph.options import OPTIMIZATIONS
from weldnn.jit.host import active_target, using_target

rng = np.random.default_rng(0)
X = signed(rng, 1, 16, 9, 10) * 3
POINTWISE, SQUARE = signed(rng, 16, 16, 1, 1) / 4, signed(rng, 16, 16, 3, 3) / 12
VECTOR = signed(rng, 16)
COLUMN = VECTOR[:, None, None]


def steps_of(build, x=X, disable=(), *, trims=True):
    """The rows of `explain` once the results agree with float64. It trims reorders at the ends."""
    g = weldnn.GraphBuilder()
    y = build(g, g.input("x", x.shape))
    model = g.compile(y, disable=disable)
    assert_close(model(x), g.evaluate(y, x))
    steps = rows_of(model.explain())
    first, last = (steps[end].kernel == "reorder" and trims for end in (0, -1))
    return steps[first : len(steps) - last]


def rows_of(table):
    """Each numbered row of `explain`, with an attribute for each column."""
    header, *lines = table.splitlines()
    starts = [word.start() for word in re.finditer(r"\S+", header)]
    columns = dict(zip(header.split(), map(slice, starts, [*starts[1:], None]), strict=True))
    return [
        SimpleNamespace(**{name: line[span].strip() for name, span in columns.items()})
        for line in lines
        if re.match(r"\d+ ", line)
    ]


def size_of(step):
    return math.prod(map(int, step.shape.split("×")))


def norm(g, x):
    return g.batch_norm(x, VECTOR, VECTOR[::-1], -VECTOR, abs(VECTOR))


def clip(g, x, low, high):
    return g.activation(x, Activation("clip", low, high))


def tanh_gelu(g, x, cube):
    return 0.5 * x * (1 + g.activation(math.sqrt(2 / math.pi) * (x + 0.044715 * cube), "tanh"))


SPELLINGS = [
    ("silu", lambda g, x: x * g.activation(x, "sigmoid")),
    ("silu", lambda g, x: g.activation(x * 1, "sigmoid") * x),
    ("hard_swish", lambda g, x: x * clip(g, x + 3, 0, 6) / 6),
    ("hard_swish", lambda g, x: g.activation(3 + x, "relu6") * 0.166667 * x),
    ("hard_swish", lambda g, x: x / 6 * (clip(g, x, -3, 3) + np.full((16, 1, 1), 3))),
    ("hard_swish", lambda g, x: x * g.activation(x, "hard_sigmoid")),
    ("hard_sigmoid(0.166667, 0.5)", lambda g, x: g.activation(x + 3, "relu6") / 6),
    ("hard_sigmoid(-0.2, 0.5)", lambda g, x: clip(g, 0.5 - x * 0.2, 0, 1)),
    ("gelu", lambda g, x: x * (g.elementwise("erf", x / math.sqrt(2)) + 1) * 0.5),
    ("gelu", lambda g, x: x * 0.5 + 0.5 * x * g.elementwise("erf", x * math.sqrt(0.5))),
    ("gelu_tanh", lambda g, x: tanh_gelu(g, x, x**3)),
    ("gelu_tanh", lambda g, x: tanh_gelu(g, x, x * x * x)),
    ("relu", lambda g, x: g.elementwise("maximum", 0, x)),
    ("relu6", lambda g, x: g.elementwise("minimum", g.activation(x, "relu"), 6)),
    ("clip(-1, 2)", lambda g, x: g.elementwise("maximum", g.elementwise("minimum", x, 2), -1)),
    ("leaky_relu(0.1)", lambda g, x: g.elementwise("maximum", x, x * 0.1)),
    ("leaky_relu(0.1)", lambda g, x: g.elementwise("maximum", 0.1 * x, x)),
    ("leaky_relu(0.25)", lambda g, x: g.elementwise("prelu", x, np.full((16, 1, 1), 0.25))),
    ("leaky_relu(0.5)", lambda g, x: g.activation(x, "relu") - 0.5 * g.activation(-x, "relu")),
]


@pytest.mark.parametrize(("name", "spell"), SPELLINGS)
def test_spelled_out_activations_join_the_convolution(name, spell):
    def build(g, x):
        return spell(g, g.conv(x, POINTWISE) * 2 + COLUMN)

    (step,) = steps_of(build)
    assert step.fused.endswith(f" {name}")


@pytest.mark.parametrize(
    "spell",
    [
        lambda g, x: x * clip(g, x + 3, 0, 6) / 6.001,
        lambda g, x: x * clip(g, x + 3, 0, 7) / 6,
        lambda g, x: x * g.activation(x * 1.702, "sigmoid"),
        lambda g, x: x * g.activation(x + COLUMN, "sigmoid"),
        lambda g, x: x * g.activation(x, "sigmoid") * np.ones((2, 1, 1, 1)),
        lambda g, x: g.elementwise("maximum", x, x * 2),
        lambda g, x: g.elementwise("prelu", x, X[0, 0]),
        lambda g, x: clip(g, clip(g, x, 2, 3), 0, 1),
        lambda g, x: clip(g, x, 3, 1) + x * 0,
    ],
)
def test_near_misses_keep_their_meaning(spell):
    assert len(steps_of(lambda g, x: spell(g, g.conv(x, POINTWISE)))) == 2


# For each switch: how many steps are left after the fusion, and a graph that needs it.
SWITCHES = {
    "fold_norm": (1, lambda g, x: norm(g, g.conv(x, POINTWISE)) / COLUMN - 2),
    "fuse_pad": (2, lambda g, x: g.conv(g.pad(g.conv(x, POINTWISE), 1), SQUARE)),
    "fuse_add": (2, lambda g, x: g.conv(y := g.conv(x, POINTWISE), POINTWISE) + y),
    "fuse_activation": (1, lambda g, x: (y := g.conv(x, POINTWISE)) * g.activation(y, "sigmoid")),
    "fuse_elementwise": (1, lambda g, x: g.reduce(g.elementwise("abs", norm(g, x)) * x, "sum", 1)),
    "concat_in_place": (
        3,
        lambda g, x: g.max_pool(g.concat([g.conv(x, POINTWISE) for _ in "ab"]), 2),
    ),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_switch_undoes_its_fusion_alone(switch):
    (layers, build), others = SWITCHES[switch], set(OPTIMIZATIONS) - {switch}
    count = len(steps_of(build))
    assert count == layers
    assert len(steps_of(build, disable=switch)) > count
    assert len(steps_of(build, disable=others)) == count


def test_the_winograd_switch():
    x, weight = signed(rng, 1, 64, 32, 32), signed(rng, 64, 64, 3, 3)
    for disable, expected in [((), True), ("winograd", False)]:
        (step,) = steps_of(lambda g, x: g.conv(x, weight, padding=1), x, disable)
        assert ("winograd" in step.kernel.lower()) == expected


@pytest.mark.parametrize("batch", [1, 3])
def test_chains_form_where_tensors_overflow_the_cache(target, batch):
    x, depthwise = signed(rng, batch, 16, 45, 20), signed(rng, 16, 1, 3, 3)

    def build(g, x):
        y = g.elementwise("maximum", g.conv(x, POINTWISE), COLUMN)
        return g.conv(g.conv(y, depthwise, stride=2, padding=1, groups=16), POINTWISE)

    with using_target(active_target()._replace(l2=4096)):
        assert len(steps_of(build, x)) == 1
        assert len(steps_of(build, x, "chains")) == 4


def test_transposes_around_channels_last_layers_cost_nothing():
    def layer(g, x, weight):
        return g.transpose(g.conv(g.transpose(x, (0, 3, 1, 2)), weight), (0, 2, 3, 1)) + VECTOR

    def build(g, x):
        y = g.activation(layer(g, x, POINTWISE), "relu")
        z = layer(g, y, POINTWISE) + y
        return z * g.activation(z, "sigmoid")

    steps = steps_of(build, np.ascontiguousarray(X.transpose(0, 2, 3, 1)), trims=False)
    assert ["1×1" in step.kernel for step in steps] == [True, True]


def test_dense_layers_over_images_take_in_what_follows():
    def build(g, x):
        y = g.conv(x, POINTWISE)
        z = g.activation(g.transpose(y, (0, 2, 3, 1)) @ POINTWISE[..., 0, 0] + VECTOR, "gelu")
        return y + g.transpose(g.dense(z, POINTWISE[..., 0, 0]) * VECTOR, (0, 3, 1, 2))

    assert len(steps_of(build)) == 3  # one for each product


def test_a_spelled_out_layer_norm_writes_one_large_tensor():
    def build(g, x):
        centred = x - g.reduce(x, "mean", -1, keepdims=True)
        variance = g.reduce(centred**2, "mean", -1, keepdims=True)
        return centred / (variance + 1e-5) ** 0.5 * VECTOR[:10] + 1

    assert [*map(size_of, steps_of(build))].count(X.size) == 1


def test_group_norm_spelled_as_instance_norm_stays_channels_last():
    def build(g, x):
        grouped = g.reshape(g.conv(x, POINTWISE), (1, 4, -1))
        normalized = g.reshape(g.group_norm(grouped, 4, VECTOR[:4], VECTOR[4:8]), X.shape)
        return g.conv(g.activation(normalized * COLUMN + COLUMN, "silu"), POINTWISE)

    layouts = [step.layout for step in steps_of(build) if size_of(step) == X.size]
    assert layouts == ["channels-last"] * 3


def test_shuffles_between_convolutions_take_one_copy():
    def channels(g, x):
        return g.reshape(g.transpose(g.reshape(x, (1, 2, 8, 9, 10)), (0, 2, 1, 3, 4)), X.shape)

    def pixels(g, x):
        return g.pixel_shuffle(g.conv(x, POINTWISE.repeat(4, axis=0)), 2)

    assert len(steps_of(lambda g, x: g.conv(channels(g, g.conv(x, POINTWISE)), POINTWISE))) == 3
    assert len(steps_of(lambda g, x: g.conv(pixels(g, x), POINTWISE))) == 3


@pytest.mark.parametrize("groups", [1, 4, 16])
def test_scales_after_an_activation_fold_into_an_unpadded_convolution(groups):
    def network(padding):
        def build(g, x):
            y = norm(g, (COLUMN - 3 * g.activation(g.conv(x, POINTWISE), "relu")) / 2 + 1)
            return norm(g, g.conv(y, SQUARE[:, : 16 // groups], padding=padding, groups=groups))

        return build

    _, second = steps_of(network(0))
    assert "input scale" in second.fused
    assert len(steps_of(network(1))) == len(steps_of(network(0), disable="fold_norm")) - 1 == 3


@pytest.mark.parametrize(("scale", "steps"), [(-0.7, 2), (1e-3, 3), (0, 3)])
def test_a_shared_scale_and_shift_fold_into_a_padded_depthwise_layer(scale, steps):
    def build(g, x):
        y = g.activation(g.conv(x, POINTWISE), "hard_swish") * scale + 0.4
        return g.conv(y, SQUARE[:, :1], VECTOR, padding=2, stride=(1, 2), groups=16)

    assert len(steps_of(build)) == steps


def test_a_tensor_whose_slices_are_joined_again_is_written_in_place():
    def network(*spans):
        def build(g, x):
            y = g.conv(x, POINTWISE)
            parts = [y[:, start:stop] for start, stop in spans]
            return g.max_pool(g.concat([g.conv(y[:, 8:], SQUARE[:, :8], padding=1), *parts]), 2)

        return build

    assert len(steps_of(network((0, 3), (3, 8), (8, 16)))) == 3
    assert len(steps_of(network((8, 16), (0, 8)))) == len(steps_of(network((0, 8), (0, 8)))) == 5


def test_a_transposed_convolution_takes_in_what_follows():
    def build(g, x):
        y = norm(g, g.conv_transpose(x, SQUARE[:, :8], stride=2, groups=2) + COLUMN)
        return g.activation(y + np.ones(y.shape), "relu")

    (step,) = [step for step in steps_of(build) if step.kernel != "reorder"]  # of the addend
    assert "transposed" in step.kernel


def test_an_activation_moves_in_front_of_a_pixel_shuffle():
    def build(g, x):
        return g.elementwise("prelu", g.pixel_shuffle(g.conv(x, POINTWISE), 2), [0.25])

    (step,) = steps_of(build)
    assert "leaky_relu" in step.fused


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_a_formula_writes_straight_into_the_padded_tensor(mode):
    def build(g, x):
        y = g.elementwise("abs", g.conv(x, POINTWISE))
        return g.conv(g.pad(y, 1, mode=mode, fill=1), SQUARE) + y

    _, formula, border, _ = steps_of(build)
    assert "abs" in formula.kernel
    assert "pad" in border.kernel


@pytest.mark.parametrize(
    ("channels", "groups", "size", "kernel"),
    [(3, 1, 3, "first layer"), (40, 1, 1, "1×1"), (40, 40, 3, "depthwise"), (40, 1, 3, "Winograd")],
)
def test_a_slope_for_each_channel_joins_the_convolution(channels, groups, size, kernel):
    weight, slope = signed(rng, 40, channels // groups, size, size), signed(rng, 40, 1, 1)
    steps = steps_of(
        lambda g, x: g.elementwise("prelu", g.conv(x, weight, groups=groups), slope),
        signed(rng, 1, channels, 30, 30),
    )
    (step,) = [step for step in steps if step.kernel != "reorder"]
    assert kernel in step.kernel
    assert "prelu" in step.fused
