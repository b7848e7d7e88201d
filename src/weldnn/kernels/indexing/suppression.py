"""Non-maximum suppression. Each box, best first, is compared with the kept boxes that lie near it.

The plane is cut into stripes by the boxes' first coordinate. Kept boxes of one stripe share
vectors, and each such vector has a bounding box. A new box is compared with the bounding boxes,
and then only with the vectors that it touches. This also separates classes whose boxes the model
has shifted apart.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from weldnn.core.dtype import FLOAT32
from weldnn.core.target import Target
from weldnn.jit import F32, I64, Index, Kernel, Value, View, constant, maximum, minimum
from weldnn.jit.vectors import any_lane
from weldnn.kernels.indexing.lanes import among_first, true_lanes
from weldnn.kernels.indexing.ordering import SortBuffers, best_first, sort_key, worst_key
from weldnn.runtime import Region, Step, kernel, scratch, temporary

_key = partial(sort_key, largest=True, nan_first=False)
_GROWTH = 8  # each time the sorted boxes run out, this many times as many are sorted
_STRIPE_VECTORS = 4  # of boxes, on average, so that few vectors are left part empty
_SAMPLES = 256  # boxes, from which the stripes' range is found
_NO_BOX = math.inf, math.inf, -math.inf, -math.inf


class KeptBuffers(NamedTuple):
    """Scratch regions, or in a kernel their views."""

    corners: Any
    """[vector, coordinate, lane]"""
    bounds: Any
    """[coordinate, vector]"""
    free: Any
    """For each stripe, the number of the next lane among all vectors'."""

    @staticmethod
    def of(most: int, lanes: int) -> "KeptBuffers":
        stripes = _stripes(most, lanes)
        vectors = most // lanes + stripes
        corners, bounds = (
            scratch((vectors, 4, lanes), FLOAT32),
            scratch((4, vectors + lanes), FLOAT32),
        )
        return KeptBuffers(corners, bounds, scratch((stripes,), np.int64))


def _stripes(boxes: Any, lanes: int) -> Any:
    return boxes // (_STRIPE_VECTORS * lanes) + 1


