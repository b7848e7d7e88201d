"""Convolution against the reference, over random problems, on every instruction set."""

import numpy as np
import pytest
from support import assert_close, guarded, signed, small_integers

import weldnn
from weldnn.core.activation import ACTIVATION_NAMES, Activation
from weldnn.core.target import AVX512
from weldnn.core.transposed import make_transposed_window
from weldnn.core.window import make_window
from weldnn.jit.host import using_target
from weldnn.kernels.conv.narrow import choose_patch
from weldnn.reference.conv import conv as reference
from weldnn.reference.gradients import conv_transpose

# Groups, inputs in each and outputs in each, for the problems that each kernel takes.
CHANNELS = {
    "general": lambda pick: (pick(1, 1, 2, 3), pick(5, 8, 17, 24, 70), pick(1, 7, 16, 24, 33, 80)),
    "deep": lambda pick: (1, pick(257, 300, 520), pick(9, 32)),
    "few outputs": lambda pick: (
        pick(1, 1, 2),
        pick(16, 24, 38, 1056),
        pick(1, 2, 3, 6, 12, 24, 40),
    ),
    "first layer": lambda pick: (1, pick(1, 2, 3, 4), pick(1, 8, 19, 32, 70)),
    "depthwise": lambda pick: (pick(2, 8, 17, 24, 37), 1, pick(1, 1, 1, 2)),
    "narrow": lambda pick: (pick(2, 5, 8), pick(2, 3, 4), pick(1, 2, 3, 4)),
}


