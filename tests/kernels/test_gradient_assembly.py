"""Reads the machine code of the weight gradients, for processors that need not be present."""

import re

import pytest
from test_assembly import SPILL, VECTOR_FMA, count

from weldnn.core.conv import parse_conv
from weldnn.core.dtype import FLOAT32
from weldnn.core.target import AVX2, AVX512, NEON
from weldnn.jit.backend import assembly
from weldnn.kernels.candidates import Direction, choose_schedule
from weldnn.runtime import temporary

PROBLEMS = {
    "1×1": "conv x=16x256x14x14 weight=1024x256x1x1",
    "direct": "conv x=16x24x30x30 weight=100x24x3x3 stride=3",
    "first layer": "conv x=16x3x64x64 weight=64x3x7x7 stride=2 padding=3",
    "depthwise": "conv x=16x96x32x32 weight=96x1x3x3 groups=96 padding=1",
    "Winograd": "conv x=16x64x56x56 weight=64x64x3x3 padding=1",
}


def summing_loops(kind, absent):
    problem = parse_conv(PROBLEMS[kind])
    schedule = choose_schedule(problem, absent, "auto", Direction.WEIGHT_GRADIENT)
    assert schedule.name.startswith(kind)
    shapes = problem.output_shape, problem.input_shape
    dy, x = (temporary((batch, *size, channels), FLOAT32) for batch, channels, *size in shapes)
    steps = schedule.steps(dy, x, temporary(problem.weight_shape, FLOAT32))
    (source,) = [step.source for step in steps if "_gradient" in repr(step.source)]
    blocks = re.findall(r"(?ms)^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", assembly(source, absent))
    loops = [re.match(rf"(.*){re.escape(label)}\b", body, re.DOTALL) for label, body in blocks]
    summing = [
        loop[1].splitlines() for loop in loops if loop and re.search("prefetch|prfm", loop[1])
    ]
    assert summing
    return summing


def test_a_small_microtile_takes_four_pixels_in_a_turn():
    most = max(count(VECTOR_FMA["avx2"], loop) for loop in summing_loops("1×1", AVX2))
    assert most >= 4 * 12


@pytest.mark.parametrize("absent", [AVX512, AVX2, NEON], ids=lambda target: target.isa)
@pytest.mark.parametrize("kind", PROBLEMS)
def test_loops_over_pixels_are_vector_fmas_without_spills(absent, kind):
    for loop in summing_loops(kind, absent):
        assert count(SPILL[absent.isa], loop) == 0, "\n".join(loop)
        assert count(VECTOR_FMA[absent.isa], loop) >= 8
