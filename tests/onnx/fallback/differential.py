"""Runs one node in weldnn and in ONNX Runtime, and compares the results."""

import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import weldnn
from tests.onnx_models import session

NEWEST_IN_RUNTIME = 28
BATCH = 5
"""The examples give this size only to the axes that may be empty."""

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def seeded():
    """A test's numbers do not depend on which tests ran before it."""
    rng.bit_generator.state = np.random.default_rng(1).bit_generator.state


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def counts(*shape):
    """Whole numbers that every type holds."""
    return rng.integers(0, 4, shape).astype(np.float32)


def texts(*words):
    return np.array(words, object)


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def model_of(nodes, feeds, opset, outputs=None):
    """`nodes` are text or messages, and `opset` is of the last one's domain. Shapes are open."""
    if isinstance(nodes, str):
        nodes = onnx.parser.parse_graph(f"g () => () {{ {nodes} }}").node
    inputs = [helper.make_tensor_value_info(n, code_of(x.dtype), None) for n, x in feeds.items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs or nodes[-1].output]
    opsets = {"": 21, nodes[-1].domain: opset}
    return helper.make_model(
        helper.make_graph(nodes, "g", inputs, results),
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
        ir_version=10,
    )


def load(model):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "weldnn runs some nodes")
        return weldnn.load(model)


def fallback_results(model, feeds):
    """Asserts that the fallback ran, that it changed no input, and that it repeats itself."""
    copies = {name: x.copy() for name, x in feeds.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "weldnn runs some nodes")
        first = model.run(None, copies)
    assert "fallback:" in model.explain(**copies)
    for again, result in zip(model.run(None, copies), first, strict=True):
        assert_same(again, result, 0)
    for name, x in feeds.items():
        assert_same(copies[name], x, 0)
    return first


def assert_same(found, expected, tolerance=2e-5):
    """The tolerance is a share of the largest result, and at least a narrow type's rounding."""
    np.testing.assert_equal((found.dtype, found.shape), (expected.dtype, expected.shape))
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(found, expected)
        return
    rounding = float(ml_dtypes.finfo(expected.dtype).eps) if expected.itemsize == 2 else 0
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    largest = abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(found, expected, tolerance and rounding, tolerance * largest)


def agree(nodes, feeds, opset, *others, tolerance=2e-5):
    """On `feeds`, and on each of the `others`, which have the same types."""
    source = model_of(nodes, feeds, opset)
    ours, theirs = load(source), session(source)
    for given in feeds, *others:
        for pair in zip(fallback_results(ours, given), theirs.run(None, given), strict=True):
            assert_same(*pair, tolerance)


def with_nan(feeds):
    """For each tensor of floats, the inputs with a NaN in that one."""
    for name, x in feeds.items():
        if x.dtype.kind == "f" and x.size > 2:
            spoilt = x.copy()
            spoilt.flat[2] = np.nan
            yield feeds | {name: spoilt}


def emptied(x):
    return x[*(slice(0 if size == BATCH else None) for size in x.shape), ...]


def without_batch(feeds):
    return {name: emptied(x) for name, x in feeds.items()}