def random_problem(rng, kind):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rank = pick(1, 2, 2, 2, 3)
    groups, inputs, outputs = CHANNELS[kind](pick)
    is_pointwise = rng.random() < 0.2
    kernel = [1 if is_pointwise else pick(1, 2, 3, 3, 5 if rank > 1 else 9) for _ in range(rank)]
    dilation = [pick(1, 1, 1, 2, 3) for _ in range(rank)]
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    size = [r + int(rng.integers(40 // rank**2 + 2)) for r in reach]
    options = {"groups": groups, "dilation": dilation}
    if not is_pointwise or rng.random() < 0.3:
        options["stride"] = [pick(1, 1, 2, 3) for _ in range(rank)]
        options["padding"] = pick("same", 1, rng.integers(0, 5, (rank, 2)).tolist())
    return (pick(1, 2, 3), groups * inputs, *size), (groups * outputs, inputs, *kernel), options


def run_both(rng, make, x_shape, weight_shape, options, activation, algorithm):
    """weldnn's result in a random layout between guard pages, and the reference's."""
    geometry = [options.get(*default) for default in [("stride", 1), ("padding", 0)]]
    window = make_window(x_shape[2:], weight_shape[2:], *geometry, options["dilation"])
    y_shape = (x_shape[0], weight_shape[0], *window.output)
    x, weight = make(rng, *x_shape), make(rng, *weight_shape)
    bias = make(rng, weight_shape[0]) if rng.random() < 0.7 else None
    add = make(rng, *y_shape) if rng.random() < 0.5 else None
    expected = reference(x, weight, bias, window, options.get("groups", 1), add, activation)

    axis, at_end = [1, -1][rng.integers(2)], rng.random() < 0.5

    def placed(array, *, is_image=True):
        if array is not None:
            return guarded(np.moveaxis(array, 1, axis) if is_image else array, at_end=at_end)
        return None

    out = placed(np.full(y_shape, np.nan, np.float32))
    parameters = [placed(array, is_image=False) for array in (weight, bias)]
    options = {**options, "activation": activation, "channel_axis": axis, "algorithm": algorithm}
    weldnn.conv(placed(x), *parameters, add=placed(add), out=out, **options)
    return np.moveaxis(out, axis, 1), expected


@pytest.mark.parametrize("kind", CHANNELS)
def test_direct_kernels_are_exact_on_small_integers(target, kind):
    rng = np.random.default_rng([target.lanes, len(kind)])
    for _ in range(10):
        problem = random_problem(rng, kind)
        activation = [None, Activation("relu"), Activation("clip", -7, 9)][rng.integers(3)]
        actual, expected = run_both(rng, small_integers, *problem, activation, "direct")
        np.testing.assert_array_equal(actual, expected, err_msg=str(problem))


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
def test_every_epilogue_on_signed_data(target, name):
    rng = np.random.default_rng([target.lanes, ACTIVATION_NAMES.index(name)])
    problem = random_problem(rng, list(CHANNELS)[rng.integers(len(CHANNELS))])
    scale = np.float32(np.prod(problem[1][1:]) ** -0.25)  # sums near 1 reach the curved parts

    def make(rng, *shape):
        return signed(rng, *shape) * scale

    assert_close(*run_both(rng, make, *problem, Activation(name), "auto"))


@pytest.fixture
def ran(monkeypatch, capsys):
    """A function that tells whether a kernel of this name was planned since its last call."""
    monkeypatch.setenv("WELDNN_VERBOSE", "1")
    weldnn.primitive_cache.clear()  # only a new plan is logged
    return lambda name: name in capsys.readouterr().err


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        ((2, 2, 37, 67), (2, 1, 3, 3), {"groups": 2, "padding": 1}),
        ((1, 2, 150, 97), (2, 1, 5, 7), {"groups": 2, "stride": 2, "padding": [(0, 9), (20, 3)]}),
        ((2, 1, 19, 16), (2, 1, 7, 7), {"padding": "same"}),
        ((1, 1, 41, 190), (1, 1, 4, 3), {"stride": (1, 3), "dilation": (3, 2)}),
        ((2, 1, 2500), (2, 1, 33), {"padding": 40}),
        ((1, 1, 9000), (1, 1, 16), {"stride": 5, "padding": 3}),
    ],
)
def test_planar_depthwise(target, x_shape, weight_shape, options, ran):
    rng = np.random.default_rng([target.lanes, *x_shape])
    problem = x_shape, weight_shape, {"dilation": 1, **options}
    for activation in None, Activation("clip", -7, 9), None:
        np.testing.assert_array_equal(*run_both(rng, small_integers, *problem, activation, "auto"))
    assert ran("planar depthwise")


@pytest.mark.parametrize(("size", "taps", "stride"), [((8, 13), 3, 1), ((11, 9), 5, 2)])
def test_depthwise_microtiles_of_several_rows(target, size, taps, stride):
    rng, shapes = np.random.default_rng(size), [(2, 275, *size), (275, 1, taps, taps)]
    options = {"groups": 275, "stride": stride, "padding": taps // 2, "dilation": 1}
    np.testing.assert_array_equal(*run_both(rng, small_integers, *shapes, options, None, "direct"))
    output = make_window(size, taps, stride, taps // 2).output
    patch = choose_patch(*output, (taps, taps), (stride, stride), (1, 1), 1, target)
    assert (patch.down.pixels == 1) == target.has_few_registers


def test_planar_and_channels_last_depthwise_give_the_same_bits(target, ran):
    rng = np.random.default_rng(0)
    x, weight, bias, add = (signed(rng, *s) for s in [(1, 2, 41, 64), (2, 1, 5, 5), (2,), (41, 1)])
    x[0, 1, 7, 0] = np.nan
    options = {"groups": 2, "padding": 2, "add": guarded(add), "activation": "silu"}
    planar = weldnn.conv(x[:, :, ::-1], weight, bias, **options)
    assert ran("planar depthwise")
    usual = weldnn.conv(x[:, :, ::-1], weight, bias, algorithm="direct", **options)
    assert not ran("planar depthwise")
    np.testing.assert_array_equal(planar, usual)


@pytest.mark.parametrize("order", ["OIHW", "OHWI", "HWIO"])
@pytest.mark.parametrize(
    ("x_shape", "outputs", "geometry"),
    [
        ((1, 301, 1, 1), 77, (1,)),
        ((7, 64, 1, 1), 3, (1,)),
        ((2, 70, 2, 4), 700, (1,)),
        ((1, 19, 1, 1), 9, (3, 1, 1)),
        ((2, 9, 4, 6), 70, ((2, 3), 3, [(0, 1), (2, 0)], (1, 2))),
    ],
)
def test_few_pixels_take_the_weight_unpacked(target, x_shape, outputs, geometry, order, ran):
    rng, window = np.random.default_rng(x_shape), make_window(x_shape[2:], *geometry)
    shapes = x_shape, (outputs, x_shape[1], *window.kernel), (outputs,), window.output[1:]
    x, weight, bias, add = (small_integers(rng, *shape) for shape in shapes)
    placed = np.einsum(f"{order}->OIHW", guarded(np.einsum(f"OIHW->{order}", weight)))
    options = dict(zip(("stride", "padding", "dilation"), geometry[1:], strict=False))
    y = weldnn.conv(guarded(x), placed, guarded(bias), add=add, activation="relu", **options)
    assert ran("unpacked")
    np.testing.assert_array_equal(y, reference(x, weight, bias, window, 1, add, Activation("relu")))


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "order", "name"),
    [
        ((1, 1, 9000), (1, 1, 8000), "C", "planar"),
        ((1, 1, 150, 150), (1, 1, 90, 90), "C", "planar"),
        ((1, 200_000, 1), (2, 200_000, 1), "C", "unpacked"),
        ((1, 200_000, 1), (2, 200_000, 1), "F", "unpacked"),
    ],
)
def test_long_sums_of_equal_terms_stay_accurate(target, x_shape, weight_shape, order, name, ran):
    weight = np.full(weight_shape, 0.1, np.float32, order)
    y = weldnn.conv(np.ones(x_shape, np.float32), weight)
    assert ran(name)
    assert_close(y, np.full(y.shape, weight[0].sum(dtype=np.float64)))


WINOGRAD_FILTERS = [
    ((3, 3), 1),
    ((3, 3), 1),
    ((3, 3), 2),
    ((3, 3), (2, 1)),
    ((1, 7), 1),
    ((3, 1), 1),
    ((5, 5), 1),
    ((4, 2), 1),
    ((3,), 1),
]


@pytest.mark.parametrize("algorithm", ["winograd_f4", "winograd_f2", "winograd"])
def test_winograd(target, algorithm):
    rng = np.random.default_rng([target.lanes, ord(algorithm[-1])])
    for kernel, stride in WINOGRAD_FILTERS:
        inputs, outputs = rng.choice([3, 16, 21, 72, 130]), rng.choice([1, 16, 24, 37, 96])
        x_shape = (rng.integers(1, 4), inputs, *rng.integers(13, 45, len(kernel)))
        options = {
            "stride": stride,
            "padding": rng.integers(0, 4, (len(kernel), 2)).tolist(),
            "dilation": rng.choice([1, 1, 2 if stride == 1 else 1], len(kernel)).tolist(),
        }
        problem = (tuple(map(int, x_shape)), (int(outputs), int(inputs), *kernel), options)
        assert_close(*run_both(rng, signed, *problem, Activation("leaky_relu"), algorithm))


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        ((2, 72, 19, 22), (72, 24, 3, 3), {"groups": 3}),
        ((1, 34, 30, 9), (38, 17, 3, 3), {"groups": 2, "stride": 2}),
        ((1, 24, 13, 13), (256, 12, 3, 3), {"groups": 2}),
        ((2, 19, 5, 11, 14), (24, 19, 3, 3, 3), {}),
        ((1, 16, 12, 9, 9), (40, 16, 2, 3, 3), {"stride": (3, 1, 1), "dilation": (2, 1, 1)}),
    ],
)
def test_winograd_in_groups_and_volumes(target, x_shape, weight_shape, options):
    rng = np.random.default_rng(x_shape)
    problem = (x_shape, weight_shape, {"padding": 1, "dilation": 1, **options})
    assert_close(*run_both(rng, signed, *problem, Activation("leaky_relu"), "winograd_f4"))