class _Kept:
    """The boxes that have been kept so far. A box is its low corner, followed by its high one."""

    def __init__(self, k: Kernel, buffers: KeptBuffers) -> None:
        self._k, self._bounds, self._free = k, buffers.bounds, buffers.free
        self._corners = buffers.corners.with_rows_of(4, k.lanes)
        self._vectors, self._last_stripe = k.var(0), k.var(0)
        self._origin, self._scale = k.var(0.0), k.var(0.0)

    def lay_stripes(self, expected: Index, low: Value, high: Value) -> None:
        """Prepare for about so many boxes, which mostly start between `low` and `high`."""
        stripes = _stripes(expected, self._k.lanes)
        self._last_stripe.value = stripes - 1
        self._origin.value, self._scale.value = low, stripes.to(F32) / (high - low)
        for stripe in self._k.loop(stripes):
            self._free[stripe].store(0)

    def add(self, box: Sequence[Value]) -> None:
        k, place = self._k, ((box[0] - self._origin.value) * self._scale.value).to(I64)
        free = self._free[minimum(maximum(place, 0), self._last_stripe.value)]
        with k.when((free.scalar() % k.lanes).equals(0)):
            for row, number in enumerate(_NO_BOX):
                self._corners[self._vectors.value, row].store(constant(number).splat(k.lanes))
                self._bounds[row, self._vectors.value].store(number)
            free.store(self._vectors.value * k.lanes)
            self._vectors.value += 1
        slot = free.scalar()
        free.store(slot + 1)
        for row, extreme in enumerate((minimum, minimum, maximum, maximum)):
            self._corners[slot // k.lanes, row, slot % k.lanes].store(box[row])
            bound = self._bounds[row, slot // k.lanes]
            bound.store(extreme(bound.scalar(), box[row]))

    def covers(self, box: Sequence[Value], most: Value) -> Value:
        """Whether the intersection over union with some kept box is more than `most`."""
        k, (left, top, right, bottom) = self._k, box
        area = (right - left) * (bottom - top)
        start, covered = k.var(0), k.var(self._vectors.value < 0)
        with k.repeat() as leave_if:
            leave_if(start.value >= self._vectors.value)
            near = _touch(box, [self._bounds[row, start.value].load() for row in range(4)])
            for lane in true_lanes(k, among_first(near, self._vectors.value - start.value)):
                others = [self._corners[start.value + lane, row].load() for row in range(4)]
                lefts, tops, rights, bottoms = others
                width = minimum(rights, right) - maximum(lefts, left)
                height = minimum(bottoms, bottom) - maximum(tops, top)
                shared = width * height
                overlap = shared / ((rights - lefts) * (bottoms - tops) + area - shared)
                meets = _touch(box, others) & (minimum(width, height) > 0)
                covered.value = any_lane(meets & (overlap > most))
                leave_if(covered.value)
            start.value += k.lanes
        return covered.value


def _touch(box: Sequence[Value], others: Sequence[Value]) -> Value:
    (left, top, right, bottom), (lefts, tops, rights, bottoms) = box, others
    return (lefts < right) & (rights > left) & (tops < bottom) & (bottoms > top)


@kernel
def suppress(
    k: Kernel,
    boxes: View,
    scores: View,
    picks: View,
    counts: View,
    buffers: SortBuffers,
    kept_buffers: KeptBuffers,
    most_overlap: Value,
    least_score: Value | None,
    *,
    centred: bool,
) -> None:
    """An item is one class of one image. Only as many boxes are sorted as seem to be needed."""
    size, most = scores.shape[2], picks.shape[2]
    limit = worst_key(F32) if least_score is None else _key(least_score) - 1
    for image, kind in k.work(*counts.shape):
        count, seen, wanted = k.var(0), k.var(0), k.var(most)
        kept = _Kept(k, kept_buffers)
        with k.repeat() as finish_if:
            wanted.value = minimum(wanted.value * _GROWTH, size)
            order = best_first(k, scores[image, kind], _key, wanted.value, limit, buffers)
            with k.when(seen.value.equals(0)):
                low, high = _range_of_starts(k, boxes[image], order, centred)
                kept.lay_stripes(minimum(order.shape[0], most), low, high)
            with k.repeat() as leave_if:
                leave_if((seen.value >= order.shape[0]) | count.value.equals(most))
                index = order[seen.value].scalar()
                box = _corners(boxes[image, index], centred)
                with k.when(~kept.covers(box, most_overlap)):
                    kept.add(box)
                    picks[image, kind, count.value].store(index)
                    count.value += 1
                seen.value += 1
            finish_if(count.value.equals(most) | (seen.value < wanted.value) | (seen.value >= size))
        counts[image, kind].store(count.value)


def _corners(box: View, centred: bool) -> list[Value]:
    """A box's low corner, followed by its high one."""
    a, b, c, d = (box[i].scalar() for i in range(4))
    if centred:
        return [a - c * 0.5, b - d * 0.5, a + c * 0.5, b + d * 0.5]
    return [minimum(a, c), minimum(b, d), maximum(a, c), maximum(b, d)]


def _range_of_starts(k: Kernel, boxes: View, order: View, centred: bool) -> tuple[Value, Value]:
    """The least and greatest first coordinate, in a sample of the boxes that `order` lists."""
    low, high = k.var(math.inf), k.var(-math.inf)
    for i in k.loop(0, order.shape[0], order.shape[0] // _SAMPLES + 1):
        start = _corners(boxes[order[i].scalar()], centred)[0]
        low.value, high.value = minimum(low.value, start), maximum(high.value, start)
    return low.value, high.value


@kernel
def list_picks(k: Kernel, picks: View, counts: View, dst: View, length: View) -> None:
    """One item, which writes a row of image, class and box for each pick."""
    total = k.var(0)
    for image in k.loop(counts.shape[0]):
        for kind in k.loop(counts.shape[1]):
            for i in k.loop(counts[image, kind].scalar()):
                for column, number in enumerate((image, kind, picks[image, kind, i].scalar())):
                    dst[total.value, column].store(number)
                total.value += 1
    length.store(total.value)


def suppression_steps(
    boxes: Region,
    scores: Region,
    dst: Region,
    length: Region,
    thresholds: tuple[float, float | None],
    target: Target,
    *,
    centred: bool,
) -> list[Step]:
    """`scores` has an adjacent last axis. `dst` has the same, positive room for each class."""
    images, kinds, size = scores.shape
    most = dst.shape[0] // (images * kinds)
    picks, counts = temporary((images, kinds, most), np.int64), temporary((images, kinds), np.int64)
    buffers, kept = SortBuffers.of(size, FLOAT32, target), KeptBuffers.of(most, target.lanes)
    step = suppress(boxes, scores, picks, counts, buffers, kept, *thresholds, centred=centred)
    return [
        step.over(images * kinds, cycles=200 + 4 * size),
        list_picks(picks, counts, dst, length),
    ]
