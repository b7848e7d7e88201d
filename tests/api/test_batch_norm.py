import numpy as np
import pytest

from tests.support import assert_close, guarded, signed
from weldnn import (
    Activation,
    ArgumentError,
    ArgumentTypeError,
    Layout,
    Tensor,
    batch_norm,
    batch_norm_backward,
)
from weldnn.core.activation import as_activation
from weldnn.core.norm import NormProblem
from weldnn.jit.host import active_target, using_target
from weldnn.kernels.norm.forward import ChannelVectors, forward_steps
from weldnn.kernels.norm.sweep import Sweep
from weldnn.reference import norm as reference
from weldnn.runtime import Program, external, temporary

RELU = Activation("relu")
every_layout = pytest.mark.parametrize("layout", Layout, ids=lambda layout: layout.value)


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def guarded_tensor(values, layout, at_end=True):
    tensor = Tensor(values, layout)
    return Tensor.wrap(guarded(tensor.storage, at_end=at_end), tensor.descriptor)


def check_both_directions(rng, shape, layout, *, given=False, at_end=True):
    """Add and ReLU, with every buffer against a guard page."""
    x, add, dy = signed(rng, *shape) * 2 + 1, signed(rng, *shape), signed(rng, *shape)
    scale, shift = (guarded(signed(rng, shape[1]), at_end=at_end) for _ in range(2))
    mean, variance = reference.statistics(x + given)
    statistics = [guarded(v.astype(np.float32), at_end=at_end) for v in (mean, variance)]
    tx, tadd, tdy, y, dx = (guarded_tensor(a, layout, at_end) for a in (x, add, dy, x, x))

    r = batch_norm(tx, scale, shift, *statistics[: 2 * given], add=tadd, activation="relu", out=y)
    expected = reference.batch_norm(x, scale, shift, mean, variance, 1e-5, add, RELU)
    assert_close(np.asarray(y), expected, 1e-6)
    assert_close(r.mean, mean, 2e-7)
    assert_close(r.variance, variance, 1e-6)
    assert r.workspace.nbytes == -(-tx.storage.size // 8)

    workspace = type(r.workspace)(r.workspace._problem, guarded(r.workspace._bits, at_end=at_end))
    g = batch_norm_backward(
        tdy, tx, scale, *statistics, use_global_stats=given, workspace=workspace, out=dx
    )
    gated = dy * (np.asarray(y) > 0)
    np.testing.assert_array_equal(g.dadd, gated)
    expected = reference.batch_norm_backward(gated, x, scale, mean, variance, 1e-5, given)
    for found, wanted in zip(g[:3], expected, strict=True):
        assert_close(np.asarray(found), wanted, 5e-6)


@every_layout
def test_every_target_agrees_with_the_reference(rng, target, layout):
    check_both_directions(rng, (3, 27, 7, 11), layout)
    check_both_directions(rng, (3, 27, 7, 11), layout, at_end=False)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((37, 5), "nc"),
        ((300, 1043), "nc"),
        ((4, 1, 9), "ncw"),
        ((5, 3, 9, 7), "nhwc"),
        ((2, 3, 131, 129), "nhwc"),
        ((2, 3, 131, 129), "nchw"),
        ((2, 12, 3, 5, 7), "ndhwc"),
        ((3, 200, 2), "ncw"),
        ((9, 16, 8, 16), "nChw8c"),
        ((2, 19, 3, 40, 16), "nCdhw16c"),
    ],
)
@pytest.mark.parametrize("given", [False, True])
def test_ranks_and_cuts(rng, shape, layout, given):
    check_both_directions(rng, shape, layout, given=given)


@every_layout
@pytest.mark.parametrize("shape", [(4, 32, 48, 48), (32, 20, 14, 14)])
def test_streamed_and_backwards_passes(rng, layout, shape):
    with using_target(active_target()._replace(l3=4096, threads=64)):
        check_both_directions(rng, shape, layout)


@every_layout
@pytest.mark.parametrize("channels", [3, 17])
def test_a_large_mean_costs_no_accuracy(rng, layout, channels):
    x = signed(rng, 8, channels, 64, 64) + np.float32(1e4)
    x[0, 0, 0, 0] = 0  # the value that the sums are taken about
    mean, variance = reference.statistics(x)
    r = batch_norm(Tensor(x, layout))
    np.testing.assert_allclose(r.variance, variance, rtol=2e-7)
    expected = reference.batch_norm(x, None, None, mean, variance, 1e-5)
    np.testing.assert_allclose(r.y, expected, atol=1e-6, rtol=1e-6)


