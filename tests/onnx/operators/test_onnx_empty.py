"""Tensors without elements."""

import numpy as np
import pytest

import weldnn
from tests.onnx_models import agree, parse
from tests.support import signed

rng = np.random.default_rng(0)


def concat(axis, *shapes):
    feeds = {name: signed(rng, *shape) for name, shape in zip("abc", shapes, strict=False)}
    inputs = ", ".join(f"float[] {name}" for name in feeds)
    return parse(
        f"({inputs}) => (float[] y)", f"y = Concat<axis={axis}>({', '.join(feeds)})"
    ), feeds


@pytest.mark.parametrize(
    ("axis", "shapes"),
    [
        (0, [(3, 4), (0, 7)]),
        (0, [(0, 7), (3, 4), (2, 4)]),
        (-1, [(3, 4), (7, 0), (3, 2)]),
        (0, [(3, 4), (0, 7, 2)]),
        (0, [(0, 4), (0, 7)]),
        (0, [(2, 0), (0, 4)]),
        (1, [(0, 2, 4), (0, 3, 7)]),
    ],
)
def test_concat_skips_empty_operands(axis, shapes):
    agree(*concat(axis, *shapes))


def test_concat_skips_an_empty_vector_as_pytorch_does():
    model, feeds = concat(1, (0,), (3, 4))
    np.testing.assert_array_equal(weldnn.load(model)(**feeds), feeds["b"])


@pytest.mark.parametrize("shapes", [[(3, 4), (0, 7)], [(2, 0), (0, 4)]])
def test_concat_refuses_to_make_cells_that_no_operand_fills(shapes):
    model, feeds = concat(1, *shapes)
    with pytest.raises(weldnn.ModelError, match="must differ only along axis 1"):
        weldnn.load(model)(**feeds)


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        ("Conv(x, w, b)", [(2, 0, 5, 5), (3, 0, 2, 2), (3,)]),
        ("Conv<strides=[2]>(x, w)", [(2, 3, 5), (0, 3, 2)]),
        ("ConvTranspose(x, w)", [(0, 0, 3, 3), (0, 2, 3, 3)]),
        ("ConvTranspose<strides=[2, 2]>(x, w)", [(2, 3, 0, 4), (3, 2, 4, 4)]),
        ("InstanceNormalization(x, w, b)", [(2, 0, 3), (0,), (0,)]),
        ("DFT(x)", [(2, 0, 1)]),
        ("DFT<inverse=1, onesided=1>(x)", [(2, 1, 2)]),
        ("MaxPool<kernel_shape=[2, 2]>(x)", [(2, 3, 1, 4)]),
        ("MaxPool<kernel_shape=[9], strides=[4], ceil_mode=1>(x)", [(2, 3, 3)]),
        ("AveragePool<kernel_shape=[9], strides=[4], count_include_pad=1>(x)", [(2, 3, 3)]),
        ("LpPool<kernel_shape=[2], dilations=[4]>(x)", [(2, 3, 4)]),
    ],
)
def test_empty_operands_and_results_are_as_in_onnx_runtime(body, shapes):
    feeds = {name: signed(rng, *shape) for name, shape in zip("xwb", shapes, strict=False)}
    inputs = ", ".join(f"float[] {name}" for name in feeds)
    agree(parse(f"({inputs}) => (float[] y)", f"y = {body}", 20, 9), feeds)


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1, 2**31, -(2**63)])
def test_a_backward_slice_to_the_largest_integer_is_not_empty(end):
    bounds = {"start": [-2], "end": [end], "axis": [0], "step": [-2]}
    model = parse("(float[n] x) => (float[] y)", "y = Slice(x, start, end, axis, step)", **bounds)
    agree(model, *({"x": signed(rng, size)} for size in (6, 7, 8, 1, 0)))
