"""Whole graphs with the permission for bfloat16: what is rounded, and what never is."""

import pickle

import numpy as np
import pytest
from graphs import channels_last, graph_of, plan_for
from support import assert_close, signed

import weldnn
from tests.onnx_models import parse
from weldnn.core.dtype import BFLOAT16
from weldnn.core.window import make_window
from weldnn.graph.ops.conv import Conv


def multiplies_in_bfloat16(target):
    on_vectors = target.costs.has_quick_bfloat16 and any(map(target.offers, ["avx512bf16", "bf16"]))
    return on_vectors or target.offers("amx-bf16")


def entries(model, x):
    return [entry for part in model._parts({"x": x}) for entry in part.program.plan.entries]


def filters(rng, *shape):
    return signed(rng, *shape) / np.float32(np.prod(shape[1:]) ** 0.5)


def network(rng, size=(24, 20)):
    """Residuals, pools, a depthwise layer, upsampling and a concatenation."""
    g = weldnn.GraphBuilder()
    x = g.input("x", (1, 3, *size))
    stem = g.conv(x, filters(rng, 64, 3, 5, 5), signed(rng, 64), padding=2)
    low = g.max_pool(g.activation(stem, "relu"), 2, stride=2)
    for _ in range(2):
        wide = g.activation(g.conv(low, filters(rng, 96, 64, 1, 1)), "relu6")
        wide = g.conv(wide, filters(rng, 96, 1, 3, 3), padding=1, groups=96)
        low = low + g.conv(g.activation(wide, "silu"), filters(rng, 64, 96, 1, 1))
    both = g.concat([g.resize(low, scale=2), stem])
    y = g.activation(g.conv(both, filters(rng, 64, 128, 3, 3), padding=1), "relu")
    return g, g.conv(y, filters(rng, 40, 64, 1, 1))


def test_a_network_keeps_16_bits_between_layers_where_it_multiplies_them(bfloat16_target):
    rng = np.random.default_rng(0)
    (g, y), x = network(rng), signed(rng, 1, 3, 24, 20)
    model = g.compile(y, precision="bfloat16")
    if multiplies_in_bfloat16(bfloat16_target):
        assert_close(model(x), g.evaluate(y, x), 1.5e-2)
        assert sum(entry.types == "bfloat16" for entry in entries(model, x)) >= 3
    else:
        np.testing.assert_array_equal(model(x), g.compile(y)(x))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(x), model(x))


def test_open_sizes_give_the_same_bits_whichever_came_first(amx_target):
    rng = np.random.default_rng(0)
    file = parse(
        "(float[n, 3, h, w] x) => (float[n, 48, h2, w2] y)",
        """a = Conv <pads = [1, 1, 1, 1]> (x, first)
        b = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (a, second)
        y = Conv (b, third)""",
        first=filters(rng, 64, 3, 3, 3),
        second=filters(rng, 64, 64, 3, 3),
        third=filters(rng, 48, 64, 1, 1),
    )
    model, exact = weldnn.load(file, precision="bfloat16"), weldnn.load(file)
    shapes = [(1, 3, 33 + i, 60 - 2 * i) for i in range(12)] + [(2, 3, 5, 3), (1, 3, 1, 300)]
    for shape in shapes:
        x = signed(rng, *shape)
        assert_close(model(x), exact(x), 1.5e-2)
        np.testing.assert_array_equal(model(x), weldnn.load(file, precision="bfloat16")(x))
    assert model._plans.misses < len(shapes)
    assert ", AMX" in model.explain(signed(rng, *shapes[0]))


def test_only_when_asked(bfloat16_target):
    file = parse(
        "(float[1, 32, 16, 16] x) => (float[1, 64, 16, 16] y)",
        "y = Conv(x, w)",
        w=np.ones((64, 32, 1, 1), np.float32),
    )
    x = np.full((1, 32, 16, 16), 1 + 2**-12, np.float32)
    coarse = weldnn.load(file, precision="bfloat16")(x)
    assert (weldnn.load(file)(x) == 32 + 2**-7).all()
    assert (coarse == (32 if multiplies_in_bfloat16(bfloat16_target) else 32 + 2**-7)).all()


def test_coordinates_stay_float32_even_if_a_convolution_reads_them(bfloat16_target):
    rng, g = np.random.default_rng(0), weldnn.GraphBuilder()
    features = g.conv(g.input("x", (1, 64, 4, 160)), filters(rng, 64, 64, 1, 1))
    boxes = (g.activation(features, "sigmoid") + np.arange(160, dtype=np.float32)) * 8
    outputs, x = [boxes, g.conv(boxes, filters(rng, 64, 64, 1, 1))], signed(rng, 1, 64, 4, 160)
    found, expected = g.compile(outputs, precision="bfloat16")(x), g.evaluate(outputs, x)
    assert abs(found[0] - expected[0]).max() < 0.1
    assert_close(found[1], expected[1], 1e-2)


