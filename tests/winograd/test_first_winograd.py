"""Winograd's method in the first layer, which only large enough problems get."""

import numpy as np
import pytest
from graphs import channels_last, check, kernels, laid_out
from support import signed

from weldnn.core.activation import Activation
from weldnn.core.target import Costs
from weldnn.core.window import make_window
from weldnn.graph.ir import constant_value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.pool import Pool
from weldnn.jit.host import using_target

rng = np.random.default_rng(0)
LAYOUTS = [lambda x: laid_out(x, (0, 1, 2, 3)), channels_last, lambda x: x[..., ::-1]]


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "stride", "padding", "dilation"),
    [
        ((2, 3, 61, 75), (64, 3, 7, 7), 2, 3, 1),
        ((1, 3, 99, 90), (37, 3, 11, 11), 4, [(0, 5), (9, 0)], 1),
        ((1, 4, 41, 50), (80, 4, 5, 6), 1, [(7, 1), (20, 2)], (1, 2)),
        ((3, 1, 47, 33), (19, 1, 9, 16), (1, 3), 0, 1),
    ],
)
def test_any_geometry_in_any_layout(target, x_shape, weight_shape, stride, padding, dilation):
    window = make_window(x_shape[2:], weight_shape[2:], stride, padding, dilation)
    weight, bias = signed(rng, *weight_shape), signed(rng, weight_shape[0])
    add = channels_last(signed(rng, x_shape[0], weight_shape[0], *window.output))
    for arrange in LAYOUTS:
        x = arrange(signed(rng, *x_shape))
        plan = check(Conv(window, 1, Activation("leaky_relu")), x, weight, bias, add)
        assert any(kernel.startswith("first layer, Winograd") for kernel in kernels(plan))


@pytest.mark.parametrize("pool_first", [False, True])
def test_the_bits_do_not_depend_on_where_bands_are_cut(target, pool_first):
    x, weight = signed(rng, 1, 3, 131, 140), constant_value(signed(rng, 32, 3, 7, 7))

    def pool(graph, x):
        return graph.add(Pool(make_window(x.shape[2:], 3, 1 if pool_first else 2, 1)), x)

    def conv(graph, x):
        return graph.add(Conv(make_window(x.shape[2:], 7, 2, 3)), x, weight)

    def build(graph, x):
        return conv(graph, pool(graph, x)) if pool_first else pool(graph, conv(graph, x))

    results = set()
    for cores, l2 in [(1, 2**16), (2, 2**15), (5, 2**14)]:
        with using_target(target._replace(threads=cores, l2=l2, costs=Costs(sharing=1000))):
            plan = check(build, x)
            assert any("Winograd" in kernel and "→" in kernel for kernel in kernels(plan))
            results.add(plan.run(x)[0].tobytes())
    assert len(results) == 1
