"""Grid sampling and region-of-interest pooling, which interpolate between an image's cells."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from weldnn.core.arrays import Array, Shape
from weldnn.core.sampling import CUBIC_A, BoxPooling, Interpolation, tap_weights


def sample(x: Array, points: Array, how: Interpolation) -> Array:
    """`x` is (images, channels, *spatial), and `points` (images, points, spatial axes).

    The nearest cell is found in the points' own type, which decides ties.
    """
    points = points if how.mode == "nearest" else points.astype(np.float64)
    positions = [how.position(points[..., axis], size) for axis, size in enumerate(x.shape[2:])]
    y = np.zeros((*x.shape[:2], points.shape[1]))
    for image, cells in enumerate(x):
        y[image] = sum(_terms(cells, [axis[image] for axis in positions], how))
    return y


def pool_boxes(x: Array, boxes: Array, images: Array, bins: Shape, how: BoxPooling) -> Array:
    """RoiAlign and MaxRoiPool. RoiAlign's maximum is over weighted cells, as in ONNX's tests."""
    y = np.zeros((len(boxes), x.shape[1], *bins))
    corners = boxes * np.float32(how.scale) - np.float32(how.is_centred / 2)
    for result, image, (left, top, right, bottom) in zip(y, images, corners, strict=True):
        if how.takes_whole_cells:
            rows, columns = _bin_cells(top, bottom, bins[0]), _bin_cells(left, right, bins[1])
            for i, j in np.ndindex(bins):
                if (cells := x[image, :, rows[i], columns[j]]).size:
                    result[:, i, j] = cells.max((1, 2))
            continue
        down, across = (
            _sample_positions(*side, count, how)
            for side, count in zip([(top, bottom), (left, right)], bins, strict=True)
        )
        if down.size and across.size:
            axes = [*zip((down[:, :, None, None], across), x.shape[2:], strict=True)]
            is_inside = math.prod((p >= -1) & (p <= size) for p, size in axes)
            positions = np.broadcast_arrays(*(p.clip(0, size - 1) for p, size in axes))
            terms = _terms(x[image], positions, Interpolation("linear", "border", "cells"))
            stacked = np.where(is_inside, terms, 0)
            result[...] = stacked.max((0, 3, 5)) if how.is_max else stacked.sum(0).mean((2, 4))
    return y


def _bin_cells(start: float, end: float, bins: int) -> list[slice]:
    """The cells of each bin. Corners round away from zero, and float32 edges decide ties."""
    corners = np.array([start, end], np.float64)
    first, last = np.trunc(corners + np.copysign(0.5, corners)).astype(np.float32)
    edges = np.arange(bins + 1, dtype=np.float32) * (np.maximum(last - first + 1, 1) / bins)
    spans = first + np.stack([np.floor(edges[:-1]), np.ceil(edges[1:])], 1)
    return [slice(*span) for span in np.nan_to_num(spans).clip(0, 2**31).astype(np.int64)]


def _sample_positions(start: float, end: float, bins: int, how: BoxPooling) -> Array:
    """The positions along one side of a box, as [bin, sample]."""
    bin_ = (end - start if how.is_centred else max(end - start, 1)) / bins
    samples = how.samples or max(math.ceil(bin_), 0)
    return start + (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples) * bin_


def _terms(image: Array, positions: Sequence[Array], how: Interpolation) -> list[Array]:
    """For each tap, its weighted cells as [channel, *position]."""
    axes = [_taps(p, size, how) for p, size in zip(positions, image.shape[1:], strict=True)]
    terms = []
    for taps in product(*axes):
        indices, weights, is_inside = zip(*taps, strict=True)
        terms.append(np.where(math.prod(is_inside), image[:, *indices], 0) * math.prod(weights))
    return terms


def _taps(position: Array, size: int, how: Interpolation) -> list[tuple[Array, Array, Array]]:
    position = position.clip(-(2**30), 2**30).astype(np.float64)
    if how.mode == "nearest":
        cells, weights = np.rint(position)[None], np.ones((1, *position.shape))
    else:
        radius = 1 if how.mode == "linear" else 2
        cells = np.add.outer(np.arange(1 - radius, 1 + radius), np.floor(position))
        weights = tap_weights(abs(cells - position), None if radius == 1 else CUBIC_A)
    indices = np.nan_to_num(cells).astype(np.int64)
    if how.padding == "reflection":
        repeats_edge = how.coordinates != "corners"
        period = max(2 * (size - 1 + repeats_edge), 1)
        indices = np.minimum(indices % period, period - repeats_edge - indices % period)
    inside = indices.clip(0, size - 1)
    return [*zip(inside, weights, (inside == indices) | (how.padding != "zeros"), strict=True)]
