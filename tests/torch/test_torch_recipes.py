"""The benchmark's recipes, at small sizes, get eager mode's gradients."""

import pytest
import torch
from eager import check
from eager import fresh_compiler as fresh_compiler
from eager import kernels_must_run as kernels_must_run
from torch import nn

import weldnn.torch
from benchmarks.harness.pytorch import PLAIN_EAGER
from benchmarks.harness.recipes import RECIPES, Trainer
from benchmarks.networks.modern import ChannelNorm
from benchmarks.recipes import checked_gradients

PLANS = {"audio": 1, "crnn": 2, "unet3d": 1, "diffusion": 1, "dcgan": 3, "dqn": 2}
"""Nothing but an LSTM cuts a network. One that is called in two ways has two plans."""


def gradients(engine, name):
    trainer = Trainer(engine, is_small=True)
    RECIPES[name](trainer)()
    return trainer.gradients


@pytest.mark.parametrize("name", PLANS)
def test_a_recipe_gets_eager_modes_gradients(name):
    with weldnn.torch.explain() as explanation:
        found = gradients("weldnn", name)
    checked_gradients(name, found, gradients(PLAIN_EAGER, name), 1e-3)
    assert str(explanation).count("On weldnn") == PLANS[name]
    assert "sizes: open" not in str(explanation)


BY_IMAGE = "→ statistics", "normalize →", "→ norm sums", "norm gradient →"


@pytest.mark.parametrize(
    ("norm", "fusions"),
    [
        (nn.GroupNorm(4, 32), BY_IMAGE),
        (nn.InstanceNorm2d(32, affine=True), BY_IMAGE),
        (ChannelNorm(32), ("layer norm → 1×1, tile", "→ norm sums → layer norm gradient")),
    ],
    ids=["group", "instance", "layer"],
)
def test_a_norm_runs_in_the_slices_of_its_convolutions(norm, fusions):
    for vector in norm.parameters():
        nn.init.uniform_(vector, 0.5, 1.5)
    layers = nn.Sequential(nn.Conv2d(32, 32, 1), norm, nn.SiLU(), nn.Conv2d(32, 32, 1))
    explanation = check(layers, torch.randn(2, 32, 150, 150))
    kernels = "\n".join(kernel for _, kernel in explanation.kernels)
    for fused in fusions:
        assert fused in kernels
