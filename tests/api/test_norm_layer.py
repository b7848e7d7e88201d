import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support import assert_close, signed
from weldnn import Activation, ArgumentError, BatchNorm, Tensor
from weldnn.reference import norm as reference

every_width = pytest.mark.parametrize("channels", [3, 8, 17, 24])


def column(values, channels):
    return np.tile(np.reshape(values, (-1, 1, 1, 1)), (1, channels, 1, 1))


@every_width
@pytest.mark.parametrize(("unbiased", "variance"), [(False, 1.025), (True, 1.066667)])
def test_which_variance_is_tracked(channels, unbiased, variance):
    layer = BatchNorm(channels, unbiased_moving_variance=unbiased)
    y = layer.forward(column([1, 2, 3, 4], channels))
    assert_allclose(y, column([-1.341635, -0.447212, 0.447212, 1.341635], channels), atol=1e-6)
    assert_allclose(layer.moving_mean, 0.25)
    assert_allclose(layer.moving_variance, variance, rtol=1e-6)


@every_width
def test_one_value_a_channel(channels):
    layer = BatchNorm(channels, moving_average_fraction=0.99, unbiased_moving_variance=True)
    layer.shift = np.arange(channels)
    x = column([7], channels)
    assert_array_equal(layer.forward(x).ravel(), layer.shift)
    assert_allclose(layer.moving_variance, 0.99)
    assert not layer.backward(x).any()


@every_width
def test_an_empty_batch_changes_nothing(channels):
    layer, nothing = BatchNorm(channels), np.zeros((0, channels, 9))
    layer.backward(layer.forward(column([1, 2], channels)))
    before = layer.state()
    assert layer.backward(layer.forward(nothing)).shape == nothing.shape
    np.testing.assert_equal(layer.state(), before)
    assert not np.any([layer.dscale, layer.dshift])


@pytest.mark.parametrize("setting", [None, False, True])
def test_each_pass_decides_for_itself_at_any_size(setting):
    rng, layer = np.random.default_rng(0), BatchNorm(5, use_global_stats=setting, activation="relu")
    passes = [(True, 2, 3), (False, 2, 3), (True, 2, 3), (False, 4, 3), (True, 1, 6)]
    for training, batch, side in passes:
        x, dy = signed(rng, batch, 5, side, side) + 1, signed(rng, batch, 5, side, side)
        moving = layer.moving_mean.copy(), layer.moving_variance.copy()
        is_global = not training if setting is None else setting
        used = moving if is_global else reference.statistics(x)
        y = reference.batch_norm(x, layer.scale, layer.shift, *used, 1e-5)
        assert_close(layer.forward(x, training), np.maximum(y, 0))
        expected = reference.batch_norm_backward(
            dy * (y > 0), x, layer.scale, *used, 1e-5, is_global
        )
        for found, wanted in zip(
            (layer.backward(dy), layer.dscale, layer.dshift), expected, strict=True
        ):
            assert_close(found, wanted)
        weight = 0.1 * (training and not is_global)
        assert_allclose(layer.moving_variance, moving[1] * (1 - weight) + used[1] * weight, 1e-6)


def test_update_hands_over_scale_and_then_shift():
    layer, seen = BatchNorm(3), []
    layer.backward(layer.forward(column([1, 3], 3)) + 1)

    def descend(parameter, gradient):
        seen.append(parameter)
        parameter -= 0.1 * gradient

    layer.update(descend)
    assert [id(parameter) for parameter in seen] == [id(layer.scale), id(layer.shift)]
    assert_allclose([layer.scale, layer.shift], [[0.8] * 3, [-0.2] * 3], rtol=1e-5)


def test_no_update_is_lost_between_threads():
    layer = BatchNorm(3, moving_average_fraction=0.99)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(layer.forward, [column([1, 1], 3)] * 200))
    assert_allclose(layer.moving_mean, 1 - 0.99**200, rtol=1e-5)


def test_state_survives_a_file_and_a_pickle(tmp_path):
    layer = BatchNorm(3, epsilon=0.5, moving_average_fraction=0.7, unbiased_moving_variance=True)
    layer.forward(column([1, 2, 4], 3))
    np.savez(tmp_path / "state", **layer.state())
    with np.load(tmp_path / "state.npz") as saved:
        np.testing.assert_equal(BatchNorm.from_state(saved).state(), layer.state())
    np.testing.assert_equal(pickle.loads(pickle.dumps(layer)).state(), layer.state())


@pytest.mark.parametrize("options", [{}, {"momentum": 0.3}])
@pytest.mark.parametrize("affine", [True, False])
def test_an_imported_pytorch_layer_carries_on_alike(options, affine):
    torch = pytest.importorskip("torch")
    rng, module = np.random.default_rng(0), torch.nn.BatchNorm2d(5, affine=affine, **options)
    for tensor in module.state_dict().values():
        tensor.copy_(torch.from_numpy(np.asarray(1 + rng.random(tensor.shape))))
    layer = BatchNorm.from_state(module.state_dict(prefix="bn1."), **options)
    for training in (True, False):
        x = torch.from_numpy(signed(rng, 2, 5, 3, 3))
        assert_close(layer(x, training), module.train(training)(x).detach().numpy())
    assert_allclose(layer.moving_variance, module.running_var, rtol=1e-6)


