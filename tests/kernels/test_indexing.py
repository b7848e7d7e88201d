"""The kernels that follow, find and order indices give exactly what their definitions give."""

import numpy as np
import pytest
from graphs import channels_last, graph_of, plan_for, run
from support import guarded, signed, small_integers

from weldnn.core.errors import ArgumentError
from weldnn.core.window import make_window
from weldnn.graph.ops.indexing.addressed import Addressing, Gather, Scatter
from weldnn.graph.ops.indexing.along_axis import ArgBest, CumSum, TopK
from weldnn.graph.ops.indexing.counted import NonMaxSuppression, NonZero
from weldnn.graph.ops.indexing.pool import IndexedMaxPool

rng = np.random.default_rng(0)
ROWS, CELLS = Addressing((0,), (None, 1)), Addressing((1,), (0, None))
SPECIAL = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45])


def both_ways(op, *arrays):
    def build(graph, *inputs):
        graph.add(op, *inputs)
        return [*graph.nodes[-1].outputs]

    found = plan_for(graph_of(build, *arrays), *arrays).run(*arrays)
    return found, op.evaluate(*arrays)


def exact(op, *arrays):
    for found, expected in zip(*both_ways(op, *arrays), strict=True):
        np.testing.assert_array_equal(found, expected.astype(found.dtype), strict=True)


def exact_within_length(op, axis, *arrays):
    (room, length), (expected, count) = both_ways(op, *map(guarded, arrays))
    assert length == count
    np.testing.assert_array_equal(*(r.take(range(count.item()), axis) for r in (room, expected)))
    return count.item()


def indices_into(size, *shape):
    return guarded(rng.integers(-size, size, (*shape, 1)))


def with_special_values(*shape):
    x = small_integers(rng, *shape)
    return guarded(np.where(rng.random(shape) < 0.1, rng.choice(SPECIAL, shape), x))


@pytest.mark.parametrize("width", [3, 37, 2500])
def test_rows_and_cells_are_gathered_and_scattered(target, width):
    x, updates = guarded(signed(rng, 7, width)), guarded(signed(rng, 20, width))
    exact(Gather(ROWS), x, indices_into(7, 20))
    exact(Gather(CELLS), x, indices_into(width, 5, width))
    exact(Scatter(ROWS, "add"), x, indices_into(7, 20), updates)
    exact(Scatter(CELLS), x, indices_into(width, 5, width), updates[-5:])


def test_a_gather_follows_the_layout_of_its_data():
    x, op = channels_last(signed(rng, 1, 19, 6, 5)), Gather(Addressing((2,), (0, 1, None, 3), 2))
    exact(op, x, indices_into(6, 4))
    program = plan_for(graph_of(op, x, picks := indices_into(6, 4)), x, picks)
    assert (program.plan.entries[0].kernel, program.plan.entries[0].layout) == (
        "gather",
        "channels-last",
    )


@pytest.mark.parametrize("bad", [37, -38, 2**32, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("at", [0, -1])
def test_a_bad_index_is_reported_and_not_followed(target, bad, at):
    x = guarded(signed(rng, 37, 37))
    for addressing, shape, function in (ROWS, (37,), "add"), (CELLS, (37, 37), None):
        indices = indices_into(37, *shape)
        indices.flat[at] = bad
        for op, arrays in (Gather(addressing), ()), (Scatter(addressing, function), (x,)):
            with pytest.raises(ArgumentError, match=f"an index is out of range: {bad}$"):
                run(op, x, indices, *arrays)
            with pytest.raises(ArgumentError, match=f"within 37 cells, got {bad}$"):
                op.evaluate(x, indices, *arrays)


@pytest.mark.parametrize("threads", [1, 3])
def test_updates_that_meet_are_added_in_order_at_any_thread_count(set_threads, threads):
    set_threads(threads)
    x, updates = signed(rng, 5, 700), signed(rng, 300, 700)
    exact(Scatter(ROWS, "add"), x, indices_into(5, 300), updates)
    exact(Scatter(ROWS, "add"), x, indices_into(5, 300, 700), updates)


@pytest.mark.parametrize(("size", "count"), [(2, 2), (37, 5), (200, 1), (700, 700), (5003, 150)])
def test_the_top_comes_in_order_and_ties_go_to_the_earlier(target, size, count):
    ramp = np.arange(size, dtype=np.float32)
    rows = [*with_special_values(2, size), signed(rng, size), ramp, -ramp, 0 * ramp, ramp % 16]
    exact(TopK(1, count), guarded(rows))


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "float64"])
def test_every_type_is_ordered_over_its_whole_range(dtype):
    x = np.frombuffer(rng.bytes(8 * 3 * 900), dtype).reshape(3, -1)
    exact(TopK(1, 130, largest=False), guarded(x))
    exact(ArgBest(1), guarded(x))


@pytest.mark.parametrize(("largest", "last"), [(True, False), (False, True)])
@pytest.mark.parametrize("shape", [(9, 3), (21, 53)])
def test_the_best_of_rows_and_columns(target, shape, largest, last):
    for x in with_special_values(*shape), small_integers(rng, *shape), np.full(shape, -np.inf, "f"):
        for axis in range(2):
            exact(ArgBest(axis, largest, last), guarded(x))


@pytest.mark.parametrize(("dtype", "exclusive"), [("float32", False), ("int64", True)])
def test_running_sums(target, dtype, exclusive):
    x = rng.integers(0, 2**22 if dtype == "float32" else 2**62, (21, 53)).astype(dtype)
    for axis in range(2):
        exact(CumSum(axis, exclusive), guarded(x))


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 1])
def test_true_elements_are_listed_in_order(target, share):
    for shape in (2, 1, 3), (3, 41, 101), (3, 0, 2):
        mask = rng.random(shape) < share
        assert exact_within_length(NonZero(), 1, mask) == mask.sum()


@pytest.mark.parametrize(("most", "overlap"), [(3, 0.0), (12, 0.01), (10**9, 0.4), (0, 0.5)])
@pytest.mark.parametrize("least", [-np.inf, 2.0, 9.0])
def test_suppression_sorts_more_boxes_when_it_runs_out(target, most, overlap, least):
    boxes, scores = small_integers(rng, 2, 600, 4), with_special_values(2, 2, 600)
    exact_within_length(NonMaxSuppression(most, overlap, least), 0, boxes, scores)


@pytest.mark.parametrize("wild", [(), (np.nan, np.inf, -np.inf, 3e38)])
def test_suppression_finds_neighbours_in_other_stripes(target, wild):
    starts = rng.integers(0, 60, (1, 900, 2)) + 100 * rng.integers(-2, 3, (1, 900, 1))
    boxes = np.concatenate([starts, starts + rng.integers(1, 20, starts.shape)], 2).astype("f")
    boxes[0, : len(wild), ::2] = np.reshape(wild, (-1, 1))
    scores = rng.random((1, 1, 900), np.float32)
    assert 300 < exact_within_length(NonMaxSuppression(900, 0.25, -np.inf), 0, boxes, scores) < 800


def test_a_pool_finds_the_first_of_its_maxima(target):
    window = make_window((7, 6), (3, 2), (2, 1), ((1, 2), (0, 1)), (1, 2))
    exact(IndexedMaxPool(window), channels_last(with_special_values(2, 19, 7, 6).round()))
