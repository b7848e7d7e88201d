"""Random numbers, which kernels draw anew in each run."""

import math
import os

import numpy as np
import pytest
from graphs import check

import weldnn
from tests.onnx_models import parse, session
from weldnn.graph.ops.random import Stream, Uniform

COUNT = 100_003


def load(body, result="float"):
    return weldnn.load(parse(f"(float[] x) => ({result}[] y)", body), strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_kernel_draws_what_the_definition_does(target, dtype):
    op = Uniform((3, 2999), np.dtype(dtype), Stream(1.0))
    check(op, tolerance=0)


@pytest.mark.parametrize(
    ("node", "cdf"),
    [
        ("RandomUniformLike<low=-1.0, high=3.0", lambda y: (y + 1) / 4),
        ("RandomNormalLike<mean=1.0, scale=2.0", lambda y: math.erfc((1 - y) / 8**0.5) / 2),
    ],
)
def test_numbers_have_their_distribution_and_are_independent(node, cdf):
    model = load(f"y = {node}, seed=3.0>(x)")
    first, second = (model(np.zeros(COUNT)) for _ in range(2))
    distance = np.array([*map(cdf, np.sort(first))]) - np.linspace(0, 1, COUNT)
    assert abs(distance).max() < 2 / COUNT**0.5  # Kolmogorov and Smirnov's, at about 0.1%
    for other in second, np.roll(first, 1), np.roll(second, 1):
        assert abs(np.corrcoef(first, other)[0, 1]) < 4 / COUNT**0.5


def test_bernoulli_follows_each_probability():
    y = load("y = Bernoulli<dtype=9, seed=0.0>(x)", "bool")(np.tile([0, 0.2, 1], (COUNT, 1)))
    assert y.dtype == bool
    assert y.mean(0).tolist() == [0, pytest.approx(0.2, abs=0.005), 1]


@pytest.mark.parametrize(("code", "result"), [(6, "int32"), (7, "int64")])
def test_multinomial_draws_as_onnx_runtime_does(code, result):
    body = f"y = Multinomial<dtype={code}, sample_size={COUNT}, seed=1.0>(x)"
    x = np.float32([[0, 1, 2, -1], [900, -np.inf, 901, -np.inf], [np.nan, 0, np.inf, -1e30]])
    x = np.vstack([x, np.full((1, 4), -np.inf, "f")])
    model = load(body, result)
    (expected,) = session(parse(f"(float[] x) => ({result}[] y)", body)).run(None, {"x": x})
    first, second = model(x), model(x)
    assert (first.shape, first.dtype) == (expected.shape, expected.dtype)
    ours, theirs = ((y[..., None] == np.arange(5)).mean(1) for y in (first, expected))
    np.testing.assert_allclose(ours, theirs, atol=3 / COUNT**0.5)
    np.testing.assert_array_equal(ours == 0, theirs == 0)
    assert abs(np.corrcoef(first[0], second[0])[0, 1]) < 4 / COUNT**0.5
    np.testing.assert_array_equal(load(body, result)(x), first)


def test_multinomial_takes_open_sizes_and_refuses_other_ranks():
    model = load("y = Multinomial(x)", "int32")
    for batch, classes in (1, 1), (5, 37), (6, 41), (0, 3):
        picks = np.arange(batch)[:, None] * 7
        np.testing.assert_array_equal(model(1000.0 * (picks == np.arange(classes))), picks)
    with pytest.raises(weldnn.ModelError, match=r"logits of shape \(3,\)"):
        model(np.zeros(3))


def test_a_seed_fixes_the_series_of_runs_at_any_size_and_threads(set_threads):
    a, b = (load("y = RandomUniformLike<seed=5.0>(x)") for _ in range(2))
    a(np.zeros(7)), b(np.zeros(COUNT))
    expected = a(np.zeros(COUNT))
    set_threads(1)
    np.testing.assert_array_equal(b(np.zeros(COUNT)), expected)


def test_without_a_seed_no_run_or_model_repeats_another():
    body = "n = RandomNormal<shape=[8], dtype=10>() y = Neg(n)"
    a, b = (load(body, "float16") for _ in range(2))
    draws = [model(np.zeros(1)) for model in (a, a, b)]
    assert len({y.tobytes() for y in draws}) == 3
    assert draws[0].dtype == np.float16


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_draws_its_own_numbers():
    model, (reader, writer) = load("y = RandomUniformLike(x)"), os.pipe()
    model(np.zeros(8))
    if not (child := os.fork()):
        try:
            os.write(writer, model(np.zeros(8)).tobytes())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with os.fdopen(reader, "rb") as pipe:
        theirs = np.frombuffer(pipe.read(), np.float32)
    assert (theirs != model(np.zeros(8))).all()


def test_dropout_of_a_constant_is_drawn_in_each_run():
    body, constants = "y = Dropout(w, r, t)", {"r": np.float32(0.5), "t": np.bool_(True)}
    model = parse("(float[1] x) => (float[?] y)", body, w=np.ones(200, "f"), **constants)
    with pytest.warns(UserWarning, match="Dropout"):
        model = weldnn.load(model)
    assert not np.array_equal(model(np.zeros(1)), model(np.zeros(1)))
