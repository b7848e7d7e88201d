"""A small ONNX network for the tests of what surrounds a model: servers and the command line."""

import numpy as np
import onnx

from tests.support import signed

_TEXT = """
<ir_version: 9, opset_import: ["": 18]>
classifier (float{shape} image) => (float[N, 16, H, W] features, float[N, 10] scores) {{
    [stem] a = Conv<pads = [1, 1, 1, 1]>(image, w1)
    [norm] b = BatchNormalization(a, scale, shift, mean, variance)
    [relu] c = Relu(b)
    [mix] d = Conv<pads = [1, 1, 1, 1]>(c, w2)
    [skip] features = Add(c, d)
    [head] e = Conv(features, w3)
    [pool] f = GlobalAveragePool(e)
    [flatten] scores = Flatten(f)
}}
"""


def classifier(shape="[N, 3, H, W]"):
    model, rng = onnx.parser.parse_model(_TEXT.format(shape=shape)), np.random.default_rng(0)
    weights = {
        "w1": signed(rng, 16, 3, 3, 3),
        "w2": signed(rng, 16, 16, 3, 3) / 12,
        "w3": signed(rng, 10, 16, 1, 1),
        **{name: signed(rng, 16) for name in ("scale", "shift", "mean")},
        "variance": 1 + signed(rng, 16) ** 2,
    }
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights.values(), weights))
    return model
