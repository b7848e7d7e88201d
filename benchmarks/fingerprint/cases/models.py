"""Small models for inference, from the builder and in ONNX's text syntax."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import onnx

import weldnn
from benchmarks.fingerprint.cases.case import Case, noise
from benchmarks.fingerprint.targets import BFLOAT16, INTEGER
from benchmarks.harness.exports import export

_POINTWISE = """
(float[3,37] x, float[3,1] column, double[9] wide, int32[9] whole) => (a, b, c, d, e, f, g) {
    e1 = Erf(x)  e2 = Log(e1)  e3 = Sin(e2)  e4 = Softplus(e3)  a = Pow(e4, column)
    less = Less(x, column)  b = Where(less, x, column)
    c = Exp(wide)
    rest = Mod(whole, whole)  d = Cast<to=10>(rest)
    e = RandomUniformLike<seed=1.0>(x)
    f = Softmax(x)
    g = LogSoftmax<axis=0>(x)
}"""
_MOVEMENT = """
(float[1,20,9,40] x, float[1,3,9,40] planes, float[1,9,40,3] pixels) => (a, b, c, d, e, f)
<float[4] up = {1, 1, 2, 2}, float[4] down = {1, 1, 1, 0.05}, int64[8] pads = {0,0,1,2,0,0,2,1}> {
    a = Transpose<perm=[0,2,3,1]>(planes)
    b = Transpose<perm=[0,3,1,2]>(pixels)
    c = Resize<mode="cubic">(x, , up)
    d = Resize<mode="linear", antialias=1>(x, , down)
    e = Pad<mode="reflect">(x, pads)
    f = DepthToSpace<blocksize=2>(x)
}"""
_REDUCTIONS = """
(float[2,20,9,9] x) => (a, b, c, d, e, f, g, h, i, j)
<int64[1] first = {1}, int64[1] last = {3}, int64 down = {1}, int64 along = {3}> {
    a = ReduceSum(x, first)
    b = ReduceMax(x, last)
    c = ArgMax<axis=1>(x)
    d = ArgMin<axis=3>(x)
    e = CumSum(x, down)
    f = CumSum<exclusive=1>(x, along)
    g, h = MaxPool<kernel_shape=[2,2]>(x)
    i = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)
    j = LRN<size=3>(x)
}"""
_INDEXING = """
(float[50,24] x, int64[7] rows, int64[7,1] places, float[7,24] updates) => (a, b, c, d)
<int64[1] k = {5}> {
    a = Gather(x, rows)
    b = ScatterND<reduction="add">(x, places, updates)
    c, d = TopK(x, k)
}"""
_SIZES_FROM_DATA = """
(float[1,90,4] boxes, float[1,3,90] scores) => (a, b) <int64[1] most = {9}, float[1] iou = {0.5}> {
    a = NonMaxSuppression(boxes, scores, most, iou)
    b = NonZero(scores)
}"""
_SAMPLING = """
(float[1,32,9,9] x, float[1,2,9,9] planes, float[1,5,5,2] grid, float[3,4] boxes, int64[3] images,
 float[3,5] regions) => (a, b, c, d) {
    a = GridSample(x, grid)
    b = GridSample<padding_mode="border">(planes, grid)
    c = RoiAlign<output_height=2, output_width=2>(x, boxes, images)
    d = MaxRoiPool<pooled_shape=[2,2]>(x, regions)
}"""
_RECURRENT = """
(float[T,2,8] x) => (a, b) {
    a = LSTM<hidden_size=16, direction="bidirectional">(x, w_2_64_8, r_2_64_16)
    b = GRU<hidden_size=16>(x, w_1_48_8, r_1_48_16)
}"""
_TRANSFORMER = """
(int64[1,T] tokens) => (y, size)
<int64[4] split = {1, -1, 2, 16}, int64[3] join = {1, -1, 32}, int64 zero = {0}, int64 one = {1},
 float scale = {0.25}> {
    size = Shape(tokens)  length = Gather(size, one)  positions = Range(zero, length, one)
    words = Gather(words_50_32, tokens)  places = Gather(places_99_32, positions)
    x = Add(words, places)
    normal = LayerNormalization(x, gain_32, shift_32)
    mixed = MatMul(normal, w_32_32)  heads = Reshape(mixed, split)
    q = Transpose<perm=[0,2,1,3]>(heads)  k = Transpose<perm=[0,2,3,1]>(heads)
    scores = MatMul(q, k)  scaled = Mul(scores, scale)  shares = Softmax(scaled)
    taken = MatMul(shares, q)  turned = Transpose<perm=[0,2,1,3]>(taken)
    joined = Reshape(turned, join)  wide = MatMul(joined, w_32_64)  y = Gelu(wide)
}"""
_PRODUCTS = """
(float[2,20,30] a, float[2,30,40] b, float[1,256] row) => (c, d) {
    c = MatMul(a, b)
    d = Gemm<transB=1>(row, w_10_256, bias_10)
}"""
_ZEROS = """
(float[1,96,9,9] x) => (y) {
    a = Relu(x)  b = Conv(a, w_200_96_1_1, bias_200)
    c = Relu(b)  y = Conv<strides=[3,3]>(c, w_128_200_3_3)
}"""
_PAIRS = """
(float[1,128,9,9] x) => (y) {
    a = Conv(x, w_200_128_1_1)  y = Conv<strides=[3,3]>(a, w_192_200_3_3)
}"""
_QUANTIZED = """
(float[1,3,56,56] x) => (y) <float s = {0.05}, float t = {0.002}, uint8 z = {120}, int8 o = {0}> {
    q = QuantizeLinear(x, s, z)
    a = QLinearConv<strides=[2,2], pads=[1,1,1,1]>(q, s, z, codes_64_3_3_3, t, o, s, z)
    b = QLinearConv<pads=[1,1,1,1]>(a, s, z, codes_64_64_3_3, t, o, s, z)
    c = QLinearConv<group=64>(b, s, z, codes_64_1_3_3, t, o, s, z)
    real = DequantizeLinear(c, s, z)  curve = Tanh(real)  d = QuantizeLinear(curve, s, z)
    e = QLinearConv(d, s, z, codes_64_64_1_1, t, o, s, z)
    f = MaxPool<kernel_shape=[2,2], strides=[2,2]>(e)
    y = DequantizeLinear(f, s, z)
}"""
_QUANTIZED_RESIDUAL = """
(uint8[1,32,14,14] x, float[9,64] rows) => (y, product)
<float s = {0.05}, float t = {0.002}, uint8 z = {120}> {
    real = DequantizeLinear(x, s, z)  w = DequantizeLinear(codes_32_32_3_3, t)
    a = Conv<pads=[1,1,1,1]>(real, w)  b = QuantizeLinear(a, s, z)  c = DequantizeLinear(b, s, z)
    d = Add(c, real)  e = Relu(d)  y = QuantizeLinear(e, s, z)
    q, scale, zero = DynamicQuantizeLinear(rows)  product = MatMulInteger(q, codes_64_48, zero)
}"""
_OPEN_IMAGES = """
(float[N,16,H,W] x) => (y) <float[4] up = {1, 1, 2, 2}> {
    a = Conv<pads=[1,1,1,1]>(x, w_32_16_3_3, bias_32)  b = Relu(a)
    c = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b)
    d = Conv<group=32, pads=[1,1,1,1]>(c, w_32_1_3_3)
    blended = Resize<mode="linear">(d, , up)  e = Resize(blended, , up)
    f = Conv(e, w_16_32_1_1)  y = GlobalAveragePool(f)
}"""
_OPSET = 20


def cases() -> Iterator[Case]:
    yield Case("pointwise", _onnx(_POINTWISE))
    yield Case("movement", _onnx(_MOVEMENT))
    yield Case("reductions and pools", _onnx(_REDUCTIONS))
    yield Case("indexing", _onnx(_INDEXING))
    yield Case("sizes from the data", _onnx(_SIZES_FROM_DATA))
    yield Case("sampling", _onnx(_SAMPLING))
    yield Case("products", _onnx(_PRODUCTS))
    yield Case("skipping zeros", _onnx(_ZEROS))
    yield Case("products in pairs", _onnx(_PAIRS), ["avx512+adders"])
    yield Case("quantized", _onnx(_QUANTIZED), INTEGER)
    yield Case("quantized residual and product", _onnx(_QUANTIZED_RESIDUAL), INTEGER)
    yield Case("recurrent, open sizes", _onnx(_RECURRENT, [{"T": 5}, {"T": 11}]))
    lengths = [{"T": 20}, {"T": 50}]
    yield Case("transformer, open sizes", _onnx(_TRANSFORMER, lengths))
    yield Case("transformer in bfloat16", _onnx(_TRANSFORMER, lengths[1:], "bfloat16"), BFLOAT16)
    images = [{"N": 1, "H": 24, "W": 24}, {"N": 3, "H": 150, "W": 144}]
    yield Case("images, open sizes", _onnx(_OPEN_IMAGES, images))
    yield Case("inverted residual", _inverted_residual)
    yield Case("inverted residual in bfloat16", partial(_inverted_residual, "bfloat16"), BFLOAT16)
    yield Case("encoder and decoder", _encoder_and_decoder)
    yield Case("small map", _small_map, ["avx512"])


def network_case(name: str) -> Case:
    exported = export(name)

    def run() -> None:
        weldnn.load(exported.path, strict=True, disable="saved_plans")(exported.x)

    return Case(f"{name}, inference", run)


def _onnx(text: str, sizes: Sequence[dict[str, int]] = ({},), precision: str = "float32"):
    """A run for each of `sizes`.

    A name such as `w_8_3` stands for weights of that shape, and `codes_8_3` for int8 ones.
    """
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {_OPSET}]> graph {text}')
    for name in sorted({name for node in proto.graph.node for name in node.input if "_" in name}):
        kind, *shape = name.split("_")
        weight = noise(*map(int, shape))
        array = (20 * weight).astype(np.int8) if kind == "codes" else weight
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))

    def blank(form: onnx.TypeProto.Tensor, size: dict[str, int]) -> np.ndarray:
        shape = [axis.dim_value or size[axis.dim_param] for axis in form.shape.dim]
        return np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(form.elem_type))

    def run() -> None:
        model = weldnn.load(proto, strict=True, precision=precision)
        for size in sizes:
            model.run(None, {x.name: blank(x.type.tensor_type, size) for x in proto.graph.input})

    return run


def _inverted_residual(precision: str = "float32") -> None:
    """A chain, with a folded norm and a gate."""
    g, shape = weldnn.GraphBuilder(), (1, 32, 112, 112)
    x, vector = g.input("x", shape), noise(192)
    y = g.batch_norm(g.conv(x, noise(192, 32, 1, 1)), vector, vector, vector, vector**2 + 1)
    y = g.conv(g.activation(y, "relu"), noise(192, 1, 3, 3), padding=1, groups=192)
    y = y * g.activation(g.global_average_pool(y, keepdims=True), "sigmoid")
    y = g.conv(y, noise(32, 192, 1, 1)) + x
    g.compile(y, precision=precision)(np.zeros(shape, np.float32))


def _encoder_and_decoder() -> None:
    """Winograd's transforms take over the pool, the upsampling and the concatenation."""
    g, shape = weldnn.GraphBuilder(), (1, 64, 48, 48)
    skip = g.conv(g.input("x", shape), noise(64, 64, 3, 3), padding=1)
    y = g.conv(g.max_pool(skip, 2), noise(64, 64, 3, 3), padding=1)
    y = g.concat([g.resize(g.group_norm(y, 4), scale=2), skip])
    g.compile(g.conv(y, noise(64, 128, 3, 3), padding=1))(np.zeros(shape, np.float32))


def _small_map() -> None:
    """Winograd transforms the filters on the fly."""
    g, shape = weldnn.GraphBuilder(), (1, 256, 7, 7)
    y = g.conv(g.input("x", shape), noise(256, 256, 3, 3), padding=1)
    g.compile(y)(np.zeros(shape, np.float32))
