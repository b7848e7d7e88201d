"""Tensors of other types pass through a plan, on the kernels that move floats."""

import numpy as np
import pytest
from support import guarded

from weldnn.core.dtype import FLOAT32, INT64
from weldnn.core.errors import ArgumentTypeError
from weldnn.graph.ir import Graph, Value, constant_value
from weldnn.graph.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from weldnn.graph.ops.softmax import Softmax
from weldnn.graph.plan.planner import load_graph


def moving(dtype):
    x = Value((2, 19, 6, 35), np.dtype(dtype))
    graph = Graph([x])
    turned = graph.add(Transpose((0, 3, 2, 1)), x)
    part = graph.add(Slice(((None, None, 1), (30, 2, -3), (1, 5, 1), (None, None, 1))), turned)
    padded = graph.add(Pad((0, 1, 0, 2), (0, 0, 3, 1), 7), part)
    row = graph.add(Expand((2, 3, 7, 22)), constant_value(np.arange(22).astype(dtype)))
    graph.outputs = [turned, graph.add(Reshape((28, 7, 22)), graph.add(Concat(1), padded, row))]
    return graph


def kernels_of(dtype):
    sources = load_graph(moving(dtype)).plan.kernels
    return {dict(source.constants)["emit"].__name__ for source in sources}


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.int16, np.bool_, np.float64])
def test_any_type_moves_as_a_float_does(target, dtype):
    graph = moving(dtype)
    x = np.random.default_rng(0).integers(-(2**62), 2**62, graph.inputs[0].shape)
    x = guarded(x > 0 if dtype is np.bool_ else x.astype(dtype))
    known = graph.evaluate(x)
    for actual, value in zip(load_graph(graph).run(x), graph.outputs, strict=True):
        np.testing.assert_array_equal(actual, known[value], strict=True)
    assert kernels_of(dtype) == kernels_of(np.float32) != set()


def test_types_that_do_not_fit_are_refused():
    whole, real = Value((2, 3), INT64), Value((2, 3), FLOAT32)
    with pytest.raises(ArgumentTypeError, match="softmax takes float32, got int64"):
        Graph().add(Softmax(1), whole)
    with pytest.raises(ArgumentTypeError, match="one type, got int64 and float32"):
        Graph().add(Concat(0), whole, real)
