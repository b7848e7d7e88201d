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
