"""Small models to export."""

import numpy as np

from tests.onnx_models import parse


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def classifier(shape="1,3,64,64", seed=0):
    """It has a first layer, a Winograd layer, a 1×1 layer and a dense one, each packed its way."""
    body = """
        a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w1)
        b = Relu(a)
        c = Conv<pads=[1,1,1,1]>(b, w2, bias)
        d = Relu(c)
        e = Conv(d, w3)
        f = GlobalAveragePool(e)
        g = Flatten(f)
        y = MatMul(g, w4)
    """
    shapes = {"w1": (32, 3, 3, 3), "w2": (32, 32, 3, 3), "w3": (48, 32, 1, 1), "w4": (48, 10)}
    weights = {name: noise(*shape, seed=seed) / 8 for name, shape in shapes.items()}
    return parse(f"(float[{shape}] x) => (float[N,10] y)", body, bias=noise(32), **weights)