VALUES = np.arange(1, 13).reshape(4, 3)


@pytest.mark.parametrize(
    ("state", "epsilon", "fraction", "axis"),
    [
        (list(VALUES), 1e-3, 0.99, -1),
        (["bn/gamma:0", "bn/beta:0", "bn/moving_mean:0", "bn/moving_variance:0"], 1e-3, 0.99, -1),
        (["weight", "bias", "_mean", "_variance"], 1e-5, 0.9, 1),
        (["_bn.w0", "_bn.wbias", "_bn.w1", "_bn.w2"], 1e-5, 0.9, 1),
    ],
)
def test_keras_and_paddle_conventions(state, epsilon, fraction, axis):
    if isinstance(state[0], str):
        state = dict(zip(state, VALUES[:, None] if "w0" in state[0] else VALUES, strict=True))
    layer = BatchNorm.from_state(state)
    assert_array_equal([layer.scale, layer.shift, layer.moving_mean, layer.moving_variance], VALUES)
    assert (layer.epsilon, layer.moving_average_fraction) == (epsilon, fraction)
    assert (layer.channel_axis, layer.unbiased_moving_variance) == (axis, False)
    assert BatchNorm.from_state(state, momentum=0.8).moving_average_fraction == 0.8


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda layer: layer.backward(np.ones((2, 3))), "needs a forward pass first"),
        (lambda layer: layer.forward(np.ones((2, 4))), "x must have 3 channels"),
        (lambda layer: setattr(layer, "scale", [2.0]), "scale must have shape"),
        (lambda _: BatchNorm(3, moving_average_fraction=2), "fraction must be from 0 to 1"),
        (lambda _: BatchNorm(3, activation="gelu"), "activation must be one of"),
        (lambda _: BatchNorm.from_state({"weight": [1]}), "one batch norm's"),
        (lambda _: BatchNorm.from_state(list(VALUES[:3])), "need their names"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ArgumentError, match=message):
        misuse(BatchNorm(3))


@pytest.mark.parametrize(
    "options",
    [
        {"channel_axis": -1},
        {"use_global_stats": True},
        {"use_global_stats": False},
        {"activation": "relu"},
        {"activation": Activation("clip", -0.5, 0.25), "channel_axis": 3},
    ],
)
def test_state_holds_every_setting(options, tmp_path):
    layer = BatchNorm(4, **options)
    x = np.random.default_rng(0).standard_normal((2, 4, 3, 4), np.float32)
    layer(x)
    np.savez(tmp_path / "state.npz", **layer.state())
    with np.load(tmp_path / "state.npz") as state:
        assert all(entry.dtype.kind in "bif" for entry in state.values())
        twin = BatchNorm.from_state(state)
    for training in False, True:
        np.testing.assert_array_equal(twin(x, training), layer(x, training))


def add_result(x, y):
    x += y


def swap_two_images(x, y):
    x[:2] = x[1::-1].copy()


def nudge_last_value(x, y):
    x[-1, -1, -1, -1] = np.nextafter(x[-1, -1, -1, -1], np.float32(9))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("change", [add_result, swap_two_images, nudge_last_value])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.swapaxes(0, 3), lambda x: x[::-1, :, ::2]]
)
def test_backward_raises_if_x_has_changed(view, change, training):
    rng = np.random.default_rng(0)
    layer, x = BatchNorm(5), view(signed(rng, 3, 5, 21, 19))
    change(x, y := layer.forward(x, training))
    with pytest.raises(ArgumentError, match="x has changed since forward"):
        layer.backward(y)
    assert not layer.dshift.any()


def test_backward_raises_if_a_blocked_tensor_has_changed():
    rng = np.random.default_rng(0)
    layer, x = BatchNorm(5), Tensor(signed(rng, 3, 5, 4, 4), "nChw8c")
    layer.backward(y := layer.forward(x))
    x.storage[...] += y.storage
    with pytest.raises(ArgumentError, match="x has changed since forward"):
        layer.backward(y)


def test_backward_keeps_all_else_as_forward_had_it():
    rng, layer = np.random.default_rng(0), BatchNorm(5, activation="relu")
    x, dy = signed(rng, 3, 5, 4, 5).astype(np.float64), signed(rng, 3, 5, 4, 5)
    y = layer.forward(x)
    expected = layer.backward(dy)
    x += y  # the layer has its own float32 copy
    y[...], layer.scale[...], layer.shift[...], layer.moving_mean[...] = -1, 3, -9, 7
    layer.epsilon, layer.channel_axis, layer.activation, layer.use_global_stats = 1, -1, None, True
    assert_array_equal(layer.backward(dy), expected)
