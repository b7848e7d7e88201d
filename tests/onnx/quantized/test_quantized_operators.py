"""The quantized operators of the standard and of ONNX Runtime, beside ONNX Runtime."""

import pickle

import numpy as np
import pytest

import weldnn
from tests.onnx_models import session
from tests.quantized_models import F32, Qdq, multiplies_integers, random_codes

U8, I8 = np.uint8, np.int8
CONTRIB = {"domain": "com.microsoft"}


class Operands:
    def __init__(self, g, dtype=U8):
        self.g, self.dtype, self.rng = g, dtype, np.random.default_rng(0)

    def coding(self, scale=0.05):
        return F32(scale * self.rng.uniform(0.8, 1.2)), self.dtype(self.rng.integers(20, 100))

    def tensor(self, *shape):
        return self.g.input(random_codes(self.rng, self.dtype, shape)), *self.coding()

    def weight(self, *shape, scales=()):
        """Of seven bits, or ONNX Runtime's own sums could saturate."""
        scale = self.rng.uniform(0.001, 0.002, scales).astype(F32)
        return random_codes(self.rng, I8, shape) // 2, scale, np.zeros(scales, I8)

    def bias(self, count):
        return self.rng.integers(-999, 999, count, np.int32)


def dynamic(g, o):
    x, (weight, *coding) = (
        g.input(o.rng.standard_normal((2, 5, 30), F32)),
        o.weight(30, 7, scales=7),
    )
    return g("DynamicQuantizeMatMul", x, weight, *coding, F32(range(7)), **CONTRIB)


def to_float(g, o):
    (a, a_scale, a_zero), (b, b_scale, b_zero) = o.tensor(2, 5, 30), o.weight(30, 7)
    return g("MatMulIntegerToFloat", a, b, a_scale, b_scale, a_zero, b_zero, **CONTRIB)


PRODUCTS = {
    "conv": lambda g, o: g(
        "QLinearConv",
        *o.tensor(2, 6, 7, 7),
        *o.weight(8, 3, 3, 3, scales=8),
        *o.coding(),
        o.bias(8),
        group=2,
    ),
    "matmul": lambda g, o: g(
        "QLinearMatMul", *o.tensor(2, 5, 30), *o.weight(30, 7, scales=7), *o.coding()
    ),
    "gemm": lambda g, o: g(
        "QGemm",
        *o.tensor(5, 30),
        *o.weight(7, 30, scales=7),
        o.bias(7),
        *o.coding(),
        transB=1,
        **CONTRIB,
    ),
    "gemm to floats": lambda g, o: g(
        "QGemm", *o.tensor(30, 5), *o.weight(30, 7), o.bias(7), transA=1, alpha=2.0, **CONTRIB
    ),
    "dynamic": dynamic,
    "to float": to_float,
}
OTHERS = {
    "matmul of inputs": lambda g, o: g(
        "QLinearMatMul", *o.tensor(2, 5, 9), *o.tensor(2, 9, 4), *o.coding(2)
    ),
    "add": lambda g, o: g("QLinearAdd", *o.tensor(3, 40), *o.tensor(40), *o.coding(0.1), **CONTRIB),
    "mul": lambda g, o: g(
        "QLinearMul", *o.tensor(3, 40), *o.tensor(3, 1), *o.coding(0.3), **CONTRIB
    ),
    "sigmoid": lambda g, o: g("QLinearSigmoid", *o.tensor(3, 99), *o.coding(0.01), **CONTRIB),
    "leaky": lambda g, o: g(
        "QLinearLeakyRelu", *o.tensor(3, 99), *o.coding(), alpha=0.1, **CONTRIB
    ),
    "softmax": lambda g, o: g(
        "QLinearSoftmax", *o.tensor(3, 4, 9), F32(1 / 256), o.dtype(0), axis=1, opset=11, **CONTRIB
    ),
    "pool": lambda g, o: g(
        "QLinearAveragePool",
        *o.tensor(1, 3, 8, 8),
        *o.coding(),
        kernel_shape=[3, 3],
        pads=[1] * 4,
        **CONTRIB,
    ),
    "global pool": lambda g, o: g(
        "QLinearGlobalAveragePool", *o.tensor(2, 4, 5, 6), *o.coding(), channels_last=1, **CONTRIB
    ),
    "concat": lambda g, o: g(
        "QLinearConcat", *o.coding(), *o.tensor(2, 5), *o.tensor(2, 30), axis=1, **CONTRIB
    ),
    "where": lambda g, o: g(
        "QLinearWhere", np.arange(9) % 2 == 0, *o.tensor(9), *o.tensor(9), *o.coding(), **CONTRIB
    ),
}


def beside_onnx_runtime(g, output):
    """Orders of float32 arithmetic differ, which moves a rare tie by one step."""
    (found, entries), (expected,) = g.run(output), session(g.model(output)).run(None, g.feeds)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert len(np.unique(expected)) > 5
    if expected.dtype == F32:
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    else:
        assert abs(found.astype(int) - expected).max() <= 1
        assert (found != expected).mean() < 0.01
    return entries


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_run_on_integers(name):
    g = Qdq()
    assert multiplies_integers(beside_onnx_runtime(g, PRODUCTS[name](g, Operands(g))))


