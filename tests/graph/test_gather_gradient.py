"""The gradient of a gather's data, against PyTorch's."""

import numpy as np
import pytest
import torch
from graphs import graph_of, plan_for
from support import small_integers

from weldnn.api.model.model import Model
from weldnn.api.model.signature import TensorInfo
from weldnn.api.model.source import ModelSource, Partition
from weldnn.graph.autodiff.joint import differentiate
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.indexing.addressed import Addressing, Gather

rng = np.random.default_rng(0)
ROWS = Gather(Addressing((0,), (None, 1)))
COLUMNS = Gather(Addressing((1,), (0, None), first=1))
ELEMENTS = Gather(Addressing((1,), (0, None)))
PAIRS = Gather(Addressing((0, 1), (None,)))


def two_lookups(graph, x, indices):
    return graph.add(Elementwise.of("multiply", 2), *(graph.add(ROWS, x, indices) for _ in "ab"))


def joint_of(build, x, indices):
    return differentiate(graph_of(build, x, indices), [0]).graph


def torch_gradient(select, x, indices, dy):
    leaf = torch.tensor(x, requires_grad=True)
    select(leaf, *torch.tensor(indices).unbind(-1)).backward(torch.tensor(dy))
    return leaf.grad.numpy()


@pytest.mark.parametrize(
    ("build", "shape", "select"),
    [
        (ROWS, (40, 1), lambda x, i: x[i]),
        (ROWS, (0, 1), lambda x, i: x[i]),
        (COLUMNS, (40, 1), lambda x, i: x[:, i]),
        (ELEMENTS, (7, 40, 1), lambda x, i: x.gather(1, i % 19)),
        (PAIRS, (90, 2), lambda x, i, j: x[i, j]),
        (two_lookups, (40, 1), lambda x, i: x[i] * x[i]),
    ],
)
def test_repeated_and_negative_indices_add_up(build, shape, select):
    x, indices = small_integers(rng, 7, 19), rng.integers(-6, 6, shape)
    joint = joint_of(build, x, indices)
    arrays = x, indices, small_integers(rng, *joint.inputs[-1].shape)
    plan = plan_for(joint, *arrays)
    for _ in range(2):
        np.testing.assert_array_equal(plan.run(*arrays)[1], torch_gradient(select, *arrays))


def test_one_plan_serves_many_sizes():
    def build(tensors):
        partition = Partition({name: given.dtype for name, given in tensors.items()}, ["y", "dx"])
        return joint_of(ROWS, tensors["x"], tensors["indices"]), partition

    inputs = [
        TensorInfo("x", [None, 24]),
        TensorInfo("indices", [None, 1], "tensor(int64)", np.dtype(np.int64)),
        TensorInfo("dy", [None, 24]),
    ]
    outputs = [TensorInfo(name, [None, 24]) for name in ("y", "dx")]
    model = Model(ModelSource(inputs, outputs, build, lambda: ("", {})))
    for rows, count in zip(range(70, 120, 5), range(250, 150, -10), strict=True):
        x, dy = small_integers(rng, rows, 24), small_integers(rng, count, 24)
        arrays = x, rng.integers(rows, size=(count, 1)), dy
        np.testing.assert_array_equal(model(*arrays)[1], torch_gradient(lambda x, i: x[i], *arrays))
    assert model._plans.misses <= 2
