"""Resize, and Upsample, which it replaced."""

import math

import numpy as np

from weldnn.core.arrays import Shape
from weldnn.core.dtype import FLOAT32
from weldnn.core.errors import ModelError
from weldnn.core.sampling import COORDINATES
from weldnn.core.sizes.symbolic import is_open
from weldnn.core.stored.derivations import from_sizes
from weldnn.graph.compose import axes_of, shared_constant
from weldnn.graph.ir import Value
from weldnn.graph.ops.resample import Resize
from weldnn.onnx.operators.registry import Declined, Floats, Ints, Scope, Sizes, Typed, translates

_FIRST_OPSET_WITH_COORDINATES = 11
_EXACT_IN_FLOAT32 = 2**24
_FINEST_OPEN_SCALE = 64  # multiples of its reciprocal are exact
_ASPECT_POLICIES = {"not_larger": min, "not_smaller": max}


@translates("Upsample")
def upsample(g: Scope, x: Typed, scales: Floats = None, *, mode: str = "nearest") -> Value:
    """Resize had this form in opset 10, where it can shrink too, rounding up as it does."""
    factors = tuple(scales or ())
    shape, mode = _scaled(x.shape, factors), "linear" if mode == "bilinear" else mode
    grown = tuple(max(factor, 1) for factor in factors)
    if mode != "nearest" or grown == factors:
        return _resized(g, Resize(shape, mode, "asymmetric", "floor", factors), x)
    x = g.add(Resize(_scaled(x.shape, grown), mode, "asymmetric", "floor", grown), x)
    shrunk = tuple(min(factor, 1) for factor in factors)
    return g.add(Resize(shape, mode, "asymmetric", "ceil", shrunk), x)


@translates(
    "Resize",
    coordinate_transformation_mode=COORDINATES,
    keep_aspect_ratio_policy=["stretch", *_ASPECT_POLICIES],
)
def resize(
    g: Scope,
    x: Typed,
    roi: Floats = None,
    scales: Floats = None,
    sizes: Sizes = None,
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
    crops = None
    if roi and coordinate_transformation_mode == "tf_crop_and_resize":
        if len(roi) != 2 * len(axes) or not all(map(math.isfinite, roi)):
            raise ModelError(f"roi must be {2 * len(axes)} finite numbers, got {roi}")
        given = dict(zip(axes, zip(roi, roi[len(axes) :], strict=False), strict=True))
        crops = tuple(given.get(axis, (0.0, 1.0)) for axis in range(rank))
    op = Resize(
        shape,
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        factors,
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
        crops,
    )
    y = _resized(g, op, x)
    return _extrapolated(g, op, x, y, extrapolation_value) if crops else y


def _resized(g: Scope, op: Resize, x: Value) -> Value:
    """Apply `op`. Integers are interpolated in float32, and rounded."""
    if op.mode == "nearest" or x.dtype == FLOAT32:
        return g.add(op, x)
    if x.dtype.kind not in "iu" or x.dtype.itemsize > 2:
        raise Declined(f"no kernel to blend {x.dtype}")
    return g.cast(g.apply("round", g.add(op, g.cast(x, FLOAT32))), x.dtype)


def _extrapolated(g: Scope, op: Resize, x: Value, y: Value, filler: float) -> Value:
    """`y`, with `filler` where a crop reaches past the input."""
    for after, axis in enumerate(reversed(op.axes(x.shape))):
        if axis.crop != (0, 1):
            centres = COORDINATES[op.coordinates](np.arange(float(axis.new_size)), axis)
            inside = ((centres >= 0) & (centres <= axis.size - 1)).reshape(-1, *(1,) * after)
            y = g.apply(
                "where", shared_constant(from_sizes(inside)), y, g.cast(g.number(filler), y.dtype)
            )
    return y


def _scaled(shape: Shape, scales: tuple[float, ...]) -> Shape:
    """The scaled shape. As in ONNX Runtime, products round to float32 first: 10 × 0.7 is 7."""
    is_dyadic = all(0 < s < 64 and s * _FINEST_OPEN_SCALE % 1 == 0 for s in scales)
    if is_open(shape) and len(scales) == len(shape) and is_dyadic:
        ratios = [*map(float.as_integer_ratio, map(float, scales))]
        products = [size * above for size, (above, _) in zip(shape, ratios, strict=True)]
        if all(product <= _EXACT_IN_FLOAT32 for product in products):
            return tuple(n // below for n, (_, below) in zip(products, ratios, strict=True))
    with np.errstate(over="ignore"):
        sizes = [np.float32(int(size) * scale) for size, scale in zip(shape, scales, strict=False)]
    if len(scales) != len(shape) or not all(0 < s < math.inf for s in scales) or np.inf in sizes:
        raise ModelError(f"scales must be {len(shape)} positive numbers, got {list(scales)}")
    return tuple(map(int, sizes))
