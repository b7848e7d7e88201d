"""Random valid models with open sizes. WELDNN_RANDOM_GRAPHS asks for more of them.

A model is a line of blocks. Each takes an image `x` of `c` channels and any other sizes, and gives
an image `y`. A seed names its first block, so that consecutive seeds meet them all.
"""

import os
import re

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import weldnn
from tests.onnx_models import NETWORK_TOLERANCE, parse, session
from tests.support import assert_close, guarded, signed

SIZES = """shape = Shape(x) n, cs, h, w = Split<num_outputs = 4>(shape)
    height = Squeeze(h) width = Squeeze(w) rows = Range(#0, height, #1)
    columns = Range(#0, width, #1) column = Unsqueeze(rows, #[1])
    cells = Reshape(x, #[0, 0, -1]) tokens = Transpose<perm = [0, 2, 1]>(cells)
    last = Transpose<perm = [0, 2, 3, 1]>(x)"""
"""What any block may use. `#` starts a constant, `@` random weights, and `(a|b)` is a choice."""
BACK = "back = Transpose<perm = [0, 2, 1]>(t) y = Reshape(back, shape)"
SAME = "pads = [1, 1, 1, 1]"

MOVING = {
    "transpose": "y = Transpose<perm = [0, 1, 3, 2]>(x)",
    "slice": "y = Slice(x, #[{0|1|-9}], #[{-1|20|9223372036854775807}], #[{2|3}], #[{1|2|3}])",
    "flip": "y = Slice(x, #[{-1|11}], #[-9223372036854775807], #[{0|2|3}], #[{-1|-2}])",
    "halve": "a = Add(w, #[1]) b = Div(a, #[2]) y = Slice(x, #[0], b, #[3])",
    "roll": """a = Div(h, #[3]) b = Sub(h, a) parts = Concat<axis = 0>(a, b)
        p, q = Split<axis = 2>(x, parts) y = Concat<axis = 2>(q, p)""",
    "pad": 'y = Pad<mode = "{constant|edge|reflect}">(x, #[0, 0, 1, 0, 0, 0, 2, 1])',
    "round_up": """a = Mod(w, #[4]) b = Sub(#[4], a) pads = Concat<axis = 0>(#[0], b)
        y = Pad(x, pads, "", #[3])""",
    "square": """side = {Min|Max}(h, w) ends = Concat<axis = 0>(side, side)
        y = Slice(x, #[0, 0], ends, #[2, 3])""",
    "difference": """a = Sub({w, h|h, w|#[40], w}) b = Abs(a) end = Add(b, #[5])
        part = Slice(x, #[0], end, #[{2|3}]) y = Neg(part)""",
    "drop_image": "a = Concat<axis = 0>(x, x) y = Slice(a, #[1], #[9223372036854775807])",
    "ceil_pad": """f = Cast<to = 1>(w) q = Div(f, #{2.0|7.0}) r = {Ceil|Floor}(q)
        a = Cast<to = 7>(r) b = Mod(a, #[3]) pads = Concat<axis = 0>(b, a)
        y = Pad<mode = "{constant|edge}">(x, pads, "", #[{2|3}])""",
    "tile": "y = Tile(x, #[{1|2}, 1, {1|2}, 2])",
    "concat": "a = Neg(x) y = Concat<axis = {0|2|3}>(x, a)",
    "upsample": 'y = Resize(x, "", #[1.0, 1.0, 2.0, {1.0|2.0}])',
    "max_pool": f"y = MaxPool<kernel_shape = [3, 3], strides = [{{1|2}}, 2], {SAME}>(x)",
    "gather": "a = Mul(columns, #3) b = Mod(a, width) y = Gather<axis = 3>(x, b)",
    "pick": "y = Gather<axis = {2|3}>(x, #[0, -1, {0|2}, -1])",
    "gather_nd": """a = Transpose<perm = [2, 1, 0, 3]>(x) b = Sub(#-1, column) g = GatherND(a, b)
        y = Transpose<perm = [2, 1, 0, 3]>(g)""",
    "checker": """a = Add(column, columns) b = Mod(a, #3) p = Equal(b, #0) q = Less(columns, #9)
        m = {And|Or|Xor}(p, q) y = Where(m, x, #0.5)""",
    "trilu": "k = {Sub|Min}(width, height) y = Trilu<upper = {0|1}>(x, {k|#1})",
    "fill": "a = ConstantOfShape(shape) b = Expand(#2.0, shape) m = Max(a, x) y = Mul(m, b)",
    "branch": """a = Mod(width, #2) odd = Cast<to = 9>(a) y = If(odd) <
        then_branch = yes () => (float[] p) {p = Neg(x)},
        else_branch = no () => (float[] q) {q = Concat<axis = 3>(x, x)}>""",
    "loop": """y = Loop(#2, "", x) <body = turn (int64 i, bool go, float[] v)
        => (bool on, float[] u) {on = Identity(go) m = Neg(v) u = Concat<axis = 2>(v, m)}>""",
}
"""They round nothing."""
DECIDING = {
    "top_k": """a = Add(w, #[1]) k = Div(a, #[2]) v, i = TopK<largest = {0|1}>(x, {k|#[1]})
        f = Cast<to = 1>(i) y = Add(v, f)""",
    "arg_max": """i = {ArgMax|ArgMin}<axis = {1|2|3}, select_last_index = {0|1}>(x)
        f = Cast<to = 1>(i) y = Add(x, f)""",
    "hardmax": "a = Hardmax<axis = {1|2|3}>(x) y = Add(a, x)",
    "one_hot": """i = ArgMax<axis = 1, keepdims = 0>(x)
        a = OneHot<axis = 1>(i, #$c, #[0.0, 2.0]) y = Add(a, x)""",
    "one_hot_wide": """i = ArgMax<axis = 3, keepdims = 0>(x)
        a = OneHot(i, width, #[0.0, 2.0]) y = Add(a, x)""",
    "non_zero": """m = Greater(x, #1.0) a = NonZero(m) i = Transpose(a) v = GatherND(x, i)
        u = Neg(v) y = ScatterND(x, i, u)""",
    "compress": """a = ReduceMax<keepdims = 0>(x, #[0, 1, 2]) top = ReduceMin(a)
        m = Greater(a, top) b = Compress<axis = 3>(x, m) y = Concat<axis = 3>(b, x)""",
    "scatter": """v, i = TopK<axis = 2>(x, #[1])
        y = ScatterElements<axis = 2, reduction = "{add|mul|min}">(x, i, v)""",
    "integers": """a = Mul(x, #4.0) i = Cast<to = {6|7}>(a) s = CumSum<reverse = {0|1}>(i, #{2|3})
        k = CastLike(width, s) m = {Mod|Div|Max}(s, k) y = Cast<to = 1>(m)""",
    "unpool": """p, i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        f = Cast<to = 1>(i) u = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(p, i, shape)
        m = ReduceMax(f) y = Add(u, m)""",
    "suppress": """a = Slice(tokens, #[0], #[4], #[2]) s = Slice(cells, #[0], #[2], #[1])
        kept = NonMaxSuppression(a, s, {#[5]|w}, #[0.3], #[0.5]) f = Cast<to = 1>(kept)
        m = ReduceSum(f) y = Add(x, m)""",
}
"""A rounding error before them could change their answer."""
ROUNDING = {
    "conv": f"a = Conv<{SAME}, strides = [{{1|2}}, {{1|2}}]>(x, @[$c, $c, 3, 3]) y = Relu(a)",
    "residual": f"""a = Conv<{SAME}>(x, @[$c, $c, 3, 3], @[$c]) b = Relu(a)
        d = Conv<{SAME}>(b, @[$c, $c, 3, 3]) y = Add(d, x)""",
    "inverted": f"""a = Conv(x, @[64, $c, 1, 1]) b = HardSwish(a)
        d = Conv<{SAME}, group = 64>(b, @[64, 1, 3, 3]) y = Conv(d, @[$c, 64, 1, 1])""",
    "same": """y = Conv<auto_pad = "SAME_{UPPER|LOWER}", strides = [2, 2]>(x, @[$c, $c, 3, 3])""",
    "conv_1d": "a = Conv<pads = [4, 4], dilations = [2]>(cells, @[$c, $c, 5]) "
    "y = Reshape(a, shape)",
    "spread": f"y = ConvTranspose<{SAME}, strides = [2, 2]>(x, @[$c, $c, 4, 4])",
    "average": f"""y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], {SAME},
        ceil_mode = {{0|1}}, count_include_pad = {{0|1}}>(x)""",
    "gate": "a = GlobalAveragePool(x) b = Conv(a, @[$c, $c, 1, 1]) s = Sigmoid(b) y = Mul(x, s)",
    "reduce": "a = Reduce{Mean|Sum|L2|LogSumExp}(x, #[{0|2|3|2, 3|0, 2, 3}]) y = Sub(x, a)",
    "softmax": "y = {Softmax|LogSoftmax}<axis = {1|2|3}>(x)",
    "instance_norm": "y = InstanceNormalization<epsilon = 0.1>(x, @[$c], @[$c])",
    "layer_norm": f"""a = LayerNormalization<epsilon = 0.1>(tokens, @[$c], @[$c])
        b = MatMul(a, @[$c, $c]) t = Gelu(b) {BACK}""",
    "linear": 'y = Resize<mode = "linear">(x, "", #[1.0, 1.0, 2.0, 2.0])',
    "pyramid": f"""a = MaxPool<kernel_shape = [3, 3], strides = [2, 2], {SAME}, ceil_mode = 1>(x)
        b = Conv(a, @[$c, $c, 1, 1]) u = Resize<mode = "{{linear|cubic}}">(b, "", "", shape)
        y = Add(u, x)""",
    "cum_sum": "y = CumSum<exclusive = {0|1}>(x, #{0|2|3})",
    "scale": """a = Cast<to = 1>(width) b = {Sqrt|Reciprocal|Neg}(a) r = Cast<to = 1>(columns)
        s = Cos(r) m = Mul(x, b) y = Add(m, s)""",
    "gram": "a = Transpose<perm = [0, 1, 3, 2]>(x) y = MatMul({x, a|a, x})",
    "einsum": 'y = Einsum<equation = "{nchw,ncvw->nchv|nchw,nchv->ncwv}">(x, x)',
    "attention": """a = Tanh(x) k = Transpose<perm = [0, 1, 3, 2]>(a) s = MatMul(a, k)
        m = Less(column, rows) masked = Where(m, #-1000.0, s) p = Softmax({s|masked})
        y = MatMul(p, x)""",
    "self_attention": f"""q = Tanh(tokens) k = Tanh(cells) s = MatMul(q, k) d = Div(s, #4.0)
        p = Softmax(d) t = MatMul(p, tokens) {BACK}""",
    "lstm": """a = Sigmoid(x) b = ReduceMean<keepdims = 0>(a, #[2])
        t = Transpose<perm = [2, 0, 1]>(b)
        o = LSTM<hidden_size = $c, direction = "bidirectional">(t, @[2, 4 * $c, $c],
            @[2, 4 * $c, $c])
        y = Transpose<perm = [2, 3, 1, 0]>(o)""",
    "gru": """a = Tanh(x) b = ReduceMax<keepdims = 0>(a, #[3]) t = Transpose<perm = [2, 0, 1]>(b)
        o = GRU<hidden_size = $c, linear_before_reset = {0|1}>(t, @[1, 3 * $c, $c],
            @[1, 3 * $c, $c])
        y = Transpose<perm = [2, 3, 0, 1]>(o)""",
    "grid_sample": """a = Slice(last, #[0], #[2], #[3]) b = Tanh(a) g = Mul(b, #0.1)
        y = GridSample<align_corners = {0|1}, padding_mode = "{zeros|border|reflection}">(x, g)""",
    "roi_align": """count = Squeeze(n) i = Range(#0, count, #1) f = Cast<to = 1>(i)
        u = Unsqueeze(f, #[1]) boxes = Add(u, #[0.3, 1.2, 9.1, 7.4])
        y = RoiAlign<output_height = 5, output_width = 4, sampling_ratio = {0|2}>(x, boxes, i)""",
}
BLOCKS = MOVING | DECIDING | ROUNDING
GRAPHS = int(os.environ.get("WELDNN_RANDOM_GRAPHS", len(BLOCKS)))
_NAMES = re.compile(r'"[^"]*"|\b[a-z_]+\b(?= *(?:[,)]|= *[A-Z]))')


