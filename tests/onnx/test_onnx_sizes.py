"""One plan serves nearly all sizes, with the same bits whichever came first."""

import numpy as np
import pytest

import weldnn
from tests.onnx_models import agree, kernels, parse
from tests.support import guarded, signed
from weldnn.core.sampling import OPEN_COORDINATES, ROUNDINGS
from weldnn.jit.host import active_target, using_target

RNG = np.random.default_rng(0)


def weight(*shape):
    return signed(RNG, *shape) / np.float32(np.prod(shape[1:]) ** 0.5)


@pytest.fixture
def no_small_images(monkeypatch):
    """So that the usual plan meets the smallest sizes too."""
    monkeypatch.setattr("weldnn.api.model.requests.LEAST_FULL_SIDE", 0)


def detector():
    body = """
        stem = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, first)
        wide = Conv<pads = [1, 1, 1, 1]>(stem, square)
        small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(wide)
        deep = Conv<pads = [1, 1, 1, 1], group = 32>(small, depthwise)
        up = Resize(deep, "", twice)
        both = Concat<axis = 1>(up, wide)
        gate = GlobalAveragePool(both)
        gated = Mul(both, gate)
        head = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(gated, spread)
        cells = Reshape(head, flat)
        y = Softmax<axis = 1>(cells)
    """
    model = parse(
        "(float[n, 3, h, w] x) => (float[n, 8, ?] y)",
        body,
        first=weight(32, 3, 3, 3),
        square=weight(32, 32, 3, 3),
        depthwise=weight(32, 1, 3, 3),
        spread=weight(64, 8, 4, 4),
        twice=[1.0, 1.0, 2.0, 2.0],
        flat=[0, 8, -1],
    )
    return model, lambda i: {
        "x": signed(RNG, 2 + i % 5, 3, 8 + 20 * i, 160 - 12 * (i * 7 % 13) * (i > 5))
    }


def encoder():
    body = """
        sizes = Shape(x)
        length = Gather(sizes, one)
        row = Unsqueeze(length, front)
        places = Slice(table, front, row, front)
        placed = Add(x, places)
        keys = Transpose<perm = [0, 2, 1]>(placed)
        scores = MatMul(placed, keys)
        squashed = Tanh(scores)
        count = Cast<to = 1>(length)
        shares = Div(squashed, count)
        mixed = MatMul(shares, placed)
        ramp = Range(zero, count, step)
        column = Unsqueeze(ramp, last)
        wave = Sin(column)
        y = Add(mixed, wave)
    """
    numbers = {"one": 1, "front": [0], "last": [-1], "zero": 0.0, "step": 1.0}
    model = parse(
        "(float[1, n, 24] x) => (float[1, n, 24] y)", body, table=weight(512, 24), **numbers
    )
    return model, lambda i: {"x": signed(RNG, 1, 2 + 4 * i * i, 24)}


def stretcher():
    """A size from the data, and one that has to cross into the next partition."""
    body = """
        sizes = Shape(x)
        total = ReduceSum(durations)
        wanted = Concat<axis = 0>(total, sizes)
        spread = Expand(x, wanted)
        y = Relu(spread)
    """
    model = parse("(float[n] x, int64[n] durations) => (float[?, n] y)", body)
    return model, lambda i: {"x": signed(RNG, 40 + i), "durations": np.full(40 + i, 2)}


@pytest.mark.parametrize("make", [detector, encoder, stretcher])
def test_new_sizes_need_no_new_plans(make, set_threads, no_small_images):
    proto, feed = make()
    feeds = [feed(i) for i in range(12)]
    model = agree(proto, *feeds)
    partitions = len(model._parts(feeds[0]))
    assert model._plans.misses == partitions
    set_threads(1)
    for given in feeds[3], feeds[10]:
        tight = {name: guarded(array) for name, array in given.items()}
        np.testing.assert_array_equal(model(**tight), weldnn.load(proto)(**given))


