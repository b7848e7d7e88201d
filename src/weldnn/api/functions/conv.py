"""Convolution and transposed convolution as functions."""

from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from weldnn.api.calls import Call, Given, add_output, prepare_call, required
from weldnn.api.functions.conv_settings import make_settings
from weldnn.core.activation import Activation
from weldnn.core.arrays import Array
from weldnn.core.window import Padding, PerAxis


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    add: ArrayLike | None = None,
    activation: str | Activation | None = None,
    channel_axis: int = 1,
    algorithm: str = "auto",
    precision: str = "float32",
    out: Any = None,
) -> Array:
    """`activation(x ⋆ weight + bias + add)` over one, two or three spatial axes.

    `x` is (batch, channels, *spatial), or (batch, *spatial, channels) with `channel_axis=-1`.
    `weight` is (out, in / groups, *kernel) either way. `padding` is a number, a number or a
    (before, after) pair for each axis, "same" or "valid". `add` broadcasts to the result.
    `precision="bfloat16"` permits products of that type, where they are quicker.

    The weight is read anew in each call, and most kernels pack it. `Conv` does that once.
    """
    options = stride, padding, dilation, groups, activation, channel_axis, algorithm, precision
    return _run(_plan, {"x": x, "weight": weight, "bias": bias, "add": add}, options, out)


def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    add: ArrayLike | None = None,
    activation: str | Activation | None = None,
    channel_axis: int = 1,
    algorithm: str = "auto",
    precision: str = "float32",
    out: Any = None,
) -> Array:
    """The transpose of `conv`, with the same epilogue. `weight` is (in, out / groups, *kernel).

    `padding` crops the result, and `output_padding` extends its end. With "same", each axis grows
    by the factor `stride`.
    """
    options = stride, padding, dilation, groups, activation, channel_axis, algorithm, precision
    given = {"x": x, "weight": weight, "bias": bias, "add": add}
    return _run(_plan_transposed, given, (output_padding, *options), out)


def _run(plan: Callable[..., Call], given: Given, options: tuple[object, ...], out: Any) -> Array:
    if out is not None:
        add_output(given, "y", out, ("add",))
    program, addresses = prepare_call(plan, given, options)
    program.run(addresses, given["weight"])
    y: Array = given["y"]
    return y


def _plan(given: Given, *options: Any) -> Call:
    required(given, "x", "weight")
    return make_settings(given["weight"].shape, *options).plan(given, ["y"])


def _plan_transposed(given: Given, output_padding: PerAxis, *options: Any) -> Call:
    required(given, "x", "weight")
    settings = make_settings(given["weight"].shape, *options)
    return settings.transposed(output_padding).plan(given, ["y"])
