"""Seeded random graphs: the fused plan gives what the unfused definitions give."""

import math
import os
import random

import numpy as np
import pytest
from graphs import laid_out
from support import signed

import weldnn
from weldnn.graph.options import OPTIMIZATIONS
from weldnn.jit.host import active_target, using_target

GRAPHS = int(os.environ.get("WELDNN_RANDOM_GRAPHS", "48"))
CHANNELS = (3, 8, 17, 24)
FUSIONS = (
    *("winograd", "fold_norm", "fuse_pad", "fuse_add", "fuse_activation", "fuse_elementwise"),
    *("fuse_producers", "concat_in_place", "chains"),
)


class RandomNetwork:
    """Each method makes a new image from an old one, and may bring in any other."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.g, self.weights, pick = weldnn.GraphBuilder(), {}, self.random.choice
        shape = pick([1, 2]), pick(CHANNELS), pick([1, 6, 13, 28]), pick([1, 6, 13])
        orders = [range(4), (0, 2, 3, 1), self.rng.permutation(4)]
        self.feeds = {name: laid_out(signed(self.rng, *shape), pick(orders)) for name in "xy"}
        self.images = [self.g.input(name, shape) for name in self.feeds]
        layers = [self.conv] * 4 + [self.arithmetic] * 3 + [self.activation] * 2
        layers += [self.norm, self.pool, self.concat, self.view, self.pad, self.resize, self.other]
        layers += [self.masked, self.saturated, self.large_mean, self.divided, self.wide]
        for _ in range(self.random.randint(3, 14)):
            x = self.images[-1] if self.random.random() < 0.75 else pick(self.images)
            if math.prod(x.shape) < 50_000:
                self.images.append(pick(layers)(x))
        self.outputs = [self.images[-1], *self.random.choices(self.images, k=pick([0, 1, 2]))]

    def weight(self, *shape):
        """Layers of equal shape share one."""
        array = signed(self.rng, *shape) / math.sqrt(math.prod(shape[1:]))
        return self.weights.setdefault(shape, self.g.constant(array))

    def conv(self, x):
        pick, channels = self.random.choice, x.shape[1]
        size, groups = pick([1, 3]), pick([1, 1, channels])
        outputs = channels if groups > 1 else pick([channels, *CHANNELS])
        bias = pick([None, self.weight(outputs)])
        if groups == 1 and self.random.random() < 0.1:
            return self.g.conv_transpose(x, self.weight(channels, outputs, 2, 2), bias, stride=2)
        weight = self.weight(outputs, channels // groups, size, size)
        padding = pick(["same", "same", "valid"]) if min(x.shape[2:]) >= size else "same"
        return self.g.conv(x, weight, bias, stride=pick([1, 1, 2]), padding=padding, groups=groups)

    def wide(self, x):
        """A layer that is large enough for Winograd, between ones that it can take over."""
        g, channels = self.g, x.shape[1]
        y = g.conv(g.resize(x, (14, 14)), self.weight(48, channels, 1, 1))
        y = g.conv(g.resize(y, scale=2), self.weight(48, 48, 3, 3), padding=1)
        y = g.max_pool(y, 2) if self.random.random() < 0.5 else y
        return g.conv(y, self.weight(channels, 48, 1, 1))

    def arithmetic(self, x):
        pick = self.random.choice
        shape = [size if self.random.random() < 0.5 else 1 for size in x.shape]
        reduced = [axis for axis, size in enumerate(shape) if size == 1]
        other = pick(
            [
                *[image for image in self.images if image.shape == x.shape][-3:],
                self.g.reduce(x, pick(["mean", "max"]), reduced, keepdims=True),
                self.weight(x.shape[1], 1, 1),
                signed(self.rng, *shape[pick(range(4)) :]),
                1.5,
            ]
        )
        function = pick(["add", "add", "subtract", "multiply", "maximum", "prelu"])
        return self.g.elementwise(function, *pick([(x, other), (other, x)]))

    def activation(self, x):
        name = self.random.choice(["relu", "relu", "relu6", "sigmoid", "leaky_relu"])
        y = self.g.activation(x + 3 if name == "relu6" else x, name)
        self.images.append(y)
        return {"relu6": x * y / 6, "sigmoid": x * y}.get(name, y)

    def norm(self, x):
        scale, shift, mean, deviation = signed(self.rng, 4, x.shape[1])
        return self.g.batch_norm(x, scale, shift, mean, deviation**2 + 0.5)

    def pool(self, x):
        pool = self.random.choice([self.g.max_pool, self.g.average_pool])
        return pool(x, 3, stride=self.random.choice([1, 2]), padding=1)

    def concat(self, x):
        axis = self.random.choice([0, 1, 1, 1, 2, 3])
        rest = np.delete(x.shape, axis).tolist()
        fitting = [image for image in self.images if np.delete(image.shape, axis).tolist() == rest]
        parts = [x, *self.random.choices(fitting, k=self.random.choice([1, 2]))]
        return self.g.concat(self.random.sample(parts, len(parts)), axis)

    def view(self, x):
        g, (batch, channels, height, width) = self.g, x.shape
        last = g.transpose(x, (0, 2, 3, 1))
        mixed = g.activation(g.dense(last, self.weight(8, channels)) + self.weight(8), "relu")
        return self.random.choice(
            [
                x[:, channels // 3 :],
                x[:, ::-1, ::2],
                x[::-1, :, :, ::-2],
                g.transpose(x, (0, 1, 3, 2)),
                g.reshape(x, (batch, channels, width, height)),
                g.reshape(last, x.shape),
                g.transpose(mixed, (0, 3, 1, 2)),
                g.transpose(last * self.weight(channels), (0, 3, 1, 2)),
            ]
        )

    def pad(self, x):
        options = self.random.choice([{}, {}, {"fill": 1}, {"mode": "reflect"}])
        return self.g.pad(x, self.rng.integers(3, size=(2, 2)), **options)

    def resize(self, x):
        mode = self.random.choice(["nearest", "nearest", "linear"])
        return self.g.resize(x, scale=self.random.choice([2, 2, 1.5, (1, 3)]), mode=mode)

    def feed(self, array):
        name = f"fed{len(self.feeds)}"
        self.feeds[name] = array.astype(np.float32)
        return self.g.input(name, array.shape)

    def masked(self, x):
        """As in inpainting: a count of 0 must be exact, or what is divided by it explodes."""
        (height, width), ones = x.shape[2:], np.ones((48, 48, 3, 3))
        mask = np.ones((1, 48, max(height, 28), max(width, 28)))  # large enough for Winograd
        mask[:, :, self.random.randrange(3) : self.random.randrange(5, 12), : width + 1] = 0
        count = self.g.conv(self.feed(mask), ones, padding=1)[:, :1, :height, :width]
        return x * self.g.elementwise("minimum", count * 1e3, 1) * 144 / (count + 1e-8)

    def saturated(self, x):
        """Some channels are always 6, and the norm after them knows it."""
        g, channels = self.g, x.shape[1]
        is_live, weight = self.rng.random(channels) < 0.7, self.weight(channels, channels, 1, 1)
        y = g.activation(g.conv(x, weight, np.where(is_live, 1, 1e4)), "relu6")
        statistics = np.where(is_live, 1, 6), is_live * 1.0
        y = g.batch_norm(y, *signed(self.rng, 2, channels), *statistics, epsilon=1e-8)
        return g.conv(y, weight)

    def large_mean(self, x):
        bright = self.feed(signed(self.rng, 1, 48, *np.add(x.shape[2:], 2)) + 100)
        weight = signed(self.rng, x.shape[1], 48, 3, 3) / 20
        return x + self.g.conv(bright, weight - weight.mean((2, 3), keepdims=True))

    def divided(self, x):
        """A ratio with zeros below it, whose infinities are then tamed."""
        divisor = self.rng.choice([0, 1, -2], (x.shape[1], 1, 1))
        positive = self.feed(self.rng.random((1, 2, *x.shape[2:])) + 2)
        y = self.g.conv(positive, np.tile([[[2]], [[-0.5]]], (x.shape[1], 1, 1, 1)))
        return x * self.g.activation(y / divisor, "tanh")

    def other(self, x):
        g = self.g
        gram = x @ g.transpose(x, (0, 1, 3, 2)) / x.shape[3]
        normalized = g.group_norm(x, self.random.choice([1, x.shape[1]]), epsilon=0.1)
        return self.random.choice([g.softmax(x, self.random.randrange(4)), gram, normalized])


def target_of(seed):
    return active_target()._replace(l2=4096) if seed % 3 == 1 else active_target()


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_the_plan_agrees_with_the_definitions(seed):
    """A third of the graphs meet a tiny L2, so that chains form, and a third lack some fusions.

    Some outputs are inner tensors, and half of the runs leave one unused.
    """
    net = RandomNetwork(seed)
    disable = net.random.sample(OPTIMIZATIONS, 2) if seed % 3 == 0 else ()
    outputs = [*net.outputs, net.images[0]]
    with using_target(target_of(seed)):
        model = net.g.compile(outputs, disable=disable)
        wanted = net.random.sample(range(len(outputs)), len(outputs) - seed % 2)
        results = model.run([f"output{i}" for i in wanted], net.feeds)
        definitions = net.g.evaluate(outputs, **net.feeds)
        for actual, expected in zip(results, (definitions[i] for i in wanted), strict=True):
            bound = 1e-4 * max(np.abs(expected).max(), 0.1)
            np.testing.assert_allclose(actual, expected, 0, bound, err_msg=model.explain())


@pytest.mark.parametrize("switch", FUSIONS)
def test_the_graphs_meet_each_fusion(switch):
    """Or their agreement with the definitions would say nothing about it."""

    def is_met(seed):
        net = RandomNetwork(seed)
        with using_target(target_of(seed)):
            on, off = (net.g.compile(net.outputs, disable=names) for names in ((), switch))
            return on.explain(**net.feeds) != off.explain(**net.feeds)

    assert any(is_met(seed) for seed in range(GRAPHS) if seed % 3)
