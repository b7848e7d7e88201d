"""The graph's gradient operations against their definitions, on every instruction set."""

import numpy as np
import pytest
from support import assert_close, guarded, signed, small_integers

from weldnn.core.dtype import FLOAT32
from weldnn.core.sizes.symbolic import Span
from weldnn.core.window import make_window
from weldnn.graph.ir import Graph, Value, make_node
from weldnn.graph.ops.conv import ConvTranspose
from weldnn.graph.ops.conv_backward import BiasGradient, WeightGradient
from weldnn.graph.ops.pool import make_pool
from weldnn.graph.ops.pool_backward import MaxPoolWithChoices, PoolGradient
from weldnn.graph.ops.resample import Extend, Resize, Take
from weldnn.graph.ops.resample_backward import ResampleGradient
from weldnn.graph.plan.planner import load_graph
from weldnn.kernels.candidates import Direction, choose_schedule
from weldnn.kernels.common.schedule import GradientBand
from weldnn.runtime import Program, constant, fuse, temporary
from weldnn.runtime.regions import strides_in_order


def run_both(rng, op, *arrays):
    """Pairs of actual and expected results, with every float tensor in a random layout."""

    def order(tensor):
        rank = len(tensor.shape)
        is_last = tensor.dtype != np.float32 or (rank > 1 and rng.random() < 0.5)
        return (0, *range(2, rank), 1) if is_last else tuple(range(rank))

    def placed(array):
        axes = order(array)
        copy = guarded(array.transpose(axes), at_end=rng.random() < 0.5)
        return copy.transpose(np.argsort(axes))

    inputs = [Value(array.shape, array.dtype) for array in arrays]
    node, given = make_node(op, *inputs), [*map(placed, arrays)]
    plan = load_graph(
        Graph(inputs, [node], list(node.outputs)),
        input_strides=[tuple(s // array.itemsize for s in array.strides) for array in given],
        output_strides=[strides_in_order(y.shape, order(y)) for y in node.outputs],
    )
    return list(zip(plan.run(*given), op.evaluate(*arrays), strict=True))


def check_exactly(rng, op, *arrays):
    pairs = run_both(rng, op, *arrays)
    for actual, expected in pairs:
        np.testing.assert_array_equal(actual, expected, err_msg=f"{op} on {arrays[0].shape}")
    return [actual for actual, _ in pairs]


@pytest.mark.parametrize(
    ("batch", "inputs", "outputs"), [(1, 1, 1), (0, 5, 3), (16, 300, 530), (2500, 33, 10)]
)
def test_dense_gradients(target, batch, inputs, outputs):
    rng, window = np.random.default_rng(batch), make_window((), ())
    x, dy = small_integers(rng, batch, inputs), small_integers(rng, batch, outputs)
    check_exactly(rng, WeightGradient(window), dy, x)
    check_exactly(rng, ConvTranspose(window), dy, small_integers(rng, outputs, inputs))
    check_exactly(rng, BiasGradient(), dy)


def random_pool_input(rng):
    rank = rng.choice([1, 2, 2, 3])
    kernel, stride, dilation = (rng.integers(1, most + 1, rank) for most in (3, 3, 2))
    size = ((kernel - 1) * dilation + rng.integers(1, 9, rank)).tolist()
    window = make_window(size, kernel, stride, rng.integers(0, 3, (rank, 2)), dilation)
    return window, (2, int(rng.choice([3, 8, 17, 24, 70])), *size)


def test_max_pool_gradient_follows_first_maxima_and_nans(target):
    rng = np.random.default_rng(target.lanes)
    for _ in range(4):
        window, shape = random_pool_input(rng)
        window = make_pool(window, average=False, ceil_mode=rng.random() < 0.5).window
        x = rng.choice(np.float32([-np.inf, -np.inf, -1, 0, 0, 1, 2, 2, np.nan]), shape)
        y, choices = check_exactly(rng, MaxPoolWithChoices(window), x)
        check_exactly(rng, PoolGradient(window), small_integers(rng, *y.shape), choices)


def test_max_pool_gradient_with_more_taps_than_a_byte_counts():
    rng, window = np.random.default_rng(0), make_window((20, 19), 17, 2)
    y, choices = check_exactly(rng, MaxPoolWithChoices(window), signed(rng, 2, 24, 20, 19))
    assert choices.max() > 255
    check_exactly(rng, PoolGradient(window), small_integers(rng, *y.shape), choices)


def test_average_pool_gradient(target):
    rng = np.random.default_rng(target.lanes)
    for ceil_mode, count_padding in np.ndindex(2, 2):
        window, shape = random_pool_input(rng)
        pool = make_pool(window, average=True, ceil_mode=ceil_mode, count_padding=count_padding)
        dy = signed(rng, *shape[:2], *pool.window.output)
        assert_close(*run_both(rng, PoolGradient(pool.window, pool.counted), dy)[0])


@pytest.mark.parametrize(("groups", "kernel", "stride"), [(1, 1, 1), (1, 3, 2), (24, 3, 2)])
def test_weight_gradient_band_by_band(target, groups, kernel, stride):
    rng, window = np.random.default_rng(0), make_window((9, 7), kernel, stride, kernel // 2)
    x, dy = small_integers(rng, 3, 24, 9, 7), small_integers(rng, 3, 24, *window.output)
    op = WeightGradient(window, groups)
    schedule = choose_schedule(
        op.problem(dy.shape, x.shape), target, "direct", Direction.WEIGHT_GRADIENT
    )
    (expected,), sums = op.evaluate(dy, x), temporary((3, *schedule.sums_shape), FLOAT32)
    x, dy = (constant(guarded(np.moveaxis(array, 1, -1))) for array in (x, dy))
    actual, steps = np.empty(expected.shape, np.float32), []
    for rows in (range(2), range(2, window.output[0])):
        inputs, band = window.band(Span(rows.start, len(rows)))
        images = dy[:, rows.start : rows.stop], x[:, inputs.start : inputs.stop]
        steps.append(schedule.band_step(GradientBand(band, *images, len(steps), images), sums))
    Program([fuse([steps], 3), *schedule.finish_steps(sums, constant(actual))]).run()
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "forward",
    [
        Resize((2, 17, 10, 12)),
        Resize((2, 17, 3, 2)),
        Resize((2, 17, 5, 6)),
        Resize((2, 17, 0, 6)),
        Resize((2, 17, 160, 7), "linear", "half_pixel"),
        Resize((2, 9, 8, 4), "cubic", "align_corners"),
        Extend((0, 0, 2, 1), (0, 0, 0, 3), "reflect"),
        Take(3, (0, -1, 0)),
    ],
    ids=lambda op: op.label,
)
def test_resampling_gradient_is_the_transpose(target, forward):
    rng = np.random.default_rng(target.lanes)
    x = signed(rng, 2, 17, 5, 6)
    (y,) = forward.evaluate(x.astype(np.float64))
    dy = signed(rng, *y.shape)
    ((actual, expected),) = run_both(rng, ResampleGradient(forward, x.shape), dy)
    assert_close(actual, expected)
    assert np.vdot(expected, x.astype(np.float64)) == pytest.approx(np.vdot(dy, y))
