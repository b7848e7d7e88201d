"""Resizing, padding with own cells and gathering."""

import numpy as np
import pytest
import torch
from graphs import channels_last, check, kernels, laid_out, run
from support import assert_close, signed

from weldnn import ArgumentError
from weldnn.graph.ops.resample import Extend, Resize, Take

rng = np.random.default_rng(0)
LAST = [(0, 2, 3, 1)]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_in_both_layouts(target, mode):
    x = signed(rng, 2, 19, 7, 9)
    for size in [(15, 21), (3, 4)]:
        op = Resize((2, 19, *size), mode, "half_pixel")
        assert kernels(check(op, channels_last(x), output_orders=LAST)) == [f"resize {mode}"]
        assert kernels(check(op, laid_out(x, range(4)))) == [f"resize {mode}"]


def test_resize_of_any_axes_in_any_layout():
    for _ in range(30):
        rank = rng.integers(1, 4)
        old, new = (tuple(rng.choice([1, 2, 5, 18], rank).tolist()) for _ in range(2))
        x = laid_out(signed(rng, *old), rng.permutation(rank))
        check(Resize(new, str(rng.choice(["nearest", "linear"]))), x)


@pytest.mark.parametrize(
    ("options", "mode", "coordinates"),
    [
        ({"mode": "nearest"}, "nearest", "pytorch_nearest"),
        ({"mode": "nearest-exact"}, "nearest", "pytorch_nearest_exact"),
        ({"mode": "bilinear"}, "linear", "half_pixel"),
        ({"mode": "bilinear", "align_corners": True}, "linear", "align_corners"),
        ({"mode": "bicubic"}, "cubic", "half_pixel"),
    ],
)
def test_resize_agrees_with_pytorch(options, mode, coordinates):
    for _ in range(40):
        old, new = rng.integers(1, 50, (2, 2)).tolist()
        x = signed(rng, 1, 2, *old)
        expected = torch.nn.functional.interpolate(torch.from_numpy(x), new, **options).numpy()
        assert_close(run(Resize((1, 2, *new), mode, coordinates), x), expected)


def test_upsampling_reorders_the_smaller_side():
    program = check(Resize((1, 5, 16, 16), "linear"), channels_last(signed(rng, 1, 5, 4, 4)))
    assert [(e.kernel, e.shape[-1]) for e in program.plan.entries] == [
        ("reorder", 4),
        ("resize linear", 16),
    ]


def test_whole_factors():
    x, y = (1, 8, 4, 5), (1, 8, 8, 15)
    assert Resize(y, coordinates="asymmetric").whole_factors(x) == (1, 1, 2, 3)
    assert Resize(y, "nearest", "half_pixel", "round_prefer_floor").whole_factors(x) == (1, 1, 2, 3)
    assert Resize(y, coordinates="half_pixel", rounding="floor").whole_factors(x) is None
    assert Resize((1, 8, 8, 14), coordinates="asymmetric").whole_factors(x) is None
    assert Resize(y, "linear").whole_factors(x) is None


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap", "symmetric"])
def test_padding_with_own_cells(target, mode):
    x, op = signed(rng, 2, 17, 3, 40), Extend((0, 0, 4, 1), (0, 0, 0, 2), mode)
    expected = np.pad(x, [(0, 0), (0, 0), (4, 0), (1, 2)], mode)
    np.testing.assert_array_equal(run(op, x), expected)
    np.testing.assert_array_equal(run(op, channels_last(x), output_orders=LAST), expected)


def test_take():
    x = signed(rng, 3, 4, 5)
    for axis in range(3):
        np.testing.assert_array_equal(
            run(Take(axis, (2, -1, 0, 0)), x), x.take([2, -1, 0, 0], axis)
        )


@pytest.mark.parametrize(
    ("op", "shape", "message"),
    [
        (Resize((4,), "area"), (2,), "mode must be one of"),
        (Resize((4,), scales=(0.0,)), (2,), "scales must be"),
        (Resize((4,)), (0,), "must have cells"),
        (Resize((2**30,)), (2,), "cells an axis"),
        (Take(0, (2,)), (2,), "indices must lie within 2"),
    ],
)
def test_bad_arguments(op, shape, message):
    with pytest.raises(ArgumentError, match=message):
        op.shapes(shape)
