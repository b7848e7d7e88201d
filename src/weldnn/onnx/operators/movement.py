"""Operators that only rearrange elements."""

import math

from weldnn.graph.ir import Value
from weldnn.graph.ops.movement import Concat, Expand, Reshape
from weldnn.onnx.operators.registry import Declined, Floats, Ints, Scope, axis_of, translates


@translates("Identity")
def identity(g: Scope, x: Value) -> Value:
    return x


@translates("Flatten")
def flatten(g: Scope, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == len(x.shape) else axis_of(axis, len(x.shape))
    return g.add(Reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))), x)


@translates("Concat")
def concat(g: Scope, *parts: Value, axis: int) -> Value:
    return g.add(Concat(axis_of(axis, len(parts[0].shape))), *parts)


@translates(
    "Resize",
    mode=["nearest"],
    nearest_mode=["floor"],
    coordinate_transformation_mode=["asymmetric"],
)
def resize(
    g: Scope,
    x: Value,
    roi: Floats = None,
    scales: Floats = None,
    sizes: Ints = None,
    *,
    mode: str = "",
    nearest_mode: str = "",
    coordinate_transformation_mode: str = "",
    cubic_coeff_a: float = 0,
) -> Value:
    if not scales or any(scale % 1 for scale in scales):
        raise Declined("no kernel for scales that are not whole")
    pairs = [(n, int(scale)) for n, scale in zip(x.shape, scales, strict=True)]
    x = g.add(Reshape(tuple(size for n, _ in pairs for size in (n, 1))), x)
    x = g.add(Expand(tuple(size for pair in pairs for size in pair)), x)
    return g.add(Reshape(tuple(n * scale for n, scale in pairs)), x)
