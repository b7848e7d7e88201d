import numpy as np
import pytest

from tests.support import assert_close, guarded, signed
from weldnn import Activation
from weldnn.api.framework import Layout, Tensor, batch_norm, batch_norm_backward
from weldnn.jit.host import active_target, using_target
from weldnn.reference import norm as reference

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
def test_streamed_and_backwards_passes(rng, layout):
    with using_target(active_target()._replace(l3=4096, cores=64)):
        check_both_directions(rng, (4, 32, 48, 48), layout)
