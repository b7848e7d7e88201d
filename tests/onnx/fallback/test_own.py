"""The fallback's conversions, strings and rarer forms, beside ONNX Runtime."""

import io
import locale

import ml_dtypes
import numpy as np
import onnx
import PIL.Image
import pytest
import torch
from onnx import TensorProto, helper

import weldnn
from tests.onnx.fallback.differential import (
    BATCH,
    agree,
    assert_same,
    counts,
    fallback_results,
    floats,
    load,
    model_of,
    seeded,  # noqa: F401
    texts,
    with_nan,
    without_batch,
)
from tests.onnx_models import session

EXTREMES = np.float32([0, -0.0, 0.3, -0.5, 1.5, 2.5, -7.7, 460, 700, -1e5, 1e30, np.inf, -np.inf])
SMALL_FLOATS = ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"]
WORDS = texts("", "a b", "  The  café ", "the", "Straße,,x", ",", "ÉTÉ\tété", "a1", "a٣", "a\n")


def run(nodes, opset=21, **feeds):
    return fallback_results(load(model_of(nodes, feeds, opset)), feeds)


def constant(name, kind, numbers, shape=()):
    tensor = helper.make_tensor(name, getattr(TensorProto, kind), shape, numbers)
    return helper.make_node("Constant", [], [name], value=tensor)


def nodes_of(text):
    return [*onnx.parser.parse_graph(f"g () => () {{ {text} }}").node]


def test_a_depthwise_transposed_convolution_of_doubles_has_a_bias_for_each_channel():
    ones = {"x": np.ones((1, 2, 1, 1)), "w": np.ones((2, 1, 1, 1)), "b": np.float64([10, 20])}
    assert run("y = ConvTranspose<group=2>(x, w, b)", **ones)[0].ravel().tolist() == [11, 21]


@pytest.mark.parametrize(
    ("node", "function"),
    [
        ("Selu<alpha=1.0, gamma=1.0>(x)", torch.nn.functional.elu),
        ("Gelu(x)", torch.nn.functional.gelu),
        ("Erf(x)", torch.erf),
        ("LogSoftmax(x)", lambda x: x.log_softmax(-1)),
        ("Conv(x, x)", lambda x: torch.conv2d(x, x)),
        ("Attention(x, x, x)", lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x)),
        (
            'Resize<mode="linear", axes=[2, 3]>(x, "", "", n)',
            lambda x: torch.nn.functional.interpolate(x, (7, 9), mode="bilinear"),
        ),
    ],
)
def test_doubles_keep_their_precision(node, function):
    x = floats(2, 2, 4, 3).astype(np.float64) / 3
    (y,) = run(f"n = Constant<value_ints=[7, 9]>() y = {node}", 23, x=x)
    assert_same(y, function(torch.from_numpy(x)).numpy(), 1e-14)


def test_products_of_large_integers_are_exact():
    a, b = np.array([[2**55 + 1, 3]]), np.array([[3], [1]])
    assert run("y = MatMul(a, b)", a=a, b=b)[0].item() == 3 * 2**55 + 6
    assert run("y = Gemm<alpha=2.0>(a, b)", a=a, b=b)[0].item() == 6 * 2**55 + 12


@pytest.mark.parametrize("dtype", ["float64", "int32", "int64"])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_smooth_resize_of_wide_types(mode, dtype):
    nodes = f's = Constant<value_floats=[1.0, 1.0, 2.0, 1.5]>() y = Resize<mode="{mode}">(x, "", s)'
    x = 100 * counts(1, 2, 3, 4)
    (expected,) = session(model_of(nodes, {"x": x}, 19)).run(None, {"x": x})
    (y,) = run(nodes, 19, x=x.astype(dtype))
    assert y.dtype == dtype
    np.testing.assert_allclose(y, expected, atol=0.001 + 0.5 * (dtype != "float64"))


