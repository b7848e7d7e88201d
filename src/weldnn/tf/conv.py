"""Conv2D, alone and fused with a Pad before it and a BiasAdd, an Add and an activation after."""

from collections.abc import Sequence
from typing import Any

from weldnn.api.calls import Call, Given, prepare_call
from weldnn.api.conv_program import conv_program
from weldnn.api.operands import Operands
from weldnn.api.tensor import placement_of
from weldnn.core.activation import Activation
from weldnn.core.arrays import check_size
from weldnn.core.errors import ArgumentError, ArgumentTypeError
from weldnn.core.layout import Layout
from weldnn.graph.ops.conv import Conv
from weldnn.tf.arguments import as_choice, as_image, as_shaped, has_tensors, operators
from weldnn.tf.filters import kept_filter
from weldnn.tf.geometry import Geometry, groups_of, output_size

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
) -> Any:
    """`filter` is (height, width, in / groups, out), and `padding` SAME, VALID or EXPLICIT.

    `is_filter_const` promises that this filter object never changes, so it is packed only once.
    """
    geometry = data_format, strides, dilations, padding, explicit_paddings
    return _convolve(input, filter, (), geometry, None, is_filter_const)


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
) -> Any:
    """`fused_ops` is BiasAdd, then perhaps Add, then perhaps Relu, Relu6, Elu or LeakyRelu.

    `args` holds the bias, and then the addend if there is an Add.
    """
    geometry = data_format, strides, dilations, padding, explicit_paddings
    return _convolve(input, filter, args, geometry, (fused_ops, leakyrelu_alpha), is_filter_const)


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
) -> Any:
    """`conv2d` of the input padded with zeros. `paddings` has a (before, after) for each axis."""
    geometry = data_format, strides, dilations, padding, (), paddings
    return _convolve(input, filter, (), geometry, None, is_filter_const)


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
) -> Any:
    """`fused_conv2d` of the input padded with zeros."""
    geometry = data_format, strides, dilations, padding, (), paddings
    return _convolve(input, filter, args, geometry, (fused_ops, leakyrelu_alpha), is_filter_const)


def _convolve(
    input: object,
    filter: object,
    args: Any,
    geometry: tuple[Any, ...],
    fusion: tuple[object, float] | None,
    is_filter_const: bool,
) -> Any:
    """`geometry` holds the arguments of `Geometry`, and `fusion` those of `_activation`."""
    if type(args) is not list and type(args) is not tuple:
        _check_list("args", args)
    given: Given = {"input": input, "filter": filter}
    if args:
        given.update(zip(("bias", "add"), args, strict=False))
    if has_tensors(given):
        activation = _activation(len(args), *fusion) if fusion else None
        known = Geometry(*map(operators().constant_value, geometry))
        return operators().convolve(given, known, activation, bool(is_filter_const))
    options = geometry, fusion, len(args), is_filter_const
    program, addresses = prepare_call(_plan, given, options, (), ("add",))
    if program:
        weight = given["filter"].transpose(3, 2, 0, 1)
        program.run(addresses, kept_filter(filter, weight, program) if is_filter_const else weight)
    return given["y"]


def _plan(given: Given, attributes: Any, fusion: Any, args: int, is_filter_const: object) -> Call:
    geometry, activation = Geometry(*attributes), fusion and _activation(args, *fusion)
    axis = geometry.data_format.index("C")
    operands = Operands(axis)
    x = operands.read("x", as_image("input", given["input"], geometry.data_format))
    weight = as_image("filter", given["filter"], "HWIO").transpose(3, 2, 0, 1)
    groups = groups_of(x.shape[1], weight.shape)
    window = geometry.window(x.shape[2:], weight.shape[2:])
    shape = (x.shape[0], len(weight), *output_size(window))
    check_size("the result", shape)
    tensors = {"x": (x.shape, x.placement), "weight": (weight.shape, placement_of(weight))}
    if "bias" in given:
        tensors["bias"] = as_shaped("bias", given["bias"], shape[1:2]).shape, Layout.CHANNELS_FIRST
    if "add" in given:
        tensors["add"] = shape, operands.read("add", given["add"], shape, broadcasts=True).placement
    layout = Layout.CHANNELS_FIRST if axis == 1 else Layout.CHANNELS_LAST
    tensors["y"], results = (shape, layout), {"y": operands.new("y", shape, layout)}
    if 0 in shape:
        return Call(None, results)
    op = Conv(window, groups, activation)
    return Call(conv_program(op, tensors, keeps_weight=bool(is_filter_const)), results)


def _check_list(name: str, value: object) -> None:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise ArgumentTypeError(f"{name} must be a list, got {type(value).__name__}")


def _activation(args: int, fused_ops: Any, alpha: float) -> Activation | None:
    """The last of `fused_ops`, if that is an activation. `args` counts the tensors given."""
    _check_list("fused_ops", fused_ops)
    names = [as_choice("fused_ops", op, ("BiasAdd", "Add", *_ACTIVATIONS)) for op in fused_ops]
    last = names[-1] if names and names[-1] in _ACTIVATIONS else None
    additions = names[:-1] if last else names
    if additions not in (["BiasAdd"], ["BiasAdd", "Add"]):
        raise ArgumentError(
            f"fused_ops must be BiasAdd, then perhaps Add, then perhaps an activation; got {names}"
        )
    if args != len(additions):
        raise ArgumentError(f"args must hold {len(additions)} tensors for {names}, got {args}")
    parameters = [alpha] if last == "LeakyRelu" else []
    return Activation(_ACTIVATIONS[last], *parameters) if last else None
