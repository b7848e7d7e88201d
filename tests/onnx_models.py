"""Small ONNX models, written in ONNX's text syntax, and ONNX Runtime's answers to them."""

import numpy as np
import onnx
import onnxruntime

import weldnn
from tests.support import assert_close

NETWORK_TOLERANCE = 1e-4


def parse(signature, body, opset=17, ir_version=8, **weights):
    """`weights` become initializers. Python's floats become float32."""
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }}")
    for name, values in weights.items():
        array = np.asarray(values)
        if array.dtype == np.float64 and not isinstance(values, np.ndarray):
            array = array.astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    is_message = isinstance(model, onnx.ModelProto)
    return onnxruntime.InferenceSession(model.SerializeToString() if is_message else model, options)


def agree(model, *feeds, strict=True, tolerance=NETWORK_TOLERANCE):
    """Compare with ONNX Runtime on each dict of inputs, and return the loaded model."""
    ours, theirs = weldnn.load(model, strict=strict), session(model)
    for feed in feeds:
        for found, expected in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            assert found.dtype == expected.dtype
            if expected.dtype.kind == "f":
                assert_close(found, expected, tolerance)
            else:
                np.testing.assert_array_equal(found, expected, strict=True)
    return ours


def kernels(model, **feeds):
    """The kernel of each step of the plans for these inputs."""
    return [entry.kernel for part in model._parts(feeds) for entry in part.program.plan.entries]
