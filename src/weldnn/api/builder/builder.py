"""Builds a network layer by layer, to compile it into a model."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from weldnn.api.builder.arguments import listed, per_axis, real_number
from weldnn.api.builder.recording import BuilderCore, GraphTensor, Operand, layer, restore_source
from weldnn.core.activation import Activation, as_activation
from weldnn.core.errors import ArgumentError, ArgumentTypeError, check_choice
from weldnn.core.public import public
from weldnn.core.window import Padding, PerAxis, spell_out_padding, whole_number
from weldnn.graph.compose import Composer, image_size, inferred_shape
from weldnn.graph.ops.elementwise import BatchNorm

__all__ = ["GraphBuilder", "restore_source"]  # a stored model replays the layers of this module


@public
class GraphBuilder(BuilderCore):
    """Each layer checks its arguments at once, and returns a tensor for later layers to read.

    Images are (batch, channels, *spatial). Any operand may be an array, which is copied.
    `name` is what `explain` calls the layer.
    """

    @layer("x", "weight", "bias")
    def conv(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        name: str = "",
    ) -> GraphTensor:
        """As `weldnn.conv`. What follows it is fused when the graph is compiled."""
        return self._add(name, Composer.conv, x, weight, bias, stride, padding, dilation, groups)

    @layer("x", "weight", "bias")
    def conv_transpose(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        name: str = "",
    ) -> GraphTensor:
        """Transposed convolution. `weight` is (in, out / groups, *kernel)."""
        geometry = stride, padding, dilation, output_padding
        return self._add(name, Composer.conv_transpose, x, weight, bias, *geometry, groups)

    @layer("x", "weight", "bias")
    def dense(
        self, x: Operand, weight: Operand, bias: Operand | None = None, *, name: str = ""
    ) -> GraphTensor:
        """`x @ weight.T + bias`."""
        return self._add(name, Composer.dense, x, weight, bias)

    @layer("x", "scale", "shift", "mean", "variance")
    def batch_norm(
        self,
        x: Operand,
        scale: Operand,
        shift: Operand,
        mean: Operand,
        variance: Operand,
        *,
        epsilon: float = 1e-5,
        name: str = "",
    ) -> GraphTensor:
        """Normalizes with given statistics, as in inference."""
        epsilon = real_number("epsilon", epsilon)
        return self._add(name, Composer.add, BatchNorm(epsilon), x, scale, shift, mean, variance)

    @layer("x", "scale", "shift")
    def group_norm(
        self,
        x: Operand,
        groups: int,
        scale: Operand | None = None,
        shift: Operand | None = None,
        *,
        epsilon: float = 1e-5,
        name: str = "",
    ) -> GraphTensor:
        """Normalizes groups of channels. With a group for each channel, it is instance norm."""
        epsilon = real_number("epsilon", epsilon)
        return self._add(name, Composer.group_norm, x, groups, scale, shift, epsilon)

    @layer("x", "scale", "shift")
    def layer_norm(
        self,
        x: Operand,
        scale: Operand | None = None,
        shift: Operand | None = None,
        *,
        axis: int = -1,
        epsilon: float = 1e-5,
        name: str = "",
    ) -> GraphTensor:
        """Normalizes over `axis` and all after it."""
        first, epsilon = self._axis(x, axis), real_number("epsilon", epsilon)
        return self._add(name, Composer.layer_norm, x, first, scale, shift, epsilon)

    @layer("x")
    def activation(
        self, x: Operand, activation: str | Activation, *, name: str = ""
    ) -> GraphTensor:
        if (function := as_activation(activation)) is None:
            raise ArgumentTypeError("activation must be a name or an Activation, got None")
        return self._add(name, Composer.apply, function, x)

    @layer("x")
    def softmax(
        self, x: Operand, axis: int = -1, *, log: bool = False, name: str = ""
    ) -> GraphTensor:
        return self._add(name, Composer.softmax, x, self._axis(x, axis), log)

    @layer("x")
    def max_pool(
        self,
        x: Operand,
        kernel: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        name: str = "",
    ) -> GraphTensor:
        """The maximum of each window. The stride is the kernel's size unless given."""
        geometry = kernel, stride, padding, dilation
        return self._add(name, Composer.pool, x, *geometry, average=False, ceil_mode=ceil_mode)

    @layer("x")
    def average_pool(
        self,
        x: Operand,
        kernel: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_padding: bool = False,
        name: str = "",
    ) -> GraphTensor:
        """The mean of each window. With `count_padding`, the padding's zeros count towards it."""
        options = {"average": True, "ceil_mode": ceil_mode, "count_padding": count_padding}
        return self._add(name, Composer.pool, x, kernel, stride, padding, **options)

    @layer("x")
    def global_average_pool(
        self, x: Operand, *, keepdims: bool = False, name: str = ""
    ) -> GraphTensor:
        """The mean of each channel: (batch, channels), unless `keepdims`."""
        axes = range(2, 2 + len(image_size(self._value(x))))
        return self._add(name, Composer.reduce, "mean", axes, x, keepdims=keepdims)

    @layer("x")
    def reduce(
        self,
        x: Operand,
        function: str,
        axes: int | Sequence[int],
        *,
        keepdims: bool = False,
        name: str = "",
    ) -> GraphTensor:
        """Reduces over `axes`. `function` is "sum", "mean", "prod", "max" or "min"."""
        chosen = [self._axis(x, axis, "axes") for axis in listed(axes)]
        return self._add(name, Composer.reduce, function, chosen, x, keepdims=keepdims)

    @layer("x")
    def resize(
        self,
        x: Operand,
        size: PerAxis | None = None,
        *,
        scale: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
        name: str = "",
    ) -> GraphTensor:
        """As PyTorch's `interpolate`. `mode` is "nearest", "linear" or "cubic"."""
        old, factors = image_size(self._value(x)), []
        if (size is None) == (scale is None):
            raise ArgumentError(f"resize takes either size or scale, got {size!r} and {scale!r}")
        if align_corners and mode == "nearest":
            raise ArgumentError("align_corners needs mode 'linear' or 'cubic', got 'nearest'")
        if size is None:
            factors = [real_number("scale", entry) for entry in per_axis("scale", scale, len(old))]
            size = [math.floor(n * factor) for n, factor in zip(old, factors, strict=True)]
        new = [whole_number("size", entry, least=1) for entry in per_axis("size", size, len(old))]
        blended = "align_corners" if align_corners else "half_pixel"
        coordinates = "pytorch_nearest" if mode == "nearest" else blended
        return self._add(name, Composer.resize, x, new, mode, coordinates, factors)

    @layer("x")
    def pad(
        self,
        x: Operand,
        padding: Padding,
        *,
        mode: str = "constant",
        fill: float = 0.0,
        name: str = "",
    ) -> GraphTensor:
        """Pads the spatial axes. `mode` is "constant", "reflect", "edge", "wrap" or "symmetric"."""
        if not isinstance(fill, Real):
            raise ArgumentTypeError(f"fill must be a number, got {fill!r}")
        check_choice("mode", mode, ("constant", "reflect", "edge", "wrap", "symmetric"))
        if isinstance(padding, str):
            raise ArgumentTypeError(f"padding must be numbers, got {padding!r}")
        pairs: Any = spell_out_padding(padding, len(image_size(self._value(x))))
        before, after = zip((0, 0), (0, 0), *pairs, strict=True)
        return self._add(name, Composer.pad, x, before, after, mode, float(fill))

    @layer("parts")
    def concat(self, parts: Sequence[Operand], axis: int = 1, *, name: str = "") -> GraphTensor:
        return self._add(name, Composer.concat, self._axis(parts[0], axis), *parts)

    @layer("x")
    def reshape(self, x: Operand, shape: Sequence[int], *, name: str = "") -> GraphTensor:
        """The same elements in another shape. One size may be -1, to have it inferred."""
        sizes = tuple(whole_number("shape", size, least=-1) for size in listed(shape))
        return self._add(name, Composer.reshape, x, inferred_shape(self._value(x), sizes))

    @layer("x")
    def flatten(self, x: Operand, *, name: str = "") -> GraphTensor:
        """Merges all axes but the first."""
        return self._add(name, Composer.flatten, x)

    @layer("x")
    def transpose(self, x: Operand, axes: Sequence[int], *, name: str = "") -> GraphTensor:
        order = [self._axis(x, axis, "axes") for axis in listed(axes)]
        return self._add(name, Composer.transpose, x, order)

    @layer("x")
    def pixel_shuffle(self, x: Operand, factor: int, *, name: str = "") -> GraphTensor:
        """Spreads each run of `factor ** 2` channels over a square of pixels."""
        factor = whole_number("factor", factor, least=1)
        return self._add(name, Composer.depth_to_space, x, factor, "CRD")

    @layer("x")
    def pixel_unshuffle(self, x: Operand, factor: int, *, name: str = "") -> GraphTensor:
        factor = whole_number("factor", factor, least=1)
        return self._add(name, Composer.space_to_depth, x, factor, "CRD")
