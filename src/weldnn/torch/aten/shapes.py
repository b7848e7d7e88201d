"""Views, and the other operators that only move elements."""

from functools import partial

from weldnn.graph.compose import Composer, axes_of, inferred_shape
from weldnn.graph.ir import Value
from weldnn.torch.aten.arguments import Ints, Translators, per_axis


def _squeeze(g: Composer, x: Value, dim: Ints | int | None = None) -> Value:
    """Unlike `Composer.squeeze`, it passes over a named axis whose size is not 1."""
    axes = range(len(x.shape)) if dim is None else per_axis(dim, 1)
    return g.squeeze(x, [axis for axis in axes if x.shape and x.shape[axis] == 1])


def _transpose(g: Composer, x: Value, first: int = 0, second: int = -1) -> Value:
    return g.swap_axes(x, first, second) if x.shape else x


def _expand(g: Composer, x: Value, shape: Ints, implicit: bool = False) -> Value:
    return g.expand(x, (x.shape[i - len(shape)] if n == -1 else n for i, n in enumerate(shape)))


def _pad(mode: str, g: Composer, x: Value, pad: Ints, value: float = 0.0) -> Value:
    cells = [*pad, *[0] * (2 * len(x.shape) - len(pad))]  # pairs, from the last axis
    return g.pad(x, tuple(cells[-2::-2]), tuple(cells[::-2]), mode, float(value))


def _view(g: Composer, x: Value, shape: Ints) -> Value:
    return g.reshape(x, inferred_shape(x, shape))


TRANSLATORS: Translators = {
    "clone.default": lambda g, x, memory_format=None: x,
    "alias.default": lambda g, x: x,
    **dict.fromkeys(["view.default", "_unsafe_view.default"], _view),
    **dict.fromkeys(["squeeze.default", "squeeze.dim", "squeeze.dims"], _squeeze),
    "unsqueeze.default": lambda g, x, dim: g.unsqueeze(x, [dim]),
    "permute.default": lambda g, x, dims: g.transpose(x, axes_of(dims, len(dims))),
    **dict.fromkeys(["t.default", "transpose.int"], _transpose),
    "expand.default": _expand,
    "slice.Tensor": lambda g, x, dim=0, *bounds: g.narrow(x, dim, *bounds),
    "select.int": lambda g, x, dim, index: g.squeeze(g.select(x, dim, index), [dim]),
    "repeat.default": Composer.tile,
    "cat.default": lambda g, parts, dim=0: g.concat(dim, *parts),
    "constant_pad_nd.default": partial(_pad, "constant"),
    **{f"reflection_pad{n}d.default": partial(_pad, "reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d.default": partial(_pad, "edge") for n in (1, 2, 3)},
    "pixel_shuffle.default": partial(Composer.depth_to_space, mode="CRD"),
    "pixel_unshuffle.default": partial(Composer.space_to_depth, mode="CRD"),
}
