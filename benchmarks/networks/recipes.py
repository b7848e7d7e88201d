"""The networks of the training recipes, written as their users write them."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.networks.layers import conv_norm


class CRNN(nn.Module):
    """Shi et al., "An End-to-End Trainable Neural Network for Image-Based Sequence Recognition".

    It takes lines of text 32 pixels high, and gives scores of shape (column, batch, class).
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.cnn = nn.Sequential(
            *(conv_norm(1, width, 3), nn.MaxPool2d(2)),
            *(conv_norm(width, 2 * width, 3), nn.MaxPool2d(2)),
            *(conv_norm(2 * width, 4 * width, 3), conv_norm(4 * width, 4 * width, 3)),
            nn.MaxPool2d((2, 1)),
            *(conv_norm(4 * width, 8 * width, 3), conv_norm(8 * width, 8 * width, 3)),
            nn.MaxPool2d((2, 1)),
            *(nn.Conv2d(8 * width, 8 * width, (2, 1)), nn.ReLU()),
        )
        self.rnn = nn.LSTM(8 * width, 2 * width, bidirectional=True)
        self.head = nn.Linear(4 * width, classes)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.rnn(self.cnn(x).squeeze(2).permute(2, 0, 1))
        return self.head(states)


def waveform_classifier(width: int, classes: int) -> nn.Module:
    """M5 of Dai et al., "Very Deep Convolutional Neural Networks for Raw Waveforms" (2017)."""
    layers, before = nn.Sequential(), 1
    for channels, kernel, stride in (
        (width, 80, 4),
        (width, 3, 1),
        (2 * width, 3, 1),
        (4 * width, 3, 1),
    ):
        layers.extend([nn.Conv1d(before, channels, kernel, stride), nn.BatchNorm1d(channels)])
        layers.extend([nn.ReLU(), nn.MaxPool1d(4)])
        before = channels
    return layers.extend([nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(before, classes)])


def _double_conv3d(inputs: int, outputs: int) -> nn.Sequential:
    layers = nn.Sequential()
    for before in inputs, outputs:
        layers.append(nn.Conv3d(before, outputs, 3, padding=1))
        layers.extend([nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(0.01, inplace=True)])
    return layers


class UNet3d(nn.Module):
    """Çiçek et al., "3D U-Net" (2016), with nnU-Net's instance norm and leaky ReLU."""

    def __init__(self, widths: list[int], classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_double_conv3d, [1, *widths], widths))
        narrower = widths[-2::-1]
        self.grow = nn.ModuleList(nn.ConvTranspose3d(2 * n, n, 2, 2) for n in narrower)
        self.up = nn.ModuleList(_double_conv3d(2 * n, n) for n in narrower)
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.down[0](x), []
        for block in self.down[1:]:
            skips.append(x)
            x = block(functional.max_pool3d(x, 2))
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


class TimedBlock(nn.Module):
    """A residual block to which the embedding of the time step is added halfway."""

    def __init__(self, inputs: int, outputs: int, embedding: int) -> None:
        super().__init__()
        self.first = nn.Sequential(
            nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
        )
        self.time = nn.Linear(embedding, outputs)
        self.second = nn.Sequential(
            nn.GroupNorm(8, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1)
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        y = self.first(x) + self.time(functional.silu(time))[:, :, None, None]
        return self.second(y) + self.shortcut(x)


class ImageAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(8, width)
        self.qkv, self.out = nn.Conv2d(width, 3 * width, 1), nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        sides = self.qkv(self.norm(x)).flatten(2).transpose(1, 2).contiguous()[:, None].chunk(3, 3)
        y = functional.scaled_dot_product_attention(*sides)
        return x + self.out(y[:, 0].transpose(1, 2).reshape(x.shape))


class DiffusionUNet(nn.Module):
    """Ho et al., "Denoising Diffusion Probabilistic Models" (2020)."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.width, embedding = widths[0], 4 * widths[0]
        self.time = nn.Sequential(
            nn.Linear(self.width, embedding), nn.SiLU(), nn.Linear(embedding, embedding)
        )
        self.stem = nn.Conv2d(3, self.width, 3, padding=1)
        pairs = [*zip([self.width, *widths], widths, strict=False)]
        self.down = nn.ModuleList(TimedBlock(a, b, embedding) for a, b in pairs)
        self.shrink = nn.ModuleList(nn.Conv2d(n, n, 3, 2, 1) for n in widths[:-1])
        self.attention = ImageAttention(widths[-1])
        self.up = nn.ModuleList(TimedBlock(2 * b, a, embedding) for a, b in reversed(pairs))
        self.grow = nn.ModuleList(nn.Conv2d(n, n, 3, padding=1) for n in widths[-2::-1])
        self.head = nn.Sequential(
            nn.GroupNorm(8, self.width), nn.SiLU(), nn.Conv2d(self.width, 3, 3, padding=1)
        )

    def forward(self, x: Tensor, steps: Tensor) -> Tensor:
        half = self.width // 2
        angles = steps[:, None].float() * torch.exp(-math.log(10000) * torch.arange(half) / half)
        time = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        x, skips = self.stem(x), []
        for level, block in enumerate(self.down):
            x = block(self.shrink[level - 1](x) if level else x, time)
            skips.append(x)
        x = self.attention(x)
        for level, block in enumerate(self.up):
            x = self.grow[level - 1](functional.interpolate(x, scale_factor=2)) if level else x
            x = block(torch.cat([x, skips.pop()], 1), time)
        return self.head(x)


def dcgan_generator(latent: int, widths: list[int]) -> nn.Module:
    """Radford et al., "Unsupervised Representation Learning with Deep Convolutional GANs"."""
    layers, before = nn.Sequential(), latent
    for width in reversed(widths):
        stride, padding = (2, 1) if layers else (1, 0)
        layers.append(nn.ConvTranspose2d(before, width, 4, stride, padding, bias=False))
        layers.extend([nn.BatchNorm2d(width), nn.ReLU(inplace=True)])
        before = width
    return layers.extend([nn.ConvTranspose2d(before, 3, 4, 2, 1, bias=False), nn.Tanh()])


def dcgan_discriminator(widths: list[int]) -> nn.Module:
    layers = nn.Sequential()
    for before, width in zip([3, *widths], widths, strict=False):
        norm = [nn.BatchNorm2d(width)] if layers else []
        layers.extend([nn.Conv2d(before, width, 4, 2, 1, bias=False), *norm])
        layers.append(nn.LeakyReLU(0.2, inplace=True))
    return layers.extend([nn.Conv2d(widths[-1], 1, 4, bias=False), nn.Sigmoid(), nn.Flatten(0)])


class DQN(nn.Module):
    """Mnih et al., "Human-level control through deep reinforcement learning" (2015)."""

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, actions)),
        )

    def forward(self, frames: Tensor) -> Tensor:
        return self.layers(frames / 255.0)
