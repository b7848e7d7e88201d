"""What ONNX Runtime's quantizers write for sequences and in few bits, beside ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from contrib_models import model_of, named
from onnxruntime import quantization
from onnxruntime.quantization import matmul_bnb4_quantizer, matmul_nbits_quantizer

import weldnn
from tests.onnx_models import agree, kernels, parse, session
from tests.quantized_models import multiplies_integers
from tests.support import signed

rng = np.random.default_rng(0)


def kinds(model):
    return {node.op_type for node in model.graph.node}


def dynamic(model, folder, **options):
    """Weights take 7 bits, since ONNX Runtime saturates pairs of products without VNNI."""
    options["extra_options"] = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(model, folder / "small.onnx", reduce_range=True, **options)
    return onnx.load(folder / "small.onnx")


def lstm(direction, recurrent_gain=1):
    count = 2 if direction == "bidirectional" else 1
    shapes = {"w": (count, 32, 12), "r": (count, 32, 8), "b": (count, 64), "p": (count, 24)}
    weights = {name: signed(rng, *shape) / 2 for name, shape in shapes.items()}
    weights["r"] *= recurrent_gain
    feeds = {"x": signed(rng, 6, 3, 12), "lengths": np.int32([6, 2, 4])}
    feeds |= {name: signed(rng, count, 3, 8) for name in ("h", "c")}
    attributes = f'hidden_size=8, direction="{direction}", clip=2.0'
    body = f"y, a, z = LSTM<{attributes}>(x, w, r, b, lengths, h, c, p)"
    return model_of(body, feeds, "y,a,z", 17, **weights), feeds


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_a_dynamic_lstm_differs_by_less_than_quantizing_cost(direction, per_channel, tmp_path):
    original, feeds = lstm(direction)
    small = dynamic(original, tmp_path, per_channel=per_channel)
    assert "DynamicQuantizeLSTM" in kinds(small)
    model = weldnn.load(small, strict=True)
    assert "lstm" in kernels(model, **feeds)
    results = (engine.run(None, feeds) for engine in (model, session(small), session(original)))
    for ours, theirs, exact in zip(*results, strict=True):
        assert np.linalg.norm(ours - theirs) < np.linalg.norm(exact - theirs)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_a_dynamic_lstm_rounds_its_input_as_onnx_runtime_does(direction, tmp_path):
    original, feeds = lstm(direction, recurrent_gain=1e-4)
    agree(dynamic(original, tmp_path, per_channel=True), feeds)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    "weight_type", [quantization.QuantType.QInt8, quantization.QuantType.QUInt8]
)
def test_quantized_attention(weight_type, per_channel, tmp_path):
    feeds = {
        "x": signed(rng, 2, 3, 16),
        "mask": np.int32([5, 3]),
        "past": signed(rng, 2, 2, 2, 2, 8),
    }
    body = "y, z = ms.Attention<num_heads=2, unidirectional=1, scale=0.3>(x, w, b, mask, past)"
    original = model_of(body, feeds, "y,z", w=signed(rng, 16, 48), b=signed(rng, 48))
    small = dynamic(original, tmp_path, weight_type=weight_type, per_channel=per_channel)
    assert "QAttention" in kinds(small)
    model = agree(small, feeds)
    assert "attention" in kernels(model, **feeds)
    assert multiplies_integers(model._parts(feeds)[0].program.plan.entries)


@pytest.mark.parametrize(
    "inputs", ['"", words, places, "", g, b', "kinds, words, places, s, g, b, mask"]
)
def test_quantized_embedding(inputs, tmp_path):
    limits = {"ids": 9, "kinds": 2, "mask": 2}
    feeds = {name: rng.integers(0, limit, (2, 5), np.int32) for name, limit in limits.items()}
    shapes = {"words": (9, 16), "places": (7, 16), "s": (2, 16), "g": (16,), "b": (16,)}
    tables = {name: signed(rng, *shape) for name, shape in shapes.items()}
    original = model_of(
        f"y, n = ms.EmbedLayerNormalization(ids, {inputs})", feeds, "y,int32[] n", **tables
    )
    small = dynamic(original, tmp_path)
    assert "QEmbedLayerNormalization" in kinds(small)
    agree(small, feeds)


def test_quantized_images_with_their_channels_last():
    feeds = {"x": rng.integers(0, 256, (2, 7, 6, 4), np.uint8)}
    body = """c = ms.QLinearConv<channels_last=1, pads=[1, 1, 1, 1]>(x, s, z, w, s, n, t, z)
        y = ms.NhwcMaxPool<kernel_shape=[2, 2], strides=[2, 1]>(c)"""
    coding = {"s": 0.125, "t": 2.0, "z": np.uint8(120), "n": np.int8(0)}
    weight = rng.integers(-20, 20, (5, 4, 3, 3), np.int8)
    agree(model_of(body, feeds, "uint8[] y", w=weight, **coding), feeds)


def language_model(width):
    weights = {
        "table": signed(rng, 11, 96),
        "v": signed(rng, 96, width),
        "w": signed(rng, width, 7),
    }
    body = "[a] e = Gather(table, ids) [b] h = MatMul(e, v) [c] y = MatMul(h, w)"
    return parse("(int64[b, n] ids) => (float[b, n, 7] y)", body, 21, 10, **weights)


IDS = [{"ids": rng.integers(-11, 11, shape)} for shape in ((1, 1), (2, 5))]


@pytest.mark.parametrize(
    ("options", "written"),
    [
        ({"is_symmetric": True}, "MatMulNBits"),
        ({"bits": 8}, "MatMulNBits"),
        ({"bits": 2}, "MatMulNBits"),
        ({"op_types_to_quantize": ("MatMul", "Gather")}, "GatherBlockQuantized"),
        ({"op_types_to_quantize": ("Gather",), "is_symmetric": True}, "GatherBlockQuantized"),
        ({"quant_format": quantization.QuantFormat.QDQ}, "DequantizeLinear"),
    ],
)
def test_files_of_the_low_bit_quantizer(options, written):
    tool = matmul_nbits_quantizer.MatMulNBitsQuantizer(language_model(40), block_size=32, **options)
    tool.process()
    assert written in kinds(tool.model.model)
    model = agree(tool.model.model, *IDS)
    if written != "GatherBlockQuantized":  # no step unpacks a product's weights
        assert kernels(model, **IDS[1]) == kernels(weldnn.load(language_model(40)), **IDS[1])


@pytest.mark.parametrize("quant_type", [0, 1])
def test_files_of_the_table_quantizer(quant_type):
    tool = matmul_bnb4_quantizer.MatMulBnb4Quantizer(language_model(41), quant_type, 32)
    tool.process()
    assert "MatMulBnb4" in kinds(tool.model.model)
    agree(tool.model.model, *IDS)


@pytest.mark.parametrize("inputs", ["zero bias", "fraction", "order", "fraction order"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_other_inputs_of_a_low_bit_product(inputs, dtype):
    weights = {
        "codes": rng.integers(0, 256, (5, 3, 8), np.uint8),
        "scale": signed(rng, 15).astype(dtype),
        "zero": rng.integers(0, 256, 10, np.uint8),
        "fraction": (8 + signed(rng, 5, 3)).astype(dtype),
        "order": rng.permutation(48).astype(np.int32) // 16,
        "bias": signed(rng, 5).astype(dtype),
    }
    feeds = {"x": signed(rng, 2, 3, 48).astype(dtype)}
    zero = "fraction" if "fraction" in inputs else "zero"
    operands = named(f"{zero} order bias", inputs.split())
    body = f"y = ms.MatMulNBits<K=48, N=5, block_size=16>(x, codes, scale, {operands})"
    result = "y" if dtype == np.float32 else "float16[] y"
    agree(model_of(body, feeds, result, **weights), feeds, tolerance=16 * np.finfo(dtype).eps)


def test_packed_zero_points_count_beside_an_order_of_rows():
    """ONNX Runtime takes 8 for each of them then."""
    weights = {"codes": np.zeros((1, 2, 8), np.uint8), "scale": [-1.0, -1.0]}
    weights |= {"zero": np.uint8([0x53]), "order": np.int32([1, 0] * 16)}
    feeds = {"x": np.eye(32, dtype=np.float32)}
    body = "y = ms.MatMulNBits<K=32, N=1, block_size=16>(x, codes, scale, zero, order)"
    assert weldnn.load(model_of(body, feeds, **weights))(**feeds).ravel().tolist() == [5, 3] * 16


@pytest.mark.parametrize(
    ("dtype", "bits", "axes", "shapes"),
    [
        (np.uint8, 4, (0, 1), [(6, 24), (6, 3), (6, 2)]),
        (np.uint8, 2, (0, -1), [(6, 2, 12), (6, 2, 3), (6, 2, 1)]),
        (np.uint8, 8, (0, 1), [(6, 40), (6, 3)]),
        (ml_dtypes.int4, 4, (-1, 0), [(40, 6), (3, 6), (3, 6)]),
        (ml_dtypes.uint4, 4, (1, 1), [(3, 20, 2), (3, 2, 2)]),
    ],
)
def test_gathering_blocks_along_any_axes(dtype, bits, axes, shapes):
    table, scale, *zero = (rng.integers(0, 256, shape).astype(dtype) for shape in shapes)
    weights = dict(
        zip(("table", "scale", "zero"), (table, signed(rng, *scale.shape), *zero), strict=False)
    )
    attributes = f"bits={bits}, block_size=16, gather_axis={axes[0]}, quantize_axis={axes[1]}"
    feeds = [{"ids": np.array(ids, np.int32)} for ids in ([[0, 5, -1], [19, 99, -99]], 2)]
    body = f"y = ms.GatherBlockQuantized<{attributes}>(table, ids, scale, {named('zero', weights)})"
    agree(model_of(body, feeds[0], opset=21, **weights), *feeds)
