"""One plan serves a class of sizes, with the bits that a plan for one size gives."""

import numpy as np
import pytest

import weldnn
from tests.onnx_models import agree, kernels, parse
from tests.support import guarded, signed
from weldnn.runtime import cache

RNG = np.random.default_rng(0)


def weight(*shape):
    return signed(RNG, *shape) / np.float32(np.prod(shape[1:]) ** 0.5)


def detector():
    body = """
        stem = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, first)
        wide = Conv<pads = [1, 1, 1, 1]>(stem, square)
        small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(wide)
        deep = Conv<pads = [1, 1, 1, 1], group = 32>(small, depthwise)
        up = Resize(deep, "", twice)
        both = Concat<axis = 1>(up, wide)
        gate = GlobalAveragePool(both)
        gated = Mul(both, gate)
        head = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(gated, spread)
        cells = Reshape(head, flat)
        y = Softmax<axis = 1>(cells)
    """
    model = parse(
        "(float[n, 3, h, w] x) => (float[n, 8, ?] y)",
        body,
        first=weight(32, 3, 3, 3),
        square=weight(32, 32, 3, 3),
        depthwise=weight(32, 1, 3, 3),
        spread=weight(64, 8, 4, 4),
        twice=[1.0, 1.0, 2.0, 2.0],
        flat=[0, 8, -1],
    )
    return model, lambda i: {"x": signed(RNG, 3 + i % 2, 3, 68 + 4 * i, 128 - 4 * (i * 7 % 13))}


def encoder():
    body = """
        sizes = Shape(x)
        length = Gather(sizes, one)
        row = Unsqueeze(length, front)
        places = Slice(table, front, row, front)
        placed = Add(x, places)
        keys = Transpose<perm = [0, 2, 1]>(placed)
        scores = MatMul(placed, keys)
        squashed = Tanh(scores)
        count = Cast<to = 1>(length)
        shares = Div(squashed, count)
        mixed = MatMul(shares, placed)
        ramp = Range(zero, count, step)
        column = Unsqueeze(ramp, last)
        wave = Sin(column)
        y = Add(mixed, wave)
    """
    numbers = {"one": 1, "front": [0], "last": [-1], "zero": 0.0, "step": 1.0}
    model = parse(
        "(float[1, n, 24] x) => (float[1, n, 24] y)", body, table=weight(512, 24), **numbers
    )
    return model, lambda i: {"x": signed(RNG, 1, 300 + 17 * i, 24)}


def stretcher():
    """A size from the data, and one that has to cross into the next partition."""
    body = """
        sizes = Shape(x)
        total = ReduceSum(durations)
        wanted = Concat<axis = 0>(total, sizes)
        spread = Expand(x, wanted)
        y = Relu(spread)
    """
    model = parse("(float[n] x, int64[n] durations) => (float[?, n] y)", body)
    return model, lambda i: {"x": signed(RNG, 40 + i), "durations": np.full(40 + i, 2)}


@pytest.mark.parametrize("make", [detector, encoder, stretcher])
def test_new_sizes_need_no_new_plans(make, set_threads):
    proto, feed = make()
    feeds = [feed(i) for i in range(12)]
    model = agree(proto, *feeds)
    partitions = len(model._parts(feeds[0]))
    assert model._plans.misses <= 3 * partitions
    set_threads(1)
    for given in feeds[3], feeds[10]:
        tight = {name: guarded(array) for name, array in given.items()}
        np.testing.assert_array_equal(model(**tight), weldnn.load(proto)(**given))


def test_sizes_that_keep_coming_get_a_plan_of_their_own():
    proto, feed = stretcher()
    model, other = weldnn.load(proto), feed(1)
    model(**feed(0))
    general = model(**other)
    misses = model._plans.misses
    for _ in range(cache._REPEATS_WORTH_TUNING + 2):
        np.testing.assert_array_equal(model(**other), general)
    assert model._plans.misses == misses + 2


def test_sizes_that_do_not_fit_each_other_still_raise():
    model = weldnn.load(parse("(float[n] a, float[m] b) => (float[n] y)", "y = Add(a, b)"))
    for size in 40, 41, 42:
        assert model(np.ones(size), np.ones(size)).shape == (size,)
    with pytest.raises(weldnn.ModelError, match=r"broadcast together, got shapes .*43.*44"):
        model(np.ones(43), np.ones(44))
    assert model(np.ones(45), np.ones(1)).tolist() == [2] * 45
    assert model(np.ones(0), np.ones(0)).shape == (0,)


@pytest.mark.parametrize("view", [np.s_[:, :], np.s_[::-1, :], np.s_[:, ::2]])
def test_open_inputs_may_have_any_strides(view):
    model = weldnn.load(parse("(float[n, m] x) => (float[n, m] y)", "y = Neg(x)"))
    for size in range(70, 76):
        for x in signed(RNG, size, size + 9)[view], signed(RNG, size, size + 9).T[view]:
            np.testing.assert_array_equal(model(x), -x)


def test_an_operator_that_needs_the_numbers_gets_a_plan_for_each_size():
    body = 'y = Resize<mode = "linear">(x, "", scales)'
    proto = parse("(float[1, 2, n] x) => (float[1, 2, ?] y)", body, scales=[1.0, 1.0, 1.7])
    agree(proto, *({"x": signed(RNG, 1, 2, size)} for size in range(40, 60)))


@pytest.mark.parametrize(
    "line",
    [
        "y = ReduceProd<noop_with_empty_axes = 1>(real)",
        "y = Min(real, huge)",
        "y = Mul(real, negative_zero)",
        "wrapped = Add(sizes, largest) y = Cast<to = 1>(wrapped)",
    ],
)
def test_arithmetic_on_sizes_is_that_of_their_type(line):
    numbers = {"huge": 1e30, "negative_zero": -0.0, "largest": 2**63 - 1}
    body = f"sizes = Shape(x) real = Cast<to = 1>(sizes) {line}"
    proto = parse("(float[n, m] x) => (float[2] y)", body, 18, **numbers)
    feeds = [{"x": np.zeros((size, 50), np.float32)} for size in (40, 41, 42)]
    assert np.signbit(agree(proto, *feeds)(**feeds[0])).all() == ("zero" in line or "Add" in line)


def test_an_input_of_unknown_rank_has_open_sizes():
    model = weldnn.load(parse("(float[] x) => (float[] y)", "y = Neg(x)"))
    for size in range(40, 50):
        assert model(np.ones((size, 2))).tolist() == [[-1, -1]] * size
    assert model._plans.misses == 2


@pytest.mark.parametrize(("channels", "tile"), [(64, "F(4,3)"), (192, "F(2,3)")])
def test_heavy_layers_keep_to_small_tiles_at_open_sizes(channels, tile):
    """So that all classes of sizes share one packed copy of their weights."""
    signature, w = (
        f"(float[1, {channels}, h, w] x) => (float[] y)",
        weight(channels, channels, 3, 3),
    )
    model = weldnn.load(parse(signature, "y = Conv<pads = [1, 1, 1, 1]>(x, square)", square=w))
    for size in 70, 71, 72:
        chosen = kernels(model, x=signed(RNG, 1, channels, size, size))
    assert any(tile in kernel for kernel in chosen), chosen


def test_a_selection_from_sizes_that_met_a_weight():
    body = """s = Shape(x) f = Cast<to = 1>(s) p = MatMul(f, w) y = Compress(p, wanted)"""
    model = parse(
        "(float[n, m] x) => (float[] y)", body, w=weight(2, 3), wanted=[True, False, True]
    )
    agree(model, *({"x": signed(RNG, 5, size)} for size in (5, 6, 7)))
