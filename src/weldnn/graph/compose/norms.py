"""Batch, layer, group and other norms. An absent scale is 1, and an absent shift 0."""

import math
from collections.abc import Sequence

import numpy as np

from weldnn.core.conv import broadcasts_to
from weldnn.core.dtype import FLOAT32
from weldnn.core.errors import ArgumentError
from weldnn.core.expression import (
    Operand,
    applied,
    call,
    divide,
    multiply,
    multiply_add,
    substitute,
    subtract,
)
from weldnn.core.sizes.symbolic import is_open, same_shape
from weldnn.core.window import whole_number
from weldnn.graph.compose.basics import SQUARE, Basics, axes_from
from weldnn.graph.ir import Op, Value, constant_value
from weldnn.graph.ops.elementwise import BatchNorm
from weldnn.graph.ops.movement import Transpose
from weldnn.graph.ops.norm.forward import Normalize, Statistics
from weldnn.kernels.norm.pixels import MOST_CHANNELS

Affine = Value | None
"""A scale or a shift."""
_SHORTEST_ROW = 16  # shorter ones would leave lanes idle
_FEWEST_CHANNELS = 4  # likewise
_A, _B, _C, _D = map(Operand, range(4))
_DISTANCE = call("subtract", 2)
_SQUARED_DISTANCE = substitute(SQUARE, [_DISTANCE])
_UNBIASING = divide(multiply(_A, _B), subtract(_B, 1.0))
_WEIGHTED_SUM = multiply_add(_A, _B, multiply(_C, _D))


