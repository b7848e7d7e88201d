"""`get_outputs()` completes what a file declares, as ONNX Runtime does."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import weldnn
from tests.onnx_models import parse

CHOSEN = (
    "y = If(c)<then_branch = a () => (float[] r) { r = Neg(x) },"
    "else_branch = b () => (float[] s) { s = Concat<axis = 0>(x, x) }>"
)


@pytest.mark.parametrize(
    ("signature", "body", "shape"),
    [
        ("(float[1, 3] x) => (float[?, ?] y)", "y = Neg(x)", [1, 3]),
        ("(float[n, 3] x) => (float[] y)", "y = Neg(x)", ["n", 3]),
        ("(float[n, 3] x) => (float[a, b] y)", "y = Neg(x)", ["a", 3]),
        ("(float[?, 3] x) => (float[] y)", "y = MatMul(x, w)", [None, 40]),
        ("(float[1, 3] x) => (float[a, 5] y)", "y = Neg(x)", [1, None]),
        ("(float[1, 3] x) => (float[a] y)", "y = Neg(x)", []),
        ("(float[n, 3] x) => (float[] y)", "y = Unsqueeze(x, two)", ["n", 3, 1]),
        ("(float[2, 3] x) => (int64[] y)", "y = NonZero(x)", [2, None]),
        (
            "(float[4, 6] x) => (float[] y)",
            "s = Shape(x) h = Div(s, two) y = Resize(x, , , h)",
            [2, 3],
        ),
        ("(float[2, 3] x, bool c) => (float[] y)", CHOSEN, [None, 3]),
        ("(float[4] x, int64[2] s) => (float[a, b] y)", "y = Reshape(x, s)", ["a", "b"]),
    ],
)
def test_shapes_are_onnx_runtimes(signature, body, shape, tmp_path):
    model = parse(signature, body, w=np.ones((3, 40), np.float32), two=[2])
    onnx.save(model, path := tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    ours = weldnn.load(path)
    for loaded in (
        onnxruntime.InferenceSession(path, options),
        ours,
        pickle.loads(pickle.dumps(ours)),
    ):
        assert loaded.get_outputs()[0].shape == shape


def test_shapes_pass_through_a_function_of_another_opset():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17, "own": 1]>
        g (float[n, 3] x) => (float[] y) { y = own.f(x) }
        <domain: "own", opset_import: ["": 11]> f (a) => (b) { b = Unsqueeze<axes = [0]>(a) }
    """)
    assert weldnn.load(model).get_outputs()[0].shape == [1, "n", 3]
