"""Resize, and Upsample, which it replaced."""

import math

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.errors import ModelError
from weldnn.core.sampling import COORDINATES
from weldnn.graph.ir import Value
from weldnn.graph.ops.resample import Resize
from weldnn.onnx.operators.registry import Floats, Ints, Scope, axes_of, translates

_FIRST_OPSET_WITH_COORDINATES = 11
_ASPECT_POLICIES = {"not_larger": min, "not_smaller": max}


@translates("Upsample")
def upsample(g: Scope, x: Value, scales: Floats = None, *, mode: str = "nearest") -> Value:
    """Resize had this form in opset 10, where it can shrink too, rounding up as it does."""
    factors = tuple(scales or ())
    shape, mode = _scaled(x.shape, factors), "linear" if mode == "bilinear" else mode
    grown = tuple(max(factor, 1) for factor in factors)
    if mode != "nearest" or grown == factors:
        return g.add(Resize(shape, mode, "asymmetric", "floor", factors), x)
    x = g.add(Resize(_scaled(x.shape, grown), mode, "asymmetric", "floor", grown), x)
    shrunk = tuple(min(factor, 1) for factor in factors)
    return g.add(Resize(shape, mode, "asymmetric", "ceil", shrunk), x)


@translates(
    "Resize",
    antialias=[0],
    coordinate_transformation_mode=COORDINATES,
    keep_aspect_ratio_policy=["stretch", *_ASPECT_POLICIES],
)
def resize(
    g: Scope,
    x: Value,
    roi: Floats = None,
    scales: Floats = None,
    sizes: Ints = None,
    *,
    antialias: int = 0,
    axes: Ints = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if g.opset < _FIRST_OPSET_WITH_COORDINATES:
        return upsample(g, x, scales=roi, mode=mode)
    rank = len(x.shape)
    axes = axes_of(axes or [*range(rank)], rank)
    if bool(scales) == bool(sizes) or len(scales or sizes or ()) != len(axes):
        raise ModelError(f"it needs {len(axes)} scales or sizes, got {scales} and {sizes}")
    factors = None
    if scales:
        factors = tuple(dict(zip(axes, scales, strict=True)).get(a, 1.0) for a in range(rank))
        shape = _scaled(x.shape, factors)
    else:
        wanted = dict(zip(axes, sizes or (), strict=True))
        if choose := _ASPECT_POLICIES.get(keep_aspect_ratio_policy):
            factor = choose(size / max(x.shape[axis], 1) for axis, size in wanted.items())
            factors = tuple(factor if axis in wanted else 1.0 for axis in range(rank))
            wanted = {axis: int(factor * x.shape[axis] + 0.5) for axis in wanted}
        shape = tuple(wanted.get(axis, size) for axis, size in enumerate(x.shape))
    op = Resize(
        shape,
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        factors,
        cubic_coeff_a,
        bool(exclude_outside),
    )
    return g.add(op, x)


def _scaled(shape: Shape, scales: tuple[float, ...]) -> Shape:
    """The product is rounded to float32 first, as ONNX Runtime's is: 10 × 0.7 gives 7."""
    with np.errstate(over="ignore"):
        sizes = [np.float32(size * scale) for size, scale in zip(shape, scales, strict=False)]
    if len(scales) != len(shape) or not all(0 < s < math.inf for s in scales) or np.inf in sizes:
        raise ModelError(f"scales must be {len(shape)} positive numbers, got {list(scales)}")
    return tuple(map(int, sizes))