class Norms(Basics):
    def frozen_norm(
        self, x: Value, scale: Affine, shift: Affine, mean: Value, variance: Value, epsilon: float
    ) -> Value:
        """Batch norm with given statistics."""
        scale = scale or constant_value(np.ones(mean.shape, FLOAT32))
        shift = shift or constant_value(np.zeros(mean.shape, FLOAT32))
        return self.add(BatchNorm(epsilon), x, scale, shift, mean, variance)

    def training_norm(
        self, x: Value, scale: Affine, shift: Affine, epsilon: float, exchange: Op | None = None
    ) -> list[Value]:
        """Batch norm with the batch's statistics. Returns y, the mean and the biased variance.

        An `exchange` turns them into those of several processes. Its further outputs follow.
        """
        image = self.before_reshape(x)
        as_one_image = (1, math.prod(image.shape[:2]), *image.shape[2:])
        is_instance_norm = image is not x and same_shape(x.shape, as_one_image)  # as in PyTorch
        if is_instance_norm and _suits_sweeps(image) and not exchange:
            y, *statistics = self._norm_by_image(image, 1, scale, shift, epsilon)
            return [self.reshape(y, x.shape), *statistics]
        statistics = self.outputs_of(Statistics(), x)
        statistics = self.outputs_of(exchange, *statistics) if exchange else statistics
        return [self.add(Normalize(epsilon), x, scale, shift, *statistics[:2]), *statistics]

    def moving_average(
        self, old: Value, new: Value, old_share: float, new_share: Value | float
    ) -> Value:
        """The next value of a running statistic."""
        return self.formula(_WEIGHTED_SUM, new, new_share, old, old_share)

    def unbiasing(self, factor: float, count: int) -> Value | float:
        """`factor * count / (count - 1)`, which is a tensor if the count is open."""
        if not is_open(count):
            return factor * count / (count - 1)
        return self.formula(_UNBIASING, factor, count)

    def moments(self, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
        """The mean and the biased variance, which is taken around the mean."""
        mean = self.reduce("mean", axes, x)
        return mean, self.reduce("mean", axes, x, mean, of=_SQUARED_DISTANCE)

    def inverse_deviation(self, variance: Value, epsilon: float) -> Value:
        return self.formula(BatchNorm(epsilon).gain, 1, variance)

    def standardize(self, x: Value, axes: Sequence[int], epsilon: float) -> Value:
        """`x` with mean 0 and variance 1 over these axes."""
        mean, variance = self.moments(x, axes)
        gain = self.formula(substitute(BatchNorm(epsilon).gain, [1.0, _A]), variance)
        return self.formula(multiply(_DISTANCE, _C), x, mean, gain)

    def layer_norm(
        self, x: Value, first_axis: int, scale: Affine, shift: Affine, epsilon: float
    ) -> Value:
        """Normalize over the axes from `first_axis` on. `scale` and `shift` broadcast to `x`."""
        axes = axes_from(first_axis, x)
        row, length = x.shape[axes[0] :], math.prod(x.shape[axes[0] :])
        fits = not is_open(length) and _SHORTEST_ROW <= length <= MOST_CHANNELS
        fits = fits and x.dtype == FLOAT32 and 0 not in x.shape
        if fits and all(value.shape == row for value in (scale, shift) if value):
            vectors = (value and self.flatten(value, 0) for value in (scale, shift))
            rows = self.flatten(x, axes[0]) if axes[0] else self.reshape(x, (1, length))
            return self.reshape(self._norm_by_pixel(rows, *vectors, epsilon=epsilon), x.shape)
        if axes[0] == 1 and _suits_sweeps(x):
            y = self._norm_by_image(x, x.shape[1], None, None, epsilon)[0]
        else:
            y = self.standardize(x, axes, epsilon)
        return self._affine(y, scale, shift)

    def _affine(self, x: Value, scale: Affine, shift: Affine) -> Value:
        y = x
        for name, function, value in (("scale", "multiply", scale), ("shift", "add", shift)):
            if value and not broadcasts_to(value.shape, x.shape):
                raise ArgumentError(f"{name} must broadcast to shape {x.shape}, got {value.shape}")
            y = self.apply(function, y, value) if value else y
        return y

    def rms_norm(self, x: Value, first_axis: int, scale: Value, epsilon: float) -> Value:
        """Divides by the root mean square over the axes from `first_axis` on."""
        axes = axes_from(first_axis, x)
        gain = self.inverse_deviation(self.reduce("mean", axes, x, of=SQUARE), epsilon)
        return self.apply("multiply", self.apply("multiply", x, gain), scale)

    def group_norm(
        self, x: Value, groups: int, scale: Affine, shift: Affine, epsilon: float
    ) -> Value:
        """Group norm, or instance norm if each channel is a group. Scale and shift are vectors."""
        if len(x.shape) < 2 or x.shape[1] % whole_number("groups", groups, least=1):
            raise ArgumentError(f"x must have a multiple of {groups} channels, got shape {x.shape}")
        for name, vector in (("scale", scale), ("shift", shift)):
            if vector and vector.shape != x.shape[1:2]:
                raise ArgumentError(f"{name} must have shape {x.shape[1:2]}, got {vector.shape}")
        image = self._image_before_grouping(x)
        batch, channels, *size = image.shape
        if _suits_sweeps(image):
            scale, shift = (
                vector and self.tile(self.repeat(vector, 0, channels // x.shape[1]), [batch])
                for vector in (scale, shift)
            )
            y = self._norm_by_image(image, channels // groups, scale, shift, epsilon)[0]
            return self.reshape(y, x.shape)
        grouped = self.reshape(image, (batch, groups, channels // groups, *size))
        y = self.reshape(self.standardize(grouped, axes_from(2, grouped), epsilon), x.shape)
        columns = (v and self.unsqueeze(v, range(1, len(x.shape) - 1)) for v in (scale, shift))
        return self._affine(y, *columns)

    def local_response_norm(
        self, x: Value, size: int, alpha: float, beta: float, bias: float
    ) -> Value:
        """`x / (bias + alpha * mean of the squares of size channels) ** beta`, as in ONNX."""
        if len(x.shape) < 2:
            raise ArgumentError(f"x must have a batch and a channel axis, got shape {x.shape}")
        channels, rest = x.shape[1], (0,) * (len(x.shape) - 2)
        sides = (whole_number("size", size, least=1) - 1) // 2, size // 2
        before, after = (min(side, channels) for side in sides)
        padded = self.pad(x, (0, before, *rest), (0, after, *rest))
        parts = (self.narrow(padded, 1, i, i + channels) for i in range(before + after + 1))
        first = next(parts)
        total = self.apply("multiply", first, first)
        for part in parts:
            total = self.apply("multiply_add", part, part, total)
        base = multiply_add(_B, alpha / size, float(bias))
        return self.formula(multiply(_A, applied("power", base, -float(beta))), x, total)

    def _image_before_grouping(self, x: Value) -> Value:
        """Undo a reshape: exporters spell group norm as instance norm of a reshaped image."""
        image = self.before_reshape(x)
        if 0 in x.shape or len(image.shape) < 3 or image.shape[0] != x.shape[0]:
            return x
        return x if image.shape[1] % x.shape[1] else image

    def _norm_by_pixel(self, x: Value, *vectors: Affine, epsilon: float) -> Value:
        """Over the last axis, which the sweeps take for an image's channels."""
        last = len(x.shape) - 1
        to_image = Transpose((0, last, *range(1, last)))
        normalize = Normalize(epsilon, by_pixel=True)
        y = self.add(normalize, self.add(to_image, x), *vectors, None, None)
        return self.add(to_image.inverse, y)

    def _norm_by_image(
        self, x: Value, group_size: int, scale: Affine, shift: Affine, epsilon: float
    ) -> list[Value]:
        """y, the mean and the variance. Vectors have an entry for each channel of each image."""
        statistics = self.outputs_of(Statistics(group_size=group_size), x)
        normalize = Normalize(epsilon, group_size=group_size)
        return [self.add(normalize, x, scale, shift, *statistics), *statistics]


def _suits_sweeps(x: Value) -> bool:
    """Whether the sweeps can take statistics of each image in `x`, with vectors along channels."""
    is_image = len(x.shape) > 2 and 0 not in x.shape and x.dtype == FLOAT32
    return is_image and not is_open(x.shape[1]) and x.shape[1] >= _FEWEST_CHANNELS