def test_the_mean_of_a_distribution_over_positions_stays_float32(bfloat16_target):
    rng, g = np.random.default_rng(0), weldnn.GraphBuilder()
    odds = g.softmax(g.input("x", (1, 64, 8, 40)), axis=1)
    y = g.conv(odds, np.arange(64 * 64, dtype=np.float32).reshape(64, 64, 1, 1))
    x = signed(rng, 1, 64, 8, 40)
    assert_close(g.compile(y, precision="bfloat16")(x), g.evaluate(y, x))


def test_long_sums(bfloat16_target):
    g = weldnn.GraphBuilder()
    sums = g.conv(g.input("x", (1, 1024, 32, 32)), np.ones((16, 1024, 1, 1), np.float32))
    y = g.dense(g.global_average_pool(sums), np.ones((1, 16), np.float32))
    assert g.compile(y, precision="bfloat16")(np.ones((1, 1024, 32, 32), np.float32)) == 16384
    ones = np.ones((1, 64, 40, 25), np.float32)
    gradients = weldnn.conv_backward(ones, ones, np.ones((64, 64, 1, 1)), precision="bfloat16")
    assert (gradients.dbias == 1000).all()
    assert (gradients.dweight == 1000).all()


def test_a_file_of_bfloat16_runs_on_kernels(bfloat16_target):
    rng = np.random.default_rng(0)
    numbers = {"scale": 1, "shift": 0, "mean": 101, "variance": 1}
    file = parse(
        "(bfloat16[1, 64, 8, 8] x) => (bfloat16[1, 64, 8, 8] normal, float[1, 64, 8, 8] y)",
        """normal = BatchNormalization <epsilon = 0.0> (x, scale, shift, mean, variance)
        sums = Conv(normal, w)
        y = Cast <to = 1> (sums)""",
        opset=22,
        ir_version=10,
        w=(w := filters(rng, 64, 64, 1, 1).astype(BFLOAT16)),
        **{name: np.full(64, number, BFLOAT16) for name, number in numbers.items()},
    )
    signs = rng.choice([-1, 1], (1, 64, 8, 8))
    model = weldnn.load(file, strict=True)
    normal, y = model(x := (101 + signs).astype(BFLOAT16))
    assert normal.dtype == BFLOAT16
    np.testing.assert_array_equal(normal.astype(float), signs)
    assert_close(y, np.einsum("oi,nihw->nohw", w[..., 0, 0].astype(float), signs))
    assert not any("bf" in entry.kernel.split(", ")[-1] for entry in entries(model, x))


def test_other_precisions_are_refused():
    with pytest.raises(weldnn.ArgumentError, match="precision must be one of float32, bfloat16"):
        weldnn.load(b"", precision="float16")
    with pytest.raises(weldnn.ArgumentError, match="precision"):
        weldnn.conv(np.ones((1, 1, 3)), np.ones((1, 1, 1)), precision=None)


def test_a_sum_overwrites_its_addend_only_when_nothing_reads_that_later(target):
    rng, conv = np.random.default_rng(0), Conv(make_window((9, 9), 1))
    x, w = channels_last(signed(rng, 1, 64, 9, 9)), filters(rng, 64, 64, 1, 1)

    def residual(graph, x, w, *, is_kept):
        skip = graph.add(conv, x, w)
        total = graph.add(conv, x, w, None, skip)
        return graph.add(conv, total, w, None, skip if is_kept else None)

    sizes = []
    for is_kept in True, False:
        graph = graph_of(lambda *a, is_kept=is_kept: residual(*a, is_kept=is_kept), x, w)
        program = plan_for(graph, x, w)
        assert_close(program.run(x, w)[0], graph.evaluate(x, w)[graph.outputs[0]])
        sizes.append(program.arena_bytes)
    assert sizes[0] - sizes[1] > x.nbytes / 2


def test_a_file_of_bfloat16_multiplies_in_float32_unless_asked(bfloat16_target):
    rng = np.random.default_rng(0)
    x, w = (signed(rng, *shape).astype(BFLOAT16) for shape in [(1, 64, 28, 28), (64, 64, 3, 3)])
    file = parse("(bfloat16[1, 64, 28, 28] x) => (bfloat16[] y)", "y = Conv(x, w)", opset=22, w=w)
    expected = weldnn.conv(x.astype(float), w.astype(float), algorithm="direct").astype(BFLOAT16)
    assert (weldnn.load(file)(x) != expected).mean() < 0.005


def test_a_depthwise_filter_that_sums_to_zero_stays_float32(bfloat16_target):
    rng, g = np.random.default_rng(0), weldnn.GraphBuilder()
    edges = np.tile(np.float32([[0, 1, 0], [1, -4, 1], [0, 1, 0]]), (64, 1, 1, 1))
    y = g.conv(g.input("x", (1, 64, 28, 28)), edges, groups=64)
    x = signed(rng, 1, 64, 28, 28) + 50
    assert_close(g.compile(y, precision="bfloat16")(x), g.evaluate(y, x))