@pytest.mark.parametrize("x_shape", [(1, 70, 7, 7), (1, 33, 8, 7), (2, 64, 4, 8), (1, 512, 3, 11)])
@pytest.mark.parametrize("outputs", [200, 251])
def test_winograd_on_maps_of_a_few_tiles(target, x_shape, outputs, monkeypatch, capsys):
    """AVX-512 transforms the filters on the fly. So does its imitation, once it has that name."""
    is_wide = target.lanes == AVX512.lanes
    rng = np.random.default_rng(x_shape)
    problem = (x_shape, (outputs, x_shape[1], 3, 3), {"padding": 1, "dilation": 1})
    monkeypatch.setenv("WELDNN_VERBOSE", "1")
    weldnn.primitive_cache.clear()  # only a new plan is logged
    with using_target(target._replace(isa=AVX512.isa) if is_wide else target):
        assert_close(*run_both(rng, signed, *problem, Activation("relu"), "winograd_f4"))
    log = capsys.readouterr().err
    assert "Winograd F(4,3)" in log
    assert ("on the fly" in log) == is_wide


def test_strided_winograd_rounds_little_more_than_a_direct_kernel():
    """Networks shrink their images early, so all their later layers pass these errors on."""
    rng = np.random.default_rng(0)
    x, weight = signed(rng, 1, 64, 32, 32).clip(0), signed(rng, 64, 64, 3, 3)
    expected = reference(x, weight, None, make_window((32, 32), (3, 3), 2, padding=1))
    winograd, direct = (
        np.std(weldnn.conv(x, weight, stride=2, padding=1, algorithm=algorithm) - expected)
        for algorithm in ("winograd_f4", "direct")
    )
    assert direct < winograd < 2.5 * direct