@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize("name", OTHERS)
def test_the_other_operators_agree(name, dtype):
    g = Qdq()
    beside_onnx_runtime(g, OTHERS[name](g, Operands(g, dtype)))


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5, 7), (7, 3)),
        ((2, 5, 7), (7, 3)),
        ((2, 1, 5, 7), (3, 7, 4)),
        ((7,), (2, 7, 3)),
        ((5, 7), (7,)),
        ((5, 0), (0, 3)),
    ],
)
def test_integer_products_broadcast(a, b, is_constant):
    g, rng = Qdq(), np.random.default_rng(0)
    x, y = random_codes(rng, U8, a), random_codes(rng, I8, b)
    x_zero, y_zero = random_codes(rng, U8, a[-2:-1]), random_codes(rng, I8, b[1:][-1:])
    product = g("MatMulInteger", g.input(x), y if is_constant else g.input(y), x_zero, y_zero)
    expected = (x.astype(int) - (x_zero[:, None] if a[1:] else x_zero)) @ (y.astype(int) - y_zero)
    np.testing.assert_array_equal(g.run(product)[0], expected.astype(np.int32), strict=True)


@pytest.mark.parametrize("count", [1, 31, 300, 5000])
def test_a_table_has_every_code(integer_target, count):
    g, x = Qdq(), np.resize(np.arange(-128, 128, dtype=I8)[::-1], count)
    found, entries = g.run(g.codes(g("Tanh", g.real(g.input(x), 0.02, I8(5))), 0.008, U8(128)))
    expected = np.rint(np.tanh((x.astype(F32) - 5) * F32(0.02)) / F32(0.008)) + 128
    np.testing.assert_array_equal(found, expected)
    assert "table" in [entry.kernel for entry in entries]


def test_selections_between_quantized_operators_keep_the_codes(integer_target):
    g = Qdq()
    o = Operands(g)
    x, scale, zero = o.tensor(1, 4, 9, 9)
    middle = o.coding()
    y = g("QLinearConv", x, scale, zero, *o.weight(8, 4, 1, 1), *middle)
    y = g(
        "Pad",
        g("MaxPool", y, kernel_shape=[2, 2], pads=[1, 0, 0, 0]),
        np.int64([0, 0, 1, 0] * 2),
        middle[1],
    )
    y = g("QLinearConv", y, *middle, *o.weight(8, 8, 3, 3), *o.coding(0.005))
    entries = beside_onnx_runtime(g, y)
    assert "pad" in entries[-2].fused + entries[-1].fused + entries[-3].fused
    assert not any("float" in entry.types for entry in entries)


def test_a_window_that_sees_only_padding_gives_the_lowest_code(integer_target):
    g = Qdq()
    x = g.real(g.input(U8([[[200]]])), 1, U8(100))
    y = g.codes(g("MaxPool", x, kernel_shape=[2], dilations=[2], pads=[1, 1]), 1, U8(100))
    assert g.run(y)[0].tolist() == [[[0]]]


def test_weights_that_training_left_as_floats_are_quantized_once():
    g, rng = Qdq(13), np.random.default_rng(0)
    coding = F32([0.02, 0.03, 0.01]), I8([0, 0, 0])
    weight = g.real(
        g("QuantizeLinear", rng.standard_normal((3, 20), F32), *coding, axis=0), *coding
    )
    x = g.rounded(g.input(rng.standard_normal((4, 20), F32)), 0.03, I8(0))
    assert multiplies_integers(beside_onnx_runtime(g, g("MatMul", x, g("Transpose", weight))))


def test_a_pickle_still_runs_on_integers():
    g = Qdq()
    o = Operands(g)
    y = g("Conv", g.real(*o.tensor(1, 8, 5, 5)), g.real(*o.weight(8, 8, 3, 3, scales=8)))
    copy = pickle.loads(pickle.dumps(weldnn.load(g.model(y))))
    np.testing.assert_array_equal(copy.run(None, g.feeds)[0], g.run(y)[0])
    assert multiplies_integers(copy._parts(g.feeds)[0].program.plan.entries)
    assert " → float32" in copy.explain()


@pytest.mark.parametrize(
    ("scale", "zero", "cause"),
    [
        (F32([1, 2]), U8([0, 0]), r"must have shape \(3,\), got \(2,\)"),
        (F32(1), I8(0), "must be uint8"),
    ],
)
def test_a_bad_coding_names_its_node(scale, zero, cause):
    g = Qdq()
    with pytest.raises(weldnn.ModelError, match=f"DequantizeLinear.*{cause}"):
        g.run(g.real(g.input(U8([1, 2, 3])), scale, zero))


@pytest.mark.parametrize("scale", [-0.5, 1e-30])
def test_odd_scales_keep_their_meaning(scale):
    g = Qdq()
    y = g("MaxPool", g.real(g.input(U8([[[1, 9]]])), scale, U8(0)), kernel_shape=[2])
    assert g.run(y)[0].item() == (F32([1, 9]) * F32(scale)).max()
