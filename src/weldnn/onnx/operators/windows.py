"""Convolutions and pooling."""

from functools import lru_cache
from typing import TypedDict, Unpack

from weldnn.core.arrays import Shape
from weldnn.core.dtype import FLOAT32, FLOAT64
from weldnn.core.errors import ModelError
from weldnn.core.transposed import make_transposed_window
from weldnn.core.window import Padding, Window, check_fit, make_window
from weldnn.graph.compose import kernel_size
from weldnn.graph.ir import Value
from weldnn.graph.ops.conv import Conv, ConvTranspose
from weldnn.graph.ops.indexing.pool import IndexedMaxPool
from weldnn.graph.ops.movement import Expand
from weldnn.graph.ops.pool import POOLED_INTEGERS, Pool, make_pool, summing_pool
from weldnn.onnx.operators.reductions import power_and_root
from weldnn.onnx.operators.registry import Ints, Scope, Typed, translates

_make_window = lru_cache(1024)(make_window)  # its checks would be repeated for every new size


class WindowAttributes(TypedDict, total=False):
    """The attributes that convolutions and pools share."""

    auto_pad: str
    dilations: list[int]
    kernel_shape: list[int]
    pads: list[int]
    strides: list[int]


class PoolAttributes(WindowAttributes, total=False):
    ceil_mode: int


@translates("Conv")
def conv(
    g: Scope,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    **attributes: Unpack[WindowAttributes],
) -> Value:
    window = conv_window(x, weight, attributes)
    if 0 in weight.shape[:2] and x.shape[1] == weight.shape[1] * group:
        return _only_bias(g, bias, (x.shape[0], weight.shape[0], *window.output))
    return g.add(Conv(window, group), x, weight, bias)


def _only_bias(g: Scope, bias: Value | None, shape: Shape) -> Value:
    """The result of a layer whose input or weight is empty."""
    if bias and bias.shape != shape[1:2]:
        raise ModelError(f"bias must have shape {shape[1:2]}, got {bias.shape}")
    column = g.reshape(bias, (shape[1], *(1 for _ in shape[2:]))) if bias else g.number(0)
    return g.add(Expand(shape), column)


def conv_window(x: Value, weight: Value, attributes: WindowAttributes) -> Window:
    return check_fit(_window(_image_size(x), _kernel(x, weight, attributes), attributes))


@translates("ConvTranspose")
def conv_transpose(
    g: Scope,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **attributes: Unpack[WindowAttributes],
) -> Value:
    kernel, size = _kernel(x, weight, attributes), _image_size(x)
    padding = _padding(attributes, len(size))
    is_implied = bool(output_shape) or padding == "same"
    is_empty = 0 in size and not is_implied
    window = make_transposed_window(
        tuple(n or 1 for n in size) if is_empty else size,
        kernel,
        attributes.get("strides") or 1,
        0 if is_implied else padding,
        attributes.get("dilations") or 1,
        output_padding or 0,
    )
    if is_implied:
        scaled = [
            min(n * s, full) for n, s, full in zip(size, window.stride, window.size, strict=True)
        ]
        is_upper = attributes.get("auto_pad") == "SAME_UPPER"
        window = _cropped(window, output_shape or scaled, odd_cell_after=is_upper)
    if (is_empty or 0 in weight.shape[:2]) and x.shape[1] == weight.shape[0]:
        axes = zip(size, window.size, window.stride, strict=True)
        result = (full if n else full - stride for n, full, stride in axes)
        return _only_bias(g, bias, (x.shape[0], weight.shape[1] * group, *result))
    return g.add(ConvTranspose(window, group), x, weight, bias)


