"""Products of bfloat16, on vectors and on AMX, and AMX's products of bytes."""

import re

import numpy as np
import pytest
from graphs import channels_last, graph_of, kernels, laid_out, plan_for
from support import assert_close, signed, small_integers
from test_assembly import SPILL, count, multiplying_loops
from test_conv_properties import CHANNELS, random_problem

import weldnn
from weldnn.core.activation import Activation
from weldnn.core.conv import parse_conv
from weldnn.core.dtype import BFLOAT16, FLOAT32, INT8, UINT8
from weldnn.core.epilogue import Epilogue
from weldnn.core.target import AVX2, AVX512, NEON
from weldnn.core.window import make_window
from weldnn.graph.ops.conv import Conv, ConvTranspose
from weldnn.graph.ops.conv_backward import WeightGradient
from weldnn.graph.ops.quantized.conv import IntegerConv
from weldnn.graph.passes.bfloat16 import WIDEN
from weldnn.jit.backend import assembly
from weldnn.jit.host import using_target
from weldnn.kernels import candidates
from weldnn.kernels.candidates import Direction, choose_schedule
from weldnn.kernels.common.schedule import ConvOperands, Declined
from weldnn.runtime import temporary

AMX = AVX512._replace(
    features=("amx-bf16", "amx-int8", "amx-tile", "avx512bf16", "avx512vnni"),
    costs=AVX512.costs._replace(has_quick_bfloat16=False),
)
VECTORS = {
    "vdpbf16ps": AVX512._replace(features=("avx512bf16",)),
    "bfdot": NEON._replace(features=("bf16",)),
}


@pytest.fixture
def at_any_cost(monkeypatch):
    """Small layers take the narrow types and the matrix unit too."""
    monkeypatch.setattr(
        candidates, "_quickest", lambda a, b, note: a if isinstance(b, Declined) else b
    )
    choose_schedule.cache_clear()
    yield
    choose_schedule.cache_clear()


def random_layer(rng, kind):
    x, weight, options = random_problem(rng, kind)
    geometry = options.get("stride", 1), options.get("padding", 0), options["dilation"]
    window = make_window(x[2:], weight[2:], *geometry)
    return window, options["groups"], x, weight, (x[0], weight[0], *window.output)


def image(rng, shape):
    """In either type and layout."""
    array = small_integers(rng, *shape).astype([FLOAT32, BFLOAT16][rng.integers(2)])
    return channels_last(array) if rng.random() < 0.7 else laid_out(array, range(array.ndim))


def run_exactly(op, *arrays):
    """Returns the kernels' names."""

    def build(graph, *inputs):
        return graph.add(op, *(graph.add(WIDEN, x) if x.dtype == BFLOAT16 else x for x in inputs))

    graph = graph_of(build, *arrays)
    plan, expected = plan_for(graph, *arrays), graph.evaluate(*arrays)[graph.outputs[0]]
    np.testing.assert_array_equal(plan.run(*arrays)[0], expected, err_msg=f"{op} {kernels(plan)}")
    return " ".join(kernels(plan))


@pytest.mark.usefixtures("at_any_cost")
@pytest.mark.parametrize("kind", CHANNELS)
def test_amx_is_exact_on_small_integers_in_all_directions(amx_target, kind):
    rng = np.random.default_rng([len(amx_target.imitated), len(kind)])
    for _ in range(5):
        window, groups, x, weight, y = random_layer(rng, kind)
        options, weights = {"precision": BFLOAT16}, small_integers(rng, *weight)
        forward = Conv(window, groups, Activation("relu"), **options)
        extras = [small_integers(rng, y[1]), image(rng, y)][: rng.integers(3)]
        assert "AMX" in run_exactly(forward, image(rng, x), weights, *extras)
        gradient = WeightGradient(window, groups, **options)
        assert "AMX" in run_exactly(gradient, image(rng, y), image(rng, x))
        run_exactly(ConvTranspose(window, groups, **options), image(rng, y), weights)


