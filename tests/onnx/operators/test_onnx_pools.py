"""Pools whose windows or padding are far larger than the image, and pools of any rank."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import weldnn
from tests.onnx_models import agree, kernels, parse
from tests.support import assert_close, guarded, signed

rng = np.random.default_rng(0)
OPERATORS = [
    "y = MaxPool<{}>(x)",
    "p, i = MaxPool<{}>(x) f = Cast<to=1>(i) y = Add(p, f)",
    "y = AveragePool<{}>(x)",
    "y = AveragePool<{}, count_include_pad=1>(x)",
    "y = LpPool<{}>(x)",
    "y = LpPool<{}, p=3>(x)",
]
VAST_WINDOWS = [
    ((7, 7), "kernel_shape=[1280, 1280], strides=[1280, 1280], ceil_mode=1"),
    ((7,), "kernel_shape=[5000], strides=[700], pads=[4000, 3000], ceil_mode=1"),
    ((7, 6), "kernel_shape=[2101, 3], pads=[1050, 1, 1050, 1]"),
    ((7,), "kernel_shape=[2000], dilations=[3], pads=[1999, 1999], strides=[4000], ceil_mode=1"),
    ((3, 4, 5), "kernel_shape=[2, 1500, 9], strides=[1, 1500, 9], ceil_mode=1"),
]


def pool(body, signature="(float[] x) => (float[] y)", **weights):
    return parse(signature, body, 19, 9, **weights)


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize(("size", "attributes"), VAST_WINDOWS)
def test_a_vast_window_agrees_with_onnx_runtime(operator, size, attributes):
    body = operator.format(attributes)
    feeds = [{"x": signed(rng, 2, 5, *(n + more for n in size))} for more in (1, 0)]
    y = agree(pool(body), *feeds)(**feeds[1])
    folded = weldnn.load(pool(body, "() => (float[] y)", **feeds[1]))
    assert_close(folded(), y)


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_the_builder_takes_a_window_past_the_image_in_ceiling_mode(kind):
    x, g = signed(rng, 2, 5, 7, 7), weldnn.GraphBuilder()
    layer = g.max_pool if kind == "max" else g.average_pool
    image = g.input("x", x.shape)
    with pytest.raises(weldnn.ArgumentError, match="must fit the padded input"):
        layer(image, 1280)
    y = g.compile(layer(image, 1280, ceil_mode=True))(x)
    assert_close(y, getattr(F, f"{kind}_pool2d")(torch.tensor(x), 1280, ceil_mode=True).numpy())


def test_a_long_sum_keeps_its_digits():
    model = weldnn.load(pool("y = AveragePool<kernel_shape=[1280, 1280]>(x)"))
    assert model(np.full((1, 1, 1280, 1280), 0.1, np.float32)).item() == np.float32(0.1)


@pytest.mark.parametrize("dtype", ["float", "double"])
@pytest.mark.parametrize(
    ("operator", "reduce"),
    [("MaxPool", np.max), ("AveragePool", np.mean), ("LpPool", np.linalg.norm)],
)
def test_four_spatial_axes_and_doubles_run_on_kernels(target, dtype, operator, reduce):
    body = f"y = {operator}<kernel_shape=[2, 3, 2, 2], strides=[2, 3, 2, 2]>(x)"
    model = weldnn.load(pool(body, f"({dtype}[] x) => ({dtype}[] y)"), strict=True)
    x = rng.normal(size=(1, 19, 2, 3, 2, 4)).astype(model.get_inputs()[0].dtype)
    halves = [reduce(half.reshape(19, -1), axis=1) for half in np.split(x, 2, axis=-1)]
    y = model(guarded(x)).reshape(19, 2)
    assert_close(y, np.stack(halves, 1), 10 * np.finfo(x.dtype).eps)
    assert any("pool" in kernel for kernel in kernels(model, x=x))


@pytest.mark.parametrize("p", [1, 2, 3])
def test_a_global_lp_pool(p):
    agree(pool(f"y = GlobalLpPool<p={p}>(x)"), {"x": signed(rng, 2, 5, 6, 7)})
