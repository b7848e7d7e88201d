"""Today's blocks train in one plan: attention, layer norm, dropout and drop path."""

import pytest
import torch
import torch.nn.functional as F
from eager import (  # noqa: F401
    Of,
    assert_near,
    check,
    compiled,
    fresh_compiler,
    images,
    kernels_must_run,
)
from torch import nn

from benchmarks.networks import modern


def one_plan(explanation, *kernels):
    assert len(explanation._programs) == 1
    assert all(any(name in kernel for _, kernel in explanation.kernels) for name in kernels)
    return {operator.split(".")[1] for operator, _, _ in explanation.fallbacks}


def attention(x, qkv, mask, causal, scale):
    queries, keys, values = qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind(0)
    if mask is not None:
        mask = mask.to(x.dtype) if mask.is_floating_point() else mask
        keys, values = (side[:, :, : mask.shape[-1]] for side in (keys, values))
    return F.scaled_dot_product_attention(queries, keys, values, mask, 0.0, causal, scale=scale)


@pytest.mark.parametrize(
    ("length", "depth", "masking"),
    [(7, 5, "none"), (300, 24, "causal"), (90, 64, "bias"), (1, 8, "none"), (40, 16, "rows")],
)
def test_attention_and_its_gradient(target, length, depth, masking):
    mask = {"bias": torch.randn(2, 1, length, 33), "rows": torch.rand(length, 20) < 0.5}.get(
        masking
    )
    if masking == "rows":
        mask[3] = False
    module = Of(
        lambda x, qkv: attention(x, qkv, mask, masking == "causal", 0.3 if depth == 5 else None),
        nn.Linear(12, 6 * depth),
    )
    one_plan(check(module, torch.randn(2, length, 12)), "attention gradient")


def test_attention_keeps_nan_and_no_square_matrix():
    x = torch.randn(1, 2, 1500, 8, requires_grad=True)
    keys = x.detach().index_put(
        (torch.tensor(0), torch.tensor(1), torch.tensor(9)), torch.tensor(torch.nan)
    )
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda y: sizes.append(y.nbytes) or y, lambda y: y
    ):
        y = compiled(lambda x: F.scaled_dot_product_attention(x, keys, x))(x)
    assert y[0, 1].isnan().all()
    assert y[0, 0].isfinite().all()
    assert sum(sizes) < 1500**2


@pytest.mark.parametrize(
    ("length", "settings"), [(16, {}), (43, {"bias": False}), (200, {"elementwise_affine": False})]
)
def test_layer_norm_and_its_gradient(target, length, settings):
    norm = nn.LayerNorm(length, **settings)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    module = Of(lambda x, norm: norm(x).tanh() + x, norm)
    one_plan(check(module, torch.randn(3, 50, length) + 3), "layer norm gradient")


def test_layer_norm_is_stable_far_from_zero():
    constant_rows = torch.logspace(-1, 10, 99)[:, None].expand(-1, 777)
    x = torch.cat([torch.randn(1, 777) + 1e5, constant_rows])
    y = compiled(lambda x: F.layer_norm(x, [777]))(x)
    assert_near(y[0], F.layer_norm(x[0].double(), [777]), 1e-6)
    assert not y[1:].any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("inplace", [False, True])
def test_random_masks_are_eager_modes_and_do_not_cut_the_plan(layout, inplace):
    module = nn.Sequential(
        *(nn.Conv2d(3, 8, 1), nn.Dropout(0.3, inplace), nn.Conv2d(8, 8, 1)),
        *(nn.Dropout2d(0.5, inplace), nn.Conv2d(8, 8, 1), modern.DropPath(0.5)),
    )
    explanation = check(module, images().contiguous(memory_format=layout), dtype=torch.float32)
    assert one_plan(explanation) == {"empty_strided", "bernoulli"}


@pytest.mark.parametrize(
    ("make", "kernels"),
    [
        (lambda: modern.convnext([1, 2], [24, 40]), ["layer norm gradient", "gelu_slope"]),
        (lambda: modern.regnet_y([1, 2], [16, 24], 8), ["narrow groups weight gradient"]),
        (lambda: modern.VisionTransformer(2, 32, 2, 4), ["attention gradient"]),
    ],
)
def test_whole_networks_agree_with_float64(make, kernels):
    module = make()
    for name, parameter in module.named_parameters():
        if "gamma" in name:
            nn.init.normal_(parameter)
    operators = one_plan(check(module, torch.randn(4, 3, 32, 32)), *kernels)
    assert operators <= {"empty_strided", "bernoulli", "add"}
