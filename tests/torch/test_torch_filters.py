"""Filters of one sign keep their exact zeros in PyTorch, wherever they come from."""

import pytest
import torch
from eager import Of, check, compiled
from eager import fresh_compiler as fresh_compiler
from eager import kernels_must_run as kernels_must_run
from torch import nn
from torch.nn import functional as F

import weldnn.torch
from weldnn.framework import filters

SHAPE = 64, 64, 3, 3


def mask_with_a_hole():
    mask = torch.ones(1, 64, 28, 28)
    mask[..., 7:21, 6:21] = 0
    return mask


def inside_the_hole(y):
    return y[..., 8:20, 7:20]


def run(call, x):
    with weldnn.torch.explain() as explanation:
        y = call(x)
    return y, [kernel for _, kernel in explanation.kernels if "Winograd" in kernel]


class Count(nn.Module):
    def __init__(self, filters_of):
        super().__init__()
        self.filters_of, self.attribute = filters_of, torch.ones(SHAPE)
        self.learned = nn.Parameter(torch.ones(SHAPE))
        self.fixed = nn.Buffer(torch.ones(SHAPE))
        self.wide = nn.Buffer(torch.ones(96, *SHAPE[1:]))
        self.one = nn.Buffer(torch.ones(3, 3))
        self.repeating = nn.Buffer(torch.ones(3, 3).expand(SHAPE))

    def forward(self, mask):
        return F.conv2d(mask, self.filters_of(self), padding=1)


FILTERS = {
    "a parameter": lambda m: m.learned,
    "the exponential of a parameter": lambda m: m.learned.exp(),
    "a buffer": lambda m: m.fixed,
    "a buffer with repeats": lambda m: m.repeating,
    "an attribute": lambda m: m.attribute,
    "sliced": lambda m: m.wide[:64],
    "expanded": lambda m: m.one.expand(SHAPE),
    "normalized": lambda m: m.fixed / m.fixed.sum((1, 2, 3), keepdim=True),
    "made on the way": lambda m: torch.ones(SHAPE) / 9,
}


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("source", FILTERS)
def test_a_count_and_its_gradient_are_zero_in_a_hole(source, gradients):
    module, mask = Count(FILTERS[source]), mask_with_a_hole().requires_grad_(gradients)
    with torch.set_grad_enabled(gradients):
        y = compiled(module)(mask)
        torch.testing.assert_close(y, module(mask), rtol=2e-5, atol=0)
    assert not inside_the_hole(y).any()
    if gradients:
        assert not inside_the_hole(*torch.autograd.grad(y, mask, mask.detach())).any()


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_the_algorithm_follows_the_weights_however_they_are_written(kind, gradients):
    module, mask = nn.Sequential(kind(64, 64, 3, padding=1, bias=False)), mask_with_a_hole()
    fast, weight = compiled(module), module[0].weight.detach().numpy()
    trained = weight.copy()
    with torch.set_grad_enabled(gradients):
        before, transforms = run(fast, mask)
        assert transforms
        weight[...] = 1
        assert not inside_the_hole(fast(mask)).any()
        weight[...] = trained
        assert torch.equal(fast(mask), before)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_modules_of_one_class_are_each_judged_and_only_once(freeze, monkeypatch):
    modules = [Count(FILTERS["a buffer"]) for _ in range(2)]
    modules[0].fixed.normal_()
    ordinary, counting = (compiled(module, options={"freeze": freeze}) for module in modules)
    for _ in range(2):
        assert run(ordinary, mask_with_a_hole())[1]
        assert not inside_the_hole(counting(mask_with_a_hole())).any()
        monkeypatch.setattr(filters, "judge", None)


@pytest.mark.parametrize("gradients", [False, True])
def test_a_partial_convolution(gradients):
    def partial_conv(x, conv, count):
        mask = mask_with_a_hole().to(x.dtype)
        seen = count(mask)
        return conv(x * mask) * (576 / (seen + 1e-8) * seen.clamp(0, 1))

    module = Of(partial_conv, nn.Conv2d(64, 64, 3, padding=1), Count(FILTERS["a buffer"]))
    explanation = check(module, torch.randn(1, 64, 28, 28), gradients=gradients)
    assert "no Winograd for filters of one sign" in str(explanation)
    assert any("Winograd" in kernel for _, kernel in explanation.kernels)
