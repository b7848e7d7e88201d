"""Reductions and softmax."""

import numpy as np
import pytest
from graphs import channels_last, check, kernels, laid_out, run
from support import assert_close, signed

from weldnn import ArgumentError
from weldnn.core.expression import call
from weldnn.graph.ops.reduce import Extremes, Reduce
from weldnn.graph.ops.softmax import Softmax

rng = np.random.default_rng(0)


@pytest.mark.parametrize("function", ["sum", "mean", "prod", "max", "min"])
def test_each_function_along_rows_and_columns(target, function):
    x = signed(rng, 5, 83)
    for axis in (0, 1):
        expected = getattr(np, function)(x.astype(np.float64), axis, keepdims=True)
        assert_close(run(Reduce(function, (axis,)), laid_out(x, (0, 1))), expected)


def test_any_axes_in_any_layout():
    for _ in range(150):
        shape = rng.choice([1, 2, 3, 17, 70], 4, p=[0.2, 0.25, 0.25, 0.2, 0.1])
        axes = tuple(np.flatnonzero(rng.integers(2, size=4)).tolist())
        x = laid_out(signed(rng, *shape) + 1, rng.permutation(4))
        check(Reduce("mean", axes), x, output_orders=[tuple(rng.permutation(4).tolist())])


@pytest.mark.parametrize("shape", [(2, 300, 23, 29), (1, 3, 200, 201)])
@pytest.mark.parametrize("axes", [(2, 3), (0, 2, 3), (0, 1, 2, 3)])
def test_long_reductions_give_the_same_bits_on_any_threads(shape, axes, set_threads):
    for x in (plain := signed(rng, *shape) + 1, channels_last(plain)):
        assert len(check(Reduce("mean", axes), x).plan.entries) == 1
        results = set()
        for threads in (1, 2, 3):
            set_threads(threads)
            results.add(run(Reduce("mean", axes), x).tobytes())
        assert len(results) == 1


def test_formula_of_strided_and_broadcast_operands():
    x, y = signed(rng, 6, 80)[::-1, ::2], signed(rng, 6, 1)
    for axes in [(0,), (1,)]:
        check(Reduce("sum", axes, call("multiply", 2)), x, y)


@pytest.mark.parametrize("function", ["max", "min"])
def test_extremes_keep_nan(target, function):
    x = signed(rng, 83, 83)
    np.fill_diagonal(x, np.nan)
    for axis in (0, 1):
        assert np.isnan(run(Reduce(function, (axis,)), x)).all()


def test_reducing_nothing_gives_the_identity():
    x = np.zeros((2, 0, 3), np.float32)
    for function, expected in {"sum": 0, "prod": 1, "max": -np.inf, "mean": np.nan}.items():
        np.testing.assert_array_equal(run(Reduce(function, (1,)), x), np.full((2, 1, 3), expected))


@pytest.mark.parametrize("axes", [(0, 0), (2,), (-1,)])
def test_bad_axes_are_refused(axes):
    with pytest.raises(ArgumentError, match="axes must be distinct"):
        Reduce("sum", axes).shapes((2, 3))


@pytest.mark.parametrize("log", [False, True])
def test_softmax_along_each_axis(target, log):
    for shape in [(2, 37, 19), (3, 1, 2), (1, 2, 1)]:
        x = laid_out(signed(rng, *shape) * 5 + 1000, (0, 2, 1))
        for axis in range(3):
            check(Softmax(axis, log), x)


def test_softmax_of_masked_and_nan_scores():
    x = np.zeros((2, 20), np.float32)
    x[0, 2:], x[1, 19] = -np.inf, np.nan
    y = run(Softmax(1), x)
    assert y[0].tolist() == [0.5, 0.5] + [0] * 18
    assert np.isnan(y[1]).all()
    assert kernels(check(Softmax(1), x[:1])) == ["softmax"]


def test_log_softmax_of_a_certain_class():
    y = run(Softmax(0, log=True), np.float32([0, -18, -18]))
    np.testing.assert_allclose(y[0], -2 * np.exp(-18), 1e-6)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [("mean", "i1"), ("sum", "i8"), ("prod", "u4"), ("max", "i4"), ("min", "?"), ("max", "f8")],
)
def test_other_types_are_reduced_exactly(function, dtype):
    x = rng.integers(-(2**62), 0, (83, 300)) | 1
    x = (x % 200 > 0 if dtype == "?" else x).astype(dtype)
    for axes in (0,), (1,), (0, 1):
        if function == "mean":
            expected = np.trunc(x.mean(axes, keepdims=True))
        else:
            expected = getattr(np, function)(x.astype(object), axes, keepdims=True)
            expected = (expected % 2**64).astype("u8") if x.dtype.kind in "iu" else expected
        op = Reduce(function, axes)
        for found in run(op, x), op.evaluate(x)[0]:
            np.testing.assert_array_equal(found, expected.astype(dtype), strict=True)


@pytest.mark.parametrize("shape", [(1,), (3, 37), (5, 70, 61)])
def test_extremes_count_zero_and_keep_nan(target, shape):
    x = laid_out(signed(rng, *shape), rng.permutation(len(shape)))
    for tensor in x, abs(x) + 1, -abs(x) - 1:
        check(Extremes(), tensor)
    x.flat[-1] = np.nan
    check(Extremes(), x)
