"""Examples of each operator that can fall back, in types that ONNX Runtime has."""

from typing import NamedTuple

import numpy as np
import onnx

from tests.onnx.fallback.differential import BATCH, counts, floats, rng


class Example(NamedTuple):
    node: onnx.NodeProto
    feeds: dict
    spelled: str = ""
    """What ONNX Runtime runs in its place."""


def example(text, spelled="", **tensors):
    """Of the tensors, it keeps those that the node reads."""
    node = onnx.parser.parse_node(text)
    return Example(node, {name: np.asarray(tensors[name]) for name in node.input if name}, spelled)


def examples(*texts, **tensors):
    return [example(text, **tensors) for text in texts]


def constants(**numbers):
    return " ".join(f"{name} = Constant<value_float={float(n)}>()" for name, n in numbers.items())


def optimizer(node, update, step):
    """Of two tensors. `update` has a # for the number of each."""
    start = constants(a=0.75, b=0.5, c=0.25, d=0.125, one=1) + " t = Cast<to=1>(step)"
    update = f"decay# = Mul(c, x#) u# = Add(decay#, g#) {update}"
    tensors = {f"{name}{i}": abs(floats(BATCH, 2 + i)) for name in "xgvh" for i in range(2)}
    spelled = " ".join([start, update.replace("#", "0"), update.replace("#", "1")])
    text = node.replace("= ", "= ai.onnx.preview.training.", 1)
    return example(text, spelled, rate=np.float32(0.1), step=step, **tensors)


def optimizers(step):
    yield optimizer(
        """y0, y1, H0, H1 = Adagrad<decay_factor=0.75, epsilon=0.5, norm_coefficient=0.25>
        (rate, step, x0, x1, g0, g1, h0, h1)""",
        """e# = Mul(t, a) f# = Add(one, e#) r# = Div(rate, f#) q# = Mul(u#, u#) H# = Add(h#, q#)
        s# = Sqrt(H#) n# = Add(s#, b) m# = Div(u#, n#) k# = Mul(r#, m#) y# = Sub(x#, k#)""",
        step,
    )
    correction = (1 - 0.5**step) ** 0.5 / (1 - 0.75**step) if step else 1
    yield optimizer(
        """y0, y1, V0, V1, H0, H1 = Adam<alpha=0.75, beta=0.5, epsilon=0.125, norm_coefficient=0.25,
        norm_coefficient_post=0.25>(rate, step, x0, x1, g0, g1, v0, v1, h0, h1)""",
        f"""e# = Mul(a, v#) f# = Mul(c, u#) V# = Add(e#, f#) q# = Mul(u#, u#) H# = Mean(h#, q#)
        s# = Sqrt(H#) n# = Add(s#, d) m# = Div(V#, n#) k# = Mul(rate, m#)
        {constants(**{"z#": correction})} l# = Mul(k#, z#) p# = Sub(x#, l#) y# = Mul(p#, a)""",
        step,
    )
    for mode, direction in ("standard", "Identity(V#)"), ("nesterov", "Add(u#, n#)"):
        yield optimizer(
            f"""y0, y1, V0, V1 = Momentum<alpha=0.75, beta=0.5, norm_coefficient=0.25,
            mode="{mode}">(rate, step, x0, x1, g0, g1, v0, v1)""",
            f"""e# = Mul(a, v#) f# = Mul({"b" if step else "one"}, u#) V# = Add(e#, f#)
            n# = Mul(a, V#) m# = {direction} k# = Mul(rate, m#) y# = Sub(x#, k#)""",
            step,
        )


def losses(operator, outputs):
    return examples(
        f"y = {operator}(x, t)",
        f'y = {operator}<reduction="none", ignore_index=1>(x, t, w)',
        f'{outputs} = {operator}<reduction="sum">(x, t, w)',
        f'y = {operator}<reduction="mean", ignore_index=-100>(x, padded, w)',
        f"y = {operator}<ignore_index=-100>(x, padded)",
        x=floats(BATCH, 3, 2, 2),
        t=rng.integers(0, 3, (BATCH, 2, 2)),
        padded=rng.choice([0, 1, 2, -100], (BATCH, 2, 2)),
        w=abs(floats(3)),
    )


def packing(attributes, places, words, to=2):
    """Each row becomes one number, whose digits in base 256 are the words."""
    spelled = f"""p = Constant<value=int64[{len(places)}, 1] {{{str(places)[1:-1]}}}>()
        w = Constant<value_ints={[256**i for i in range(words)]}>()
        wide = Cast<to=7>(x) whole = MatMul(wide, p)
        digits = Div(whole, w) y = Cast<to={to}>(digits)"""
    x = rng.integers(0, 3, (BATCH, len(places)), np.uint8)
    return example(f"y = Pack<{attributes}>(x)", spelled, x=x)