def test_windows_over_four_axes():
    x, w = floats(2, 2, 3, 1, 4, 3), floats(2, 2, 2, 1, 2, 2)
    for operator in "Conv", "ConvTranspose":
        flat = {"x": x[:, :, :, 0], "w": w[:, :, :, 0]}
        (expected,) = session(model_of(f"y = {operator}(x, w)", flat, 21)).run(None, flat)
        assert_same(run(f"y = {operator}(x, w)", x=x, w=w)[0][:, :, :, 0], expected)
    grid = floats(2, 2, 1, 2, 2, 4) * np.float32([1, 1, 0, 1])
    flat = {"x": x[:, :, :, 0], "g": grid[:, :, 0][..., [0, 1, 3]]}
    (expected,) = session(model_of("y = GridSample(x, g)", flat, 21)).run(None, flat)
    assert_same(run("y = GridSample(x, g)", x=x, g=grid)[0][:, :, :, 0], expected)


def test_a_split_whose_many_sizes_are_an_input():
    outputs = ", ".join(f"y{i}" for i in range(300))
    agree(f"{outputs} = Split(x, n)", {"x": floats(300), "n": np.ones(300, np.int64)}, 21)


def test_scatters_that_combine_strings_and_complex_numbers():
    words = {"x": texts("a", "b"), "i": np.array([1, 1]), "u": texts("c", "d")}
    agree('y = ScatterElements<reduction="add">(x, i, u)', words, 21)
    numbers = words | {"x": np.complex64([1, 2j]), "u": np.complex64([1j, 3])}
    (y,) = run('y = ScatterElements<reduction="mul">(x, i, u)', **numbers)
    assert_same(y, np.complex64([1, -6]))


def test_half_precision_quantization_saturates():
    x = {"x": np.float16([700, -700, 0.5]), "s": np.array(0.01, "f2"), "z": np.array(0, "i1")}
    assert load(model_of("y = QuantizeLinear(x, s, z)", x, 21))(**x).tolist() == [127, -128, 50]


@pytest.mark.parametrize("real", ["float32", "float16"])
@pytest.mark.parametrize("form", ["", "axis=0", "axis=1, block_size=2"])
@pytest.mark.parametrize("kind", ["INT8", "UINT16", "INT4", "UINT4", *SMALL_FLOATS])
def test_quantizing_and_back(kind, form, real):
    shape = {"": (), "axis=0": (13,)}.get(form, (13, 2))
    size, attributes = int(np.prod(shape)), form and f"<{form}>"
    nodes = [
        constant("z", kind, [0 if "FLOAT" in kind else 1 + i % 3 for i in range(size)], shape),
        *nodes_of(
            f"q = QuantizeLinear{attributes}(x, s, z) y = DequantizeLinear{attributes}(q, s, z)"
        ),
    ]
    with np.errstate(over="ignore"):
        x = np.outer(EXTREMES.clip(-6e4, 6e4), [1, 0.1, -0.37]).astype(real)
    feeds = {"x": x, "s": np.resize([0.01, 0.5, 1.0], shape).astype(real)}
    source = model_of(nodes, feeds, 21)
    assert_same(load(source).run(None, feeds)[0], session(source).run(None, feeds)[0])


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("kind", SMALL_FLOATS)
def test_casting_to_a_small_float_and_back(kind, saturate):
    there = f"q = Cast<to={getattr(TensorProto, kind)}, saturate={saturate}>(x)"
    x = np.append(EXTREMES, np.float32(np.nan))
    for back in "Cast<to=1>(q)", "IsNaN(q)", "IsInf(q)":
        agree(f"{there} y = {back}", {"x": x}, 24, {"x": x[:0]}, tolerance=0)
    agree(f"{there} t = Transpose(q) y = CastLike(t, x)", {"x": np.int32([[0, 3, -17]])}, 24)


@pytest.mark.parametrize("kind", ["INT4", "UINT4", "INT2", "UINT2"])
def test_casting_to_a_small_integer_and_back(kind):
    for x in EXTREMES[:9], np.arange(-20, 20):
        agree(f"q = Cast<to={getattr(TensorProto, kind)}>(x) y = Cast<to=6>(q)", {"x": x}, 25)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "uint8", "bool"])
def test_numbers_as_text_and_back(dtype):
    x = np.append(EXTREMES, [np.nan, 1 / 3, 123456789]) if "float" in dtype else np.arange(-2, 3)
    with np.errstate(over="ignore"):
        feeds = {"x": x.astype(dtype)}
    agree("y = Cast<to=8>(x)", feeds, 21, {"x": feeds["x"][:0]})
    agree("t = Cast<to=8>(x) y = CastLike(t, x)", feeds, 21, tolerance=0)


