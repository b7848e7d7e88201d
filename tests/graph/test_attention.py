"""Attention in blocks, beside the definitions of the operations that spell it out."""

import numpy as np
import pytest

from tests.graphs import check, graph_of, kernels, plan_for
from tests.support import assert_close, guarded, signed
from weldnn.graph.ir import constant_value
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.matmul import MatMul
from weldnn.graph.ops.movement import Reshape, Transpose
from weldnn.graph.ops.sequence.attention import Attention
from weldnn.graph.ops.softmax import Softmax

rng = np.random.default_rng(0)
FLIP, SWAP = Transpose((0, 1, 3, 2)), Transpose((0, 2, 1, 3))


def apply(g, function, *operands):
    values = [constant_value(np.array(x, "f")) if type(x) is float else x for x in operands]
    return g.add(Elementwise.of(function, len(values)), *values)


def softmax(g, scores):
    return g.add(Softmax(len(scores.shape) - 1), scores)


def plain(g, q, k, v):
    return g.add(MatMul(), softmax(g, g.add(MatMul(), q, k)), v)


def added(g, q, k, v, mask):
    scores = apply(g, "add", mask, apply(g, "divide", g.add(MatMul(), q, k), 3.0))
    return g.add(MatMul(), softmax(g, scores), v)


def filled(g, q, k, v, mask):
    scores = g.add(MatMul(), apply(g, "multiply", 0.5, q), apply(g, "divide", k, 1.5))
    return g.add(MatMul(), softmax(g, apply(g, "where", mask, -1e4, scores)), v)


def guarding(g, q, k, v, mask):
    weights = softmax(g, apply(g, "add", g.add(MatMul(), q, k), mask))
    return g.add(MatMul(), apply(g, "where", apply(g, "is_nan", weights), 0.0, weights), v)


def heads(queries=13, keys=21, depth=8, columns=8):
    shapes = (queries, depth), (depth, keys), (keys, columns)
    return [guarded(signed(rng, 2, 3, *shape)) for shape in shapes]


def fused(build, *arrays):
    plan = check(build, *arrays)
    assert "attention" in kernels(plan)
    assert not {"matmul", "softmax"}.intersection(kernels(plan))
    return plan


def test_sizes_around_every_edge(target):
    for queries, keys in (2, 1), (7, 16), (48, 65), (50, 256), (101, 531):
        fused(added, *heads(queries, keys, 15, 70), guarded(signed(rng, 2, 1, queries, keys)))


def test_one_query():
    fused(plain, *heads(queries=1, keys=300))


def test_the_operation_has_the_same_definition():
    q, k, v = heads()
    expected = (graph := graph_of(plain, q * 0.5, k, v)).evaluate(q * 0.5, k, v)[graph.outputs[0]]
    assert_close(Attention(0.5).evaluate(q, k, v)[0], expected)
    check(Attention(0.5), q, k, v)


@pytest.mark.parametrize("shape", [(21,), (2, 1, 1, 21), (3, 13, 21), (13, 1)])
def test_masks_and_heads_broadcast(shape):
    q, k, v = heads()
    fused(added, q, k[:, :1], v[0], guarded(signed(rng, *shape)))


def test_scales_join_and_a_mask_may_replace_scores():
    mask = rng.random((13, 21)) < 0.5
    mask[3] = True
    assert kernels(fused(filled, *heads(), guarded(mask))) == ["pack", "pack", "attention"]


def test_heads_that_lie_side_by_side_are_not_copied():
    def build(g, *sides):
        q, k, v = (g.add(SWAP, g.add(Reshape((2, 13, 3, 8)), x)) for x in sides)
        y = g.add(Reshape((2, 13, 24)), g.add(SWAP, plain(g, q, g.add(FLIP, k), v)))
        return apply(g, "abs", y)

    assert "reorder" not in kernels(fused(build, *signed(rng, 3, 2, 13, 24)))


def test_the_values_may_come_first():
    def build(g, q, k, v):
        return g.add(MatMul(), v, g.add(FLIP, softmax(g, g.add(MatMul(), q, k))))

    q, k, v = heads()
    fused(build, q, k, v.swapaxes(2, 3).copy())


def test_the_batch_may_be_regrouped_for_a_mask():
    def build(g, q, k, v, bias, mask):
        windows = g.add(Reshape((2, 2, 3, 13, 21)), apply(g, "add", g.add(MatMul(), q, k), bias))
        scores = g.add(Reshape((4, 3, 13, 21)), apply(g, "add", windows, mask))
        return g.add(MatMul(), softmax(g, scores), v)

    sides = [np.concatenate(pair) for pair in zip(heads(), heads(), strict=True)]
    for bias in signed(rng, 1, 3, 13, 21), signed(rng, 4, 1, 13, 21):
        fused(build, *sides, bias, signed(rng, 1, 2, 1, 13, 21))


@pytest.mark.parametrize("build", [added, guarding])
def test_masked_rows_and_nan_behave_as_when_spelled_out(build):
    (q, k, v), mask = heads(keys=600), signed(rng, 13, 600)
    mask[0], mask[1], mask[2, :520], mask[3, 40:] = -np.inf, np.finfo("f").min, -np.inf, -np.inf
    mask[4, 300], mask[5, 300], mask[6, 599], mask[7, 599] = np.nan, np.inf, np.nan, 200
    q[0, 0, 9, 0] = k[0, 1, 0, 5] = v[0, 2, 7, 3] = np.nan
    graph, arrays = graph_of(build, q, k, v, mask), (q, k, v, mask)
    plans = [plan_for(graph, *arrays, disable=off) for off in ([], ["fuse_attention"])]
    assert ["attention" in kernels(plan) for plan in plans] == [True, False]
    found, expected = (plan.run(*arrays)[0] for plan in plans)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    assert_close(np.nan_to_num(found), np.nan_to_num(expected))


def test_memory_is_linear_in_the_sequence():
    arrays = heads(2000, 2000)
    assert plan_for(graph_of(plain, *arrays), *arrays).arena_bytes < 4 * 2000**2 / 10


def test_bits_do_not_depend_on_threads(set_threads):
    arrays, results = [x[:1, :1] for x in heads(40, 300)], []
    for threads in (1, 2):
        set_threads(threads)
        results.append(fused(plain, *arrays).run(*arrays))
    np.testing.assert_array_equal(*results)


def with_weights(g, q, k, v):
    weights = softmax(g, g.add(MatMul(), q, k))
    return [g.add(MatMul(), weights, v), weights]


def over_queries(g, q, k, v):
    return g.add(MatMul(), g.add(Softmax(2), g.add(MatMul(), q, k)), v)


@pytest.mark.parametrize(
    ("build", "sizes"),
    [(with_weights, {}), (over_queries, {}), (plain, {"keys": 0}), (plain, {"depth": 0})],
)
def test_what_is_no_such_attention_stays(build, sizes):
    assert "attention" not in kernels(check(build, *heads(**sizes)))
