"""Conv2D, alone and fused with a Pad before it and a BiasAdd, an Add and an activation after."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from weldnn.api.conv_program import conv_program
from weldnn.api.operands import Operands
from weldnn.api.tensor import placement_of
from weldnn.core.activation import Activation
from weldnn.core.arrays import Array, Shape, as_float32, check_size
from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.layout import Layout
from weldnn.graph.ops.conv import Conv
from weldnn.tf.arguments import as_choice, as_image
from weldnn.tf.filters import kept_filter
from weldnn.tf.geometry import Geometry, output_size

_ACTIVATIONS = {"Relu": "relu", "Relu6": "relu6", "Elu": "elu", "LeakyRelu": "leaky_relu"}
_Steps = int | Sequence[int]
_Padding = str | Sequence[Sequence[int]]


def conv2d(
    input: object,
    filter: object,
    strides: _Steps,
    padding: _Padding,
    *,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
    dilations: _Steps = 1,
    is_filter_const: bool = False,
) -> Array:
    """`filter` is (height, width, in / groups, out), and `padding` SAME, VALID or EXPLICIT.

    `is_filter_const` promises that this filter object never changes, so it is packed only once.
    """
    geometry = Geometry(data_format, strides, dilations, padding, explicit_paddings)
    return _convolve(input, filter, geometry, _Epilogue(), is_filter_const)


def fused_conv2d(
    input: object,
    filter: object,
    args: Sequence[object],
    strides: _Steps,
    padding: _Padding,
    fused_ops: Sequence[str],
    *,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
    dilations: _Steps = 1,
    leakyrelu_alpha: float = 0.2,
    is_filter_const: bool = False,
) -> Array:
    """`fused_ops` is BiasAdd, then perhaps Add, then perhaps Relu, Relu6, Elu or LeakyRelu.

    `args` holds the bias, and then the addend if there is an Add.
    """
    geometry = Geometry(data_format, strides, dilations, padding, explicit_paddings)
    epilogue = _epilogue(fused_ops, args, leakyrelu_alpha)
    return _convolve(input, filter, geometry, epilogue, is_filter_const)


def pad_with_conv2d(
    input: object,
    filter: object,
    paddings: object,
    strides: _Steps,
    padding: str = "VALID",
    *,
    data_format: str = "NHWC",
    dilations: _Steps = 1,
    is_filter_const: bool = False,
) -> Array:
    """`conv2d` of the input padded with zeros. `paddings` has a (before, after) for each axis."""
    geometry = Geometry(data_format, strides, dilations, padding).after_pad(paddings)
    return _convolve(input, filter, geometry, _Epilogue(), is_filter_const)


def pad_with_fused_conv2d(
    input: object,
    filter: object,
    args: Sequence[object],
    paddings: object,
    strides: _Steps,
    fused_ops: Sequence[str],
    padding: str = "VALID",
    *,
    data_format: str = "NHWC",
    dilations: _Steps = 1,
    leakyrelu_alpha: float = 0.2,
    is_filter_const: bool = False,
) -> Array:
    """`fused_conv2d` of the input padded with zeros."""
    geometry = Geometry(data_format, strides, dilations, padding).after_pad(paddings)
    epilogue = _epilogue(fused_ops, args, leakyrelu_alpha)
    return _convolve(input, filter, geometry, epilogue, is_filter_const)


class _Epilogue(NamedTuple):
    args: Sequence[object] = ()
    """The bias and the addend, as far as they go."""
    activation: Activation | None = None


def _epilogue(fused_ops: Any, args: Any, alpha: float) -> _Epilogue:
    for name, value in ("fused_ops", fused_ops), ("args", args):
        if not isinstance(value, Sequence) or isinstance(value, str | bytes):
            raise ArgumentTypeError(f"{name} must be a list, got {type(value).__name__}")
    names = [as_choice("fused_ops", op, ("BiasAdd", "Add", *_ACTIVATIONS)) for op in fused_ops]
    last = names[-1] if names and names[-1] in _ACTIVATIONS else None
    additions = names[:-1] if last else names
    if additions not in (["BiasAdd"], ["BiasAdd", "Add"]):
        raise ArgumentError(
            f"fused_ops must be BiasAdd, then perhaps Add, then perhaps an activation; got {names}"
        )
    if len(args) != len(additions):
        raise ArgumentError(f"args must hold {len(additions)} tensors for {names}, got {len(args)}")
    parameters = [alpha] if last == "LeakyRelu" else []
    return _Epilogue(args, Activation(_ACTIVATIONS[last], *parameters) if last else None)


def _convolve(
    input: object, filter: object, geometry: Geometry, epilogue: _Epilogue, is_filter_const: bool
) -> Array:
    axis = geometry.data_format.index("C")
    operands = Operands(axis)
    x = operands.read("x", as_image("input", input, geometry.data_format)).shape
    weight = as_image("filter", filter, "HWIO").transpose(3, 2, 0, 1)
    groups = _groups(x[1], weight.shape)
    window = geometry.window(x[2:], weight.shape[2:])
    shape = (x[0], len(weight), *output_size(window))
    check_size("the result", shape)
    if epilogue.args:
        operands.read_plain("bias", as_float32("bias", epilogue.args[0]), shape[1:2])
    if len(epilogue.args) > 1:
        operands.read("add", epilogue.args[1], shape, broadcasts=True)
    layout = Layout.CHANNELS_FIRST if axis == 1 else Layout.CHANNELS_LAST
    y: Array = operands.new("y", shape, layout, as_tensor=False)
    if not y.size:
        return y
    shapes = {"x": x, "add": shape, "y": shape}
    tensors = {name: (shapes[name], placement) for name, placement in operands.placements.items()}
    tensors["weight"] = weight.shape, placement_of(weight)
    if epilogue.args:
        tensors["bias"] = shape[1:2], Layout.CHANNELS_FIRST
    conv = conv_program(
        Conv(window, groups, epilogue.activation), tensors, keeps_weight=bool(is_filter_const)
    )
    given = kept_filter(filter, weight, conv) if is_filter_const else weight
    conv.execute(operands.arrays | {"weight": weight}, given)
    return y


def _groups(channels: int, weight: Shape) -> int:
    outputs, inputs = weight[:2]
    if not (channels and inputs) or channels % inputs or outputs % (channels // inputs):
        raise ArgumentError(
            f"filter must split the input's {channels} channels and its own outputs into whole"
            f" groups, got {inputs} inputs and {outputs} outputs"
        )
    return channels // inputs