def _cropped(window: Window, wanted: list[int], *, odd_cell_after: bool) -> Window:
    """The window of a transposed convolution, with the padding that gives the `wanted` size."""
    size = tuple(wanted[-window.rank :])
    if len(wanted) not in {window.rank, window.rank + 2} or min(size) < 1:
        raise ModelError(f"output_shape must be {window.rank} positive sizes, got {wanted}")
    totals = [full - n for full, n in zip(window.size, size, strict=True)]
    before = tuple(max(total + (not odd_cell_after), 0) // 2 for total in totals)
    after = tuple(a + total - b for a, total, b in zip(window.after, totals, before, strict=True))
    return window._replace(size=size, before=before, after=after)


@translates("MaxPool")
def max_pool(
    g: Scope, x: Typed, *, storage_order: int = 0, **attributes: Unpack[PoolAttributes]
) -> list[Value]:
    op = _pool(x, attributes, average=False)
    is_plain = x.dtype in {FLOAT32, FLOAT64, *POOLED_INTEGERS} and g.operation.used_outputs <= 1
    return g.outputs_of(op if is_plain else IndexedMaxPool(op.window, bool(storage_order)), x)


@translates("AveragePool")
def average_pool(
    g: Scope, x: Typed, *, count_include_pad: int = 0, **attributes: Unpack[PoolAttributes]
) -> Value:
    return g.add(_pool(x, attributes, average=True, count_padding=bool(count_include_pad)), x)


@translates("LpPool")
def lp_pool(g: Scope, x: Typed, *, p: int = 2, **attributes: Unpack[PoolAttributes]) -> Value:
    window = _pool(x, attributes, average=False).window
    power, root = power_and_root(p)
    return g.formula(root, g.add(summing_pool(window), g.formula(power, x)))


def _pool(x: Value, attributes: PoolAttributes, **options: bool) -> Pool:
    """`options` are those of `make_pool`."""
    kernel, ceil_mode = attributes["kernel_shape"], bool(attributes.get("ceil_mode"))
    window = _window(_image_size(x), tuple(kernel), attributes)
    sides = zip(window.before + window.after, window.reach * 2, strict=True)
    if any(side >= reach for side, reach in sides):
        raise ModelError(f"pads {attributes.get('pads')} must be smaller than the kernel {kernel}")
    window = _padded_to_one_window(window, ceil_mode=ceil_mode)
    return make_pool(window, ceil_mode=ceil_mode, may_be_empty=True, **options)


def _padded_to_one_window(window: Window, *, ceil_mode: bool) -> Window:
    """Pads an input that falls short of one window, to give as many results as ONNX Runtime does.

    It rounds the count toward zero: there is one if less than a stride is lacking, and none if
    less than two are. Ceiling mode adds the cells for that one itself.
    """
    after = list(window.after)
    for axis, (size, stride) in enumerate(zip(window.size, window.stride, strict=True)):
        lacking = window.reach[axis] - window.before[axis] - size - after[axis]
        if stride * ceil_mode < lacking < 2 * stride and (size or lacking > stride):
            after[axis] += lacking % stride
    return window._replace(after=tuple(after))


def _image_size(x: Value) -> Shape:
    if len(x.shape) < 3:
        raise ModelError(f"the input must be (batch, channels, *spatial), got shape {x.shape}")
    return x.shape[2:]


def _kernel(x: Value, weight: Value, attributes: WindowAttributes) -> Shape:
    kernel = kernel_size(x, weight)
    if (stated := attributes.get("kernel_shape")) and tuple(stated) != kernel:
        raise ModelError(f"kernel_shape {stated} contradicts the weight {weight.shape}")
    return kernel


def _window(size: Shape, kernel: Shape, attributes: WindowAttributes) -> Window:
    """The window, which may overhang the input, as a pool in ceiling mode allows."""
    padding = _padding(attributes, len(size))
    strides, dilations = attributes.get("strides", ()), attributes.get("dilations", ())
    geometry = kernel, tuple(strides) or 1, padding, tuple(dilations) or 1
    # Only "same" depends on the size, so the others are checked once for all sizes.
    known_size = size if padding == "same" else (0,) * len(size)
    window = _make_window(known_size, *geometry, may_overhang=True)
    if attributes.get("auto_pad") == "SAME_LOWER":
        return window._replace(before=window.after, after=window.before)
    return Window(size, *window[1:])


def _padding(attributes: WindowAttributes, rank: int) -> Padding:
    auto_pad, pads = attributes.get("auto_pad", "NOTSET"), attributes.get("pads")
    if auto_pad in {"SAME_UPPER", "SAME_LOWER"}:
        return "same"
    if auto_pad not in {"NOTSET", "VALID", ""}:
        raise ModelError(f"auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER: {auto_pad!r}")
    if auto_pad == "VALID" or not pads:
        return 0
    if len(pads) != 2 * rank:
        raise ModelError(f"pads must be {2 * rank} numbers for {rank} spatial axes, got {pads}")
    return tuple(zip(pads[:rank], pads[rank:], strict=True))
