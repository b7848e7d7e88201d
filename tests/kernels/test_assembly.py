"""Reads the machine code of the main tiles, for processors that need not be present."""

import re

import pytest

from weldnn.core.conv import parse_conv
from weldnn.core.dtype import FLOAT32, INT8
from weldnn.core.epilogue import Epilogue, Requantization
from weldnn.core.target import AVX2, AVX512, NEON, Costs
from weldnn.jit.backend import assembly
from weldnn.kernels.candidates import choose_schedule
from weldnn.kernels.common.schedule import ConvOperands
from weldnn.kernels.conv.direct import Direct
from weldnn.kernels.gemm.dot import storage_type
from weldnn.kernels.gemm.microkernel import Microtile
from weldnn.runtime import temporary

VECTOR_FMA = {
    "avx512": r"vfmadd\d+ps.*%zmm",
    "avx2": r"vfmadd\d+ps.*%ymm",
    "neon": r"fmla\s+v\d+\.4s",
}
# A vector register on its way to or from the stack.
SPILL = {
    "avx512": r"\(%rsp\).*%[xyz]mm|%[xyz]mm.*\(%rsp\)",
    "avx2": r"\(%rsp\).*%[xy]mm|%[xy]mm.*\(%rsp\)",
    "neon": r"\b(ld|st)u?[rp]\s+[qds]\d+.*\[sp",
}
PROBLEMS = {
    "general": ("conv x=1x64x30x30 weight=128x64x3x3 stride=2 padding=1", "direct"),
    "deep": ("conv x=1x1024x14x14 weight=256x1024x1x1 bias add activation=relu", "direct"),
    "few outputs": ("conv x=1x144x28x28 weight=24x144x1x1 bias", "direct"),
    "three outputs": ("conv x=1x64x28x28 weight=3x64x5x5 bias", "direct"),
    "first layer": ("conv x=1x3x64x64 weight=64x3x7x7 stride=2 padding=3 bias", "direct"),
    "Winograd": ("conv x=1x64x56x56 weight=64x64x3x3 padding=1", "winograd_f4"),
    "few tiles": ("conv x=1x512x7x7 weight=512x512x3x3 padding=1", "winograd_f4"),
    "depthwise": ("conv x=1x64x32x32 weight=64x1x5x5 groups=64 padding=2 bias", "direct"),
}


def multiplying_loops(problem, schedule, target, instruction=None):
    """The innermost loops of the kernel that multiplies, as lists of instructions."""
    src, packed, bias, dst = (
        temporary((1, *problem.window.size, problem.in_channels), problem.dtypes[0]),
        [temporary(packing.shape, schedule.packed_dtype) for packing in schedule.packings],
        temporary([problem.out_channels], FLOAT32),
        temporary((1, *problem.window.output, problem.out_channels), problem.dtypes[0]),
    )
    epilogue = Epilogue(
        bias if problem.has_bias else None, dst if problem.has_add else None, problem.activation
    )
    if problem.is_integer:
        epilogue = epilogue._replace(gain=bias, requantization=Requantization(bounds=(0.0, 9.0)))
    steps = schedule.steps(ConvOperands(src, packed, epilogue, dst))
    sources = [leaf.source for step in steps for leaf in step.leaves()]
    source = next(s for s in sources if re.search("function (convolve|multiply)", repr(s)))
    blocks = re.findall(r"(?ms)^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", assembly(source, target))
    loops = [re.match(rf"(.*){re.escape(label)}\b", body, re.DOTALL) for label, body in blocks]
    bodies = [loop[1].splitlines() for loop in loops if loop]
    return [body for body in bodies if count(instruction or VECTOR_FMA[target.isa], body)]


def count(pattern, lines):
    return sum(bool(re.search(pattern, line)) for line in lines)


@pytest.mark.parametrize("absent", [AVX512, AVX2, NEON], ids=lambda target: target.isa)
@pytest.mark.parametrize("kind", PROBLEMS)
def test_inner_loops_are_vector_fmas_without_spills(absent, kind):
    text, algorithm = PROBLEMS[kind]
    problem = parse_conv(text)
    loops = multiplying_loops(problem, choose_schedule(problem, absent, algorithm), absent)
    assert loops
    for loop in loops:
        assert count(SPILL[absent.isa], loop) == 0, "\n".join(loop)
        assert count(VECTOR_FMA[absent.isa], loop) >= 24