def windows(name):
    return examples(
        f"y = {name}(n)",
        f"y = {name}<periodic=0, output_datatype=11>(n)",
        f"y = {name}<periodic=1>(none)",
        n=12,
        none=0,
    )


EXAMPLES = [
    *optimizers(0),
    *optimizers(3),
    *windows("BlackmanWindow"),
    *windows("HammingWindow"),
    *windows("HannWindow"),
    example("y = HammingWindow<alpha=0.54, beta=0.46>(n)", n=9),
    *examples(
        "y, s = CausalConvWithState(x, w)",
        'y, s = CausalConvWithState<activation="silu">(x, w, b, past)',
        'y, s = CausalConvWithState<activation="swish">(short, w, "", past)',
        'y, s = CausalConvWithState<activation="none", dilation=2>(x, w, b)',
        x=floats(BATCH, 2, 6),
        short=floats(BATCH, 2, 1),
        w=floats(2, 1, 3),
        b=floats(2),
        past=floats(BATCH, 2, 2),
    ),
    example("y = CenterCropPad(x, s)", x=counts(3, 4, 6), s=[6, 1, 4]),
    example("y = CenterCropPad<axes=[-1, 1]>(x, s)", x=counts(BATCH, 4, 6), s=[3, 7]),
    example("y = Col2Im(x, s, k)", x=counts(BATCH, 8, 6), s=[3, 4], k=[2, 2]),
    example(
        "y = Col2Im<dilations=[2, 1], pads=[1, 0, 1, 2], strides=[1, 2]>(x, s, k)",
        x=counts(BATCH, 8, 9),
        s=[3, 4],
        k=[2, 2],
    ),
    example("y = Col2Im<pads=[1, 0]>(x, s, k)", x=counts(BATCH, 6, 3), s=[4], k=[3]),
    *examples(
        "y = CumProd(x, first)",
        "y = CumProd<exclusive=1, reverse=0>(x, first)",
        "y = CumProd<exclusive=0, reverse=1>(x, last)",
        "y = CumProd<exclusive=1, reverse=1>(x, last)",
        x=counts(BATCH, 3) + 1,
        first=0,
        last=-1,
    ),
    example("y = Det(x)", x=floats(BATCH, 3, 3)),
    example("y = Det(x)", x=floats(2, 2)),
    example("y = Expm1(x)", f"{constants(a=1)} e = Exp(x) y = Sub(e, a)", x=floats(BATCH, 3)),
    example("y = Log1p(x)", f"{constants(a=1)} s = Add(x, a) y = Log(s)", x=floats(BATCH, 3)),
    *examples(
        "y = GeGLU(a, b)",
        'y = GeGLU<approximate="tanh">(a, b)',
        a=floats(BATCH, 3),
        b=floats(BATCH, 3),
    ),
    example(
        "y = SwiGLU<alpha=0.5>(a, b)",
        f"{constants(c=0.5)} h = Mul(a, c) s = Sigmoid(h) g = Mul(s, a) y = Mul(g, b)",
        a=floats(BATCH, 3),
        b=floats(BATCH, 3),
    ),
    *examples(
        "y = GroupedMatMul(x, w, i)",
        "y = GroupedMatMul<transB=1>(x, w, i, b)",
        x=floats(BATCH, 3),
        w=floats(4, 3, 3),
        i=rng.integers(0, 4, (BATCH, 2)),
        b=floats(4, 3),
    ),
    *examples(
        'y, s = LinearAttention<q_num_heads=2, kv_num_heads=1, update_rule="linear">(q, k, v)',
        """y, s = LinearAttention<q_num_heads=2, kv_num_heads=1, update_rule="gated", scale=0.5>
            (q, k, v, past, decay)""",
        """y, s = LinearAttention<q_num_heads=2, kv_num_heads=1, update_rule="delta", chunk_size=2>
            (q, k, v, past, "", beta)""",
        'y, s = LinearAttention<q_num_heads=2, kv_num_heads=1>(q, k, v, "", decay, beta)',
        """y, s, all = LinearAttention<q_num_heads=1, kv_num_heads=1, v_num_heads=3,
            update_rule="linear">(k, k, v)""",
        q=floats(BATCH, 4, 4),
        k=floats(BATCH, 4, 2),
        v=floats(BATCH, 4, 3),
        past=floats(BATCH, 1, 2, 3),
        decay=-abs(floats(BATCH, 4, 2)),
        beta=abs(floats(BATCH, 4, 1)),
    ),
    *(
        example(
            f"y = LogCumSumExp<axis={axis}>(x)",
            f"a = Constant<value_int={axis}>() e = Exp(x) s = CumSum(e, a) y = Log(s)",
            x=floats(BATCH, 3),
        )
        for axis in (0, -1)
    ),
    *examples(
        "y = MelWeightMatrix(few, short, rate, zero, high)",
        "y = MelWeightMatrix<output_datatype=11>(many, long, rate, low, high)",
        "y = MelWeightMatrix(none, short, rate, low, high)",
        none=0,
        few=8,
        many=80,
        short=16,
        long=400,
        rate=16000,
        zero=np.float32(0),
        low=np.float32(20),
        high=np.float32(7680),
    ),
    *losses("NegativeLogLikelihoodLoss", "y"),
    *losses("SoftmaxCrossEntropyLoss", "y, logs"),
    packing("bits=3", [8**i for i in range(7)], 3),
    packing("bits=2, axis=1, output_type=12", [4**i for i in range(7)], 1, to=12),
    packing("radix=3, group_size=2, output_type=2", [1, 3, 16, 48, 256, 768], 2),
    *examples(
        "y = Unpack<bits=8>(x, one)",
        "y = Unpack<bits=2, axis=-1>(x, three)",
        "y = Unpack<radix=4, group_size=4>(x, three)",
        x=rng.integers(0, 64, (BATCH, 1), np.uint8),
        one=1,
        three=3,
    ),
    *examples(
        "y = ReverseSequence(x, n)",
        "y = ReverseSequence<batch_axis=0, time_axis=1>(rows, n)",
        x=counts(4, BATCH, 2),
        rows=counts(BATCH, 4),
        n=[0, 1, 4, 3, 2],
    ),
    *examples(
        "y = RotaryEmbedding(x, cos, sin, at)",
        "y = RotaryEmbedding<interleaved=1, num_heads=2>(joined, cos, sin, at)",
        "y = RotaryEmbedding<rotary_embedding_dim=2>(x, each, each)",
        x=floats(BATCH, 2, 3, 4),
        joined=floats(BATCH, 3, 8),
        cos=floats(6, 2),
        sin=floats(6, 2),
        each=floats(BATCH, 3, 1),
        at=rng.integers(0, 6, (BATCH, 3)),
    ),
    *examples(
        "y = TensorScatter(past, new)",
        'y = TensorScatter<mode="linear", axis=1>(past, new, at)',
        'y = TensorScatter<mode="circular">(past, new, far)',
        past=counts(BATCH, 4, 3),
        new=counts(BATCH, 2, 3),
        at=[0, 1, 2, 1, 0],
        far=[3, 4, 9, 1, 0],
    ),
    *examples(
        "y = Unique(x)",
        "y, first, places, n = Unique<sorted=0>(x)",
        "y, first, places, n = Unique<sorted=1, axis=0>(x)",
        "y, first, places = Unique<sorted=0, axis=-1>(columns)",
        x=np.float32([[3, 1], [0, 2], [3, 1], [0, 1], [1, 1]]),
        columns=np.float32([[3, 0, 3, 0, 1], [1, 2, 1, 1, 1]]),
    ),
]

