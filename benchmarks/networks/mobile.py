"""Networks of depthwise convolutions, which wait for memory more than for arithmetic."""

from collections.abc import Sequence

from torch import Tensor, nn

from benchmarks.networks.layers import Residual, classifier, conv_norm


class Gate(nn.Sequential):
    """Squeeze and excite: scales each channel by a function of all channels' means."""

    def __init__(self, channels: int, squeezed: int) -> None:
        squeeze, excite = nn.Conv2d(channels, squeezed, 1), nn.Conv2d(squeezed, channels, 1)
        super().__init__(nn.AdaptiveAvgPool2d(1), squeeze, nn.SiLU(), excite, nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x)


def _inverted_residuals(
    stages: Sequence[tuple[int, int, int, int, int]], activation: type[nn.Module], gated: bool
) -> nn.Module:
    """A stage is its expansion, output channels, blocks, first stride and filter size."""
    network, channels = nn.Sequential(conv_norm(3, 32, 3, 2, activation=activation)), 32
    for expansion, outputs, blocks, first_stride, kernel in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = channels * expansion
            layers = [conv_norm(channels, wide, activation=activation)] if expansion > 1 else []
            layers.append(conv_norm(wide, wide, kernel, stride, groups=wide, activation=activation))
            if gated:
                layers.append(Gate(wide, channels // 4))
            layers.append(conv_norm(wide, outputs, activation=nn.Identity))
            keeps_shape = stride == 1 and channels == outputs
            network.append(Residual(*layers) if keeps_shape else nn.Sequential(*layers))
            channels = outputs
    return network.extend([conv_norm(channels, 1280, activation=activation), classifier(1280)])


def mobilenetv2() -> nn.Module:
    stages = [
        (1, 16, 1, 1, 3),
        (6, 24, 2, 2, 3),
        (6, 32, 3, 2, 3),
        (6, 64, 4, 2, 3),
        (6, 96, 3, 1, 3),
        (6, 160, 3, 2, 3),
        (6, 320, 1, 1, 3),
    ]
    return _inverted_residuals(stages, nn.ReLU6, gated=False)


def efficientnet() -> nn.Module:
    """EfficientNet-B0: 5×5 depthwise filters, SiLU and gates."""
    stages = [
        (1, 16, 1, 1, 3),
        (6, 24, 2, 2, 3),
        (6, 40, 2, 2, 5),
        (6, 80, 3, 2, 3),
        (6, 112, 3, 1, 5),
        (6, 192, 4, 2, 5),
        (6, 320, 1, 1, 3),
    ]
    return _inverted_residuals(stages, nn.SiLU, gated=True)
