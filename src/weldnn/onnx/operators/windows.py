"""Convolutions and pooling."""

from functools import lru_cache, partial

from weldnn.core.arrays import Shape
from weldnn.core.dtype import FLOAT32, FLOAT64
from weldnn.core.errors import ModelError
from weldnn.core.transposed import make_transposed_window
from weldnn.core.window import Padding, Window, check_fit, make_window
from weldnn.graph.ir import Value
from weldnn.graph.ops.conv import Conv, ConvTranspose
from weldnn.graph.ops.indexing.pool import IndexedMaxPool
from weldnn.graph.ops.movement import Expand
from weldnn.graph.ops.pool import POOLED_INTEGERS, make_pool, summing_pool
from weldnn.onnx.operators.reductions import power_and_root
from weldnn.onnx.operators.registry import Ints, Scope, Typed, translates

_make_window = lru_cache(1024)(make_window)  # its checks would be repeated for every new size
_make_pool = partial(make_pool, may_be_empty=True)


@translates("Conv")
def conv(
    g: Scope,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = conv_window(x, weight, auto_pad, dilations, kernel_shape, pads, strides)
    if 0 in weight.shape[:2] and x.shape[1] == weight.shape[1] * group:
        return _only_bias(g, bias, (x.shape[0], weight.shape[0], *window.output))
    return g.add(Conv(window, group), x, weight, bias)


def _only_bias(g: Scope, bias: Value | None, shape: Shape) -> Value:
    """The result of a layer whose input or weight is empty."""
    if bias and bias.shape != shape[1:2]:
        raise ModelError(f"bias must have shape {shape[1:2]}, got {bias.shape}")
    column = g.reshape(bias, (shape[1], *(1 for _ in shape[2:]))) if bias else g.number(0)
    return g.add(Expand(shape), column)


def conv_window(
    x: Value,
    weight: Value,
    auto_pad: str,
    dilations: Ints,
    kernel_shape: Ints,
    pads: Ints,
    strides: Ints,
) -> Window:
    kernel = _kernel(x, weight, kernel_shape)
    return check_fit(_window(_image_size(x), kernel, auto_pad, dilations, pads, strides))


@translates("ConvTranspose")
def conv_transpose(
    g: Scope,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    kernel, size = _kernel(x, weight, kernel_shape), _image_size(x)
    padding = _padding(auto_pad, pads, len(size))
    is_implied = bool(output_shape) or padding == "same"
    is_empty = 0 in size and not is_implied
    window = make_transposed_window(
        tuple(n or 1 for n in size) if is_empty else size,
        kernel,
        strides or 1,
        0 if is_implied else padding,
        dilations or 1,
        output_padding or 0,
    )
    if is_implied:
        scaled = [
            min(n * s, full) for n, s, full in zip(size, window.stride, window.size, strict=True)
        ]
        window = _cropped(window, output_shape or scaled, odd_cell_after=auto_pad == "SAME_UPPER")
    if (is_empty or 0 in weight.shape[:2]) and x.shape[1] == weight.shape[0]:
        axes = zip(size, window.size, window.stride, strict=True)
        result = (full if n else full - stride for n, full, stride in axes)
        return _only_bias(g, bias, (x.shape[0], weight.shape[1] * group, *result))
    return g.add(ConvTranspose(window, group), x, weight, bias)


def _cropped(window: Window, wanted: list[int], *, odd_cell_after: bool) -> Window:
    size = tuple(wanted[-window.rank :])
    if len(wanted) not in {window.rank, window.rank + 2} or min(size) < 1:
        raise ModelError(f"output_shape must be {window.rank} positive sizes, got {wanted}")
    totals = [full - n for full, n in zip(window.size, size, strict=True)]
    before = tuple(max(total + (not odd_cell_after), 0) // 2 for total in totals)
    after = tuple(a + total - b for a, total, b in zip(window.after, totals, before, strict=True))
    return window._replace(size=size, before=before, after=after)


@translates("MaxPool")
def max_pool(
    g: Scope,
    x: Typed,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> list[Value]:
    size = _image_size(x)
    window = pool_window(size, kernel_shape, auto_pad, dilations, pads, strides, ceil_mode)
    op = _make_pool(window, average=False, ceil_mode=bool(ceil_mode))
    is_plain = x.dtype in {FLOAT32, FLOAT64, *POOLED_INTEGERS} and g.operation.used_outputs <= 1
    return g.outputs_of(op if is_plain else IndexedMaxPool(op.window, bool(storage_order)), x)


@translates("AveragePool")
def average_pool(
    g: Scope,
    x: Typed,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    size, counts = _image_size(x), bool(count_include_pad)
    window = pool_window(size, kernel_shape, auto_pad, dilations, pads, strides, ceil_mode)
    return g.add(
        _make_pool(window, average=True, ceil_mode=bool(ceil_mode), count_padding=counts), x
    )


@translates("LpPool")
def lp_pool(
    g: Scope,
    x: Typed,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = pool_window(
        _image_size(x), kernel_shape, auto_pad, dilations, pads, strides, ceil_mode
    )
    whole = _make_pool(window, average=False, ceil_mode=bool(ceil_mode)).window
    power, root = power_and_root(p)
    return g.formula(root, g.add(summing_pool(whole), g.formula(power, x)))


def pool_window(
    size: Shape,
    kernel_shape: list[int],
    auto_pad: str,
    dilations: Ints,
    pads: Ints,
    strides: Ints,
    ceil_mode: int,
    **_: object,
) -> Window:
    """Checked, but without the cells that ceiling mode adds."""
    window = _window(size, tuple(kernel_shape), auto_pad, dilations, pads, strides)
    sides = zip(window.before + window.after, window.reach * 2, strict=True)
    if any(side >= reach for side, reach in sides):
        raise ModelError(f"pads {pads} must be smaller than the kernel {kernel_shape}")
    return _filled_up(window, ceil_mode=bool(ceil_mode))


def _filled_up(window: Window, *, ceil_mode: bool) -> Window:
    """Pads an input that falls short of one window, to give as many results as ONNX Runtime does.

    It rounds the count toward zero: there is one if less than a stride is lacking, and none if
    less than two are. Ceiling mode adds the cells for that one itself.
    """
    after = list(window.after)
    for axis, (size, stride) in enumerate(zip(window.size, window.stride, strict=True)):
        lacking = window.reach[axis] - window.before[axis] - size - after[axis]
        if 0 < lacking < 2 * stride and (lacking > stride or (size and not ceil_mode)):
            after[axis] += lacking % stride
    return window._replace(after=tuple(after))


def _image_size(x: Value) -> Shape:
    if len(x.shape) < 3:
        raise ModelError(f"the input must be (batch, channels, *spatial), got shape {x.shape}")
    return x.shape[2:]


def _kernel(x: Value, weight: Value, kernel_shape: Ints) -> Shape:
    if len(weight.shape) != len(x.shape):
        raise ModelError(f"the weight {weight.shape} must have the rank of the input {x.shape}")
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise ModelError(f"kernel_shape {kernel_shape} contradicts the weight {weight.shape}")
    return weight.shape[2:]


def _window(
    size: Shape, kernel: Shape, auto_pad: str, dilations: Ints, pads: Ints, strides: Ints
) -> Window:
    """It may overhang the input, which a pool in ceiling mode allows."""
    padding = _padding(auto_pad, pads, len(size))
    geometry = kernel, tuple(strides or ()) or 1, padding, tuple(dilations or ()) or 1
    # Only "same" depends on the size, so the others are checked once for all sizes.
    known_size = size if padding == "same" else (0,) * len(size)
    window = _make_window(known_size, *geometry, may_overhang=True)
    if auto_pad == "SAME_LOWER":
        return window._replace(before=window.after, after=window.before)
    return Window(size, *window[1:])


def _padding(auto_pad: str, pads: Ints, rank: int) -> Padding:
    if auto_pad in {"SAME_UPPER", "SAME_LOWER"}:
        return "same"
    if auto_pad not in {"NOTSET", "VALID", ""}:
        raise ModelError(f"auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER: {auto_pad!r}")
    if auto_pad == "VALID" or not pads:
        return 0
    if len(pads) != 2 * rank:
        raise ModelError(f"pads must be {2 * rank} numbers for {rank} spatial axes, got {pads}")
    return tuple(zip(pads[:rank], pads[rank:], strict=True))
