"""The formulas' trigonometry and remainders, and their functions in float64 and on integers."""

import itertools

import numpy as np
import pytest
from graphs import graph_of, plan_for

from weldnn.core.functions import FUNCTIONS, TRIGONOMETRY, casts
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.kernels.common.formula import emitter

SPECIAL = [0, 1, -1, 0.5, 2, -2, 3, -3, np.inf, -np.inf, np.nan]


def test_every_function_has_vector_code():
    assert all(callable(emitter(name)) for name in FUNCTIONS | casts())


def results(functions, *arrays):
    """Each function's name, with what its kernel gives and what its definition does."""
    ops = [Elementwise.of(function, len(arrays)) for function in functions]
    graph = graph_of(lambda graph, *inputs: [graph.add(op, *inputs) for op in ops], *arrays)
    with np.errstate(over="ignore"):
        expected = [op.evaluate(*arrays)[0].astype(arrays[0].dtype) for op in ops]
    return zip(functions, plan_for(graph, *arrays).run(*arrays), expected, strict=True)


@pytest.mark.parametrize(
    ("dtype", "functions"),
    [("f4", TRIGONOMETRY), ("f8", (*TRIGONOMETRY, "exp", "expm1", "log", "softplus", "tanh"))],
)
def test_errors_are_a_few_units_in_the_last_place(target, dtype, functions):
    limits = np.finfo(dtype)
    sizes = [
        np.geomspace(limits.tiny * 16, limits.max / 2, 600),
        np.linspace(0, 3, 601),
        np.linspace(3, 90, 300),
        [89.4, 700, 709.7, 710.4],
        1 + np.outer([-1, 1], np.geomspace(limits.eps, 0.1, 40)).ravel(),
        np.geomspace(1, 2**21, 500).round() * np.pi / 2,  # where the digits cancel
    ]
    x = np.concatenate([SPECIAL, *sizes, *map(np.negative, sizes)]).astype(dtype)
    for function, found, expected in results(functions, x):
        tolerances = 6 * limits.eps, 2 * limits.tiny
        np.testing.assert_allclose(found, expected, *tolerances, err_msg=function)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_remainders_of_floats_are_exact(target, dtype):
    rng = np.random.default_rng(0)
    periods = rng.standard_normal(300).astype(dtype)
    multiples = periods * np.geomspace(1, 1e12, 300).round().astype(dtype)
    pairs = [*itertools.product(SPECIAL, repeat=2), *zip(multiples, periods, strict=True)]
    a, b = np.array(pairs, dtype).T.copy()
    for function, found, expected in results(["remainder", "modulo"], a, b):
        np.testing.assert_array_equal(found, expected, function)
        assert (np.signbit(found) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize("dtype", ["i1", "u2", "i8"])
def test_integers_at_their_limits(target, dtype):
    limits = np.iinfo(dtype)
    numbers = [limits.min, -7, -2, -1, 0, 1, 2, 3, 7, limits.bits - 1, limits.bits, limits.max]
    pairs = itertools.product([n for n in numbers if n >= limits.min], repeat=2)
    a, b = np.array([*pairs], dtype).T.copy()
    functions = ["remainder", "modulo", "power", "shift_left", "shift_right"]
    for function, found, expected in results(functions, a, b):
        np.testing.assert_array_equal(found, expected, function)
