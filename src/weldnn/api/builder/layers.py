"""The builder's layers whose operations depend on their input's shape, as functions of a graph."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from weldnn.core.arrays import Shape
from weldnn.core.errors import ArgumentError, ArgumentTypeError, check_choice
from weldnn.core.transposed import make_transposed_window
from weldnn.core.window import Padding, PerAxis, make_window, spell_out_padding, whole_number
from weldnn.graph import compose
from weldnn.graph.ir import Graph, Value
from weldnn.graph.ops.conv import Conv, ConvTranspose
from weldnn.graph.ops.movement import Pad
from weldnn.graph.ops.pool import make_pool
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.ops.resample import Extend, Resize

_MOST_SPATIAL_AXES = 3


def conv(
    graph: Graph, x: Value, weight: Value, bias: Value | None, groups: int, *geometry: Any
) -> Value:
    """`geometry` is the stride, padding and dilation."""
    window = make_window(image_size(x), _kernel_size(x, weight), *geometry)
    return graph.add(Conv(window, whole_number("groups", groups, least=1)), x, weight, bias)


def conv_transpose(
    graph: Graph, x: Value, weight: Value, bias: Value | None, groups: int, *geometry: Any
) -> Value:
    """`geometry` is the stride, padding, dilation and output padding."""
    window = make_transposed_window(image_size(x), _kernel_size(x, weight), *geometry)
    op = ConvTranspose(window, whole_number("groups", groups, least=1))
    return graph.add(op, x, weight, bias)


def _kernel_size(x: Value, weight: Value) -> Shape:
    if len(weight.shape) != len(x.shape):
        raise ArgumentError(
            f"weight must have {len(x.shape)} axes, as x has, got shape {weight.shape}"
        )
    return weight.shape[2:]


def pool(
    graph: Graph,
    x: Value,
    kernel: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    options: dict[str, bool],
) -> Value:
    size, stride = image_size(x), kernel if stride is None else stride
    window = make_window(size, kernel, stride, padding, dilation, may_overhang=True)
    return graph.add(make_pool(window, **options), x)


def reduce(graph: Graph, x: Value, function: str, axes: Shape, keepdims: bool) -> Value:
    y = graph.add(Reduce(function, axes), x)
    kept = [size for axis, size in enumerate(y.shape) if keepdims or axis not in axes]
    return compose.reshape(graph, y, *kept)


def resize(graph: Graph, x: Value, size: Any, scale: Any, mode: str, align_corners: bool) -> Value:
    old = image_size(x)
    if (size is None) == (scale is None):
        raise ArgumentError(f"resize takes either size or scale, got {size!r} and {scale!r}")
    if align_corners and mode == "nearest":
        raise ArgumentError("align_corners needs mode 'linear' or 'cubic', got 'nearest'")
    scales = None
    if size is None:
        factors = [real_number("scale", entry) for entry in _per_axis("scale", scale, len(old))]
        size = [math.floor(n * factor) for n, factor in zip(old, factors, strict=True)]
        scales = (1.0, 1.0, *factors)
    new = [whole_number("size", entry, least=1) for entry in _per_axis("size", size, len(old))]
    blended = "align_corners" if align_corners else "half_pixel"
    coordinates = "pytorch_nearest" if mode == "nearest" else blended
    return graph.add(Resize((*x.shape[:2], *new), mode, coordinates, scales=scales), x)


def pad(graph: Graph, x: Value, padding: Padding, mode: str, fill: float) -> Value:
    check_choice("mode", mode, ("constant", "reflect", "edge", "wrap", "symmetric"))
    if isinstance(padding, str):
        raise ArgumentTypeError(f"padding must be numbers, got {padding!r}")
    pairs: Any = spell_out_padding(padding, len(image_size(x)))
    before, after = zip((0, 0), (0, 0), *pairs, strict=True)
    op = Pad(before, after, fill) if mode == "constant" else Extend(before, after, mode)
    return graph.add(op, x)


def reshape(graph: Graph, x: Value, shape: Shape) -> Value:
    known, size = math.prod(n for n in shape if n != -1), math.prod(x.shape)
    if shape.count(-1) == 1 and known and size % known == 0:
        shape = tuple(size // known if n == -1 else n for n in shape)
    return compose.reshape(graph, x, *shape)


def flatten(graph: Graph, x: Value) -> Value:
    return compose.reshape(graph, x, *x.shape[:1], math.prod(x.shape[1:]))


def axis_of(rank: int, axis: Any, name: str = "axis") -> int:
    """Counted from the start."""
    number = whole_number(name, axis, least=-rank)
    if number >= rank:
        raise ArgumentError(f"{name} must be from {-rank} to {rank - 1}, got {number}")
    return number % rank


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) or getattr(value, "shape", None) else [value]


def real_number(name: str, value: object) -> float:
    """Finite, and not negative."""
    if not isinstance(value, Real):
        raise ArgumentTypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= float(value) < 2**63:
        raise ArgumentError(f"{name} must be finite and not negative, got {value}")
    return float(value)


def _per_axis(name: str, value: Any, rank: int) -> list[Any]:
    entries = listed(value)
    if len(entries) not in {1, rank}:
        raise ArgumentError(f"{name} must be one number or {rank} of them, got {value!r}")
    return entries * (rank // len(entries))


def image_size(x: Value) -> Shape:
    if not 1 <= len(x.shape) - 2 <= _MOST_SPATIAL_AXES:
        raise ArgumentError(
            f"x must be (batch, channels, *spatial) with 1 to 3 spatial axes, got shape {x.shape}"
        )
    return x.shape[2:]
