"""The arguments that all convolution calls share, checked, and the problem that they pose."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from weldnn.api.calls import Call, Given
from weldnn.api.conv_program import conv_program
from weldnn.core.activation import Activation, as_activation
from weldnn.core.arrays import Shape, check_shape
from weldnn.core.conv import ConvProblem, describe_conv
from weldnn.core.dtype import DType
from weldnn.core.errors import ArgumentError
from weldnn.core.transposed import (
    make_transposed_window,
    spell_out_output_padding,
)
from weldnn.core.window import (
    MAX_GEOMETRY,
    Padding,
    PerAxis,
    make_window,
    per_axis,
    spell_out_padding,
    whole_number,
)
from weldnn.graph.ops.conv import Conv, Convolution, ConvTranspose
from weldnn.graph.options import precision_type
from weldnn.kernels.candidates import check_algorithm
from weldnn.runtime import empty

_MOST_SPATIAL_AXES = 3


class Settings(NamedTuple):
    stride: Shape
    padding: str | tuple[Shape, ...]
    dilation: Shape
    groups: int
    activation: Activation | None
    channels_last: bool
    algorithm: str
    precision: DType
    output_padding: Shape | None = None
    """Only a transposed convolution has it."""

    def transposed(self, output_padding: PerAxis) -> "Settings":
        extras = spell_out_output_padding(output_padding, len(self.stride))
        return self._replace(output_padding=extras)

    def check_parameters(self, weight: Shape, bias: Shape | None) -> None:
        """What can be checked before any input is known."""
        window = make_window((1,) * len(self.stride), weight[2:], padding="same")
        x = (0, weight[1] * self.groups, *window.size)
        describe_conv(x, weight, bias, None, window, self.groups, None)

    def op(self, arrays: Given) -> tuple[Convolution, ConvProblem]:
        """Checks that the arrays fit each other."""
        x, weight = arrays["x"].shape, arrays["weight"].shape
        bias, add = (getattr(arrays.get(name), "shape", None) for name in ("bias", "add"))
        if len(x) != len(weight):
            raise ArgumentError(f"x must have {len(weight)} axes, as weight has, got shape {x}")
        if add is not None and len(add) <= len(x):
            add = self._channels_first((1,) * (len(x) - len(add)) + add)
        x = self._channels_first(x)
        geometry = x[2:], weight[2:], self.stride, self.padding, self.dilation
        options = self.groups, self.activation, self.algorithm
        if self.output_padding is None:
            op: Convolution = Conv(make_window(*geometry), *options)
        else:
            op = ConvTranspose(make_transposed_window(*geometry, self.output_padding), *options)
        return replace(op, precision=self.precision), op.problem(x, weight, bias, add)

    def plan(self, given: Given, wanted: Sequence[str], *, keeps_weight: bool = False) -> Call:
        """For these arrays as they lie, and for C-contiguous results with the `wanted` names."""
        arrays = {name: array for name, array in given.items() if array is not None}
        op, problem = self.op(arrays)
        y = problem.input_shape if op.flows_backward else problem.output_shape
        y = (y[0], *y[2:], y[1]) if self.channels_last else y
        for name in arrays.keys() & {"y", "dy"}:
            check_shape("out" if name == "y" else name, arrays[name], y)
        weight, tensors = arrays["weight"].shape, {}
        shapes = {"dx": arrays["x"].shape, "dweight": weight, "dbias": weight[:1]}
        results = {name: empty(shapes.get(name, y)) for name in wanted if name not in arrays}
        for name, array in (arrays | results).items():
            shape, strides = array.shape, tuple(s // array.itemsize for s in array.strides)
            if name.removeprefix("d") not in {"weight", "bias"}:
                shape = self._channels_first((1,) * (len(y) - len(shape)) + shape)
                strides = self._channels_first((0,) * (len(y) - len(strides)) + strides)
            tensors[name] = shape, strides
        return Call(conv_program(op, tensors, keeps_weight=keeps_weight), results)

    def _channels_first(self, shape: Shape) -> Shape:
        return (shape[0], shape[-1], *shape[1:-1]) if self.channels_last else shape


def make_settings(
    weight: Shape,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    activation: object,
    channel_axis: int,
    algorithm: str,
    precision: str,
) -> Settings:
    rank = len(weight) - 2
    if not 1 <= rank <= _MOST_SPATIAL_AXES:
        raise ArgumentError(
            f"weight must be of two channel axes and 1 to 3 kernel axes, got shape {weight}"
        )
    axis = whole_number("channel_axis", channel_axis, least=-MAX_GEOMETRY)
    if axis not in {1, -1 - rank, -1, rank + 1}:
        raise ArgumentError(f"channel_axis must be 1 or -1, got {channel_axis}")
    check_algorithm(algorithm)
    return Settings(
        per_axis("stride", stride, rank),
        spell_out_padding(padding, rank),
        per_axis("dilation", dilation, rank),
        whole_number("groups", groups, least=1),
        as_activation(activation),
        axis in {-1, rank + 1},
        algorithm,
        precision_type(precision),
    )
