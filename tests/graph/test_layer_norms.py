"""A layer norm that a model spells out is recognized, and nothing else is."""

from functools import partial

import numpy as np
import pytest
from graphs import check, kernels
from support import signed

from weldnn.graph.ir import constant_value
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.reduce import Reduce


def spelled_layer_norm(g, x, *, axis=2, other_mean=False, epsilon=1e-5, vectors=2):
    def apply(name, *operands):
        return g.add(Elementwise.of(name, len(operands)), *operands)

    centred = apply("subtract", x, g.add(Reduce("mean", (axis,)), x))
    spread = apply("subtract", x, g.add(Reduce("mean", (1,)), x)) if other_mean else centred
    variance = g.add(Reduce("mean", (axis,)), apply("multiply", spread, spread))
    root = apply("sqrt", apply("add", constant_value(np.float32([epsilon])), variance))
    y = apply("divide", centred, root)
    for name in ("multiply", "add")[:vectors]:
        y = apply(name, y, constant_value(signed(np.random.default_rng(0), x.shape[-1])))
    return y


@pytest.mark.parametrize("vectors", [0, 1, 2])
def test_a_spelled_out_layer_norm_is_one_kernel(vectors):
    x = signed(np.random.default_rng(0), 2, 9, 50) + 3
    build = partial(spelled_layer_norm, vectors=vectors)
    assert kernels(check(build, x)) == ["layer norm"]
    assert "layer norm" not in kernels(check(build, x, disable=["fuse_elementwise"]))


@pytest.mark.parametrize("change", [{"axis": 1}, {"other_mean": True}, {"epsilon": 0}], ids=str)
def test_what_only_resembles_a_layer_norm_stays(change):
    x = signed(np.random.default_rng(0), 2, 50, 50)
    assert "layer norm" not in kernels(check(partial(spelled_layer_norm, **change), x))
