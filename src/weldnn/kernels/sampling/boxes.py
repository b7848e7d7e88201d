"""Region-of-interest pooling: RoiAlign and MaxRoiPool."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from weldnn.core.sampling import BoxPooling, Interpolation
from weldnn.jit import F32, I32, I64, Index, Kernel, Value, View, maximum, minimum, select
from weldnn.jit.functions import larger
from weldnn.jit.values import as_value, constant
from weldnn.kernels.common.windows import padding_run
from weldnn.kernels.sampling.taps import Tap, axis_taps, blend, crossed
from weldnn.runtime import Region, Step, kernel

_LINEAR = Interpolation("linear", "border", "cells")


class _Side(NamedTuple):
    """A box along one axis of the image."""

    start: Value
    bin: Value
    samples: Value
    """The samples in each bin."""
    size: Value
    stride: Index

    def taps(self, k: Kernel, bin_: Value, is_adaptive: bool) -> Iterator[list[Tap]]:
        """Loop over a bin's samples. One that is more than a cell outside the image is zero."""
        origin, samples = self.start + bin_.to(F32) * self.bin, self.samples.to(F32)
        first, stop, size = constant(0), self.samples, self.size.to(F32)
        if is_adaptive:  # samples are 0.5 to 1 cell apart: skip those far outside the image
            first = maximum(((-2.0 - origin) * samples / self.bin).to(I32).to(I64), 0)
            first = minimum(first, maximum(stop - 1, 0))
            stop = minimum(stop, first + 2 * self.size + 8)
        for sample in k.loop(first, stop):
            position = origin + (sample.to(F32) + 0.5) * self.bin / samples
            is_inside = (position >= -1.0) & (position <= size)
            position = select(is_inside, minimum(maximum(position, 0.0), size - 1.0), 0.0)
            taps = axis_taps(position, self.size, self.stride, _LINEAR)
            yield [tap._replace(is_inside=is_inside) for tap in taps]


@kernel
def pool_boxes(
    k: Kernel,
    src: View,
    boxes: View,
    images: View,
    dst: View,
    zeros: View,
    fault: View,
    scale: Value,
    samples: Value | None,
    *,
    is_max: bool,
    is_centred: bool,
) -> None:
    """An item is a row of bins. Without `samples`, a bin has one for each cell that it spans.

    src:   [image, row, column, channel]
    boxes: [box, (left, top, right, bottom)]
    dst:   [box, row, column, channel]
    """

    def side(box: Value, axis: int) -> _Side:
        start, end = (
            boxes[box, corner - axis].scalar() * scale - 0.5 * is_centred for corner in (2, 4)
        )
        length = end - start if is_centred else maximum(end - start, 1.0)
        bin_ = length / as_value(dst.shape[axis]).to(F32)
        count = maximum(bin_.apply("ceil").to(I32).to(I64), 0) if samples is None else samples
        return _Side(start, bin_, count, as_value(src.shape[axis]), src.strides[axis])

    for box, row in k.work(*dst.shape[:2]):
        source = _checked_image(k, src, images[box].scalar(), fault)
        down, across = side(box, 1), side(box, 2)
        total = down.samples * across.samples
        share, initial = 1.0 / total.to(F32), select(total > 0, -math.inf if is_max else 0.0, 0.0)
        for column in k.loop(dst.shape[2]):
            target = dst[box, row, column]
            for c, count in k.vectors(dst.shape[3]):
                target[c].store(initial.splat(k.lanes), count)
            for rows in down.taps(k, row, samples is None):
                rows = rows if is_max else [tap._replace(weight=tap.weight * share) for tap in rows]
                for columns in across.taps(k, column, samples is None):
                    _include(k, crossed(rows, columns), source, zeros, target, is_max)


@kernel
def pool_box_cells(
    k: Kernel, src: View, boxes: View, images: View, dst: View, fault: View, scale: Value
) -> None:
    """The maximum of the whole cells that each bin overlaps, or 0. Axes are as in `pool_boxes`."""

    def cells(box: Value, axis: int, bin_: Value) -> tuple[Value, Value]:
        first, last = (_round_away(boxes[box, corner - axis].scalar() * scale) for corner in (2, 4))
        length = maximum(last - first + 1.0, 1.0) / as_value(dst.shape[axis]).to(F32)

        def edge(number: Value, rounding: str) -> Value:
            cell = (first + (number.to(F32) * length).apply(rounding)).to(I32).to(I64)
            return minimum(maximum(cell, 0), src.shape[axis])

        return edge(bin_, "floor"), edge(bin_ + 1, "ceil")

    for box, row in k.work(*dst.shape[:2]):
        source = _checked_image(k, src, images[box].scalar(), fault)
        top, bottom = cells(box, 1, row)
        for column in k.loop(dst.shape[2]):
            left, right = cells(box, 2, column)
            initial = select((top < bottom) & (left < right), -math.inf, 0.0)
            for c, count in k.vectors(dst.shape[3]):
                peak = k.var(initial.splat(k.lanes))
                for y in k.loop(top, bottom):
                    for x in k.loop(left, right):
                        peak.value = larger(peak.value, source[y, x, c].load(count))
                dst[box, row, column, c].store(peak.value, count)


def _round_away(x: Value) -> Value:
    """To the nearest whole number, with ties away from zero."""
    whole = abs(x).apply("floor")
    whole = select(abs(x) - whole >= 0.5, whole + 1.0, whole)
    return select(x < 0.0, -whole, whole)


def _checked_image(k: Kernel, src: View, image: Value, fault: View) -> View:
    """An index out of range is reported, and counts as zero."""
    with k.when(~image.within(src.shape[0])):
        fault[0].store(1)
        fault[1].store(image)
    return src[select(image.within(src.shape[0]), image, 0)]


def _include(k: Kernel, taps: list[Tap], src: View, zeros: View, dst: View, is_max: bool) -> None:
    runs = [tap.run(src, zeros) for tap in taps]
    for c, count in k.vectors(dst.shape[0]):
        cells, total = [run.shifted(c).load(count) for run in runs], dst[c].load(count)
        if is_max:
            terms = [cell * tap.weight for tap, cell in zip(taps, cells, strict=True)]
            dst[c].store(reduce(larger, terms, total), count)
        else:
            dst[c].store(blend(taps, cells, total), count)


def pool_boxes_step(
    src: Region, boxes: Region, images: Region, dst: Region, fault: Region, how: BoxPooling
) -> Step:
    count, height, width, channels = dst.shape
    if how.takes_whole_cells:
        step = pool_box_cells(src, boxes, images, dst, fault, how.scale)
    else:
        step = pool_boxes(
            *(src, boxes, images, dst, padding_run(channels), fault, how.scale),
            how.samples or None,
            is_max=how.is_max,
            is_centred=how.is_centred,
        )
    return step.over(count * height, cycles=width * (how.samples or 2) ** 2 * (20 + channels // 2))
