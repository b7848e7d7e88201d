"""Operators that read images at positions which come from the data."""

import math
from typing import Unpack

import numpy as np

from weldnn.core.dtype import FLOAT32, INT64
from weldnn.core.errors import ModelError
from weldnn.core.sampling import BoxPooling, Interpolation
from weldnn.core.stored.derivations import from_sizes
from weldnn.core.window import Window, make_window
from weldnn.graph.compose import shared_constant
from weldnn.graph.ir import Value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.sampling import PoolBoxes, Sample
from weldnn.onnx.operators.registry import Scope, Sizes, Typed, translates
from weldnn.onnx.operators.windows import WindowAttributes, conv_window

_FIRST_OPSET_WITH_CENTRED_BOXES = 16


@translates("GridSample")
def grid_sample(
    g: Scope,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    rank = len(x.shape) - 2
    if (
        rank < 1
        or len(grid.shape) != rank + 2
        or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank)
    ):
        raise ModelError(f"the grid must be (batch, *spatial, {rank}) of {x.shape}: {grid.shape}")
    batch, *size, _ = grid.shape
    points = g.reshape(grid, (batch, math.prod(size), rank))
    points = g.narrow(points, 2, step=-1)  # the last axis is named first
    coordinates = "corners" if align_corners else "edges"
    y = g.add(Sample(Interpolation(mode.removeprefix("bi"), padding_mode, coordinates)), x, points)
    return g.reshape(y, (*x.shape[:2], *size))


@translates("AffineGrid")
def affine_grid(g: Scope, theta: Typed, size: Sizes, *, align_corners: int = 0) -> Value:
    size = size or []
    rank = len(size) - 2
    if rank < 1 or theta.shape != (size[0], rank, rank + 1) or any(n < 0 for n in size):
        raise ModelError(f"theta of shape {theta.shape} does not fit an image of size {size}")

    def column(index: int) -> Value:
        return g.reshape(g.select(theta, 2, index), (theta.shape[0], *(1,) * rank, rank))

    grid = column(rank)
    for axis, n in enumerate(size[2:]):
        cells = g.cast(g.positions(n, rank - axis), theta.dtype)
        span = n - 1 if align_corners and n > 1 else n
        centre = 1 if align_corners and n == 1 else n - 1
        cells = g.apply("divide", g.apply("subtract", g.apply("add", cells, cells), centre), span)
        grid = g.apply("multiply_add", cells, column(rank - 1 - axis), grid)
    return grid


@translates(
    "RoiAlign",
    coordinate_transformation_mode=["half_pixel", "output_half_pixel"],
    mode=["avg", "max"],
)
def roi_align(
    g: Scope,
    x: Value,
    boxes: Value,
    images: Typed,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    is_new = g.opset >= _FIRST_OPSET_WITH_CENTRED_BOXES
    is_centred = is_new and coordinate_transformation_mode == "half_pixel"
    how = BoxPooling(spatial_scale, sampling_ratio, mode == "max", is_centred)
    return g.add(PoolBoxes((output_height, output_width), how), x, boxes, images)


@translates("MaxRoiPool")
def max_roi_pool(
    g: Scope, x: Value, rois: Value, *, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Value:
    """Each row of `rois` is an image's index and a box."""
    if rois.shape[1:] != (5,) or len(pooled_shape) != 2:
        raise ModelError(
            f"rois must be (boxes, 5) and pooled_shape a pair, got {rois.shape} and {pooled_shape}"
        )
    images, boxes = g.select(rois, 1, 0), g.narrow(rois, 1, 1, 5)
    how = BoxPooling(spatial_scale, 0, is_max=True, is_centred=False, takes_whole_cells=True)
    images = g.cast(g.reshape(images, rois.shape[:1]), INT64)
    return g.add(PoolBoxes(tuple(pooled_shape), how), x, boxes, images)


@translates("DeformConv")
def deform_conv(
    g: Scope,
    x: Value,
    weight: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **attributes: Unpack[WindowAttributes],
) -> Value:
    """Each window's samples become a row of an image, which a filter of one row convolves."""
    window = conv_window(x, weight, attributes)
    (batch, channels), taps, pixels = x.shape[:2], window.taps, math.prod(window.output)
    if offset_group < 1 or channels % offset_group:
        raise ModelError(f"offset_group must divide the {channels} channels, got {offset_group}")
    images = batch * offset_group

    def by_pixel(name: str, field: Value, depth: int) -> Value:
        if field.shape != (expected := (batch, offset_group * taps * depth, *window.output)):
            raise ModelError(f"{name} must have shape {expected}, got {field.shape}")
        field = g.swap_axes(g.reshape(field, (images, taps * depth, pixels)))
        return g.reshape(field, (images, *window.output, taps, depth))

    points = g.apply("add", by_pixel("offset", offset, window.rank), _tap_positions(g, window))
    samples = g.add(
        Sample(Interpolation("linear", "zeros", "cells")),
        g.reshape(x, (images, channels // offset_group, *window.size)),
        g.reshape(points, (images, pixels * taps, window.rank)),
        mask and g.reshape(by_pixel("mask", mask, 1), (images, pixels * taps)),
    )
    rows = g.reshape(samples, (batch, channels, pixels, taps))
    filters = g.reshape(weight, (*weight.shape[:2], 1, taps))
    y = g.add(Conv(make_window((pixels, taps), (1, taps)), group), rows, filters, bias)
    return g.reshape(y, (*y.shape[:2], *window.output))


def _tap_positions(g: Scope, window: Window) -> Value:
    """The input coordinates that each tap of each window reads: (*output, tap, axis)."""
    taps = np.indices(window.kernel).reshape(window.rank, -1).T * window.dilation - window.before
    points = shared_constant(from_sizes(taps.astype(FLOAT32)))
    steps = from_sizes(np.diag(window.stride).astype(FLOAT32))
    for axis, n in enumerate(window.output):
        cells = g.cast(g.positions(n, window.rank - axis + 1), FLOAT32)
        points = g.apply("multiply_add", cells, shared_constant(steps[axis]), points)
    return points
