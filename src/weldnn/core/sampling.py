"""Which input cells make each output cell along one axis, when resizing, extending or warping."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from weldnn.core.arrays import Array

CUBIC_A = -0.75
"""Keys's parameter, as PyTorch and ONNX have it."""


class Taps(NamedTuple):
    """The input cells and weights of each output, as [output, tap]. No weights: copy one tap."""

    indices: Array
    weights: Array | None = None


class TapRule(NamedTuple):
    """Stands for the `Taps` of an axis whose size is open."""

    mode: str
    """A blend ("linear", "cubic"), one of `ROUNDINGS`, or a mode of NumPy's `pad`."""
    coordinates: str = ""
    """One of `OPEN_COORDINATES`. Padding has none."""
    scale: float | None = None
    first: int = 0
    """For padding, where the first output lies in the input."""
    cubic_a: float = 0.0

    @property
    def taps(self) -> int:
        return {"linear": 2, "cubic": 4}.get(self.mode, 1)


OPEN_COORDINATES = (
    *("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel"),
    *("pytorch_nearest", "pytorch_nearest_exact"),
)


class AxisResize(NamedTuple):
    """An axis that goes from `size` cells to `new_size`."""

    size: int
    new_size: int
    scale: float | None
    """The factor that the new size was rounded from, or None if the size was given directly."""
    crop: tuple[float, float] = (0.0, 1.0)
    """For "tf_crop_and_resize", where the outer cells lie, in fractions of the axis."""

    @property
    def length(self) -> float:
        return self.new_size if self.scale is None else self.size * self.scale

    def divide_by_scale(self, cells: Array) -> Array:
        """`cells` divided by the scale, in the precision of `cells`, which decides ties."""
        if self.scale is None:
            return cells.astype(np.float64) * self.size / self.new_size
        return cells / self.scale

    @property
    def float32_step(self) -> np.float32:
        return np.float32(self.size / self.new_size if self.scale is None else 1 / self.scale)


def _half_pixel(cells: Array, axis: AxisResize) -> Array:
    return axis.divide_by_scale(cells + 0.5) - 0.5


def _align_corners(cells: Array, axis: AxisResize) -> Array:
    return cells * (axis.size - 1) / (axis.new_size - 1) if axis.new_size > 1 else cells


def _cropped(cells: Array, axis: AxisResize) -> Array:
    (start, end), span = axis.crop, axis.size - 1
    if axis.new_size == 1:
        return cells + (start + end) * span / 2
    return cells * (end - start) * span / (axis.new_size - 1) + start * span


COORDINATES: dict[str, Callable[[Array, AxisResize], Array]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda i, a: (
        _half_pixel(i, a) + a.size / 2 * (1 - a.new_size / a.length)
    ),
    "pytorch_half_pixel": lambda i, a: _half_pixel(i, a) if a.new_size > 1 else i,
    "align_corners": _align_corners,
    "asymmetric": lambda i, a: a.divide_by_scale(i),
    "tf_half_pixel_for_nn": lambda i, a: a.divide_by_scale(i + 0.5),
    "tf_crop_and_resize": _cropped,
    "pytorch_nearest": lambda i, a: i * a.float32_step,
    "pytorch_nearest_exact": lambda i, a: (i + 0.5) * a.float32_step,
}
"""Where output cells lie in the input. All but the last two are ONNX's."""

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def nearest_taps(axis: AxisResize, coordinates: str, rounding: str) -> Taps:
    """Nearest-neighbour taps. Positions are float32, so ties match ONNX Runtime and PyTorch."""
    cells = np.arange(axis.new_size, dtype=np.float32 if axis.new_size < 2**23 else np.float64)
    nearest = ROUNDINGS[rounding](COORDINATES[coordinates](cells, axis))
    return Taps(nearest.astype(np.int64).clip(0, axis.size - 1)[:, None])


def blended_taps(
    axis: AxisResize,
    coordinates: str,
    cubic_a: float | None,
    *,
    exclude_outside: bool,
    antialias: bool = False,
) -> Taps:
    """Linear or cubic taps. Edges repeat unless excluded. Antialiasing widens them to downscale."""
    centres = COORDINATES[coordinates](np.arange(axis.new_size, dtype=np.float64), axis)[:, None]
    stretch = max(axis.size / axis.length, 1) if antialias else 1
    radius = math.ceil((1 if cubic_a is None else 2) * stretch)
    cells = np.floor(centres) + np.arange(1 - radius, 1 + radius)
    weights = tap_weights(np.abs(cells - centres) / stretch, cubic_a)
    indices = cells.clip(0, axis.size - 1).astype(np.int64)
    if exclude_outside:
        weights = weights * (indices == cells)
    if exclude_outside or stretch > 1:
        totals = weights.sum(axis=1, keepdims=True)
        weights /= np.where(totals == 0, 1, totals)
    return Taps(indices, weights)


def tap_weights(d: Array, cubic_a: float | None) -> Array:
    """The weights of taps at the distances `d`: linear, or cubic with Keys's parameter."""
    if cubic_a is None:
        return np.where(d >= 1, 0, 1 - d)
    inner = ((cubic_a + 2) * d - (cubic_a + 3)) * d * d + 1
    return np.where(d <= 1, inner, cubic_a * (d - 1) * np.minimum(d - 2, 0) ** 2)


class Interpolation(NamedTuple):
    """How an image is read at a point."""

    mode: str
    """One of "nearest", "linear" and "cubic"."""
    padding: str
    """One of "zeros", "border" and "reflection"."""
    coordinates: str
    """Indices of "cells", or -1 to 1 between the image's "edges" or its "corners"' centres."""

    def position(self, coordinate: Any, size: Any) -> Any:
        """Convert a coordinate to cells. It takes NumPy arrays and kernel values alike."""
        if self.coordinates == "corners":
            return (coordinate + 1.0) * 0.5 * (size - 1.0)
        if self.coordinates == "edges":
            return ((coordinate + 1.0) * size - 1.0) * 0.5
        return coordinate


class BoxPooling(NamedTuple):
    """How the bins of a box are sampled."""

    scale: float
    """The factor from the boxes' coordinates to cells."""
    samples: int
    """The samples along each side of a bin, or 0 for one for each cell that it spans."""
    is_max: bool
    is_centred: bool
    """Whether whole coordinates are cells' edges. If not, a box is at least a cell wide."""
    takes_whole_cells: bool = False
    """Whether corners round to cells, and a bin is the maximum of the cells that it overlaps."""