@every_layout
@pytest.mark.parametrize("channels", [3, 8, 17, 24])
class TestKnownCases:
    """Inputs on which other libraries went wrong, with the channels repeated."""

    def tiled(self, values, shape, channels, layout):
        return Tensor(np.take(np.reshape(values, shape), np.arange(channels) % shape[1], 1), layout)

    def check(self, found, values, shape, channels):
        expected = np.asarray(self.tiled(values, shape, channels, "nchw"))
        np.testing.assert_allclose(np.reshape(found, expected.shape), expected, atol=1e-5)

    def test_a_constant_channel_gives_exactly_its_shift(self, rng, layout, channels):
        shift = signed(rng, channels)
        for levels, side in (np.full(channels, 100), 3), (1e10 + 12345 * np.arange(channels), 10):
            x = np.broadcast_to(levels[:, None, None], (1, channels, side, side))
            r = batch_norm(Tensor(x, layout), shift=shift)
            assert (np.asarray(r.y) == shift[:, None, None]).all()
            assert not r.variance.any()

    def test_a_small_spread_beside_a_large_mean(self, layout, channels):
        r = batch_norm(self.tiled([9999, 10001] * 4, (2, 1, 2, 2), channels, layout))
        assert (r.mean == 10000).all()
        assert (r.variance == 1).all()
        self.check(r.y, [-0.999995, 0.999995] * 4, (2, 1, 2, 2), channels)

    def test_dy_in_another_layout_than_x(self, layout, channels):
        shape = (1, 2, 2, 2)
        x = self.tiled([1, 2, 3, 4, 1, 1, 5, 5], shape, channels, "nchw")
        dy = self.tiled([1, 0, 0, 0, 0, 2, 0, 0], shape, channels, layout)
        r = batch_norm(x)
        g = batch_norm_backward(dy, x, None, r.mean, r.variance)
        dx = [0.268330, -0.357768, -0.089443, 0.178882, -0.5, 0.5, 0, 0]
        self.check(g.dx, dx, shape, channels)
        self.check(g.dscale, [-1.341635, -1.999998], (1, 2), channels)
        self.check(g.dshift, [1, 2], (1, 2), channels)

    def test_frozen_statistics_are_constants(self, layout, channels):
        shape = (1, 1, 1, 4)
        x, dy = (self.tiled(v, shape, channels, layout) for v in ([1, 2, 3, 4], [1] * 4))
        scale, mean, variance = (np.full(channels, value) for value in (3, 1, 3.75))
        y = batch_norm(x, scale, None, mean, variance, epsilon=0.25).y
        g = batch_norm_backward(dy, x, scale, mean, variance, epsilon=0.25, use_global_stats=True)
        self.check(y, [0, 1.5, 3, 4.5], shape, channels)
        self.check(g.dx, [1.5] * 4, shape, channels)
        assert (g.dscale == 3).all()
        assert (g.dshift == 4).all()

    def test_relu_keeps_nan_and_passes_its_gradient(self, layout, channels):
        shape, ones = (1, 1, 1, 5), np.ones(channels)
        x = self.tiled([np.nan, -1, 0, 1, np.inf], shape, channels, layout)
        r = batch_norm(x, None, None, 0 * ones, ones, epsilon=0, activation="relu")
        self.check(r.y, [np.nan, 0, 0, 1, np.inf], shape, channels)
        g = batch_norm_backward(
            np.ones(x.shape),
            x,
            None,
            r.mean,
            ones,
            epsilon=0,
            use_global_stats=True,
            workspace=r.workspace,
        )
        self.check(g.dx, [1, 0, 0, 1, 1], shape, channels)


@every_layout
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_value_spoils_its_own_channel_only(rng, layout, poison):
    x = signed(rng, 2, 17, 3, 3)
    x[1, 5, 2, 2] = poison
    r = batch_norm(Tensor(x, layout), activation="relu")
    spoiled = np.arange(17) == 5
    assert (np.isnan(r.variance) == spoiled).all()
    assert (np.isnan(r.y) == spoiled[:, None, None]).all()


@pytest.mark.parametrize("shape", [(0, 5, 9), (2, 5, 0), (2, 0, 3)])
def test_empty_input(shape):
    x = np.zeros(shape)
    r = batch_norm(x, activation="relu")
    g = batch_norm_backward(x, x, None, r.mean, r.variance, workspace=r.workspace)
    assert r.y.shape == g.dx.shape == shape
    assert np.isnan([r.mean, r.variance]).all()
    np.testing.assert_array_equal([g.dscale, g.dshift], np.zeros((2, shape[1])))