def test_sizes_that_do_not_fit_each_other_still_raise():
    model = weldnn.load(parse("(float[n] a, float[m] b) => (float[n] y)", "y = Add(a, b)"))
    for size in 40, 41, 42:
        assert model(np.ones(size), np.ones(size)).shape == (size,)
    with pytest.raises(weldnn.ModelError, match=r"broadcast together, got shapes .*43.*44"):
        model(np.ones(43), np.ones(44))
    assert model(np.ones(45), np.ones(1)).tolist() == [2] * 45
    assert model(np.ones(0), np.ones(0)).shape == (0,)


@pytest.mark.parametrize("view", [np.s_[:, :], np.s_[::-1, :], np.s_[:, ::2]])
def test_open_inputs_may_have_any_strides(view):
    model = weldnn.load(parse("(float[n, m] x) => (float[n, m] y)", "y = Neg(x)"))
    for size in range(70, 76):
        for x in signed(RNG, size, size + 9)[view], signed(RNG, size, size + 9).T[view]:
            np.testing.assert_array_equal(model(x), -x)


def test_an_operator_that_needs_the_numbers_gets_a_plan_for_each_size():
    body = 'y = Resize<mode = "linear">(x, "", scales)'
    proto = parse("(float[1, 2, n] x) => (float[1, 2, ?] y)", body, scales=[1.0, 1.0, 1.7])
    agree(proto, *({"x": signed(RNG, 1, 2, size)} for size in range(40, 60)))


@pytest.mark.parametrize(
    "line",
    [
        "y = ReduceProd<noop_with_empty_axes = 1>(real)",
        "y = Min(real, huge)",
        "y = Mul(real, negative_zero)",
        "wrapped = Add(sizes, largest) y = Cast<to = 1>(wrapped)",
    ],
)
def test_arithmetic_on_sizes_is_that_of_their_type(line):
    numbers = {"huge": 1e30, "negative_zero": -0.0, "largest": 2**63 - 1}
    body = f"sizes = Shape(x) real = Cast<to = 1>(sizes) {line}"
    proto = parse("(float[n, m] x) => (float[2] y)", body, 18, **numbers)
    feeds = [{"x": np.zeros((size, 50), np.float32)} for size in (40, 41, 42)]
    assert np.signbit(agree(proto, *feeds)(**feeds[0])).all() == ("zero" in line or "Add" in line)


def test_an_input_of_unknown_rank_has_open_sizes():
    model = weldnn.load(parse("(float[] x) => (float[] y)", "y = Neg(x)"))
    for size in range(40, 50):
        assert model(np.ones((size, 2))).tolist() == [[-1, -1]] * size
    assert model._plans.misses == 1


@pytest.mark.parametrize(("channels", "tile"), [(64, "F(4,3)"), (192, "F(2,3)|on the fly")])
def test_heavy_layers_keep_their_weights_compact_at_open_sizes(channels, tile):
    """Their maps may be so small that reading the weights takes all the time."""
    signature, w = (
        f"(float[1, {channels}, h, w] x) => (float[] y)",
        weight(channels, channels, 3, 3),
    )
    model = weldnn.load(parse(signature, "y = Conv<pads = [1, 1, 1, 1]>(x, square)", square=w))
    for size in 70, 71, 72:
        chosen = kernels(model, x=signed(RNG, 1, channels, size, size))
    assert any(part in kernel for kernel in chosen for part in tile.split("|")), chosen


def test_a_selection_from_sizes_that_met_a_weight():
    body = """s = Shape(x) f = Cast<to = 1>(s) p = MatMul(f, w) y = Compress(p, wanted)"""
    model = parse(
        "(float[n, m] x) => (float[] y)", body, w=weight(2, 3), wanted=[True, False, True]
    )
    agree(model, *({"x": signed(RNG, 5, size)} for size in (5, 6, 7)))


def inverted_residual(shape, stride, padding):
    body = f"""
        wide = Conv(x, widen)
        active = Relu(wide)
        deep = Conv<group = 96, strides = [{stride}, {stride}], {padding}>(active, depthwise)
        y = Conv(deep, narrow)
    """
    weights = {
        "widen": weight(96, 16, 1, 1),
        "depthwise": weight(96, 1, 5, 5),
        "narrow": weight(24, 96, 1, 1),
    }
    return parse(f"(float[{shape}] x) => (float[] y)", body, **weights)


