"""Small PyTorch modules under `torch.compile`, mostly in training."""

from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore

import weldnn.torch
from benchmarks.fingerprint.cases.case import Case
from benchmarks.fingerprint.targets import BFLOAT16
from benchmarks.harness.pytorch import BATCH
from benchmarks.networks import build, find


class _Residual(nn.Module):
    """Its images outgrow the cache, so it trains in sliced groups."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(32, 64, 1), nn.BatchNorm2d(64), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64))
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        x = self.first(x)
        x = functional.max_pool2d(functional.relu(self.second(x) + x), 2)
        return self.head(x.mean((2, 3)))


class _SideBranch(nn.Module):
    """Only the addend of its norm learns, so the ReLU's gradient is a step of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.side = nn.BatchNorm2d(16, affine=False), nn.Conv2d(16, 16, 1)

    def forward(self, x):
        return functional.relu(self.norm(x) + self.side(x))


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(64), nn.Linear(64, 64)

    def forward(self, x):
        heads = self.mix(self.norm(x)).unflatten(-1, (2, 32)).transpose(1, 2)
        y = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return functional.gelu(y).softmax(-1)


def _inverted_residual() -> nn.Module:
    wide = nn.Conv2d(32, 96, 1), nn.BatchNorm2d(96), nn.ReLU6()
    depthwise = nn.Conv2d(96, 96, 3, 2, 1, groups=96), nn.BatchNorm2d(96), nn.Hardswish()
    return nn.Sequential(*wide, *depthwise, nn.Conv2d(96, 16, 1), nn.Dropout())


def _decoder() -> nn.Module:
    layers = nn.ConvTranspose2d(16, 16, 2, 2), nn.GroupNorm(2, 16), nn.SiLU(), nn.AvgPool2d(2)
    return nn.Sequential(*layers, nn.Upsample(scale_factor=2, mode="bilinear"))


def _partly_frozen() -> nn.Module:
    frozen = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()).eval()
    return nn.Sequential(nn.Conv2d(16, 16, 1), frozen.requires_grad_(False))


def cases() -> Iterator[Case]:
    images, small, tokens = (16, 32, 56, 56), (2, 16, 12, 12), (2, 40, 64)
    yield Case("residual block, training", partial(_step, _Residual, images))
    yield Case("inverted residual, training", partial(_step, _inverted_residual, images))
    yield Case("attention, training", partial(_step, _Attention, tokens))
    yield Case("decoder, training", partial(_step, _decoder, small))
    yield Case("side branch, training", partial(_step, _SideBranch, small))
    yield Case("frozen weights, training", partial(_step, _partly_frozen, small))
    yield Case("PyTorch, inference", partial(_step, _partly_frozen, small, learns=False))
    with_autocast = partial(_step, autocast=True)
    yield Case("residual block, autocast", partial(with_autocast, _Residual, images), BFLOAT16)
    yield Case("attention, autocast", partial(with_autocast, _Attention, tokens), BFLOAT16)
    yield Case("SyncBatchNorm", partial(_synchronized, small), ["avx2"])


def network_case(name: str) -> Case:
    run = partial(_step, lambda: build(name).train(), (BATCH, 3, *find(name).size))
    return Case(f"{name}, training", run, ["avx512", "avx2"])


def _step(make: Callable[[], nn.Module], shape, *, autocast=False, learns=True) -> None:
    torch.manual_seed(0)
    torch.compiler.reset()  # or the last target's plans would serve
    module = torch.compile(make(), backend="weldnn")
    with torch.autocast("cpu", enabled=autocast), torch.set_grad_enabled(learns):
        y = module(torch.zeros(shape))
    if learns:
        y.backward(torch.zeros_like(y))


def _synchronized(shape) -> None:
    """Alone and inside a plan, in a group of two processes that PyTorch only pretends."""
    gathering = mock.patch.object(dist, "all_gather", lambda parts, *_: [p.fill_(2) for p in parts])
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        make = partial(weldnn.torch.SyncBatchNorm, shape[1])
        with gathering, np.errstate(all="ignore"):  # counts that no kernel wrote are zeros
            make()(torch.zeros(shape, requires_grad=True)).sum().backward()
            _step(lambda: nn.Sequential(nn.Conv2d(shape[1], shape[1], 1), make()), shape)
    finally:
        dist.destroy_process_group()