def test_text_that_is_more_or_less_than_an_integer():
    agree("y = Cast<to=7>(x)", {"x": texts("100.5", " -7", "+3e2", str(2**62 + 1))}, 21)
    with pytest.raises(weldnn.ModelError, match="'abc' is no integer"):
        run("y = Cast<to=7>(x)", x=texts("abc"))


def test_bits_of_another_type():
    agree("y = BitCast<to=6>(x)", {"x": EXTREMES}, 26)
    agree("y = BitCast<to=10>(x)", {"x": np.int16([[1, 15360, -1]]).T}, 26, tolerance=0)
    with pytest.raises(weldnn.ModelError, match="int8 does not have the bits of float32"):
        run("y = BitCast<to=3>(x)", 26, x=EXTREMES)


def test_a_quantized_product_of_small_floats():
    a, b, small = counts(4, 3), counts(3, 2), ml_dtypes.float8_e4m3fn
    feeds = {"a": a.astype(small), "b": b.astype(small), "z": np.zeros((), small)}
    (y,) = run("y = QLinearMatMul(a, s, z, b, s, z, s, z)", **feeds, s=np.array(0.5, "f"))
    assert_same(y, (a @ b / 2).astype(small), 0)


def test_filling_and_counting_in_half_precision():
    fill = helper.make_tensor("fill", TensorProto.FLOAT8E5M2, [1], [1.5])
    filling = helper.make_node("ConstantOfShape", ["n"], ["q"], value=fill)
    (y,) = load(model_of([filling], {"n": np.array([2])}, 21)).run(None, {"n": [2]})
    assert_same(y, np.full(2, 1.5, ml_dtypes.float8_e5m2))
    bounds = {name: np.array(n, "f2") for name, n in {"a": 1, "b": 3, "c": 0.5}.items()}
    (y,) = load(model_of("y = Range(a, b, c)", bounds, 27)).run(None, bounds)
    assert_same(y, np.float16([1, 1.5, 2, 2.5]))


def test_dropout_draws_a_new_mask_in_each_run():
    feeds = {"x": np.ones(4000, "f"), "p": np.array(0.25, "f"), "on": np.array(True)}
    for seed in "<seed=3>", "":
        source = model_of(f"y, mask = Dropout{seed}(x, p, on)", feeds, 21)
        model = load(source)
        (y, mask), (_, second) = model(**feeds), model(**feeds)
        assert_same(y, (mask / 0.75).astype("f"))
        assert abs(mask.mean() - 0.75) < 0.05
        assert (mask != second).any()
        assert (load(source)(**feeds)[1] == mask).all() == bool(seed)
    agree("y, mask = Dropout(x, p, on)", feeds | {"on": np.array(False)}, 21)


@pytest.mark.parametrize(
    "pattern",
    [r"a\d", r"\w+", r"[[:alpha:]][[:digit:] ]b?", r"(?i)été\s.*", r"[^\W]+", "a{,2}", r"a\z", ""],
)
def test_patterns_mean_what_they_do_to_re2(pattern):
    node = helper.make_node("RegexFullMatch", ["x"], ["y"], pattern=pattern)
    agree([node], {"x": np.append(WORDS, ["a", "a{,2}"])}, 21, {"x": WORDS[:0]})


@pytest.mark.parametrize("delimiter", ["", ",", " "])
@pytest.mark.parametrize("most", [None, 0, 1, 2])
def test_splitting_text(delimiter, most):
    node = helper.make_node("StringSplit", ["x"], ["y", "n"], delimiter=delimiter, maxsplit=most)
    agree([node], {"x": WORDS.reshape(2, -1)}, 21, {"x": WORDS[:0]})


def test_joining_text():
    agree("y = StringConcat(a, b)", {"a": WORDS, "b": WORDS[:, None]}, 21)


