"""A convolution's description, apart from any data or layout."""

import math
from typing import NamedTuple

from weldnn.core.activation import Activation
from weldnn.core.arrays import Shape, check_size
from weldnn.core.dtype import FLOAT32, DType
from weldnn.core.errors import ArgumentError
from weldnn.core.sizes.symbolic import known, of_class, pinned
from weldnn.core.window import Window, make_window, whole_number


class ConvProblem(NamedTuple):
    """A convolution. Its `str` reads like `conv x=1x64x56x56 weight=64x64x3x3 stride=2x2`."""

    batch: int
    in_channels: int
    out_channels: int
    window: Window
    groups: int = 1
    has_bias: bool = False
    has_add: bool = False
    activation: Activation | None = None
    dtypes: tuple[DType, DType] = (FLOAT32, FLOAT32)
    """The input's and the weight's. Integers lie within ±255, and inputs within a range of 255.

    For floats, bfloat16 permits products in that type, however the operands are stored.
    """
    fill: float = 0
    """The padding value. For floats, only depthwise layers take another than 0."""
    sum_bits: int = 32
    """The bits, including the sign, that any sum of integer products is known to fit."""
    density: float = 1.0
    """The share of the inputs that is expected not to be zero."""

    @property
    def is_integer(self) -> bool:
        return self.dtypes[0].kind in "iu"

    @property
    def group_inputs(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.out_channels // self.groups

    @property
    def input_shape(self) -> Shape:
        return (self.batch, self.in_channels, *self.window.size)

    @property
    def weight_shape(self) -> Shape:
        return (self.out_channels, self.group_inputs, *self.window.kernel)

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.out_channels, *self.window.output)

    @property
    def pixels(self) -> int:
        """Output pixels in the whole batch."""
        return self.batch * math.prod(self.window.output)

    @property
    def flops(self) -> int:
        return 2 * self.pixels * math.prod(self.weight_shape)

    def of_class(self) -> "ConvProblem":
        """The problem at its size class's representative, so that a class shares one schedule."""
        window = self.window
        before, after = (tuple(of_class(n) for n in side) for side in (window.before, window.after))
        # Crops and unpadded layers may have left too little of the representative for one window.
        axes = zip(window.size, window.reach, before, after, strict=True)
        sizes = tuple(of_class(n, least=max(reach - b - a, 1)) for n, reach, b, a in axes)
        window = window._replace(size=sizes, before=before, after=after)
        return pinned(self._replace(batch=of_class(self.batch, least=1), window=window))  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return self.named("conv")

    def named(self, kind: str) -> str:
        """The problem string with `kind` as its first word, as for a transpose or a gradient."""
        window, activation = self.window, self.activation
        pairs = [f"{b}:{a}" for b, a in zip(window.before, window.after, strict=True)]
        fields = {
            "x": self.input_shape,
            "weight": self.weight_shape,
            "stride": set(window.stride) - {1} and window.stride,
            "padding": window.is_padded and pairs,
            "dilation": set(window.dilation) - {1} and window.dilation,
            "groups": self.groups > 1 and [self.groups],
            "activation": activation
            and [":".join([activation.name, *map(repr, activation.parameters)])],
        }
        words = [f"{key}={'x'.join(map(str, value))}" for key, value in fields.items() if value]
        return " ".join([kind, *words, *["bias"] * self.has_bias, *["add"] * self.has_add])


def parse_conv(text: str) -> ConvProblem:
    """The inverse of `str`. One number stands for every axis, and a `#` starts a comment."""
    kind, *words = text.partition("#")[0].split() or [""]
    fields = {key: value for key, _, value in (word.partition("=") for word in words)}
    known = {"x", "weight", "stride", "padding", "dilation", "groups", "activation", "bias", "add"}
    if kind != "conv" or not {"x", "weight"} <= fields.keys() <= known:
        raise ArgumentError(
            f"a problem must be 'conv x=... weight=...', with keys in {sorted(known)}; got {text!r}"
        )
    name, *parameters = fields.get("activation", "").split(":")
    try:
        x, weight, stride, dilation = (
            tuple(map(int, fields.get(key, "1").split("x")))
            for key in ("x", "weight", "stride", "dilation")
        )
        sides = [[*map(int, axis.split(":"))] for axis in fields.get("padding", "0").split("x")]
        groups, values = int(fields.get("groups", "1")), [*map(float, parameters)]
    except ValueError as error:
        raise ArgumentError(f"the problem {text!r} has a bad number: {error}") from None
    if min(x + weight) < 0 or len(x) < 2:
        raise ArgumentError(f"x and weight must be shapes, got {x} and {weight}")
    padding = [pair * 2 if len(pair) == 1 else pair for pair in sides]
    window = make_window(
        x[2:],
        weight[2:],
        stride[0] if len(stride) == 1 else stride,
        padding * (len(x) - 2) if len(padding) == 1 else padding,
        dilation[0] if len(dilation) == 1 else dilation,
    )
    activation = Activation(name, *values) if name else None
    problem = describe_conv(x, weight, None, None, window, groups, activation)
    return problem._replace(has_bias="bias" in fields, has_add="add" in fields)


def describe_conv(
    x: Shape,
    weight: Shape,
    bias: Shape | None,
    add: Shape | None,
    window: Window,
    groups: int,
    activation: Activation | None,
) -> ConvProblem:
    """The problem for these channels-first shapes. Raises if they do not fit each other."""
    groups = whole_number("groups", groups, least=1)
    if len(x) < 2 or len(weight) != len(x) or (x[2:], weight[2:]) != (window.size, window.kernel):
        raise ArgumentError(
            f"weight must be (out, in / groups, *kernel) with the kernel {window.kernel} "
            f"and the rank of x {x}, got {weight}"
        )
    if 0 in weight[:2] or weight[0] % groups:
        raise ArgumentError(
            f"weight must have input channels, and a multiple of groups={groups} as its output "
            f"channels, got shape {weight}"
        )
    if x[1] != weight[1] * groups:
        raise ArgumentError(
            f"x must have {weight[1] * groups} channels for a weight of shape {weight} "
            f"and groups={groups}, got {x[1]}"
        )
    has_bias, has_add = bias is not None, add is not None
    problem = ConvProblem(x[0], x[1], weight[0], window, groups, has_bias, has_add, activation)
    check_size("x", x)
    check_result(problem.output_shape, bias, add)
    return problem


def check_result(result: Shape, bias: Shape | None, add: Shape | None) -> None:
    """Check the result's size, and that the bias and the addend fit its shape."""
    check_size("the result", result)
    if bias not in (None, result[1:2]):
        raise ArgumentError(f"bias must have shape {result[1:2]}, got {bias}")
    if add is not None and not broadcasts_to(add, result):
        raise ArgumentError(f"add must broadcast to the result's shape {result}, got {add}")


def broadcasts_to(shape: Shape, whole: Shape) -> bool:
    axes = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(
        known(size) == 1 or size in (full, 1) for size, full in axes
    )