IMAGE, CHANNELS = floats(BATCH, 4, 6, 7), abs(floats(4)) + 0.5
STEPS = {"x": floats(4, BATCH, 3), "n": np.int32([4, 1, 0, 3, 2])}
CELLS = counts(BATCH, 4, 2, 6)

# These have kernels for other types.
EXAMPLES += [
    *(
        example(f"y = {node}", x=floats(BATCH, 3))
        for node in (
            *("Celu<alpha=2.0>(x)", "Elu<alpha=0.5>(x)", "Selu(x)", "HardSwish(x)", "Gelu(x)"),
            *('Gelu<approximate="tanh">(x)', "HardSigmoid<alpha=0.4>(x)", "LeakyRelu(x)"),
            *("Softmax(x)", "LogSoftmax(x)", "LpNormalization<p=1>(x)", "Dropout(x)"),
        )
    ),
    example("y = ThresholdedRelu<alpha=0.5>(x)", x=floats(1)),
    example("y = Erf(x)", x=counts(BATCH, 3)),
    example("y = Swish<alpha=1.0>(x)", "s = Sigmoid(x) y = Mul(s, x)", x=floats(BATCH, 3)),
    example("y = Softmax<axis=-2>(x)", x=IMAGE),
    *examples(
        "y = Conv<group=2, pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]>(x, w, c)",
        'y = Conv<group=2, auto_pad="SAME_LOWER", strides=[2, 2]>(x, w)',
        "y = ConvTranspose<group=2, strides=[2, 3], output_padding=[1, 0]>(x, w, c)",
        "y = ConvTranspose<group=4, pads=[1, 0, 0, 1]>(x, each, c)",
        "y = BatchNormalization<epsilon=0.1>(x, c, c, c, c)",
        "y = InstanceNormalization(x, c, c)",
        "y = LRN<size=3, alpha=0.5>(x)",
        "y = MeanVarianceNormalization<axes=[2, 3]>(x)",
        "y, mean, inverse = LayerNormalization(x, row, row)",
        "y = RMSNormalization(x, row)",
        x=IMAGE,
        w=floats(4, 2, 3, 2),
        each=floats(4, 1, 2, 2),
        c=CHANNELS,
        row=floats(7),
    ),
    *examples(
        "y = MatMul(a, b)",
        "y = Gemm(a, b, c)",
        "y = Gemm<alpha=2.0, beta=3.0, transA=1, transB=1>(b, a, one)",
        a=counts(BATCH, 3),
        b=counts(3, 2),
        c=counts(2),
        one=counts(1),
    ),
    example('y = GridSample<mode="nearest">(x, g)', x=CELLS, g=floats(BATCH, 2, 3, 2)),
    example(
        "y = RoiAlign<output_height=2, output_width=3, sampling_ratio=2>(x, boxes, images)",
        x=IMAGE[:2],
        boxes=np.float32([[1, 1, 4, 3]] * BATCH),
        images=[0, 1, 1, 0, 1],
    ),
    example(
        'y, h = RNN<hidden_size=2, clip=0.5, activations=["Relu"]>(x, w, r, "", n)',
        w=floats(1, 2, 3),
        r=floats(1, 2, 2),
        **STEPS,
    ),
    example(
        'y, h = GRU<hidden_size=2, linear_before_reset=1, direction="reverse">(x, w, r, b, n)',
        w=floats(1, 6, 3),
        r=floats(1, 6, 2),
        b=floats(1, 12),
        **STEPS,
    ),
    example(
        'y, h, c = LSTM<hidden_size=2, input_forget=1, direction="bidirectional">(x, w, r, "", n)',
        w=floats(2, 8, 3),
        r=floats(2, 8, 2),
        **STEPS,
    ),
    example("y = Attention<is_causal=1>(x, x, x)", x=IMAGE),
    *examples(
        "y = DFT<onesided=1>(real)",
        "y = DFT(pairs, n)",
        "y = DFT<inverse=1>(pairs)",
        "y = DFT<inverse=1, onesided=1>(pairs)",
        "y = STFT(real, two, window)",
        'y = STFT<onesided=0>(pairs, two, "", n)',
        real=floats(BATCH, 11, 1),
        pairs=floats(BATCH, 8, 2),
        window=floats(4),
        n=6,
        two=2,
    ),
    *examples(
        "y = Concat<axis=1>(x, other)",
        "y = DepthToSpace<blocksize=2>(x)",
        "y = SpaceToDepth<blocksize=2>(x)",
        "y = Equal(x, other)",
        "y = Expand(x, wider)",
        "y = Flatten(x)",
        "y = Gather<axis=1>(x, picks)",
        "y = GatherElements<axis=1>(x, places)",
        "y = NonZero(x)",
        "y = Pad(x, pads)",
        "y = Pad(x, pads, fill)",
        'y = Pad<mode="edge">(x, pads)',
        "y = Reshape(x, flat)",
        "y = ScatterElements<axis=1>(x, places, updates)",
        "y = Slice(x, picks, ends, axes)",
        "y, z = Split<axis=3>(x, parts)",
        "y = Tile(x, repeats)",
        "y = Transpose(x)",
        "y = Trilu(x)",
        "y = Unsqueeze(x, axes)",
        "y = Where(mask, x, other)",
        "y = Compress<axis=3>(x, mask)",
        x=CELLS,
        other=counts(*CELLS.shape),
        fill=np.float32(2),
        updates=counts(BATCH, 1, 2, 6),
        places=rng.integers(0, 4, (BATCH, 1, 2, 6)),
        mask=rng.random(6) < 0.5,
        wider=[2, 3, 1, 1, 1, 1],
        picks=[2, -1],
        ends=[9, 9],
        axes=[1, 3],
        pads=[0, 2, 0, 2, 0, 0, 1, -1],
        flat=[0, 48],
        parts=[2, 4],
        repeats=[1, 2, 1, 2],
    ),
]