def draw(seed):
    """A model, the names of its blocks, and its channels."""
    rng, constants = np.random.default_rng(seed), {}
    names = [[*BLOCKS][seed % len(BLOCKS)], *rng.choice([*BLOCKS], 2)]
    names.sort(key=lambda name: 0 if name in DECIDING else rng.random() + (name in ROUNDING) / 2)
    channels = int(rng.choice([4, 16, 24]))

    def constant(match):
        numbers = eval(match[2])
        if match[1] == "@":
            numbers = signed(rng, *numbers) / np.float32(np.prod(numbers[-3:][1:]) * 4) ** 0.5
        constants[name := f"K{len(constants)}"] = numbers
        return name

    lines = []
    for i, name in enumerate(names):
        text = f"{SIZES} {BLOCKS[name]}".replace("$c", str(channels))
        text = re.sub(r"{([^{}]*\|[^{}]*)}", lambda m: rng.choice(m[1].split("|")), text)
        text = re.sub(r"([#@])(\[[^]]*]|[-\d.]+)", constant, text)
        text = _NAMES.sub(lambda m, i=i: m[0] if '"' in m[0] else f"{m[0]}{i}", text)
        lines.append(f"{text} x{i + 1} = Identity(y{i})")
    signature = f"(float[n, {channels}, h, w] x0) => (float[?, ?, ?, ?] x{len(names)})"
    return parse(signature, "\n".join(lines), 20, 9, **constants), names, channels