def stem(shape, stride, padding):
    body = f"""
        first = Conv<strides = [2, 2], pads = [3, 3, 3, 3]>(x, large)
        y = MaxPool<kernel_shape = [3, 3], strides = [{stride}, {stride}], {padding}>(first)
    """
    return parse(
        f"(float[{shape.replace('16', '3')}] x) => (float[] y)", body, large=weight(64, 3, 7, 7)
    )


@pytest.mark.parametrize("padding", ["pads = [1, 2, 2, 0]", 'auto_pad = "SAME_UPPER"'])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("make", [inverted_residual, stem])
def test_one_chain_serves_every_height_and_width(
    make, stride, padding, set_threads, no_small_images
):
    proto, channels = make("n, 16, h, w", stride, padding), 3 if make is stem else 16
    sizes = [(2, 40, 150), (3, 5, 900), (2, 301, 6), (5, 33, 130), (2, 90, 701)]
    feeds = [{"x": guarded(signed(RNG, n, channels, h, w))} for n, h, w in sizes]
    with using_target(active_target()._replace(l2=2**18)):
        model = agree(proto, *feeds)
        assert model._plans.misses == 1
        assert any(" → " in kernel for kernel in kernels(model, **feeds[0]))
        results = [model(**feed) for feed in feeds]
    set_threads(1)
    unchained = weldnn.load(proto, disable="chains")
    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result, unchained(**feed))


def test_a_plan_does_not_grow_with_the_image():
    def words(side):
        model = weldnn.load(inverted_residual(f"1, 16, {side}, {side}", 1, "pads = [2, 2, 2, 2]"))
        assert " → " in model.explain()
        return len(next(iter(model._plans._slots.values())).entry.program.plan.words)

    assert words(1000) == words(4000) < 2**16


def test_explain_names_what_pinned_a_size():
    proto = parse("(float[1, n, 1] x) => (float[] y)", "[spectrum] y = DFT(x)", 17)
    explanation = weldnn.load(proto).explain(np.ones((1, 8, 1)))
    assert "other sizes need other plans, for node 'spectrum'" in explanation


@pytest.mark.parametrize("target", ['"", scales', '"", "", sizes'])
@pytest.mark.parametrize("coordinates", OPEN_COORDINATES)
@pytest.mark.parametrize("mode", ["linear", "cubic", *ROUNDINGS])
def test_one_plan_resizes_at_any_size_as_fixed_ones_do(mode, coordinates, target):
    how = f'nearest_mode = "{mode}"' if mode in ROUNDINGS else f'mode = "{mode}"'
    body = f"""sizes = Shape(like)
        y = Resize<{how}, coordinate_transformation_mode = "{coordinates}">(x, {target})"""

    def load(x, like):
        signature = f"(float[1, 3, {x}] x, float[1, 3, {like}] like) => (float[] y)"
        return weldnn.load(parse(signature, body, scales=[1.0, 1.0, 2.5, 0.75]))

    model = load("h, w", "H, W")
    for h, w, *new in (9, 12, 20, 7), (6, 30, 4, 45), (14, 8, 21, 2):
        feed = signed(RNG, 1, 3, h, w), np.zeros((1, 3, *new), np.float32)
        fixed = load(f"{h}, {w}", "{}, {}".format(*new))(*feed)
        np.testing.assert_allclose(model(*feed), fixed, atol=1e-6 * (mode not in ROUNDINGS), rtol=0)
    assert model._plans.misses == 1


def boxes(i):
    corners = RNG.random((1, 50, 4), np.float32)
    return {"x": corners, "s": RNG.random((1, 1, 50), np.float32), "t": np.float32([i / 10])}


