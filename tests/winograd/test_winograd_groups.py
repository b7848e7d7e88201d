"""Upsampling, concatenation and pooling inside Winograd's transforms."""

import numpy as np
import pytest
from graphs import check, run
from support import signed, small_integers

from weldnn.core.window import make_window
from weldnn.graph.ir import constant_value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.movement import Concat
from weldnn.graph.ops.pool import Pool
from weldnn.graph.ops.resample import Resize
from weldnn.kernels.winograd.prepacked import PrepackedProduct

rng = np.random.default_rng(0)


def conv(graph, x, outputs=37, **geometry):
    weight = constant_value(signed(rng, outputs, x.shape[1], 3, 3))
    return graph.add(Conv(make_window(x.shape[2:], 3, padding=1, **geometry)), x, weight)


def upsampled(graph, x, factor):
    return graph.add(Resize((*x.shape[:2], *(size * factor for size in x.shape[2:]))), x)


def max_pool(graph, x):
    return graph.add(Pool(make_window(x.shape[2:], 2, 2)), x)


def fused(program):
    return [label for entry in program.plan.entries for label in entry.fused]


@pytest.mark.parametrize("geometry", [{}, {"dilation": 2}], ids=str)
def test_a_decoder_reads_its_parts_where_they_lie(target, geometry):
    def build(graph, skip, half, quarter):
        parts = upsampled(graph, half, 2), skip, upsampled(graph, quarter, 4)
        return conv(graph, graph.add(Concat(1), *parts), **geometry)

    arrays = signed(rng, 2, 19, 20, 28), signed(rng, 2, 24, 10, 14), signed(rng, 2, 5, 5, 7)
    assert fused(check(build, *arrays)) == ["resize nearest", "resize nearest", "concat"]
    assert fused(check(build, *arrays, disable=["fuse_producers"])) == []


@pytest.mark.parametrize(
    ("factors", "padding", "skipped"),
    [
        ((2, 1), 1, 7 * 24),
        ((1, 2, 4), 1, 7 * 47),
        ((2,), 1, 7 * 20),
        ((1, 2, 1), 1, 0),
        ((2, 1), 0, 0),
    ],
)
def test_small_tiles_leave_out_the_zeros_of_upsampled_inputs(
    target, factors, padding, skipped, monkeypatch
):
    counts, steps = [], PrepackedProduct.steps

    def counting(self, inputs, *regions, terms):
        counts.append(sum(inputs.shape[-1] - len(used) for used in terms))
        return steps(self, inputs, *regions, terms=terms)

    def build(graph, *images):
        parts = [
            x if n == 1 else upsampled(graph, x, n) for x, n in zip(images, factors, strict=True)
        ]
        x = graph.add(Concat(1), *parts)
        op = Conv(make_window(x.shape[2:], 3, padding=padding), algorithm="winograd_f2")
        return graph.add(op, x, constant_value(small_integers(rng, 37, x.shape[1], 3, 3)))

    monkeypatch.setattr(PrepackedProduct, "steps", counting)
    shapes = [(24 - i // 2, 12 // n, 20 // n) for i, n in enumerate(factors)]
    check(build, *(small_integers(rng, 2, *shape) for shape in shapes), tolerance=0)
    assert counts == [skipped]


@pytest.mark.parametrize("size", [(32, 32), (31, 27), (30, 39)])
def test_pooling_leaves_the_whole_result_for_its_other_readers(target, size):
    def build(graph, x):
        y = conv(graph, x)
        return [max_pool(graph, y), y]

    x = signed(rng, 2, 48, *size)
    assert fused(check(build, x)) == ["max pool"]
    assert fused(check(build, x, disable=["chains"])) == []


def test_what_does_not_fit_a_tile_stays_apart():
    def build(graph, x):
        thrice, shared = upsampled(graph, x, 3), upsampled(graph, x, 2)
        dilated = conv(graph, thrice, dilation=2)
        return [max_pool(graph, dilated), conv(graph, shared), shared]

    assert fused(check(build, signed(rng, 1, 48, 12, 12))) == []


def test_pooling_keeps_nan():
    x = signed(rng, 1, 48, 32, 32)
    x[0, 0, 9, 9] = np.nan
    assert np.isnan(run(lambda graph, x: max_pool(graph, conv(graph, x)), x)[0, :, 4, 4]).all()