@pytest.mark.usefixtures("at_any_cost")
@pytest.mark.parametrize("pixels", [1, 16, 31, 32, 33, 49, 70, 1100])
def test_amx_reads_whole_chunks_where_they_lie_and_nothing_beyond(amx_target, pixels):
    rng = np.random.default_rng(pixels)
    x = channels_last(small_integers(rng, 1, 64, pixels).astype(BFLOAT16))
    op = Conv(make_window([pixels], 1), precision=BFLOAT16)
    assert "AMX" in run_exactly(op, x, small_integers(rng, 40, 64, 1))


@pytest.mark.usefixtures("at_any_cost")
@pytest.mark.parametrize("kind", ["general", "deep", "first layer"])
def test_amx_sums_bytes_exactly(amx_target, kind):
    rng = np.random.default_rng(len(kind))
    for _ in range(3):
        window, groups, x, weight, _ = random_layer(rng, kind)
        codes, weights = rng.integers(0, 256, x, UINT8), rng.integers(-128, 128, weight, INT8)
        op = IntegerConv(window, groups, fill=int(rng.integers(256)))
        assert "tdpbusd" in run_exactly(op, channels_last(codes), weights)


@pytest.mark.usefixtures("at_any_cost")
def test_amx_keeps_a_nan_within_its_windows(amx_target):
    for channels in 3, 40:
        x, weight = (
            np.ones((1, channels, 9, 20), FLOAT32),
            signed(np.random.default_rng(0), 8, channels, 3, 3),
        )
        x[0, 1, 4, 7] = np.nan
        y = weldnn.conv(x, weight, padding=1, activation="relu", precision="bfloat16")
        assert np.isnan(y[0, :, 3:6, 6:9]).all()
        assert np.isnan(y).sum() == 8 * 9


@pytest.mark.parametrize("direction", [Conv, WeightGradient])
def test_amx_gives_the_same_bits_for_any_count_of_threads(amx_target, direction):
    rng, window = np.random.default_rng(0), make_window((19, 23), 3, padding=1)
    x, weight = signed(rng, 3, 96, 19, 23), signed(rng, 96, 96, 3, 3)
    arrays = (x, weight) if direction is Conv else (x[::-1].copy(), x)
    results = []
    for threads in 1, 2, 16:
        with using_target(amx_target._replace(threads=threads)):
            plan = plan_for(graph_of(direction(window, precision=BFLOAT16), *arrays), *arrays)
        assert "AMX" in " ".join(kernels(plan))
        results.append(plan.run(*arrays)[0].tobytes())
    assert len(set(results)) == 1


@pytest.mark.parametrize("algorithm", ["direct", "winograd_f2"])
def test_products_on_vectors_are_exact_on_small_integers(bfloat16_target, algorithm, at_any_cost):
    rng, window = np.random.default_rng(0), make_window((11, 14), 3, padding=1)
    op = Conv(window, algorithm=algorithm, precision=BFLOAT16)
    names = run_exactly(op, image(rng, (2, 34, 11, 14)), small_integers(rng, 21, 34, 3, 3))
    has_dot = bfloat16_target.costs.has_quick_bfloat16 and any(
        map(bfloat16_target.offers, ["avx512bf16", "bf16"])
    )
    assert bool(re.search("vdpbf16ps|bfdot", names)) == has_dot
    run_exactly(
        ConvTranspose(window, algorithm="direct", precision=BFLOAT16),
        image(rng, (2, 22, 11, 14)),
        small_integers(rng, 22, 34, 3, 3),
    )