@pytest.mark.parametrize(
    "activation", [None, "relu", "relu6", Activation("leaky_relu", 0.1), Activation("clip", -1, 2)]
)
def test_gradients_agree_with_finite_differences(rng, activation):
    x, add, dy = (signed(rng, 3, 5, 3, 3) for _ in range(3))
    inputs = [x, 4 * signed(rng, 5), signed(rng, 5), add]

    def loss(x, scale, shift, add):
        statistics = reference.statistics(x)
        y = reference.batch_norm(x, scale, shift, *statistics, 1e-5, add, as_activation(activation))
        return (y * dy).sum()

    r = batch_norm(*inputs[:3], add=add, activation=activation)
    g = batch_norm_backward(dy, x, inputs[1], r.mean, r.variance, workspace=r.workspace)
    for i, gradient in enumerate([g.dx, g.dscale, g.dshift, g.dadd if activation else dy]):
        step = 1e-6 * rng.standard_normal(gradient.shape)
        up, down = (loss(*inputs[:i], inputs[i] + s, *inputs[i + 1 :]) for s in (step, -step))
        assert (gradient * step).sum() == pytest.approx((up - down) / 2, rel=1e-4)


@pytest.mark.parametrize("channel_axis", [1, -1])
def test_bits_depend_on_neither_threads_nor_caches(rng, set_threads, channel_axis):
    x, dy = signed(rng, 9, 24, 61, 40), signed(rng, 9, 24, 61, 40)
    results = set()
    for threads, cores, l3 in (1, 1, 2**30), (2, 2, 2**12), (5, 64, 2**12):
        set_threads(threads)
        with using_target(active_target()._replace(threads=cores, l3=l3)):
            r = batch_norm(x, activation="relu", channel_axis=channel_axis)
            g = batch_norm_backward(
                dy, x, None, r.mean, r.variance, workspace=r.workspace, channel_axis=channel_axis
            )
        results.add(b"".join(array.tobytes() for array in (*r[:3], *g[:3])))
    assert len(results) == 1


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        lambda x: x.tolist(),
        np.asfortranarray,
        lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    ],
)
def test_any_strides_and_types_give_the_same_result(rng, disguise):
    x, dy, scale = signed(rng, 3, 5, 3, 3), signed(rng, 3, 5, 3, 3), signed(rng, 10)[::2]
    clean = batch_norm(x, scale.copy(), activation="relu")
    r = batch_norm(disguise(x), scale, activation="relu")
    np.testing.assert_array_equal(r.y, clean.y)
    expected = batch_norm_backward(dy, x, scale, r.mean, r.variance, workspace=clean.workspace)
    g = batch_norm_backward(
        disguise(dy), disguise(x), scale, r.mean, r.variance, workspace=r.workspace
    )
    np.testing.assert_array_equal(g.dx, expected.dx)


def test_the_workspace_serves_any_layout_backward(rng):
    x, dy = signed(rng, 3, 27, 7, 11), signed(rng, 3, 27, 7, 11)
    r = batch_norm(Tensor(x, "nChw8c"), activation="relu")
    last = [np.ascontiguousarray(np.moveaxis(a, 1, -1)) for a in (dy, x)]
    g = batch_norm_backward(*last, None, r.mean, r.variance, workspace=r.workspace, channel_axis=-1)
    gated = dy * (np.asarray(r.y) > 0)
    expected = reference.batch_norm_backward(gated, x, None, r.mean, r.variance, 1e-5)
    assert g.dx.flags.c_contiguous
    assert_close(np.moveaxis(g.dx, -1, 1), expected[0], 2e-6)


def test_in_place_and_overlapping_outputs(rng):
    memory, dy = signed(rng, 4, 5, 3, 3), signed(rng, 3, 5, 3, 3)
    x = memory[:3].copy()
    r = batch_norm(x, add=dy[0, :, :1])
    assert_close(r.y, batch_norm(x).y + dy[0, :, :1], 1e-6)
    g = batch_norm_backward(dy, x, None, r.mean, r.variance)
    batch_norm(memory[:3], add=dy[0, :, :1], out=memory[1:])
    np.testing.assert_array_equal(memory[1:], r.y)
    same = x.copy()
    assert batch_norm(same, add=dy[0, :, :1], out=same).y is same
    np.testing.assert_array_equal(same, r.y)
    batch_norm_backward(dy, x, None, r.mean, r.variance, out=dy)
    np.testing.assert_array_equal(dy, g.dx)


