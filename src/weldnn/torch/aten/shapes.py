"""Views, and the other operators that only move elements."""

import math
from functools import partial

from weldnn.core.arrays import Shape
from weldnn.graph import compose
from weldnn.graph.ir import Graph, Value
from weldnn.graph.ops.movement import Concat, Expand, Pad, Reshape, Transpose, slice_along
from weldnn.graph.ops.resample import Extend
from weldnn.torch.aten.arguments import Ints, Translators, each


def _view(g: Graph, x: Value, shape: Ints) -> Value:
    rest = math.prod(x.shape) // abs(math.prod(shape))
    return g.add(Reshape(tuple(rest if n == -1 else n for n in shape)), x)


def _squeeze(g: Graph, x: Value, dim: Ints | int | None = None) -> Value:
    rank = max(len(x.shape), 1)
    axes = range(rank) if dim is None else {axis % rank for axis in each(dim, 1)}
    return _view(g, x, [n for i, n in enumerate(x.shape) if n > 1 or i not in axes])


def _unsqueeze(g: Graph, x: Value, dim: int) -> Value:
    axis = dim % (len(x.shape) + 1)
    return _view(g, x, [*x.shape[:axis], 1, *x.shape[axis:]])


def _permute(g: Graph, x: Value, dims: Ints) -> Value:
    return g.add(Transpose(tuple(axis % len(dims) for axis in dims)), x)


def _transpose(g: Graph, x: Value, first: int = 0, second: int = -1) -> Value:
    axes = [*range(len(x.shape))]
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return _permute(g, x, axes)


def _expand(g: Graph, x: Value, shape: Ints, implicit: bool = False) -> Value:
    sizes = (x.shape[i - len(shape)] if n == -1 else n for i, n in enumerate(shape))
    return g.add(Expand(tuple(sizes)), x)


def _slice(
    g: Graph,
    x: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    return g.add(slice_along(dim % len(x.shape), len(x.shape), start, end, step), x)


def _select(g: Graph, x: Value, dim: int, index: int) -> Value:
    return _squeeze(g, _slice(g, x, dim, index, index + 1 or None), dim)


def _pad(g: Graph, x: Value, pad: Ints, value: float = 0.0) -> Value:
    return g.add(Pad(*_sides(x, pad), float(value)), x)


def _extend(mode: str, g: Graph, x: Value, pad: Ints) -> Value:
    return g.add(Extend(*_sides(x, pad), mode), x)


def _sides(x: Value, pad: Ints) -> tuple[Shape, Shape]:
    cells = [*pad, *[0] * (2 * len(x.shape) - len(pad))]  # pairs, from the last axis
    return tuple(cells[-2::-2]), tuple(cells[::-2])


TRANSLATORS: Translators = {
    "clone.default": lambda g, x, memory_format=None: x,
    "alias.default": lambda g, x: x,
    **dict.fromkeys(["view.default", "_unsafe_view.default"], _view),
    **dict.fromkeys(["squeeze.default", "squeeze.dim", "squeeze.dims"], _squeeze),
    "unsqueeze.default": _unsqueeze,
    "permute.default": _permute,
    **dict.fromkeys(["t.default", "transpose.int"], _transpose),
    "expand.default": _expand,
    "slice.Tensor": _slice,
    "select.int": _select,
    "cat.default": lambda g, parts, dim=0: g.add(Concat(dim % len(parts[0].shape)), *parts),
    "constant_pad_nd.default": _pad,
    **{f"reflection_pad{n}d.default": partial(_extend, "reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d.default": partial(_extend, "edge") for n in (1, 2, 3)},
    "pixel_shuffle.default": partial(compose.depth_to_space, mode="CRD"),
    "pixel_unshuffle.default": partial(compose.space_to_depth, mode="CRD"),
}