@pytest.mark.filterwarnings("ignore:weldnn runs some nodes")
@pytest.mark.parametrize(
    ("signature", "body", "feed", "partitions"),
    [
        *(
            (
                "(float[h, w] x) => (float[] y)",
                f'y = Pad<mode = "{mode}">(x, pads)',
                lambda i: {"x": signed(RNG, 4 + i, 30 - 3 * i)},
                1,
            )
            for mode in ("reflect", "edge", "wrap")
        ),
        (
            "(float[4, 5] x, float v) => (float[] y)",
            "y = Pad(x, pads, v)",
            lambda i: {"x": signed(RNG, 4, 5), "v": np.array(i / 3, np.float32)},
            1,
        ),
        (
            "(float[n, m] x) => (float[] y)",
            "s = Shape(x) n = Gather(s, zero) m = Gather(s, one) k = Sub(m, n) y = Trilu(x, k)",
            lambda i: {"x": signed(RNG, 3 + i, 9 - i)},
            1,
        ),
        (
            "(float[1, 50, 4] x, float[1, 1, 50] s, float[1] t) => (int64[] y)",
            "y = NonMaxSuppression(x, s, most, overlap, t)",
            boxes,
            1,
        ),
        (
            "(float[20] x) => (float[] y)",
            "u = Unique(x) y = Neg(u)",
            lambda i: {"x": np.arange(20, dtype=np.float32) % (i + 2)},
            2,
        ),
    ],
)
def test_numbers_that_change_need_no_new_plans(signature, body, feed, partitions):
    numbers = {"pads": [1, 3, 2, 0], "zero": 0, "one": 1, "most": [30], "overlap": [0.5]}
    used = {name: number for name, number in numbers.items() if name in body}
    model = agree(parse(signature, body, 19, **used), *map(feed, range(6)), strict=False)
    assert model._plans.misses == partitions


def test_thumbnails_and_low_images_get_algorithms_of_their_own():
    body = "deep = MaxPool<kernel_shape = [32, 32], strides = [32, 32]>(x)"
    body += " y = Conv<pads = [1, 1, 1, 1]>(deep, square)"
    proto = parse("(float[1, 64, h, w] x) => (float[] y)", body, square=weight(64, 64, 3, 3))
    feeds = [
        {"x": signed(RNG, 1, 64, *size)} for size in [(70, 111), (300, 70), (96, 96), (64, 112)]
    ]
    model = agree(proto, *feeds)
    assert model._plans.misses == 3
    assert ["Winograd" in "".join(kernels(model, **feed)) for feed in feeds[:2]] == [False, True]


