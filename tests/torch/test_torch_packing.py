"""Weights that learn are packed on each step, so large ones are packed in cache or not at all."""

import copy

import pytest
import torch
from eager import Of, assert_near, check, compiled
from eager import fresh_compiler as fresh_compiler
from eager import kernels_must_run as kernels_must_run
from torch import nn

import weldnn.torch
from weldnn.kernels.winograd import forward


def kernels_of(explanation):
    return [kernel for _, kernel in explanation.kernels]


def strided_layer():
    return nn.Sequential(nn.Conv2d(256, 128, 4, 2, 1), nn.Tanh()), torch.randn(16, 256, 8, 8)


def test_heavy_filters_are_packed_by_the_work_items_that_use_them(monkeypatch):
    """The bits are those of a packing of its own, which other thread counts may choose."""
    results = []
    for least, fused in (0, 2), (10**6, 0):
        monkeypatch.setattr(forward, "_LEAST_PACKED_L2S", least)
        torch.compiler.reset()
        torch.manual_seed(0)
        module, x = strided_layer()
        kernels = kernels_of(check(module, x))
        assert sum(kernel.startswith("pack →") for kernel in kernels) == fused
        results.append(torch.autograd.grad(compiled(module)(x.requires_grad_()).sum(), x)[0])
    assert torch.equal(*results)


@pytest.mark.parametrize("bias", [False, True])
def test_a_dense_layer_on_a_few_rows_packs_those_and_not_its_weight(bias):
    explanation = check(nn.Sequential(nn.Linear(1000, 300, bias), nn.ReLU()), torch.randn(5, 1000))
    (program,) = explanation._programs.values()
    packed = [entry.nbytes for entry in program.plan.entries if entry.kernel == "pack"]
    assert 0 < sum(packed) < 300 * 1000 * 4


@pytest.mark.parametrize(
    "scale", [lambda x: x / 255, lambda x: x.float() * 0.01, lambda x: (x.mT - 127.5) / 64]
)
def test_frames_of_bytes_are_converted_in_the_plan(scale):
    module = Of(lambda x, conv: conv(scale(x)), nn.Conv2d(4, 8, 3))
    twin, frames = copy.deepcopy(module), torch.randint(256, (2, 4, 9, 9), dtype=torch.uint8)
    with weldnn.torch.explain() as explanation:
        y = compiled(module)(frames)
    assert not explanation.fallbacks
    assert_near(y, expected := twin(frames))
    frames.zero_()
    for result in y, expected:
        result.square().sum().backward()
    assert_near(module.layers[0].weight.grad, twin.layers[0].weight.grad)


def test_arithmetic_that_stays_in_bytes_is_left_to_pytorch():
    module = Of(lambda x, conv: conv((x * 3).float()), nn.Conv2d(4, 8, 3))
    frames = torch.randint(256, (2, 4, 9, 9), dtype=torch.uint8)
    assert_near(compiled(module)(frames), module(frames))