@pytest.mark.parametrize("absent", [AVX512, AVX2, NEON], ids=lambda target: target.isa)
def test_the_first_layer_by_winograd_multiplies_without_spills(absent):
    problem = parse_conv("conv x=1x3x64x64 weight=64x3x7x7 stride=2 padding=3 bias")
    loops = multiplying_loops(problem, choose_schedule(problem, absent), absent)
    tile = max(loops, key=lambda loop: count(VECTOR_FMA[absent.isa], loop))  # the others transform
    assert count(VECTOR_FMA[absent.isa], tile) >= 7 * 12
    assert count(SPILL[absent.isa], tile) == 0


@pytest.mark.parametrize("absent", [AVX512, AVX2, NEON], ids=lambda target: target.isa)
def test_a_tile_that_is_too_large_is_seen_to_spill(absent):
    problem = parse_conv("conv x=1x64x8x8 weight=640x64x1x1")
    schedule = Direct(problem, absent, Microtile(8, 5))
    assert any(
        count(SPILL[absent.isa], loop) for loop in multiplying_loops(problem, schedule, absent)
    )


DOT_PRODUCTS = {
    # The target, and its instructions for bytes and for Winograd's words
    "AVX-512 VNNI": (AVX512._replace(features=("avx512vnni",)), "vpdpbusd.*zmm", "vpdpwssd.*zmm"),
    "AVX-VNNI": (AVX2._replace(features=("avxvnni",)), "vpdpbusd.*ymm", "vpdpwssd.*ymm"),
    "AVX-512": (AVX512, "vpmaddwd.*zmm", "vpmaddwd.*zmm"),
    "AVX2": (AVX2, "vpmaddwd.*ymm", "vpmaddwd.*ymm"),
    "Arm's dot products": (NEON._replace(features=("dotprod",)), "sdot", "smlal"),
    "NEON": (NEON, "smlal", "smlal"),
}
INTEGER_PROBLEMS = {
    **{kind: PROBLEMS[kind] for kind in ("general", "deep", "Winograd")},
    "first layer": ("conv x=1x1x64x192 weight=64x1x7x24 stride=2x6 padding=3x9", "direct"),
}


@pytest.mark.parametrize("processor", DOT_PRODUCTS)
@pytest.mark.parametrize("kind", INTEGER_PROBLEMS)
def test_inner_loops_are_dot_products_without_spills(processor, kind):
    (absent, *instructions), (text, algorithm) = DOT_PRODUCTS[processor], INTEGER_PROBLEMS[kind]
    problem = parse_conv(text)._replace(dtypes=(storage_type(absent), INT8), sum_bits=24)
    instruction = instructions[kind == "Winograd"]
    schedule = choose_schedule(problem, absent, algorithm)
    loops = multiplying_loops(problem, schedule, absent, instruction)
    assert loops
    for loop in loops:
        assert count(SPILL[absent.isa], loop) == 0, "\n".join(loop)
        assert count(instruction, loop) >= 16
        assert count("pmadd", loop) == count(instruction, loop) * ("pmadd" in instruction)


def test_the_paired_form_neither_spills_nor_moves_its_sums():
    absent = AVX512._replace(costs=Costs(adds_beside_fma=True))
    problem = parse_conv("conv x=1x512x14x14 weight=512x512x1x1 bias")
    loops = multiplying_loops(
        problem, choose_schedule(problem, absent).in_pairs(), absent, "vbroadcastss"
    )
    paired = [loop for loop in loops if count("vaddps", loop)]
    assert paired
    for loop in paired:
        assert 3 * count("vaddps", loop) == 2 * count(VECTOR_FMA["avx512"], loop)
        assert count(rf"{SPILL['avx512']}|vmovaps\s+%zmm\d+, %zmm", loop) == 0, "\n".join(loop)