@pytest.mark.parametrize(
    ("line", "exact"),
    [
        ("q = Div(real, seven) y = Ceil(q)", lambda n: -(-n // 7)),
        ("q = Mul(fraction, real) y = Floor(q)", lambda n: 3 * n // 8),
        ("q = Div(real, seven) i = Cast<to = 7>(q) y = Cast<to = 1>(i)", lambda n: n // 7),
        ("q = Div(real, seven) u = Mul(q, zero) y = Add(u, real)", None),
        ("q = Sub(real, seven) y = Clip(q, seven)", lambda n: max(n - 7, 7)),
        ("q = Neg(sizes) i = Mod(q, window) y = Cast<to = 1>(i)", lambda n: -n % 7),
    ],
)
def test_rounded_fractions_of_sizes_stay_open(line, exact):
    """Without `exact`, the fraction is not rounded at once, and so needs the very size."""
    body = f"""sizes = Shape(x) real = Cast<to = 1>(sizes) {line}
        count = Cast<to = 7>(y) pads = Concat<axis = 0>(count, count) z = Pad(x, pads)"""
    numbers = {"seven": 7.0, "fraction": 0.375, "zero": 0.0, "window": 7}
    used = {name: number for name, number in numbers.items() if name in body}
    proto = parse("(float[n] x) => (float[] z)", body, **used)
    sizes = 9, 14, 15, 20, 700, 4095
    model = agree(proto, *({"x": signed(RNG, n)} for n in sizes))
    if exact:
        assert [len(model(np.ones(n))) for n in sizes] == [n + 2 * exact(n) for n in sizes]
        assert model._plans.misses == 1


PADDED_TO_FOUR = """s = Shape<start = 2>(x) m = Neg(s) rest = Mod(m, four)
    pads = Concat<axis = 0>(origin, rest)"""


@pytest.mark.parametrize(
    "body",
    [
        "a = Conv<strides = [2, 2]>(x, point) b = Conv(a, point) y = Add(b, a)",
        "a = Conv<strides = [2, 2]>(x, point) y = Mul(a, gain)",
        """a = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)
        y = Conv<pads = [1, 1, 1, 1]>(a, square)""",
        "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)",
        "y = Conv<pads = [6, 6, 6, 6], dilations = [6, 6]>(x, square)",
        'y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, square)',
        f'{PADDED_TO_FOUR} y = Pad<mode = "edge">(x, pads, "", image)',
        f'{PADDED_TO_FOUR} a = Pad(x, pads, "", image) b = Cos(a) y = Slice(b, origin, s, image)',
    ],
)
def test_a_side_or_a_padding_that_comes_to_little_needs_no_other_plan(body):
    constants = {"square": weight(32, 32, 3, 3), "point": weight(32, 32, 1, 1)}
    constants |= {"gain": weight(32, 1, 1), "four": [4], "origin": [0, 0], "image": [2, 3]}
    used = {name: array for name, array in constants.items() if name in body}
    proto = parse("(float[1, 32, h, w] x) => (float[] y)", body, 19, **used)
    sizes = (19, 30), (2, 2), (2, 41), (16, 2), (8, 12), (7, 5)
    model = agree(proto, *({"x": guarded(signed(RNG, 1, 32, *size))} for size in sizes))
    assert model._plans.misses == 1


def test_a_long_side_takes_little_memory_for_its_padding():
    body = "cells = Reshape(x, flat) y = Conv<pads = [1, 1]>(cells, taps)"
    proto = parse(
        "(float[1, 3, h, w] x) => (float[] y)", body, flat=[1, 3, -1], taps=weight(8, 3, 3)
    )
    model = agree(proto, {"x": signed(RNG, 1, 3, 4100, 2)})
    (slot,) = model._plans._slots.values()
    assert sum(slot.entry.program.allocations.values()) < 2**23


@pytest.mark.parametrize("tail", ["y = Neg(part)", "y = Conv<pads = [1, 1, 1, 1]>(part, square)"])
@pytest.mark.parametrize("difference", ["Sub(wide, high)", "Sub(limit, wide)"])
def test_a_size_may_be_zero_at_the_sizes_that_plans_are_tuned_to(difference, tail):
    body = f"""high = Shape<start = 2, end = 3>(x) wide = Shape<start = 3>(x) rest = {difference}
        end = Max(rest, zero) cut = Slice(x, zero, end, last) part = Cos(cut) {tail}"""
    constants = {"zero": [0], "last": [3], "limit": [60], "square": weight(16, 16, 3, 3)}
    used = {name: array for name, array in constants.items() if name in body}
    proto = parse("(float[1, 16, h, w] x) => (float[] y)", body, **used)
    sizes = (9, 40), (5, 35), (30, 50), (2, 59), (31, 32)
    model = agree(proto, *({"x": guarded(signed(RNG, 1, 16, *size))} for size in sizes))
    assert model._plans.misses <= 2


@pytest.mark.parametrize("batches", [(2, 3, 4), (4, 3, 2)])
def test_a_chain_serves_a_computed_batch_that_comes_to_one(batches):
    proto = inverted_residual("n, 16, h, w", 1, "pads = [2, 2, 2, 2]")
    rest = parse("() => ()", "rest = Slice(x, second, end)", second=[1], end=[2**62]).graph
    proto.graph.node[0].input[0] = "rest"
    proto.graph.node.insert(0, rest.node[0])
    proto.graph.initializer.extend(rest.initializer)
    feeds = [{"x": guarded(signed(RNG, n, 16, 40, 130))} for n in batches]
    with using_target(active_target()._replace(l2=2**18)):
        model = agree(proto, *feeds)
        assert model._plans.misses == 1
        assert any(" → " in kernel for kernel in kernels(model, **feeds[0]))