@pytest.mark.parametrize("algorithm", ["winograd_f4", "winograd"])
@pytest.mark.parametrize(("kernel", "stride"), [((3, 3), 1), ((3, 3), 2), ((5, 5), 1), ((7, 1), 1)])
@pytest.mark.parametrize("offset", [0, 1])
def test_winograd_stays_accurate_over_many_channels(offset, kernel, stride, algorithm):
    rng = np.random.default_rng(offset)
    x, weight = signed(rng, 1, 2048, 15, 15) + offset, signed(rng, 32, 2048, *kernel)
    expected = reference(x, weight, None, make_window((15, 15), kernel, stride, padding=1))
    assert_close(weldnn.conv(x, weight, stride=stride, padding=1, algorithm=algorithm), expected)


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "geometry"),
    [
        ((2, 18, 9), (18, 1, 64), ((16,), [(21, 5)], 1, 0)),
        ((1, 5, 1), (5, 2, 8), ((8,), 0, 1, 7)),
        ((2, 7, 4, 5), (7, 3, 3, 12), ((2, 6), (1, 7), (2, 1), (1, 3))),
    ],
)
def test_narrow_phases_of_a_transposed_convolution_merge(
    target, x_shape, weight_shape, geometry, axis, ran
):
    rng = np.random.default_rng(x_shape)
    window = make_transposed_window(x_shape[2:], weight_shape[2:], *geometry)
    shapes = x_shape, weight_shape, weight_shape[1:2], (x_shape[0], weight_shape[1], *window.size)
    x, weight, bias, add = (small_integers(rng, *shape) for shape in shapes)
    expected = conv_transpose(x, weight, bias, window, 1, add, Activation("relu"))
    options = dict(zip(("stride", "padding", "dilation", "output_padding"), geometry, strict=True))
    x, add = (guarded(np.moveaxis(image, 1, axis)) for image in (x, add))
    weldnn.conv_transpose(
        x, weight, bias, add=add, out=add, activation="relu", channel_axis=axis, **options
    )
    assert ran(f"weight={weight_shape[0]}x{weight_shape[1] * geometry[0][-1]}x")
    np.testing.assert_array_equal(np.moveaxis(add, axis, 1), expected)


def test_a_long_depthwise_filter_of_equal_taps_stays_accurate(target):
    x, weight = np.full((1, 8010, 16), 0.7, np.float32), np.full((16, 1, 8000), 0.1, np.float32)
    layer = weldnn.Conv(weight, groups=16, channel_axis=-1)
    assert "depthwise" in layer.explain(x)
    np.testing.assert_allclose(layer(x), 8000 * float(x[0, 0, 0]) * float(weight[0, 0, 0]), 2e-5)
