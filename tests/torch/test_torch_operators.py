"""Each operator that the PyTorch backend takes, forward and backward, against eager float64."""

import pytest
import torch
from eager import Of, check, unsettled
from eager import fresh_compiler as fresh_compiler
from eager import kernels_must_run as kernels_must_run
from torch import nn
from torch.nn import functional as F

ACTIVATIONS = [
    *(F.relu, F.relu6, F.elu, F.silu, F.gelu, F.hardswish, F.hardsigmoid, F.hardtanh),
    *(torch.sigmoid, torch.tanh, F.leaky_relu),
    lambda x: F.leaky_relu(x, -0.5),
    lambda x: F.elu(x, -2.0),
    lambda x: F.gelu(x, approximate="tanh"),
]
GATES = [F.glu, lambda x: F.glu(x, 1)]


def activations(x, conv, prelu):
    y = conv(x) * 4
    return [prelu(y), *(function(y) for function in ACTIVATIONS + GATES)]


def arithmetic(x, conv, other):
    a, b = conv(x), other(x)
    positive = a.abs() + 1
    return (
        torch.add(a, b, alpha=2) - (1 - b) / positive * -a,
        positive.sqrt() + positive.rsqrt() + positive.log() + b.exp() + 2 / positive,
        torch.maximum(a, b) * 3 + torch.minimum(a, b),
        a * b.mean((2, 3), keepdim=True) + b.sum(1, keepdim=True) + b.mean(),
        a.softmax(1) + b.log_softmax(-1),
    )


def movements(x, conv, dense):
    y = conv(x)
    shuffled = y.view(2, 2, 4, 9, 10).transpose(1, 2).contiguous().view(2, -1, 9, 10)
    joined = torch.cat([F.pad(shuffled[:, 2:, 1:-1], (0, 0, 2, 0), value=1.5), y, x], 1)
    rows = joined.permute(0, 2, 3, 1)[:, -1].unsqueeze(1).expand(-1, 2, -1, -1)
    return dense(rows).relu(), joined * 2, y[0, :, :1].squeeze(1) + 1


def pools(x, conv):
    y = conv(x)
    return (
        F.max_pool2d(y, 3, 2, 1),
        F.max_pool2d(y, (2, 3), dilation=(2, 1), ceil_mode=True),
        F.avg_pool2d(y, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(y, 3, 1, 1, count_include_pad=False),
        F.avg_pool2d(y, 1280, ceil_mode=True),
        F.max_pool2d(y, 20, ceil_mode=True),
        F.adaptive_avg_pool2d(y, (3, 5)),
        F.adaptive_avg_pool2d(y, 1),
        F.interpolate(y, scale_factor=2),
    )


def residual(x, first, norm, second, last_norm):
    y = norm(first(x)).relu_()
    z = last_norm(second(y))
    z += y
    return F.relu6(z)


def conv(outputs=8):
    return nn.Conv2d(3, outputs, 3, padding=1)


def block(**settings):
    norms = [nn.BatchNorm2d(17, **settings) for _ in range(2)]
    return Of(residual, conv(17), norms[0], nn.Conv2d(17, 17, 3, padding=1, bias=False), norms[1])


NETWORKS = {
    "activations": lambda: Of(activations, conv(), nn.PReLU(8)),
    "arithmetic": lambda: Of(arithmetic, conv(), conv()),
    "movements": lambda: Of(movements, conv(), nn.Linear(17, 5)),
    "pools": lambda: Of(pools, conv()),
    "convolutions": lambda: nn.Sequential(
        nn.ZeroPad2d((1, 0, 2, 1)),
        nn.Conv2d(3, 8, (3, 2), stride=(2, 1), dilation=(1, 2)),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.ConvTranspose2d(8, 6, 3, stride=2, output_padding=1, groups=2),
        nn.Flatten(2),
        nn.Conv1d(6, 4, 5, stride=3),
    ),
    "other norms": lambda: nn.Sequential(
        *(conv(), nn.GroupNorm(2, 8), nn.SiLU(), nn.LayerNorm((9, 10)), nn.Tanh()),
        *(nn.GroupNorm(8, 8, affine=False), nn.Conv2d(8, 4, 1), nn.LayerNorm(10, bias=False)),
    ),
    "splits": lambda: Of(
        lambda x, conv: torch.cat([*conv(x).chunk(3, 1)[::-1], x.split([1, 2], 1)[1]], 1), conv()
    ),
    "a norm used twice": lambda: Of(lambda x, norm: norm(norm(x).tanh()), nn.BatchNorm2d(3)),
    "batch norms": block,
    "frozen batch norms": lambda: block().eval(),
    "bare batch norms": lambda: block(affine=False, track_running_stats=False),
    "frozen norms that cannot fold": lambda: nn.Sequential(
        *(nn.BatchNorm2d(3, affine=False), nn.ReLU(), conv(), nn.SiLU(), nn.BatchNorm2d(8)),
        *(nn.Flatten(), nn.Linear(720, 6), nn.BatchNorm1d(6)),
    ).eval(),
}


@pytest.mark.parametrize("gradients", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", NETWORKS)
def test_operators_run_on_weldnn(name, gradients):
    explanation = check(unsettled(NETWORKS[name]()), torch.randn(2, 3, 9, 10), gradients=gradients)
    assert explanation.kernels
    assert {fallback.reason for fallback in explanation.fallbacks} <= {"its dtype is int64"}


@pytest.mark.parametrize("gradients", [False, True], ids=["inference", "training"])
def test_resizing(gradients):
    def resize(x, conv):
        y = conv(x)
        return (
            F.interpolate(y, (13, 7)),
            F.interpolate(y, scale_factor=1.7, mode="nearest-exact"),
            F.interpolate(y, scale_factor=1.7, mode="bilinear"),
            F.interpolate(y, scale_factor=1.7, mode="bilinear", recompute_scale_factor=True),
            F.interpolate(y, scale_factor=(0.5, 0.15), mode="bilinear"),
            F.pad(y, (1, 2, 3, 0), mode="reflect"),
            F.pad(y, (1, 2, 3, 0), mode="replicate"),
            F.pixel_unshuffle(F.pixel_shuffle(y, 2).tanh(), 2).tanh(),
            F.interpolate(y, 16, mode="bicubic", align_corners=True),
        )

    explanation = check(Of(resize, conv()), torch.randn(2, 3, 9, 10), gradients=gradients)
    assert not explanation.fallbacks


def test_factors_that_round_to_whole_numbers():
    module = Of(lambda x, conv: F.interpolate(conv(x), scale_factor=(1.05, 2.05)), conv())
    check(module, torch.randn(2, 3, 9, 10), gradients=False)


@pytest.mark.parametrize("gradients", [False, True], ids=["inference", "training"])
def test_kinks_are_pytorchs(gradients):
    def kinks(x, identity):
        y = identity(x)
        return [y.abs(), y.clamp(0, 1), torch.maximum(y, -y), *(f(y) for f in ACTIVATIONS)]

    identity = nn.Conv2d(1, 1, 1, bias=False)
    nn.init.ones_(identity.weight)
    check(Of(kinks, identity), torch.tensor([[[[-6.0, -3, -1, 0, 1, 3, 6]]]]), gradients=gradients)