@pytest.mark.parametrize("is_sensitive", [0, 1])
@pytest.mark.parametrize("case", ["LOWER", "NONE", "UPPER"])
def test_normalizing_text_keeps_accents_and_the_locale(case, is_sensitive):
    options = {"case_change_action": case, "is_case_sensitive": is_sensitive, "locale": "C.UTF-8"}
    node = helper.make_node("StringNormalizer", ["x"], ["y"], stopwords=["THE", "a1"], **options)
    before = locale.setlocale(locale.LC_ALL)
    agree([node], {"x": WORDS}, 21, {"x": WORDS[None]}, {"x": texts("a1")})
    assert locale.setlocale(locale.LC_ALL) == before


@pytest.mark.parametrize(
    ("name", "case", "expected"),
    [("tr_TR", "LOWER", "\u0131ii\u0131"), ("tr_TR", "UPPER", "IİİI"), ("en_US", "UPPER", "IİII")],
)
def test_turkish_has_two_letters_i(name, case, expected):
    node = f'y = StringNormalizer<case_change_action="{case}", locale="{name}">(x)'
    assert run(node, x=texts("Iİi\u0131"))[0].tolist() == [expected]


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("shortest", "longest", "skips"), [(1, 1, 0), (1, 3, 2), (2, 2, 1)])
@pytest.mark.parametrize("kind", ["int64s", "strings"])
def test_counting_ngrams(kind, shortest, longest, skips, mode):
    pool, x = np.array([0, 2, 1, 2, 3, 3, 0, 1, 2]), counts(BATCH, 30).astype(np.int64)
    if kind == "strings":
        pool, x = WORDS[1 + pool], WORDS[1 + x]
    node = helper.make_node(
        "TfIdfVectorizer",
        ["x"],
        ["y"],
        **{f"pool_{kind}": pool.tolist()},
        mode=mode,
        min_gram_length=shortest,
        max_gram_length=longest,
        max_skip_count=skips,
        ngram_counts=[0, 2, 6],
        ngram_indexes=[4, 0, 3, 1, 2],
        weights=[0.5, 1.5, 2.0, 3.0, 0.25],
    )
    agree([node], {"x": x}, 21, {"x": x[0]}, {"x": x[:, :0]})


def test_flexible_attention_runs_its_subgraphs_as_weldnn_does():
    node = """y = ai.onnx.preview.FlexAttention<scale=0.5,
        score_mod = scores (float[] s) => (float[] t) { t = Tanh(s) },
        prob_mod = weights (float[] p) => (float[] r) { r = Mul(p, p) }>(q, k, k)"""
    spelled = """c = Constant<value_float=0.5>() j = Transpose<perm=[0, 1, 3, 2]>(k)
        a = MatMul(q, j) s = Mul(a, c) t = Tanh(s) p = Softmax(t) r = Mul(p, p)
        y = MatMul(r, k)"""
    feeds = {"q": floats(BATCH, 2, 3, 4), "k": floats(BATCH, 1, 6, 4)}
    theirs = session(model_of(spelled, feeds, 21))
    for given in feeds, *with_nan(feeds):
        assert_same(run(node, 1, **given)[0], theirs.run(None, given)[0])
    assert run(node, 1, **without_batch(feeds))[0].shape == (0, 2, 3, 4)


def test_decoding_an_image():
    pixels, file = (60 * counts(4, 6, 3)).astype(np.uint8), io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "PNG")
    x = np.frombuffer(file.getvalue(), np.uint8)
    assert_same(run('y = ImageDecoder<pixel_format="BGR">(x)', x=x)[0], pixels[..., ::-1])
    assert run('y = ImageDecoder<pixel_format="Grayscale">(x)', x=x)[0].shape == (4, 6, 1)
    assert run("y = ImageDecoder(x)", x=x[:60])[0].shape == (0, 0, 3)


@pytest.mark.parametrize(
    "node",
    [
        "y = Tile(words, n)",
        "y = HannWindow(huge)",
        "y = CenterCropPad(words, n)",
        "y = DFT(x, huge)",
        "y = Conv<pads=[2000000000, 0], strides=[2000000000]>(x, x)",
    ],
)
def test_an_outsized_result_is_refused(node):
    feeds = {
        "words": WORDS,
        "n": np.array([2**30 + 1]),
        "huge": np.array(2**31),
        "x": np.ones((1, 2, 1)),
    }
    with pytest.raises(weldnn.ModelError, match="past the limit of 1,073,741,824"):
        run(node, **feeds)