def shapes(rng, channels):
    """Several of one class, then others, among them the sizes that are classes of their own."""
    batches, (high, wide) = [[1], [3, 4]][rng.integers(2)], rng.choice([8, 16, 32], 2)
    for _ in range(6):
        sides = (rng.integers(side // 2, side) + 1 for side in (high, wide))
        yield rng.choice(batches), channels, *sides
    yield batches[0], channels, *rng.permutation([5, rng.integers(112, 200)])
    yield rng.integers(1, 7), channels, *rng.integers(1, 20, 2)
    batch, *sides = rng.permutation([rng.integers(3), 5, 6])
    yield batch, channels, *sides


def outcome(model, x):
    try:
        return model(x)
    except weldnn.WeldnnError as error:
        return str(error)


def check(seed):
    """Returns how many runs were served by a plan that other sizes had made."""
    proto, _, channels = draw(seed)
    rng, model, peer = np.random.default_rng(seed), weldnn.load(proto, strict=True), session(proto)
    reused, compared, seen = 0, 0, set()
    for shape in shapes(rng, channels):
        x, misses = signed(rng, *shape), model._plans.misses
        found = outcome(model, guarded(x, at_end=seed % 2))
        reused += model._plans.misses == misses and shape not in seen
        seen.add(shape)
        fresh = outcome(weldnn.load(proto), x)
        np.testing.assert_array_equal(found, fresh, f"at {shape}", strict=True)
        if x.size and min(shape[2:]) > 4:
            try:
                (expected,) = peer.run(None, {"x0": x})
            except (Fail, InvalidArgument, RuntimeException):
                continue
            assert not isinstance(found, str), found
            assert_close(found, expected, NETWORK_TOLERANCE)
            compared += 1
    assert compared, f"ONNX Runtime ran seed {seed} at no size"
    return reused


@pytest.mark.parametrize("first", range(0, GRAPHS, 9))
def test_graphs_agree_at_every_size_whatever_came_before(first):
    assert sum(map(check, range(first, first + 9))) > 0