def test_the_functions_and_the_layer_take_the_permission(bfloat16_target):
    rng = np.random.default_rng(0)
    x, weight, dy = (
        signed(rng, 2, 128, 9, 9),
        signed(rng, 128, 128, 1, 1),
        signed(rng, 2, 128, 9, 9),
    )
    layer = weldnn.Conv(weight, precision="bfloat16")
    is_narrow = bool(re.search("bf16|bfdot", layer.explain(x)))
    for call in (
        lambda **precision: weldnn.conv(x, weight, **precision),
        lambda **precision: weldnn.conv_transpose(x, weight, **precision),
        lambda **precision: weldnn.conv_backward(dy, x, weight, **precision).dx,
        lambda **precision: weldnn.Conv(weight, **precision)(x),
    ):
        exact, coarse = call(), call(precision="bfloat16")
        assert coarse.dtype == FLOAT32
        assert_close(coarse, exact, 6e-3)
        assert (coarse != exact).any() == is_narrow


def chosen(text, absent, direction=Direction.FORWARD):
    problem = parse_conv(text)._replace(dtypes=(BFLOAT16, BFLOAT16))
    return choose_schedule(problem, absent, "auto", direction).name


def test_each_layer_gets_the_quickest_product_that_is_exact_enough():
    wide, pointwise = (
        "conv x=1x64x56x56 weight=64x64x3x3 padding=1",
        "conv x=1x256x14x14 weight=256x256x1x1",
    )
    depthwise = "conv x=1x64x56x56 weight=64x1x3x3 groups=64"
    for name, absent in VECTORS.items():
        assert chosen(pointwise, absent).endswith(name)
        assert chosen(wide, absent) in {"Winograd F(4,3)", f"Winograd F(2,3), {name}"}
    for direction in Direction:
        assert "AMX" in chosen(wide, AMX, direction)
        assert "depthwise" in chosen(depthwise, AMX, direction)
        for text in wide, pointwise:
            assert (
                chosen(text, AVX2, direction)
                == choose_schedule(parse_conv(text), AVX2, "auto", direction).name
            )
    assert "bf16" not in chosen(pointwise, AMX.without_amx())  # Intel's vectors gain nothing


@pytest.mark.parametrize("name", VECTORS)
@pytest.mark.parametrize("algorithm", ["direct", "winograd_f2"])
def test_inner_loops_are_dot_products_without_spills(name, algorithm):
    problem = parse_conv("conv x=1x256x14x14 weight=256x256x3x3 padding=1")
    problem, absent = problem._replace(dtypes=(BFLOAT16, BFLOAT16)), VECTORS[name]
    loops = multiplying_loops(problem, choose_schedule(problem, absent, algorithm), absent, name)
    assert loops
    for loop in loops:
        assert count(SPILL[absent.isa], loop) == 0, "\n".join(loop)
        assert count(name, loop) >= 16


def test_amx_multiplies_four_registers_for_four_loads():
    absent = AVX512._replace(features=("amx-bf16", "amx-int8", "amx-tile", "avx512bf16"))
    problem = parse_conv("conv x=1x256x28x28 weight=256x256x3x3 padding=1")
    problem = problem._replace(dtypes=(BFLOAT16, BFLOAT16))
    schedule = choose_schedule(problem, absent)
    src, dst = (temporary((1, 28, 28, 256), BFLOAT16) for _ in range(2))
    packed = temporary(schedule.packings[0].shape, schedule.packed_dtype)
    steps = schedule.steps(ConvOperands(src, [packed], Epilogue(), dst))
    sources = {leaf.source for step in steps for leaf in step.leaves()}
    lines = [line for source in sources for line in assembly(source, absent).splitlines()]
    assert count("tdpbf16ps", lines) >= 4
    assert count(r"tileloadd.*%tmm[4-7]", lines) == count("tdpbf16ps", lines)


def test_amx_has_a_switch(amx_target):
    x, weight = np.ones((1, 128, 9, 9), FLOAT32), np.ones((128, 128, 1, 1), FLOAT32)
    graph = graph_of(Conv(make_window((9, 9), 1), precision=BFLOAT16), x, weight)
    assert ", AMX" in plan_for(graph, x, weight).plan.explain()
    assert "AMX" not in plan_for(graph, x, weight, disable=["amx"]).plan.explain()
