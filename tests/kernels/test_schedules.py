"""Choosing a schedule compiles nothing, so it is tested for processors that may be absent."""

import numpy as np
import pytest

import weldnn
from weldnn.core.conv import parse_conv
from weldnn.core.dtype import BFLOAT16, FLOAT32
from weldnn.core.target import AVX2, AVX512, NEON, TARGETS
from weldnn.core.window import make_window
from weldnn.graph.fusion.group import Group
from weldnn.graph.ir import Graph, Node, Value
from weldnn.graph.ops.conv import Conv
from weldnn.kernels.candidates import Direction, choose_schedule
from weldnn.kernels.common.schedule import Algorithm, Declined
from weldnn.kernels.winograd.forward import schedule_winograd
from weldnn.kernels.winograd.matrices import F


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("outputs", [1, 2, 3, 4])
@pytest.mark.parametrize("taps", range(1, 10))
def test_winograd_matrices_compute_a_correlation(outputs, taps, stride):
    minimal, rng = F(outputs, taps, stride), np.random.default_rng(0)
    tile, weights = rng.standard_normal(minimal.span), rng.standard_normal(taps)
    products = np.dot(minimal.filter_matrix, weights) * np.dot(minimal.input_matrix, tile)
    assert len(products) == minimal.size
    expected = np.correlate(tile, weights)[::stride]
    np.testing.assert_allclose(np.dot(minimal.output_matrix, products), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("target", "text", "name"),
    [
        (NEON, "x=1x64x60x60 weight=64x64x3x3 padding=1", "Winograd F(4,3)"),
        (AVX2, "x=1x64x120x120 weight=128x64x3x3 stride=2 padding=1", "Winograd F(4,3)/2"),
        (AVX2, "x=1x128x30x30 weight=128x128x1x7 padding=0x3", "Winograd F(3,7)"),
        # Few tiles cannot pay for streaming large transformed filters, but a batch can.
        (AVX512, "x=1x640x8x8 weight=640x640x3x3 padding=1", "Winograd F(4,3), on the fly"),
        (AVX2, "x=1x640x8x8 weight=640x640x3x3 padding=1", "Winograd F(2,3)"),
        (AVX512, "x=16x640x8x8 weight=640x640x3x3 padding=1", "Winograd F(4,3)"),
        (AVX512, "x=1x640x2x2 weight=640x640x3x3 padding=1", "direct, tile 6×4"),
        (AVX512, "x=1x96x30x30 weight=96x1x3x3 groups=96", "depthwise"),
        (AVX512, "x=1x96x30x30 weight=96x4x3x3 groups=24", "narrow groups"),
        (AVX2, "x=1x3x90x90 weight=24x3x3x3", "first layer, tile 4×3"),
        (AVX512, "x=1x96x30x30 weight=24x96x1x1", "1×1, tile 8×3 split over 2 lanes"),
        (AVX2, "x=1x96x30x30 weight=32x96x1x1", "1×1, tile 6×2"),
    ],
)
def test_the_choice(target, text, name):
    assert choose_schedule(parse_conv(f"conv {text}"), target).name == name


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_the_number_of_cores_changes_no_choice(target):
    for size in range(3, 40):
        problem = parse_conv(f"conv x=1x256x{size}x{size} weight=256x256x3x3 padding=1")
        chosen = {
            choose_schedule(problem, target._replace(threads=n)).packings[0] for n in (1, 2, 64)
        }
        assert len(chosen) == 1


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("x=1x8x9x9x9 weight=8x4x3x3x3 groups=2", "two with groups"),
        ("x=1x8x9x9 weight=200x4x3x3 groups=2", "do not fill its panels"),
        ("x=1x8x9x9 weight=8x8x3x3 stride=3", "stride 1"),
        ("x=1x8x9x9 weight=8x8x3x3 stride=2 dilation=2", "without dilation"),
        ("x=1x8x9x9 weight=8x8x2x2 stride=2", "does not suit"),
        ("x=1x8x19x19 weight=8x8x11x11", "does not suit"),
    ],
)
def test_winograd_declines_with_a_reason(text, reason):
    declined = schedule_winograd(parse_conv(f"conv {text}"), AVX2, Algorithm((4,), is_forced=True))
    assert isinstance(declined, Declined)
    assert reason in declined.reason


ZEN4 = AVX512._replace(features=("avx512bf16",))
AMX = AVX512._replace(features=("amx-bf16", "amx-tile", "avx512bf16"))
AS_QUICK = "no Winograd: the direct kernel is about as quick"


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize(
    ("text", "algorithm", "notes"),
    [
        ("x=1x640x2x2 weight=640x640x3x3 padding=1", "auto", (AS_QUICK,)),
        ("x=1x640x2x2 weight=640x640x3x3 padding=1", "direct", ()),
        ("x=1x64x60x60 weight=64x64x3x3", "auto", ()),
        # Nobody expects Winograd of these.
        ("x=1x64x60x60 weight=64x64x1x1", "auto", ()),
        ("x=1x64x60x60 weight=64x64x4x4 stride=4", "auto", ()),
        ("x=1x64x60x60 weight=64x1x3x3 groups=64", "auto", ()),
    ],
)
def test_a_schedule_notes_why_it_is_not_winograd(text, algorithm, notes, direction):
    assert choose_schedule(parse_conv(f"conv {text}"), AVX2, algorithm, direction).notes == notes


@pytest.mark.parametrize(
    ("target", "text", "note"),
    [
        (AVX2, "x=1x64x30x30 weight=64x64x1x1", "no bfloat16: this processor has no instruction"),
        (ZEN4, "x=1x63x30x30 weight=64x63x1x1", "no bfloat16: a group's input channels, 63,"),
        (AMX, "x=1x2x30x30 weight=2x2x1x1", "as quick"),
    ],
)
def test_a_schedule_notes_why_it_is_not_in_bfloat16(target, text, note):
    problem = parse_conv(f"conv {text}")._replace(dtypes=(BFLOAT16, BFLOAT16))
    assert note in "; ".join(choose_schedule(problem, target).notes)


def test_a_layer_explains_itself_with_its_notes(monkeypatch, capsys):
    monkeypatch.setenv("WELDNN_VERBOSE", "1")
    rng = np.random.default_rng(0)
    layer = weldnn.Conv(rng.standard_normal((8, 32, 5, 5)), stride=3)
    x, note = np.ones((1, 32, 11, 14)), "(no Winograd: it takes stride 1, or stride 2"
    layer(x)
    assert note in layer.explain(x)
    assert note in capsys.readouterr().err


def test_a_group_has_its_members_notes_once():
    graph = Graph([x := Value((1, 640, 2, 2), FLOAT32)])
    op, weight = Conv(make_window((2, 2), 3, padding=1)), Value((640, 640, 3, 3), FLOAT32)
    graph.outputs = [graph.add(op, graph.add(op, x, weight), weight)]
    for node in graph.nodes:
        node.schedule = choose_schedule(op.problem(x.shape, weight.shape), AVX2)
    assert Node(Group(graph), (x,), tuple(graph.outputs)).notes == (AS_QUICK,)
