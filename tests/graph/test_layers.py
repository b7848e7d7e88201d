"""The layers that are composed of simpler operations, against PyTorch and NumPy."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graphs import channels_last, check, kernels, laid_out, run
from support import assert_close, signed, small_integers

from weldnn.graph.compose import Composer
from weldnn.graph.ir import constant_value

rng = np.random.default_rng(0)


def composing(method, **options):
    return lambda graph, *inputs, **more: method(Composer(graph), *inputs, **options, **more)


def by_torch(function, *arguments, **options):
    doubles = (torch.tensor(a).double() if isinstance(a, np.ndarray) else a for a in arguments)
    return function(*doubles, **options).numpy()


def test_matmul_is_exact_on_small_integers(target):
    a, b = small_integers(rng, 2, 1, 13, 5), small_integers(rng, 3, 5, 83)
    for order in [(0, 1, 2), (0, 2, 1)]:
        y = run(composing(Composer.matmul), laid_out(a, range(4)), laid_out(b, order))
        np.testing.assert_array_equal(y, a @ b)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((2, 3, 300), (300, 17)),
        ((3, 1), (1, 4)),
        ((3, 0), (0, 4)),
        ((0, 3), (3, 4)),
    ],
)
def test_matmul_follows_numpy(left, right):
    a, b = small_integers(rng, *left), small_integers(rng, *right)
    np.testing.assert_array_equal(run(composing(Composer.matmul), np.asfortranarray(a), b), a @ b)
    fixed = run(lambda graph, x: Composer(graph).matmul(x, constant_value(b)), a)
    np.testing.assert_array_equal(fixed, a @ b)


def test_a_constant_right_side_is_a_dense_layer():
    weight = constant_value(signed(rng, 8, 20))
    plan = check(lambda graph, x: Composer(graph).matmul(x, weight), signed(rng, 2, 3, 8))
    assert [name.split(",")[0] for name in kernels(plan)] == ["dense"]


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
def test_depth_and_space(layout):
    x = layout(signed(rng, 2, 18, 6, 9))
    deep, shallow = (
        composing(f, block=3) for f in (Composer.space_to_depth, Composer.depth_to_space)
    )
    assert_close(run(partial(shallow, mode="CRD"), x), by_torch(F.pixel_shuffle, x, 3), 0)
    assert_close(run(partial(deep, mode="CRD"), x), by_torch(F.pixel_unshuffle, x, 3), 0)
    y = run(shallow, x)
    np.testing.assert_array_equal(y[:, :, 1::3, 2::3], x[:, 10:12])
    np.testing.assert_array_equal(run(deep, y), x)


@pytest.mark.parametrize("groups", [1, 4, 20])
def test_group_norm(target, groups):
    x, scale, shift = signed(rng, 2, 20, 5, 7), signed(rng, 20), signed(rng, 20)

    def build(graph, x, scale, shift):
        return Composer(graph).group_norm(x, groups, scale, shift, 1e-5)

    for image in (x, channels_last(x)):
        assert_close(
            run(build, image, scale, shift), by_torch(F.group_norm, x, groups, scale, shift)
        )


def test_layer_norm(target):
    x, scale, shift = signed(rng, 3, 5, 37), signed(rng, 5, 37), signed(rng, 5, 37)
    y = run(
        lambda graph, x, *affine: Composer(graph).layer_norm(x, 1, *affine, 1e-5), x, scale, shift
    )
    assert_close(y, by_torch(F.layer_norm, x, (5, 37), scale, shift))


def test_layer_norm_of_float64_rows():
    x = rng.standard_normal((3, 37))
    y = run(lambda graph, x: Composer(graph).layer_norm(x, 1, None, None, 1e-5), x)
    assert_close(y, by_torch(F.layer_norm, x, (37,)), 1e-12)


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("groups", [2, 8])
def test_statistics_are_stable(layout, groups):
    build = composing(Composer.group_norm, groups=groups, scale=None, shift=None, epsilon=1e-5)
    x = signed(rng, 1, 8, 150, 150) + 1e4
    assert np.abs(run(build, layout(x)) - by_torch(F.group_norm, x, groups)).max() < 2e-3
    assert not run(build, layout(np.full_like(x, 1.2345e10))).any()


@pytest.mark.parametrize("size", [1, 5, 51])
def test_local_response_norm(size):
    x = channels_last(signed(rng, 2, 19, 3, 4) * 10)
    y = run(lambda graph, x: Composer(graph).local_response_norm(x, size, 0.1, 0.75, 2), x)
    assert_close(y, by_torch(F.local_response_norm, x, size, 0.1, 0.75, 2))
