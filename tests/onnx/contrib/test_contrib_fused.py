"""ONNX Runtime's own operators, each beside ONNX Runtime."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from contrib_models import model_of

import weldnn
from tests.onnx_models import agree, kernels
from tests.support import signed

rng = np.random.default_rng(0)
BATCH, TOKENS, HIDDEN = 2, 5, 16
X = signed(rng, BATCH, TOKENS, HIDDEN)


def check(body, feeds, outputs="y", **weights):
    model = agree(model_of(body, feeds, outputs, **weights), feeds)
    assert ("attention" in kernels(model, **feeds)) == ("Attention" in body)
    return model


def vectors(names, size=HIDDEN):
    return {name: signed(rng, size) for name in names}


@pytest.mark.parametrize(
    ("activation", "residual"),
    [
        ('"Relu"', ", z"),
        ('"Clip", activation_params=[-0.5, 2.0]', ""),
        ('"HardSigmoid", activation_params=[0.3, 0.4]', ""),
        ('"LeakyRelu", activation_params=[0.1]', ""),
    ],
)
def test_a_fused_conv_fuses_again(activation, residual):
    feeds = {"x": signed(rng, 1, 4, 6, 6), "z": signed(rng, 1, 4, 6, 6)}
    body = f"y = ms.FusedConv<pads=[1, 1, 1, 1], activation={activation}>(x, w, b{residual})"
    weights = {"w": signed(rng, 4, 4, 3, 3), "b": signed(rng, 4)}
    plain = weldnn.load(model_of("y = Conv<pads=[1, 1, 1, 1]>(x, w, b)", feeds, **weights))
    steps = kernels(check(body, feeds, **weights), **feeds)
    assert len(steps) == len(kernels(plain, **feeds)) + bool(residual)  # z changes its layout


@pytest.mark.parametrize(
    "attributes",
    [
        'activation="Relu", alpha=0.5, beta=2.0',
        'activation="ScaledTanh", activation_alpha=1.5, activation_beta=0.7',
        'activation="Selu", activation_alpha=1.5, activation_gamma=0.7',
    ],
)
def test_fused_gemm(attributes):
    body = f"y = ms.FusedGemm<transB=1, {attributes}>(x, w, c)"
    check(body, {"x": X[0]}, w=signed(rng, 3, HIDDEN), c=signed(rng, 3))


@pytest.mark.parametrize(
    ("attributes", "a", "b"),
    [
        ("alpha=0.25", (2, 3, 4), (4,)),
        ("transA=1", (4, 3), (2, 4, 5)),
        ("transB=1, alpha=2.0", (2, 6, 3, 4), (2, 6, 5, 4)),
        ("transBatchA=1, transBatchB=1, transB=1", (3, 2, 6, 4), (5, 2, 6, 4)),
        ("transBatchA=1, transA=1, transBatchB=1", (4, 2, 3), (4, 2, 5)),
    ],
)
def test_fused_matmul(attributes, a, b):
    check(f"y = ms.FusedMatMul<{attributes}>(a, b)", {"a": signed(rng, *a), "b": signed(rng, *b)})


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y = ms.Gelu(x) z = ms.BiasGelu(x, b)", "y,z"),
        ("y = ms.FastGelu(x) z = ms.FastGelu(x, b)", "y,z"),
        ("y = ms.QuickGelu(x) z = ms.QuickGelu<alpha=1.0>(x)", "y,z"),
        ("y, m, d = LayerNormalization<epsilon=0.1>(x, g, b)", "y,m,d"),
        ("y, d = SimplifiedLayerNormalization<epsilon=0.1>(x, g)", "y,d"),
        ("y, d = SimplifiedLayerNormalization<axis=1>(x, s)", "y,d"),
        ("y = ms.SkipLayerNormalization(x, s, g)", "y"),
        ("y, m, d, z = ms.SkipLayerNormalization<epsilon=0.1>(x, s, g, b, c)", "y,m,d,z"),
        ("y, m, d, z = ms.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, s, g, c)", "y,m,d,z"),
    ],
)
def test_activations_and_norms(body, outputs):
    check(body, {"x": 3 * X, "s": signed(rng, 1, TOKENS, HIDDEN)}, outputs, **vectors("gbc"))


@pytest.mark.parametrize(
    "inputs", ['"", words, places, "", g, b', "kinds, words, places, segments, g, b, mask, order"]
)
def test_embed_layer_normalization(inputs):
    limits = {"ids": 9, "kinds": 2, "mask": 2, "order": 7}
    feeds = {n: rng.integers(0, limit, (BATCH, TOKENS), np.int32) for n, limit in limits.items()}
    tables = {
        n: signed(rng, rows, HIDDEN) for n, rows in [("words", 9), ("places", 7), ("segments", 2)]
    }
    body = f"y, n, z = ms.EmbedLayerNormalization(ids, {inputs})"
    check(body, feeds, "y,int32[] n,z", **tables, **vectors("gb"))


MASKS = {
    "ends": np.int32([5, 3]),
    "ends and starts": np.int32([5, 4, 2, 0]),
    "keys": np.int32([[1, 1, 0, 1, 1], [0, 1, 1, 0, 0]]),
    "pairs": np.int32(rng.random((BATCH, TOKENS, TOKENS)) < 0.6) | np.eye(TOKENS, dtype=np.int32),
}


def projection(width=3 * HIDDEN):
    return {"w": signed(rng, HIDDEN, width) / 2, "b": signed(rng, width)}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_each_form_of_mask(mask):
    body = "y = ms.Attention<num_heads=2, mask_filter_value=-3.0>(x, w, b, mask)"
    check(body, {"x": X, "mask": MASKS[mask]}, **projection())


def test_attention_with_widths_a_scale_and_a_bias():
    attributes = "num_heads=2, qkv_hidden_sizes=[8, 8, 12], scale=0.2"
    feeds = {"x": X, "extra": signed(rng, 1, 2, TOKENS, TOKENS)}
    check(f'y = ms.Attention<{attributes}>(x, w, b, "", "", extra)', feeds, **projection(28))


@pytest.mark.parametrize("length", [0, 3])
def test_causal_attention_after_a_past(length):
    mask = np.ones((BATCH, length + TOKENS), np.int32)
    mask[1, 2] = 0
    feeds = {"x": X, "mask": mask, "past": signed(rng, 2, BATCH, 2, length, 8)}
    body = "y, present = ms.Attention<num_heads=2, unidirectional=1>(x, w, b, mask, past)"
    check(body, feeds, "y,present", **projection())


@pytest.mark.parametrize("keys", [(BATCH, 7, HIDDEN), (BATCH, 2, 7, 8)])
def test_multi_head_attention_across_sequences(keys):
    feeds = {"x": X, "k": signed(rng, *keys), "v": signed(rng, *keys), "mask": np.int32([7, 4])}
    body = "y = ms.MultiHeadAttention<num_heads=2>(x, k, v, b, mask)"
    check(body, feeds, b=signed(rng, 3 * HIDDEN))


def test_multi_head_attention_with_a_cache():
    feeds = {n: signed(rng, *X.shape) for n in "qkv"} | {n: signed(rng, 2, 2, 3, 8) for n in "ab"}
    body = (
        'y, c, d = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v, "", "", "", a, b)'
    )
    check(body, feeds, "y,c,d")


def test_a_model_with_expansions_pickles_and_leaves_its_source_alone():
    feeds = {"x": X, "mask": MASKS["ends"]}
    source = model_of("y = ms.Attention<num_heads=2>(x, w, b, mask)", feeds, **projection())
    before, model = source.SerializeToString(), weldnn.load(source, strict=True)
    assert source.SerializeToString() == before
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(**feeds), model(**feeds))


def test_an_expansion_within_a_branch():
    body = """y = If(c) <then_branch = a () => (float[] t) { t = ms.Gelu(x) },
        else_branch = b () => (float[] e) { e = ms.FastGelu(x) }>"""
    feeds = [{"x": X, "c": np.array(c)} for c in (True, False)]
    agree(model_of(body, feeds[0]), *feeds)


@pytest.mark.parametrize(
    "node",
    [
        "Scale<scale=2.5>(x)",
        "Affine<alpha=2.0, beta=-1.0>(x)",
        "ImageScaler<scale=0.5, bias=[1.0, 2.0, 3.0]>(x)",
        "ScaledTanh<alpha=2.0, beta=0.5>(x)",
        "ParametricSoftplus<alpha=2.0, beta=90.0>(x)",
        "ThresholdedRelu<alpha=0.3>(x)",
        "MeanVarianceNormalization(x)",
        "MeanVarianceNormalization<across_channels=1>(x)",
        "MeanVarianceNormalization<normalize_variance=0>(x)",
        "Crop<border=[1, 2, 1, 0]>(x)",
        "Crop<border=[1, 2, 1, 0], scale=[2, 3]>(x)",
        "DynamicSlice(x, starts, ends)",
        "DynamicSlice(x, starts, ends, axes)",
    ],
)
def test_experimental_operators_of_old_files(node):
    feeds = [{"x": signed(rng, 2, 3, *size)} for size in ((4, 5), (7, 6))]
    bounds = {"starts": [1, -2], "ends": [99, -1], "axes": [3, 2]}
    agree(model_of(f"y = {node}", feeds[0], opset=8, **bounds), *feeds)


@pytest.mark.parametrize("window", ["border=[3, 0, 3, 0]", "border=[1, 2, 0, 0], scale=[3, 3]"])
def test_a_crop_that_leaves_the_image_is_refused(window):
    feeds = {"x": signed(rng, 1, 1, 4, 5)}
    with pytest.raises(weldnn.ModelError, match="cannot be split"):
        weldnn.load(model_of(f"y = Crop<{window}>(x)", feeds, opset=8))(**feeds)


def test_a_file_that_the_optimizer_saved(tmp_path):
    body = """c = Conv(x, w) r = Relu(c) s = Sigmoid(r) m = Mul(r, s)
        f = Flatten(m) g = Gemm(f, v) y = Tanh(g)"""
    feeds = {"x": signed(rng, 1, 4, 6, 6)}
    source = model_of(body, feeds, w=signed(rng, 4, 4, 3, 3), v=signed(rng, 64, 3) / 8)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(source.SerializeToString(), options)
    saved = onnx.load(options.optimized_model_filepath)
    assert {"FusedConv", "QuickGelu"} <= {node.op_type for node in saved.graph.node}
    agree(saved, feeds)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = ms.Attention<num_heads=2, do_rotary=1>(x, x)", r"\(Attention\): .* do_rotary=1"),
        ("y = ms.Attention<num_heads=0>(x, x)", "num_heads must be at least 1"),
        ("y = ms.Attention(x, x)", "num_heads"),
        ('y = ms.Attention<num_heads=2>(x, x, "", "", "", "", x)', "its input 6, 'x'"),
        ("y = ms.MultiHeadAttention<num_heads=2>(x)", "packed together"),
        ("a, y = ms.Gelu(x)", "its output 1, 'y'"),
        ('y = ms.FusedGemm<activation="Sin">(x, x)', "activation 'Sin'"),
        ("y = ms.QAttention<num_heads=2, do_rotary=1>(x, x, x, x, x)", "do_rotary=1"),
        ("y = ms.Attention<num_heads=2, window=3>(x, x)", "window"),
        ("y = ms.RotaryEmbedding<is_packed_batching=1>(x, x, x, x)", "is_packed_batching=1"),
        ("y = ms.MatMulNBits<K=16, N=2, block_size=16, bits=3>(x, x, x)", "bits=3"),
        ("y = ms.MatMulNBits<K=16, N=2, block_size=0>(x, x, x)", "block_size must be at least 1"),
        ("y = ms.GatherBlockQuantized(x, x, x)", "its FLOAT"),
        ("y = Crop<border=[1, 1]>(x)", "border must be 4 sizes"),
        ('y = ms.FusedConv<activation="Clip">(x, x)', "takes 2 activation_params"),
        ("y = ms.Gelu<mode=1>(x)", "mode"),
    ],
)
def test_other_forms_are_refused_by_name(node, message):
    with pytest.raises(weldnn.ModelError, match=message):
        weldnn.load(model_of(node, {"x": X}))
