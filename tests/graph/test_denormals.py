"""Denormals count wherever a result can tell them from zero."""

import numpy as np
import pytest
from support import signed

import weldnn
from tests.onnx_models import parse
from weldnn.graph.passes import pipeline

TINY = np.float32(1e-45)


def run(body, x, **constants):
    model = parse(f"(float{list(x.shape)} x) => (float[] y)", body, tiny=TINY, **constants)
    return weldnn.load(model, strict=True)(x)


def test_a_row_that_is_masked_throughout(target):
    mask = np.float32([[1, 1, 0], [0, 0, 0]])
    body = "m = Add(x, tiny) bias = Log(m) s = Add(scores, bias) y = LogSoftmax(s)"
    y = run(body, mask, scores=np.zeros((2, 3), np.float32))
    np.testing.assert_allclose(y, [[-0.693147, -0.693147, -103.97208], [-1.098612] * 3], 1e-5)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Log(x)", np.log),
        ("y = Sqrt(x)", np.sqrt),
        ("y = Sign(x)", np.sign),
        ("y = Div(x, x)", np.ones_like),
        ("y = Relu(x)", abs),
        ("y = Add(x, tiny)", lambda x: x + TINY),
        ("y = Pow(x, half)", np.sqrt),
        ("y = MaxPool<kernel_shape=[1]>(x)", abs),
        ("y = ReduceSum(x)", lambda x: x.sum(keepdims=True)),
        ("b = Cast<to=9>(x) y = Cast<to=1>(b)", np.ones_like),
        ("y = Conv(x, one)", abs),
        ("a = Conv(x, one) b = Conv(a, one) y = Log(b)", np.log),
        ("a = Conv(x, zero) b = Add(a, tiny) y = Log(b)", lambda x: 0 * x + np.log(float(TINY))),
        ("a = Conv(x, zero) y = Clip(a, tiny)", lambda x: 0 * x + TINY),
    ],
)
def test_denormal_inputs(body, expected):
    x = np.float32([[[1e-45, 3e-42, 1e-39, 2e-38]]])
    weights = {"one": np.ones((1, 1, 1), np.float32), "zero": np.zeros((1, 1, 1), np.float32)}
    y = run(body, x, half=np.float32(0.5), **weights)
    np.testing.assert_allclose(y, expected(x.astype(float)), 2e-5)


@pytest.mark.parametrize("operator", ["Exp", "Softplus", "Softmax"])
def test_results_underflow_gradually(operator, target):
    x = np.float32([0, -70, -80.5, -87, -90, -95, -100, -120, -1e4, -np.inf])
    y = run(f"y = {operator}(x)", x)
    np.testing.assert_allclose(y[1:], np.exp(x[1:].astype(float)), 1e-6, 2 * TINY)


def test_float64_has_denormals_too():
    x = np.array([5e-324, 1e-310, 1.0])
    model = weldnn.load(parse("(double[3] x) => (double[] a, double[] y)", "a = Log(x) y = Exp(a)"))
    logarithms, again = model(x)
    np.testing.assert_allclose(logarithms, np.log(x), 1e-14)
    np.testing.assert_allclose(again, x, 1e-12)


def test_hidden_layers_flush(monkeypatch):
    flushing, permit = [], pipeline.permit_flushing

    def noted(graph):
        graph = permit(graph)
        flushing.extend(node.op.may_flush for node in graph.nodes if hasattr(node.op, "may_flush"))
        return graph

    monkeypatch.setattr(pipeline, "permit_flushing", noted)
    rng, g = np.random.default_rng(0), weldnn.GraphBuilder()
    x = g.input("x", (1, 8, 8, 8))
    for bias in None, None, np.ones(8):
        x = g.max_pool(g.activation(g.conv(x, signed(rng, 8, 8, 3, 3), bias, padding=1), "relu"), 2)
    g.compile(x)(signed(rng, 1, 8, 8, 8))
    assert flushing == [True, True, False]