def test_steps_take_pixels_of_any_pitch(rng, target):
    wide, result = guarded(signed(rng, 2, 5, 7, 40)), guarded(np.zeros((2, 5, 7, 40), np.float32))
    x, y = external(wide.shape), external(wide.shape)
    statistics = temporary((27,), np.float32), temporary((27,), np.float32)
    sweep = Sweep.over_pixels(70, 27, target)
    inner = x.narrow(-1, 13, 40), y.narrow(-1, 3, 30)
    Program(forward_steps(sweep, *inner, ChannelVectors(*statistics), 1e-5), [x, y]).run(
        wide, result
    )
    expected = np.zeros_like(result)
    expected[..., 3:30] = batch_norm(wide[..., 13:], channel_axis=-1).y
    np.testing.assert_array_equal(result, expected)


X, V = np.ones((2, 3, 4), np.float32), np.ones(3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": V}, "x must have 2 to 5 axes"),
        ({"x": "image"}, "x must be an array"),
        ({"scale": [1.0]}, r"scale must have shape \(3,\), got \(1,\)"),
        ({"mean": V}, "variance must be given"),
        ({"add": np.ones(3)}, r"add must have shape \(2, 3, 4\)"),
        ({"epsilon": -1}, "epsilon must be from 0"),
        ({"epsilon": np.nan}, "epsilon must be from 0"),
        ({"channel_axis": 3}, "channel_axis must be one of the 3 axes"),
        ({"x": Tensor(X), "channel_axis": -1}, "channel_axis must be 1"),
        ({"out": X.astype(float)}, "out must have dtype float32"),
        ({"out": X[:1].copy()}, "out must have shape"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        batch_norm(**{"x": X} | arguments)


def test_bad_backward_arguments_are_named():
    for dy, workspace, message in [
        (X[:1], None, "dy must have shape"),
        (X, np.zeros(3, np.uint8), "the one that the forward pass gave"),
        (X, batch_norm(X[:1], activation="relu").workspace, "got one from"),
        (X, batch_norm(X, activation="silu").workspace, "silu is not fused"),
    ]:
        with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
            batch_norm_backward(dy, X, None, V, V, workspace=workspace)


@every_layout
def test_no_layout_costs_a_reorder(rng, layout, monkeypatch, capsys):
    monkeypatch.setenv("WELDNN_VERBOSE", "1")
    x = Tensor(signed(rng, 3, 27, 7, 11), layout)
    r = batch_norm(x, add=x, activation="relu", epsilon=0.375)
    batch_norm_backward(x, x, None, r.mean, r.variance, workspace=r.workspace, epsilon=0.375)
    lines = [line for line in capsys.readouterr().err.splitlines() if "batch_norm" in line]
    assert len(lines) == 2
    assert not any("reorders" in line for line in lines)


def test_the_log_can_be_parsed_back(monkeypatch, capsys):
    monkeypatch.setenv("WELDNN_VERBOSE", "1")
    slope = Activation("leaky_relu", 1e-7)
    batch_norm(X, V, epsilon=0.125, activation=slope)
    text, _, kernel = capsys.readouterr().err.removeprefix("weldnn: ").partition("#")
    assert active_target().isa in kernel
    assert NormProblem.parse(text) == NormProblem(
        X.shape, Layout.CHANNELS_FIRST, 0.125, scale=True, activation=slope, workspace=True
    )


def test_the_workspace_tells_that_the_statistics_were_given():
    x, given = np.arange(12.0).reshape(4, 3), (np.zeros(3), np.full(3, 4.0))
    r = batch_norm(x + 1, None, None, *given, epsilon=0, activation="relu")
    g = batch_norm_backward(x, x + 1, None, *given, epsilon=0, workspace=r.workspace)
    np.testing.assert_array_equal(g.dx, x / 2)


def test_backward_refuses_a_workspace_from_another_epsilon():
    x = np.arange(12.0).reshape(4, 3)
    r = batch_norm(x, epsilon=0.5, activation="relu")
    with pytest.raises(ArgumentError, match=r"epsilon must be the forward pass's, 0\.5"):
        batch_norm_backward(x, x, None, r.mean, r.variance, workspace=r.workspace)
